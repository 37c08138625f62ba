"""Reads tensors that another library has on the GPU: images to 8-bit pixels, and descriptors to floats."""

import ctypes
import struct
from typing import Any, NamedTuple

from matchserve_plugins.kernels import BLOCK_THREADS
from matchserve_plugins.staging.launching import Launcher, blocks, kernel

TYPES = ("uint8", "float16", "bfloat16", "float32", "float64")
STRIDED = struct.Struct("<Q3q4i")
CENSUS_BYTES = 20
# Each thread ends with atomic operations on one place, so more of them would be slower.
CENSUS_BLOCKS = 64


class Strided(NamedTuple):
    """A tensor of two or three axes. `steps` are in bytes, and `dtype` is one of `TYPES`."""

    address: int
    shape: tuple[int, ...]
    steps: tuple[int, ...]
    dtype: str

    def packed(self) -> Any:
        fields = self.address, *(*self.steps, 0)[:3], *(*self.shape, 1)[:3], TYPES.index(self.dtype)
        return ctypes.create_string_buffer(STRIDED.pack(*fields), STRIDED.size)


def to_pixels(launcher: Launcher, image: Strided, pixels: int, channels: int, census: int) -> None:
    """`image` is (height, width, 1 or 3), and `census` the address of `CENSUS_BYTES` to work in."""
    grid = blocks(image.shape[0] * image.shape[1], BLOCK_THREADS)
    if image.dtype != "uint8":
        counting = min(grid, CENSUS_BLOCKS)
        launcher.clear(census, CENSUS_BYTES)
        arguments = image.packed(), census, counting * BLOCK_THREADS
        launcher.launch(kernel("foreign.cu", "take_census"), [counting], *arguments)
    launcher.launch(kernel("foreign.cu", "to_pixels"), [grid], image.packed(), census, pixels, channels)


def to_descriptors(launcher: Launcher, given: Strided, descriptors: int, lengths: int) -> None:
    """Copies (width, count) descriptors. Each one's length is written too, negated if it has a negative value."""
    grid = [blocks(given.shape[1], BLOCK_THREADS)]
    launcher.launch(kernel("foreign.cu", "to_descriptors"), grid, given.packed(), descriptors, lengths)
