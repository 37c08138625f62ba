"""Each photo's mask, found as COLMAP does: that of abc/012.jpg is abc/012.jpg.png, or else abc/012.png."""

import os
import posixpath
from collections.abc import Collection
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from matchserve.errors import BadImage, InputError
from matchserve.images import mask_pixels
from matchserve.photo_sets.inputs.photo_set import PhotoSet
from matchserve.photo_sets.progress import Progress, some_of
from matchserve.results import Features

SUFFIXES = (".png", ".PNG")


def without_masks(names: Collection[str]) -> list[str]:
    """The photos among the files of a folder that holds their masks too."""
    masks = {name + suffix for name in names for suffix in SUFFIXES}
    return [name for name in names if name not in masks]


def find_masks(folder: Path, photo_set: PhotoSet, progress: Progress) -> dict[str, Path]:
    """A photo without one is used whole, with a note."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder; give --masks one that holds NAME.png for each photo NAME")
    # Among the photos, 012.png is a photo.
    is_apart = folder.resolve() != photo_set.folder.resolve()
    masks = {}
    for name in photo_set.names:
        stems = [name, posixpath.splitext(name)[0]] if is_apart else [name]
        paths = (folder / f"{stem}{suffix}" for stem in stems for suffix in SUFFIXES)
        # A broken link is a mask that cannot be read, and must not pass for no mask.
        if path := next(filter(os.path.lexists, paths), None):
            masks[name] = path
    missing = [name for name in photo_set.names if name not in masks]
    if not masks:
        raise InputError(f"{folder} has no mask for any photo; that of {missing[0]} must be {folder / missing[0]}.png")
    if missing:
        progress.note(f"No mask in {folder}, so used whole: {some_of(missing)}")
    return masks


def allowed_keypoints(mask: Path, features: Features) -> NDArray[np.bool_]:
    """For features that were extracted without the mask. Each keypoint goes by its nearest pixel."""
    allowed = mask_pixels(mask, str(mask))
    (height, width), (photo_width, photo_height) = allowed.shape, features.image_size
    if (width, height) != (photo_width, photo_height):
        raise BadImage(
            str(mask),
            f"is {width}x{height}, and the features are of {photo_width}x{photo_height} pixels; give one of that size",
        )
    x, y = np.floor(features.keypoints + 0.5).clip(0, (width - 1, height - 1)).astype(int).T
    return np.asarray(allowed[y, x])
