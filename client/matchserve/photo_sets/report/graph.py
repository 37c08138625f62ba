"""Draws the match graph: on a map if the photos have GPS, or else round a circle, group by group."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from numpy.typing import NDArray

from matchserve.photo_sets.inputs.headers import read_header
from matchserve.photo_sets.pairing.neighbours import EARTH_RADIUS_METRES
from matchserve.photo_sets.report.summary import Summary

INCHES, DOTS_PER_INCH = 9, 150
MOST_LABELS, MOST_LINES = 60, 50_000
UNMATCHED_COLOUR = "#d62728"


def draw_graph(summary: Summary, kind: str) -> bytes:
    """The content of a file of this kind, such as png."""
    groups, unmatched = summary.groups(), summary.unmatched()
    grouped = [name for group in groups for name in group]
    names = list(dict.fromkeys([*grouped, *unmatched, *summary.photo_set.names]))
    figure = Figure((INCHES, INCHES), DOTS_PER_INCH, layout="constrained")
    axes = figure.subplots()
    axes.set_aspect("equal", "datalim")
    axes.margins(0.05)
    if (places := _metres(summary, names)) is not None:
        axes.set(xlabel="Metres east", ylabel="Metres north")
        slants = np.zeros(len(names))
    else:
        slants = 90 - 360 * np.arange(len(names)) / len(names)
        places = np.c_[np.cos(np.radians(slants)), np.sin(np.radians(slants))]
        axes.set_axis_off()
        axes.margins(0.15)
    place = dict(zip(names, places, strict=True))

    edges = sorted((summary.verified or {}).items(), key=lambda edge: edge[1])[-MOST_LINES:]
    if edges:
        strength = np.sqrt(np.array([inliers for _, inliers in edges]) / edges[-1][1])
        lines = [[place[first], place[second]] for (first, second), _ in edges]
        axes.add_collection(LineCollection(lines, linewidths=0.3 + 1.2 * strength, colors="0.3", alpha=0.45))
    # Red is kept for the photos without a pair.
    palette = [colormaps["tab10"](index) for index in range(10) if index != 3]
    colours = [palette[number % len(palette)] for number, group in enumerate(groups) for _ in group]
    colours += [(0.7, 0.7, 0.7, 1.0)] * (len(names) - len(grouped))
    axes.scatter(places[:, 0], places[:, 1], s=np.clip(4000 / len(names), 4, 50), c=colours, zorder=2)
    if unmatched:
        lost = np.array([place[name] for name in unmatched])
        axes.scatter(lost[:, 0], lost[:, 1], s=70, c=UNMATCHED_COLOUR, marker="x", zorder=3, label="No good pair")
        axes.legend(loc="upper right")
    labelled = set(names if len(names) <= MOST_LABELS else [*(group[0] for group in groups), *unmatched][:MOST_LABELS])
    for name, slant in zip(names, slants, strict=True):
        if name in labelled:
            is_left = -270 < slant < -90
            axes.text(
                place[name][0],
                place[name][1],
                f"   {name.encode(errors='replace').decode()}   ",
                size=7,
                rotation=slant + 180 * is_left,
                rotation_mode="anchor",
                ha="right" if is_left else "left",
                va="center",
                parse_math=False,
            )
    counts = f"{len(summary.verified or ())} of {summary.pairs} pairs verified"
    axes.set_title(f"{summary.photos} photos, {counts}. Connected groups: {len(groups)}")
    figure.savefig(file := io.BytesIO(), format=kind)
    return file.getvalue()


def _metres(summary: Summary, names: Sequence[str]) -> NDArray[np.float64] | None:
    """East and north of the first photo, if every photo has GPS and they are not all at one spot."""
    degrees = []
    for name in names:
        if not ((header := read_header(summary.photo_set.path(name))) and header.latitude_and_longitude):
            return None
        degrees.append(header.latitude_and_longitude)
    north, east = np.radians((np.subtract(degrees, degrees[0]) + 180) % 360 - 180).T
    metres = EARTH_RADIUS_METRES * np.c_[east * np.cos(np.radians(degrees[0][0])), north]
    return np.asarray(metres) if np.ptp(metres, axis=0).max() > 1 else None
