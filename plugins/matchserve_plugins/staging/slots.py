"""Moves features from an extractor's outputs into slots, and from slots into a matcher's padded inputs."""

import ctypes
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from matchserve_plugins.kernels import BLOCK_THREADS
from matchserve_plugins.staging.launching import Launcher, blocks, kernel, table

ROWS = 16
# The structures of slots.cu.
STORED, KEEPING, SIDE = struct.Struct("<4Q2i"), struct.Struct("<" + "4Q2i" * 3 + "Qif"), struct.Struct("<4Q2i3f4x")


class Stored(NamedTuple):
    """The addresses of features. Their descriptors have `stride` columns, of 2 or 4 bytes a value."""

    count_at: int = 0
    keypoints: int = 0
    scores: int = 0
    descriptors: int = 0
    stride: int = 0
    value_bytes: int = 0


class Keeping(NamedTuple):
    found: Stored
    earlier: Stored
    target: Stored
    varied: int
    max_keypoints: int
    keypoint_threshold: float


class Side(NamedTuple):
    features: Stored
    view_size: tuple[int, int]
    match_threshold: float


def keep_best(launcher: Launcher, jobs: Sequence[Keeping], width: int) -> None:
    grid = blocks(max(job.max_keypoints for job in jobs), BLOCK_THREADS), blocks(width, ROWS), len(jobs)
    rows = [(*job.found, *job.earlier, *job.target, *job[3:]) for job in jobs]
    launcher.launch(kernel("slots.cu", "keep_best", ROWS=ROWS), grid, table(KEEPING, rows), width)


def gather(
    launcher: Launcher, sides: Sequence[Side], padded: Stored, pairs: int, width: int, at: Mapping[str, int]
) -> None:
    """The batch has room for so many `pairs`, and those beyond `sides` are left empty."""
    grid = blocks(padded.stride, BLOCK_THREADS), blocks(width, ROWS), 2 * pairs
    rows = table(SIDE, [(*side.features, *side.view_size, side.match_threshold) for side in sides])
    batch = ctypes.create_string_buffer(STORED.pack(*padded), STORED.size)
    outputs = at["lengths"], at["image_sizes"], at["match_threshold"]
    launcher.launch(kernel("slots.cu", "gather", ROWS=ROWS), grid, rows, batch, width, *outputs)
