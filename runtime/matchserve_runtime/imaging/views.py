"""The upright, resized picture that a detector sees of a photo, and the map from it back to the stored pixels."""

import functools
import math
from dataclasses import dataclass

import cv2
import numpy as np

from matchserve_runtime.arrays import Array
from matchserve_runtime.errors import BadInput
from matchserve_runtime.imaging.decoding import MIRRORS_X, MIRRORS_Y, SWAPS_AXES
from matchserve_runtime.settings import AREA, MAX_PIXELS

DEFAULT_LONG_SIDE = 1600
# No detector finds anything in a strip that is thinner.
THINNEST = 16

Size = tuple[int, int]


@dataclass(frozen=True)
class View:
    # Width and height as stored, and as seen.
    image_size: Size
    size: Size
    # Whether the stored x axis is mirrored, whether its y axis is, and whether the two are then swapped.
    turn: tuple[bool, bool, bool] = (False, False, False)
    # Otherwise pixels are sampled bilinearly.
    by_area: bool = False

    @property
    def upright_size(self) -> Size:
        return (self.image_size[1], self.image_size[0]) if self.turn[2] else self.image_size

    @property
    def is_as_stored(self) -> bool:
        return self.size == self.image_size and not any(self.turn)

    @functools.cached_property
    def to_image(self) -> Array:
        """The 2x3 affine map from (x, y) in the view to (x, y) as stored."""
        turned = np.eye(3)
        for axis in 0, 1:
            if self.turn[axis]:
                turned[axis, axis], turned[axis, 2] = -1, self.image_size[axis] - 1
        if self.turn[2]:
            turned = turned[:, (1, 0, 2)]
        across, down = np.divide(self.upright_size, self.size)
        return np.asarray(turned[:2] @ [[across, 0, (across - 1) / 2], [0, down, (down - 1) / 2], [0, 0, 1]])

    def turned(self, turns: int) -> "View":
        """The view after so many more quarter turns anticlockwise."""
        (mirrors_x, mirrors_y, swaps_axes), size = self.turn, self.size
        for _ in range(turns % 4):
            # A quarter turn mirrors the view's x axis, and then swaps its axes.
            mirrors_x, mirrors_y = mirrors_x ^ (not swaps_axes), mirrors_y ^ swaps_axes
            swaps_axes, size = not swaps_axes, (size[1], size[0])
        return View(self.image_size, size, (mirrors_x, mirrors_y, swaps_axes), self.by_area)

    def render_mask(self, stored: Array) -> Array:
        """1 for each pixel of the view that covers no zero of the stored mask, and 0 for the others."""
        allowed = np.asarray(stored != 0)
        size = self.size[::-1] if self.turn[2] else self.size
        for axis, length in enumerate(size[::-1]):
            edges = np.arange(length + 1) * allowed.shape[axis]
            first, last = edges[:-1] // length, (edges[1:] - 1) // length
            covered = (allowed.take(np.minimum(first + step, last), axis) for step in range(max(last - first) + 1))
            allowed = functools.reduce(np.logical_and, covered)
        return View(size, self.size, self.turn).render(allowed.view(np.uint8))

    def in_image(self, keypoints: Array) -> Array:
        if not self.is_as_stored:
            # NumPy is several times as fast on two long rows as on many short ones.
            keypoints = (self.to_image[:, :2] @ keypoints.T + self.to_image[:, 2:]).T
        return keypoints.astype(np.float32, order="C")

    def render(self, stored: Array) -> Array:
        """On the CPU. Shrinking by area also takes pixels that libjpeg has already shrunk part of the way."""
        mirrors_x, mirrors_y, swaps_axes = self.turn
        if self.by_area:
            # Turning costs less afterwards, and by area the order makes no difference.
            stored = cv2.resize(stored, self.size[::-1] if swaps_axes else self.size, interpolation=cv2.INTER_AREA)
        upright = stored[:: -1 if mirrors_y else 1, :: -1 if mirrors_x else 1]
        upright = np.ascontiguousarray(upright.swapaxes(0, 1) if swaps_axes else upright)
        if upright.shape[1::-1] == self.size:
            return upright
        # Bilinear on 8-bit pixels, as in the evaluation that SuperGlue's authors published.
        return cv2.resize(upright, self.size, interpolation=cv2.INTER_LINEAR)


# A camera's photos all have the same one.
@functools.lru_cache(maxsize=256)
def view_of(image_size: Size, orientation: int = 1, resize: tuple[int, ...] = (-1,), resize_filter: str = AREA) -> View:
    """`orientation` is EXIF's."""
    turn = orientation in MIRRORS_X, orientation in MIRRORS_Y, orientation in SWAPS_AXES
    upright = View(image_size, image_size, turn).upright_size
    size = _target_size(upright, resize)
    shrinks = size != upright and size[0] <= upright[0] and size[1] <= upright[1]
    return View(image_size, size, turn, shrinks and resize_filter == AREA)


def _target_size(size: Size, resize: tuple[int, ...]) -> Size:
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


def _default_long_side(size: Size) -> int:
    if min(size) * DEFAULT_LONG_SIDE >= THINNEST * max(size) or min(size) < THINNEST:
        return DEFAULT_LONG_SIDE
    # A strip would be shrunk to nothing, so it keeps as many pixels as a square image does.
    return min(max(size), round(DEFAULT_LONG_SIDE * math.sqrt(max(size) / min(size))))
