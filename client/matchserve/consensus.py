"""Fits a matrix to matches of which some are wrong, with OpenCV's MAGSAC++."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from matchserve.pose import Matrix, rays

CONFIDENCE, MOST_ITERATIONS = 0.9999, 10_000
# Each refit sees the matches within so many thresholds of the best matrix so far. The near ones polish it, but only
# all of them can lead away from a second-best one.
REFIT_REACHES = (np.inf,) * 6 + (3,) * 2


class Fit(NamedTuple):
    matrix: Matrix
    # Of every match, in thresholds.
    errors: NDArray[np.float64]

    @property
    def inliers(self) -> NDArray[np.bool_]:
        return self.errors < 1

    @property
    def cost(self) -> float:
        return float(np.square(np.fmin(self.errors, 1)).sum())


class Fitter:
    def __init__(
        self, kind: str, points0: NDArray[Any], points1: NDArray[Any], threshold: float, cameras: Matrix | None
    ) -> None:
        self._kind, self._threshold, self._camera = kind, threshold, np.eye(3)
        if cameras is not None:
            # MAGSAC++ has constants that suit pixels, so both images are given one camera of their mean focal length.
            focal = cameras[:, (0, 1), (0, 1)].mean()
            points0, points1 = rays(points0, cameras[0]) * focal, rays(points1, cameras[1]) * focal
            self._camera = np.diag([focal, focal, 1])
        self._points = points0, points1

    def fit(self, rows: NDArray[np.intp] | slice = slice(None)) -> Fit | None:
        import cv2

        first, second = (points[rows] for points in self._points)
        find: Any = cv2.findHomography if self._kind == "homography" else cv2.findFundamentalMat
        try:
            if self._kind == "essential":
                matrix, _ = cv2.findEssentialMat(
                    first, second, self._camera, cv2.USAC_MAGSAC, CONFIDENCE, self._threshold, MOST_ITERATIONS
                )
            else:
                matrix, _ = find(
                    first, second, cv2.USAC_MAGSAC, self._threshold, confidence=CONFIDENCE, maxIters=MOST_ITERATIONS
                )
        except cv2.error:
            # OpenCV asserts on some degenerate points, where on others it returns no model.
            return None
        if matrix is None or not np.isfinite(matrix).all():
            return None
        return Fit(np.asarray(matrix, np.float64), self._errors(matrix) / self._threshold)

    def refined(self, best: Fit, is_allowed: Callable[[Fit], bool]) -> Fit:
        """MAGSAC++ stops at its first good matrix, so the matches' order alone can cost a tenth of the inliers."""
        # OpenCV draws the same rows at every call, so only another order gives it other samples.
        random = np.random.default_rng(0)
        for reach in REFIT_REACHES:
            other = self.fit(random.permutation(np.flatnonzero(best.errors < reach)))
            if other is not None and other.cost < best.cost and is_allowed(other):
                best = other
        return best

    def _errors(self, matrix: NDArray[Any]) -> NDArray[np.float64]:
        """As OpenCV measures them: in the second image for a homography, and otherwise by Sampson's distance."""
        if self._kind != "homography":
            to_rays = np.linalg.inv(self._camera)
            return sampson_errors(*self._points, to_rays.T @ matrix @ to_rays)
        first, second = map(_homogeneous, self._points)
        mapped = first @ matrix.T
        with np.errstate(all="ignore"):
            return np.asarray(np.linalg.norm(mapped / mapped[:, 2:] - second, axis=1))


def sampson_errors(points0: NDArray[Any], points1: NDArray[Any], fundamental: NDArray[Any]) -> NDArray[np.float64]:
    first, second = _homogeneous(points0), _homogeneous(points1)
    with np.errstate(all="ignore"):
        lines1, lines0 = first @ fundamental.T, second @ fundamental
        slopes = np.linalg.norm(np.hstack([lines0[:, :2], lines1[:, :2]]), axis=1)
        return np.asarray(abs((lines1 * second).sum(axis=1)) / slopes)


def _homogeneous(points: NDArray[Any]) -> NDArray[np.float64]:
    return np.insert(points.astype(np.float64), 2, 1, axis=1)
