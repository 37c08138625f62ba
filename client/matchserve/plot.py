"""Draws matches over the two photos, side by side and upright."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from matchserve import images
from matchserve.errors import InputError
from matchserve.files import PathLike, replacing
from matchserve.geometry import Geometry
from matchserve.images import ImageLike
from matchserve.results import Floats, Matches, inliers_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.collections import Collection
    from matplotlib.figure import Figure

FORMATS = ("png", "jpg", "jpeg", "pdf", "svg")
# These are inches. Both photos get the same height, and together this width.
WIDTH, TALLEST, GAP, FOOTER = 10.0, 6.0, 0.06, 0.42
DOTS_PER_INCH = 200
# More lines than this hide the photos. The other matches are drawn as dots alone.
MOST_LINES = 200
# These two stay apart for colour-blind readers.
INLIER_COLOUR, OUTLIER_COLOUR = "#22c3ff", "#ff6a00"
# The EXIF orientations that mirror the stored x axis, mirror its y axis, and then swap the two.
MIRRORS_X, MIRRORS_Y, SWAPS_AXES = (2, 3, 7, 8), (3, 4, 6, 7), (5, 6, 7, 8)


def plot_format(path: PathLike) -> str:
    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in FORMATS:
        raise InputError(f"cannot tell what to draw {path} as; end its name in one of .{', .'.join(FORMATS)}")
    return kind


def plot_matches(
    image0: ImageLike,
    image1: ImageLike,
    matches: Matches,
    path: PathLike | None = None,
    geometry: Geometry | None = None,
) -> "Figure | None":
    """Draw `matches` over `image0` and `image1`, coloured by confidence or by their fit to `geometry`.

    The picture is written to `path`. Without one, it is returned as a Matplotlib figure, which a notebook shows.
    """
    from matplotlib.collections import LineCollection
    from matplotlib.colors import ListedColormap

    from matchserve.notebook import ShownFigure

    kind = None if path is None else plot_format(path)
    photo0, points0 = _upright(image0, matches.keypoints0, matches.image_size0, "image0")
    photo1, points1 = _upright(image1, matches.keypoints1, matches.image_size1, "image1")
    photos, points = (photo0, photo1), (points0, points1)
    aspects = [photo.width / photo.height for photo in photos]
    height = min((WIDTH - GAP) / sum(aspects), TALLEST)
    left = (WIDTH - GAP - height * sum(aspects)) / 2
    figure = ShownFigure(figsize=(WIDTH, height + FOOTER), dpi=DOTS_PER_INCH)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, WIDTH), ylim=(height + FOOTER, 0), autoscale_on=False)
    axes.set_axis_off()

    on_page = []
    for photo, unit_points, aspect in zip(photos, points, aspects, strict=True):
        photo.thumbnail((int(2 * WIDTH * DOTS_PER_INCH), int(2 * TALLEST * DOTS_PER_INCH)))
        axes.imshow(np.asarray(photo), extent=(left, left + height * aspect, height, 0), aspect="auto")
        on_page.append(unit_points * (height * aspect, height) + (left, 0))
        left += height * aspect + GAP

    values = matches.confidence if geometry is None else inliers_of(matches, geometry).astype(float)
    order = np.argsort(values, kind="stable")
    matched, values = np.flatnonzero(matches.matches0 >= 0)[order], values[order]
    ends = np.stack([on_page[0][matched], on_page[1][matches.matches0[matched]]], axis=1)
    # They are picked evenly through the range of values, so that the lines are a fair sample.
    joined = np.linspace(0, len(matched) - 1, min(len(matched), MOST_LINES)).round().astype(int)
    palette = "viridis" if geometry is None else ListedColormap([OUTLIER_COLOUR, INLIER_COLOUR])
    colours: dict[str, Any] = {"cmap": palette, "clim": (0, 1)}
    lines = LineCollection(list(ends[joined]), array=values[joined], linewidths=0.5, alpha=0.9, **colours)
    axes.add_collection(lines)
    x, y = np.concatenate(on_page).T
    axes.scatter(x, y, s=1.5, c="white", edgecolors="black", linewidths=0.15, alpha=0.7)
    x, y = ends.reshape(-1, 2).T
    dots = axes.scatter(x, y, s=7, c=values.repeat(2), edgecolors="black", linewidths=0.25, zorder=3, **colours)

    middle = height + FOOTER / 2
    axes.text(0.08, middle, _caption(matches, len(joined)), va="center", size=10, parse_math=False)
    if geometry is None:
        _confidence_scale(axes, dots, middle)
    else:
        _inlier_legend(axes, geometry, middle)
    if path is None:
        return figure
    with replacing(path) as file:
        figure.savefig(file, format=kind)
    return None


def _confidence_scale(axes: "Axes", dots: "Collection", middle: float) -> None:
    axes.text(WIDTH - 1.72, middle, "confidence", ha="right", va="center", size=10)
    scale = axes.inset_axes((WIDTH - 1.62, middle - 0.1, 1.5, 0.09), transform=axes.transData)
    bar = axes.figure.colorbar(dots, cax=scale, orientation="horizontal", ticks=(0, 0.5, 1), format="%g")
    bar.outline.set_linewidth(0.4)
    scale.tick_params(labelsize=8, length=2, pad=1, width=0.4)


def _inlier_legend(axes: "Axes", geometry: Geometry, middle: float) -> None:
    inliers = f"{geometry.num_inliers} {geometry.kind} inliers" if geometry else f"no {geometry.kind} model"
    outliers = f"{len(geometry.inliers) - geometry.num_inliers} outliers"
    for colour, label in (INLIER_COLOUR, inliers), (OUTLIER_COLOUR, outliers):
        axes.scatter([], [], s=30, c=colour, edgecolors="black", linewidths=0.25, label=label)
    place: dict[str, Any] = {"loc": "center right", "bbox_to_anchor": (WIDTH, middle), "bbox_transform": axes.transData}
    axes.legend(ncols=2, frameon=False, fontsize=10, handletextpad=0, columnspacing=0.5, borderpad=0, **place)


def _caption(matches: Matches, lines: int) -> str:
    counts = f"{len(matches)} matches between {len(matches.keypoints0)} and {len(matches.keypoints1)} keypoints"
    return f"{matches.model}: {counts}" + (f" (lines join {lines})" if lines < len(matches) else "")


def _upright(image: ImageLike, keypoints: Floats, size: tuple[int, int], name: str) -> tuple[Image.Image, NDArray[Any]]:
    """The photo as a viewer shows it, and the keypoints as fractions of its width and height."""
    label = images.label_of(image, name)
    photo, orientation = images.for_display(image, label)
    if photo.size != size:
        raise InputError(f"{label} is not the {size[0]}x{size[1]} image that was matched; give that one")
    turns = {Image.Transpose.FLIP_LEFT_RIGHT: MIRRORS_X, Image.Transpose.FLIP_TOP_BOTTOM: MIRRORS_Y}
    for turn, orientations in (turns | {Image.Transpose.TRANSPOSE: SWAPS_AXES}).items():
        photo = photo.transpose(turn) if orientation in orientations else photo
    points = (keypoints + 0.5) / size
    points = np.where([orientation in MIRRORS_X, orientation in MIRRORS_Y], 1 - points, points)
    return photo, points[:, ::-1] if orientation in SWAPS_AXES else points
