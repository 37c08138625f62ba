"""Finds a photo's new keypoints among those that a COLMAP database has, which can never change."""

import numpy as np

from matchserve.results import Floats, Indices

# The radius is in the detector's pixels.
RADIUS = 1.5
ROWS_AT_ONCE = 256


def counterparts(new: Floats, old: Floats, pixel_size: float) -> Indices:
    """For each new keypoint the index of an old one at its place, or -1. No old one is given twice."""
    near: list[tuple[float, int, int]] = []
    for start in range(0, len(new), ROWS_AT_ONCE):
        rows = new[start : start + ROWS_AT_ONCE]
        squared = (rows[:, :1] - old[:, 0]) ** 2 + (rows[:, 1:] - old[:, 1]) ** 2
        first, second = np.nonzero(squared <= (RADIUS * max(1.0, pixel_size)) ** 2)
        near += zip(squared[first, second].tolist(), (first + start).tolist(), second.tolist(), strict=True)
    found, taken = np.full(len(new), -1, np.int32), set()
    # Keypoints that share a place pair up in their order.
    for _, index, other in sorted(near):
        if found[index] < 0 and other not in taken:
            found[index] = other
            taken.add(other)
    return found
