"""The angle between two pictures, from their matches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from matchserve.results import Floats

# A match agrees with a similarity if it lands within this share of the picture's long side. Parallax needs the room.
TOLERANCE = 0.04
LARGEST_ZOOM = 3.0
# RANSAC stops early once this share of the matches agrees.
ROUNDS, HYPOTHESES_IN_A_ROUND, ENOUGH = 8, 64, 0.3
FEWEST_AGREEING = 12
# Between unrelated fields, chance aligns up to this share of XFeat's matches, or this many times their square root.
CHANCE_SHARE, CHANCE_FACTOR = 0.5, 4
# One turn must have this many times the support of any other that disagrees with it by more than this angle.
CLEAR_LEAD, SAME_DEGREES = 1.5, 30
# Unless a pair was measured at more than this, no quarter turn would bring it nearer, and its group stays as it is.
TURNED_DEGREES = 45
# Rows of crops, roads and windows give wrong angles with up to about 30 matches.
SURE_SUPPORT = 40


class Angle(NamedTuple):
    """How far the scene is turned anticlockwise in the second picture, and how many matches say so."""

    degrees: float
    support: int

    @property
    def is_turned(self) -> bool:
        return abs(wrapped(self.degrees)) > TURNED_DEGREES

    @property
    def is_sure(self) -> bool:
        return self.support >= SURE_SUPPORT


def fit_angle(points0: Floats, points1: Floats, long_side: float) -> Angle:
    """By seeded RANSAC over similarities, which are products and sums of complex numbers. Chance gives no support."""
    if len(points0) < FEWEST_AGREEING:
        return Angle(0.0, 0)
    # The y of a picture runs downwards.
    first, second = ((points[:, 0] - 1j * points[:, 1]).astype(np.complex64) for points in (points0, points1))
    random, best = np.random.default_rng(0), np.zeros(len(first), bool)
    for _ in range(ROUNDS):
        start, end = random.integers(len(first), size=(2, HYPOTHESES_IN_A_ROUND))
        with np.errstate(all="ignore"):
            factors = (second[end] - second[start]) / (first[end] - first[start])
            is_possible = abs(np.log(abs(factors))) < np.log(LARGEST_ZOOM)
        start, factors = start[is_possible, None], factors[is_possible, None]
        errors = factors * (first - first[start]) + second[start] - second
        agreeing = np.vstack([best, errors.real**2 + errors.imag**2 < (TOLERANCE * long_side) ** 2])
        best = agreeing[agreeing.sum(axis=1).argmax()]
        if best.mean() >= ENOUGH:
            break
    if best.sum() < min(CHANCE_SHARE * len(best), CHANCE_FACTOR * np.sqrt(len(best))):
        return Angle(0.0, 0)
    first, second = first[best], second[best]
    return Angle(float(np.angle(np.vdot(first - first.mean(), second - second.mean()), deg=True)), len(first))


def clear_winner(angles: Sequence[Angle]) -> Angle | None:
    """Of one pair's angles at each turn. A photo that is upside down can give false matches that agree on one."""
    best = max(angles, key=lambda angle: angle.support)
    rivals = [angle.support for angle in angles if abs(wrapped(angle.degrees - best.degrees)) > SAME_DEGREES]
    return best if best.support >= max(FEWEST_AGREEING, CLEAR_LEAD * max(rivals, default=0)) else None


def wrapped(degrees: float) -> float:
    return (degrees + 180) % 360 - 180
