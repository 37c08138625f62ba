"""The features of a photo that a pairs file turns. Its turns count from the stored pixels, and replace the EXIF's."""

import dataclasses
import io
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from matchserve.errors import BadImage
from matchserve.extras import needing
from matchserve.images import ImageLike, teach_pillow_heic
from matchserve.results import Features, View

# This EXIF orientation stands for each number of quarter turns anticlockwise.
ORIENTATIONS = {1: 8, 2: 3, 3: 6}
# The x and y of the turned picture run this way in the stored one.
AXES = {1: [[0, -1], [1, 0]], 2: [[-1, 0], [0, -1]], 3: [[0, 1], [-1, 0]]}


def extract_turned(extract: Callable[[ImageLike], Features], content: bytes, turns: int) -> Features:
    teach_pillow_heic(content, "turning a HEIC photo")
    try:
        with Image.open(io.BytesIO(content)) as photo:
            # The base method reads only the header, where PNG's own would decode every pixel.
            is_tagged = Image.Image.getexif(photo).get(ExifTags.Base.Orientation, 1) == ORIENTATIONS[turns]
            # A TIFF or a HEIC comes out upright, and that picture is the one that its keypoints are in.
            pixels = None if is_tagged else _decode(photo, content)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise BadImage("image", f"cannot be decoded to be turned ({error}); save it upright, as JPEG or PNG") from error
    if pixels is None:
        return extract(content)
    return _turned_back(extract(np.rot90(pixels, turns)), turns, (pixels.shape[1], pixels.shape[0]))


def turns_of(view: View) -> int:
    """The turns that give this view, or 0 if it is as stored or mirrored, which only the EXIF can ask for."""
    return next((turns for turns, axes in AXES.items() if np.array_equal(np.sign(view.to_image[:, :2]), axes)), 0)


def _decode(photo: Image.Image, content: bytes) -> NDArray[Any]:
    if photo.mode == "L" or photo.mode.startswith(("I", "F")):
        return np.asarray(photo)
    if not any(";16" in str(tile[3]) for tile in getattr(photo, "tile", ())):
        return np.asarray(photo.convert("RGB"))
    # Pillow would keep only the high byte, which is nearly black for 10 or 12 bits.
    with needing("opencv", "turning a photo in 16-bit colour"):
        import cv2
    flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    if pixels is None:
        raise OSError("its pixels cannot be decoded")
    return pixels[:, :, ::-1]


def _turned_back(features: Features, turns: int, size: tuple[int, int]) -> Features:
    axes = np.array(AXES[turns], np.float64)
    origin = np.where(axes.sum(axis=1) < 0, np.subtract(size, 1), 0)
    assert features.view
    return dataclasses.replace(
        features,
        keypoints=features.keypoints @ axes.T + origin,
        image_size=size,
        view=View(features.view.size, np.c_[axes, origin] @ np.vstack([features.view.to_image, (0, 0, 1)])),
    )
