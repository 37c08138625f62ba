"""Whether a few inliers show that two photos overlap.

Between unrelated photos, a learned matcher can lay one region on another, smoothly enough for dozens of the matches to
fit one matrix. But it is unsure of them, and each is only roughly where its neighbours would put it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# This many inliers need no further evidence.
PLENTY = 100
# The sum of the confidences is how many the matcher expects to be right. It may be this share of the fewest inliers.
LEAST_CONFIDENCE = 0.8
# Or this many lie within so many of the detector's pixels of where an affine map of their neighbours puts them.
FEWEST_EXACT, EXACT_PIXELS, NEIGHBOURS = 6, 3.0, 5


def is_convincing(
    points0: NDArray[Any], points1: NDArray[Any], confidence: NDArray[Any], pixel_size: float, fewest_inliers: int
) -> bool:
    """From the inliers, row for row. Either sign will do: blurred photos lack one, and wide baselines the other."""
    if len(confidence) >= PLENTY or confidence.sum() >= LEAST_CONFIDENCE * fewest_inliers:
        return True
    if len(confidence) < FEWEST_EXACT:
        return False
    return np.count_nonzero(_local_errors(points0, points1) <= EXACT_PIXELS * pixel_size) >= FEWEST_EXACT


def _local_errors(points0: NDArray[Any], points1: NDArray[Any]) -> NDArray[np.float64]:
    matches = np.hstack([points0, points1], dtype=np.float64)
    steps = matches - matches[:, None]
    # Near in both photos, so that a match across an edge in depth is seldom among them.
    nearest = np.linalg.norm(steps, axis=2).argsort(axis=1, kind="stable")[:, 1 : NEIGHBOURS + 1]
    steps = np.take_along_axis(steps, nearest[..., None], axis=1)
    # Measured from the match itself, the map's constant term is its error.
    maps = np.linalg.pinv(np.insert(steps[..., :2], 0, 1, axis=2)) @ steps[..., 2:]
    return np.asarray(np.linalg.norm(maps[:, 0], axis=1))
