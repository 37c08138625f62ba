"""A quick test of whether a pair's matches fit one epipolar geometry. It must keep up with a GPU."""

import importlib.util
from typing import NamedTuple

import numpy as np

from matchserve.geometry import FEWEST_INLIERS, LEAST_SHARE
from matchserve.results import Floats, Indices

# The client works without OpenCV, and then says that it could not verify.
IS_POSSIBLE = importlib.util.find_spec("cv2") is not None
# Only the most confident matches are tested, which bounds the time whatever the number of keypoints.
MOST_TESTED, ITERATIONS, CONFIDENCE = 200, 1000, 0.99
FEWEST, SHARE = FEWEST_INLIERS["fundamental"], LEAST_SHARE["fundamental"]


class Fit(NamedTuple):
    agreeing: int
    tested: int
    # The rows of the matches that agree.
    inliers: Indices = np.zeros(0, np.int32)

    @property
    def holds(self) -> bool:
        """By the count and the share that `Matches.verify` asks for."""
        return self.agreeing >= max(FEWEST, SHARE * self.tested)


def quick_fit(points0: Floats, points1: Floats, confidence: Floats, pixels: float, iterations: int = ITERATIONS) -> Fit:
    """How many of the best matches lie within `pixels` of one fundamental matrix."""
    import cv2

    best = np.argsort(-confidence, kind="stable")[:MOST_TESTED]
    if len(best) < FEWEST:
        return Fit(0, len(best))
    points0, points1 = points0[best], points1[best]
    try:
        _, mask = cv2.findFundamentalMat(points0, points1, cv2.USAC_FAST, pixels, CONFIDENCE, iterations)
        # Views of one plane or from one spot fit many fundamental matrices, and OpenCV may then give none.
        if mask is None or not mask.any():
            _, mask = cv2.findHomography(points0, points1, cv2.USAC_FAST, pixels, maxIters=iterations)
    except cv2.error:
        # OpenCV asserts on some degenerate points, where on others it returns no model.
        mask = None
    if mask is None:
        return Fit(0, len(best))
    # SIFT gives one spot a keypoint for each of its orientations, and those are no further evidence.
    agrees = mask.ravel() > 0
    spots = (points[agrees].astype(np.float32).view(np.uint64) for points in (points0, points1))
    return Fit(min(len(set(one.ravel().tolist())) for one in spots), len(best), best[agrees].astype(np.int32))
