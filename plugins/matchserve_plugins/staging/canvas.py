"""Turns and resizes photos into a network's canvas, and fills in the inputs that say where each lies."""

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from matchserve_plugins.kernels import BLOCK_THREADS
from matchserve_plugins.staging.launching import Launcher, blocks, kernel, table

PLACING = struct.Struct("<Q4i2Q15if")
# The kernel fills these, in this order.
TILE_INPUTS = ("mask", "extent", "window", "placement", "max_keypoints", "keypoint_threshold")
# Of a photo that is resized, and of its view. One thread sums all that falls into a pixel.
LONGEST_SIDE, MOST_PIXELS_IN_ONE = 2**16 - 1, 4096


class Pixels(NamedTuple):
    """8 bits a channel, with `stride` pixels from one row to the next."""

    address: int
    width: int
    height: int
    stride: int
    channels: int


class Placing(NamedTuple):
    pixels: Pixels
    # The address of an int32 that is set if the view has two colours.
    varied: int
    # The address of a byte for each pixel of the view, or 0 to allow keypoints everywhere.
    mask: int
    # The stored axes are mirrored, and then swapped.
    turn: tuple[bool, bool, bool]
    by_area: bool
    view_size: tuple[int, int]
    # Left, top, width and height in the view; and left, top, right and bottom of where keypoints count in the tile.
    tile: tuple[int, int, int, int]
    window: tuple[int, int, int, int]
    max_keypoints: int
    keypoint_threshold: float


def place(
    launcher: Launcher, jobs: Sequence[Placing], canvas: int, shape: Sequence[int], at: Mapping[str, int]
) -> None:
    """`shape` is the canvas's batch, height, width and channels."""
    batch, height, width, channels = shape
    rows = [
        (*job.pixels, job.varied, job.mask, *job.turn, job.by_area, *job.view_size, *job.tile, *job.window, *job[-2:])
        for job in jobs
    ]
    grid = blocks(width, 32), blocks(height, BLOCK_THREADS // 32), batch
    arguments = table(PLACING, rows), canvas, height, width, *(at[name] for name in TILE_INPUTS)
    launcher.launch(kernel("canvas.cu", "place", CHANNELS=channels), grid, *arguments)
