"""Pixels of any depth and range to the 8 bits that a detector sees. The client uses this too, so it needs only NumPy.

A deep copy of an 8-bit photo gives that photo back. Any other image is stretched over the range that its pixels really
use, since a file's type says nothing of that: a thermal camera fills 600 of its 65,536 levels.
"""

import math
from collections.abc import Callable

import numpy as np

from matchserve_runtime.arrays import Array

WHITE = 255
# What one 8-bit level becomes in a copy, whether it was shifted or scaled to 10, 12, 14 or 16 bits.
WHOLE_STEPS = (1, *(step for bits in (10, 12, 14, 16) for step in (2 ** (bits - 8), (2**bits - 1) / WHITE)))
# The rest may be hot pixels, a highlight or a border.
SHARE_OF_A_COPY = 0.98
# The stretch is linear between so many quantiles, but no two neighbours end up more than WIDEST_GAP of the range apart.
# So outliers get levels by how many they are, however far away they lie.
QUANTILES, WIDEST_GAP = 256, 1 / 64
SAMPLED_PIXELS, PIXELS_AT_ONCE = 1 << 16, 1 << 18


def eight_bit(pixels: Array, no_data: float | None = None) -> Array:
    """Channels are scaled alike. NaN and `no_data` have no say in the scale, and come out black."""
    if pixels.dtype == np.uint8:
        return pixels
    values, weights = _census(pixels, no_data)
    if not len(values):
        return np.zeros(pixels.shape, np.uint8)
    curve = _undoing_a_copy(values, weights, pixels.dtype.kind == "f") or _stretching(values, weights)

    def convert(part: Array) -> Array:
        with np.errstate(invalid="ignore", over="ignore"):
            # Unlike clip, fmax turns NaN into 0.
            levels = np.rint(np.minimum(np.fmax(curve(part), 0), WHITE)).astype(np.uint8)
        if no_data is not None:
            levels[_equal(part, no_data)] = 0
        return np.asarray(levels)

    table = convert(np.arange(1 << 16, dtype=np.uint16)) if pixels.dtype == np.uint16 else None
    converted = np.empty(pixels.shape, np.uint8)
    for rows in in_parts(pixels):
        converted[rows] = convert(pixels[rows]) if table is None else table[pixels[rows]]
    return converted


def in_parts(pixels: Array) -> list[slice]:
    """Bands of rows, so that wider intermediate values take little memory."""
    rows = max(1, PIXELS_AT_ONCE // pixels.shape[1])
    return [slice(first, first + rows) for first in range(0, len(pixels), rows)]


def _equal(pixels: Array, no_data: float) -> Array:
    # A file gives the number as text, with more or fewer digits than its floats have.
    with np.errstate(over="ignore"):
        return np.asarray(pixels == (pixels.dtype.type(no_data) if pixels.dtype.kind == "f" else no_data))


def _census(pixels: Array, no_data: float | None) -> tuple[Array, Array]:
    """The distinct values of a sample in order, and their shares. A flat area counts little, whatever its size."""

    def valid(part: Array) -> Array:
        kept = np.isfinite(part) if no_data is None else np.isfinite(part) & ~_equal(part, no_data)
        return part if kept.all() else np.asarray(part[kept])

    stride = math.ceil(math.sqrt(pixels.shape[0] * pixels.shape[1] / SAMPLED_PIXELS))
    # The sample may miss all that stands out of a flat background.
    parts = (valid(pixels[rows]) for rows in in_parts(pixels))
    ends = np.array([(part.min(), part.max()) for part in parts if part.size], pixels.dtype)
    sample = np.concatenate([valid(pixels[::stride, ::stride]).ravel(), ends.ravel()])
    values, counts = np.unique(sample, return_counts=True)
    weights = np.minimum(counts, math.ceil(len(sample) * WIDEST_GAP))
    return values.astype(np.float64), weights / max(weights.sum(), 1)


def _undoing_a_copy(values: Array, weights: Array, are_floats: bool) -> Callable[[Array], Array] | None:
    def share(step: float, tolerance: float | Array) -> float:
        with np.errstate(over="ignore"):
            levels = np.rint(values / step).clip(0, WHITE)
        return float(weights[np.abs(values - levels * step) <= tolerance].sum())

    is_whole = values == np.rint(values)
    shares = {1 / WHITE: share(1 / WHITE, np.abs(values) * _precision(values))} if are_floats else {}
    # Whole numbers may have been rounded either way.
    shares |= {step: share(step, is_whole * 0.999) for step in WHOLE_STEPS}
    # Of equals, the first and smallest.
    step = max(shares, key=shares.__getitem__)
    return (lambda part: part * np.float32(1 / step)) if shares[step] >= SHARE_OF_A_COPY else None


def _precision(values: Array) -> float:
    """The relative rounding of these floats, which may have been 16 bits wide once."""
    mantissas = np.frexp(values)[0]
    return next((2.0**-bits for bits in (8, 11) if not (mantissas * 2**bits % 1).any()), 2.0**-21)


def _stretching(values: Array, weights: Array) -> Callable[[Array], Array]:
    inner = values[np.searchsorted(np.cumsum(weights), np.arange(1, QUANTILES) / QUANTILES)]
    knots = np.unique(np.concatenate([values[:1], inner, values[-1:]]))
    # Halved, since the difference of two floats can overflow.
    gaps = np.diff(knots / 2)
    if gaps.sum() <= np.abs(knots).max() * 2.0**-22:
        # A blank image, but for the rounding of float32.
        return np.zeros_like
    # The range if the k widest gaps were cut to WIDEST_GAP of it, for each k. The least such range cuts just enough.
    cut = np.arange(min(len(gaps), round(1 / WIDEST_GAP)))
    widest = WIDEST_GAP * (np.cumsum(np.sort(gaps))[::-1][cut] / (1 - cut * WIDEST_GAP)).min()
    levels = np.concatenate([[0], np.cumsum(np.minimum(gaps, widest))])
    # Interpolating is faster without the knots that lie on a straight line.
    bends = np.concatenate([[True], (gaps[:-1] > widest) | (gaps[1:] > widest), [True]])
    return lambda part: np.asarray(np.interp(part, knots[bends], levels[bends] * (WHITE / levels[-1])))
