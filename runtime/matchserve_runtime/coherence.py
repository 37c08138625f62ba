"""How strong a pair's matches are, without a model of the scene. The client uses this too, so it needs only NumPy.

The number of matches says little: mutual nearest neighbours are many even between unrelated photos. So a match counts
only if it is coherent: some of the matches around it lie around its partner too, all under one turn and scale.
"""

from typing import NamedTuple

import numpy as np

from matchserve_runtime.arrays import Array

# Of a match's nearest NEIGHBOURS, AGREEING must give the same turn and scale within TOLERANCE.
NEIGHBOURS, AGREEING, TOLERANCE = 8, 3, 0.25
# Of more matches than this, an even sample is judged. That also thins out the small clusters that agree by chance.
SAMPLE = 256
# A result is weak with fewer coherent matches than this count, or than this share of the lesser number of keypoints.
WEAK_COUNT, WEAK_SHARE = 50, 0.2
# A learned matcher can lay a third of a facade's keypoints on its neighbour upside down, but at a mean confidence under
# 0.6. From this mean on, matches count in full.
CONFIDENT = 0.8
# One result clearly beats another with three times its coherent matches, or with 1.5 times and WIDE_MARGIN more. Small
# counts are noisy, and those of a hard upright pair can double under a turn. It always needs WINNING_MARGIN more.
WINNING_MARGIN, WIDE_MARGIN = 15, 60
# Of mutual nearest neighbours' keypoints, up to this share are coherent by chance. The margin is at least that.
CHANCE_SHARE = 0.015


class Coherence(NamedTuple):
    matches: int
    # How many of them show the images to be nearer a quarter or a half turn apart than upright.
    turned: int


def coherence(points0: Array, points1: Array, sample: int = SAMPLE) -> Coherence:
    """From the matched points, row for row."""
    total = len(points0)
    if total <= AGREEING:
        return Coherence(0, 0)
    rows = np.arange(min(total, sample)) * total // min(total, sample)
    # As complex numbers, the ratio of two steps is the turn and the scale between them.
    first, second = (
        np.ascontiguousarray(points[rows], np.float32).view(np.complex64)[:, 0] for points in (points0, points1)
    )
    distances0, distances1 = _squared_distances(first), _squared_distances(second)
    count, reach = min(NEIGHBOURS, len(rows) - 1), min(2 * NEIGHBOURS, len(rows) - 1) - 1
    each, near = np.arange(len(rows))[:, None], distances0.argpartition(count - 1, axis=1)[:, :count]
    stay_near = distances1[each, near] <= np.partition(distances1, reach, axis=1)[:, reach, None]
    with np.errstate(all="ignore"):
        ratios = np.where(stay_near, (second[near] - second[each]) / (first[near] - first[each]), np.nan)
        votes = (np.abs(ratios[:, :, None] - ratios[:, None]) < TOLERANCE * np.abs(ratios)[:, :, None]).sum(axis=2)
    agreed = ratios[each[:, 0], votes.argmax(axis=1)][votes.max(axis=1) >= AGREEING]
    turned = np.count_nonzero(agreed.real < np.abs(agreed.imag))
    return Coherence(round(len(agreed) * total / len(rows)), round(turned * total / len(rows)))


def is_weak(coherent: int, fewer_keypoints: int) -> bool:
    return coherent < max(WEAK_COUNT, WEAK_SHARE * fewer_keypoints)


def trust(confidence: Array) -> float:
    """The share of a learned matcher's matches that count towards leaving a photo unturned."""
    return min(1.0, float(confidence.mean()) / CONFIDENT) ** 2 if len(confidence) else 0.0


def clearly_beats(coherent: int, other: int, fewer_keypoints: int) -> bool:
    is_ahead = coherent >= 3 * other or coherent >= max(1.5 * other, other + WIDE_MARGIN)
    return is_ahead and coherent >= other + max(WINNING_MARGIN, CHANCE_SHARE * fewer_keypoints)


def _squared_distances(points: Array) -> Array:
    """A point is no neighbour of itself, nor of another at the same spot."""
    squares = np.square(points.real - points.real[:, None]) + np.square(points.imag - points.imag[:, None])
    squares[squares == 0] = np.inf
    return np.asarray(squares)
