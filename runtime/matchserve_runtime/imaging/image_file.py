"""An image file whose header has been read. Messages have no subject, which the caller puts in front."""

import struct
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from matchserve_runtime.arrays import Array
from matchserve_runtime.errors import BadInput
from matchserve_runtime.imaging.depth import in_parts

# What the libraries raise for a bad file.
DAMAGE = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, IndexError, struct.error, cv2.error)

# The EXIF orientations that mirror the stored x axis, mirror its y axis, and then swap the two.
MIRRORS_X, MIRRORS_Y, SWAPS_AXES = (2, 3, 7, 8), (3, 4, 6, 7), (5, 6, 7, 8)

# The shares of red, green and blue in grey, and the rounding, in 32,768ths. Our own colour is made grey as `cv2.imread`
# does it for that format, so that a deep copy of a photo gives the very pixels of its 8-bit file.
Luma = tuple[int, int, int, int]
OPENCV_LUMA, LIBPNG_LUMA = (9798, 19234, 3736, 16384), (9797, 19234, 3737, 0)


class ImageFile(NamedTuple):
    width: int
    height: int
    orientation: int
    # About how many bytes a pixel takes as stored.
    pixel_bytes: int
    # Takes whether colour is wanted, and gives 8 bits. It may give RGB even if that is not wanted.
    decoder: Callable[[bool], Array]
    luma: Luma = OPENCV_LUMA

    def decode(self, colour: bool) -> Array:
        """RGB if `colour` is asked for and the image has any, and otherwise grey."""
        try:
            pixels = self.decoder(colour)
        except DAMAGE as error:
            raise damaged(error) from error
        return pixels if colour or pixels.ndim == 2 else grey_of(pixels, self.luma)


def damaged(error: Exception) -> BadInput:
    cause = " ".join(str(error).split())[:300]
    return BadInput(f"is truncated, damaged or oddly encoded ({cause}); copy it again, or save it as PNG")


def decode_with_opencv(encoded: bytes | bytearray, colour: bool) -> Array:
    """At the file's own depth."""
    flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION | (cv2.IMREAD_ANYCOLOR if colour else 0)
    pixels = cv2.imdecode(np.frombuffer(encoded, np.uint8), flags)
    if pixels is None:
        raise OSError("its pixels cannot be decoded")
    return pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)


def grey_of(pixels: Array, luma: Luma) -> Array:
    grey = np.empty(pixels.shape[:2], np.uint8)
    for rows in in_parts(pixels):
        # float32 holds these sums exactly, and storing them drops the fraction.
        grey[rows] = cv2.transform(pixels[rows].astype(np.float32), np.array([luma], np.float32) / 32768)
    return grey
