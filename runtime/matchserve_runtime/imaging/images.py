"""Encoded images to the upright, resized pixels that a detector sees, and positions back to the stored pixels."""

import contextlib
import math
from dataclasses import dataclass, replace

import cv2
import numpy as np

from matchserve_runtime.arrays import Array
from matchserve_runtime.errors import BadInput
from matchserve_runtime.imaging.decoding import MIRRORS_X, MIRRORS_Y, SWAPS_AXES, ImageFile, open_image
from matchserve_runtime.memory import MemoryBudget
from matchserve_runtime.settings import MAX_PIXELS

DEFAULT_LONG_SIDE = 1600
# No detector finds anything in a strip that is thinner.
THINNEST = 16
TURNED = range(2, 9)
IDENTITY = np.eye(2, 3)
IDENTITY.flags.writeable = False

# Decoding, converting and turning hold up to this many times the bytes of the stored pixels.
WORKING_COPIES = 4
# An image that needs less is not worth asking how much memory is free.
UNRESERVED_BYTES = 64 << 20
_BUDGET = MemoryBudget()


@dataclass(frozen=True)
class View:
    # (height, width) in grey, or (height, width, 3) in RGB.
    pixels: Array
    # Width and height of the image as stored.
    image_size: tuple[int, int]
    # The 2x3 affine map from (x, y) in `pixels` to (x, y) as stored.
    to_image: Array

    def in_image(self, keypoints: Array) -> Array:
        if self.to_image is not IDENTITY:
            # NumPy is several times as fast on two long rows as on many short ones.
            keypoints = (self.to_image[:, :2] @ keypoints.T + self.to_image[:, 2:]).T
        return keypoints.astype(np.float32, order="C")


def load_view(encoded: bytes, resize: tuple[int, ...], label: str, colour: bool = False) -> View:
    try:
        file = open_image(encoded)
        needed = WORKING_COPIES * file.width * file.height * file.pixel_bytes + _view_bytes(file, resize, colour)
        if needed < UNRESERVED_BYTES:
            return _decode_view(file, resize, colour)
        with _BUDGET.reserving(needed):
            return _decode_view(file, resize, colour)
    except BadInput as error:
        raise BadInput(f"{label} {error}") from error


def view_bytes(encoded: bytes, resize: tuple[int, ...], colour: bool) -> int:
    """What the pixels that `load_view` gives will take, from the header alone. Raises BadInput where that would."""
    return _view_bytes(open_image(encoded), resize, colour)


def _view_bytes(file: ImageFile, resize: tuple[int, ...], colour: bool) -> int:
    return math.prod(_target_size((file.width, file.height), resize)) * (3 if colour else 1)


def _decode_view(file: ImageFile, resize: tuple[int, ...], colour: bool) -> View:
    view = make_view(file.decode(colour), file.orientation, resize)
    if colour and view.pixels.ndim == 2:
        return replace(view, pixels=cv2.cvtColor(view.pixels, cv2.COLOR_GRAY2RGB))
    return view


def is_seen_as_stored(size: tuple[int, int], orientation: int, resize: tuple[int, ...]) -> bool:
    # A size over the limit is for `load_view` to refuse.
    with contextlib.suppress(BadInput):
        return orientation not in TURNED and _target_size(size, resize) == size
    return False


def make_view(stored: Array, orientation: int, resize: tuple[int, ...]) -> View:
    height, width = stored.shape[:2]
    if is_seen_as_stored((width, height), orientation, resize):
        return View(np.ascontiguousarray(stored), (width, height), IDENTITY)

    size = (height, width) if orientation in SWAPS_AXES else (width, height)
    target = _target_size(size, resize)
    upright, to_image = stored, np.eye(3)
    if orientation in MIRRORS_X:
        upright, to_image[0] = upright[:, ::-1], (-1, 0, width - 1)
    if orientation in MIRRORS_Y:
        upright, to_image[1] = upright[::-1], (0, -1, height - 1)
    if orientation in SWAPS_AXES:
        upright, to_image = upright.swapaxes(0, 1), to_image[:, (1, 0, 2)]

    pixels = np.ascontiguousarray(upright)
    if target != size:
        # Bilinear on 8-bit pixels, as in the evaluation that SuperGlue's authors published.
        pixels = cv2.resize(pixels, target, interpolation=cv2.INTER_LINEAR)
        scale_x, scale_y = size[0] / target[0], size[1] / target[1]
        to_image = to_image @ [[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2], [0, 0, 1]]
    return View(pixels, (width, height), to_image[:2])


def _target_size(size: tuple[int, int], resize: tuple[int, ...]) -> tuple[int, int]:
    if resize == (-1,) or (not resize and max(size) <= DEFAULT_LONG_SIDE):
        return size
    if len(resize) == 2:
        width, height = resize
    else:
        long_side = resize[0] if resize else _default_long_side(size)
        width, height = (max(1, round(side * long_side / max(size))) for side in size)
    if width * height > MAX_PIXELS:
        raise BadInput(f"would be resized to {width}x{height}, over the limit of {MAX_PIXELS:,} pixels; ask for less")
    return width, height


def _default_long_side(size: tuple[int, int]) -> int:
    if min(size) * DEFAULT_LONG_SIDE >= THINNEST * max(size) or min(size) < THINNEST:
        return DEFAULT_LONG_SIDE
    # A strip would be shrunk to nothing, so it keeps as many pixels as a square image does.
    return min(max(size), round(DEFAULT_LONG_SIDE * math.sqrt(max(size) / min(size))))
