"""The homography, fundamental or essential matrix that most matches agree on, if enough of them do."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matchserve.consensus import Fit, Fitter
from matchserve.errors import InputError
from matchserve.evidence import is_convincing
from matchserve.extras import needing
from matchserve.pose import Matrix, relative_pose

# Between unrelated photos, up to 5 and 10 matches agree by chance. 15 is COLMAP's floor too.
FEWEST_INLIERS = {"homography": 8, "fundamental": 15, "essential": 15}
# Chance agreement grows with the number of matches. Under these shares, RANSAC would seldom find a true model anyway.
LEAST_SHARE = {"homography": 0.1, "fundamental": 0.25, "essential": 0.25}
# These thresholds are in the detector's pixels.
DEFAULT_PIXELS = {"homography": 3.0, "fundamental": 1.5, "essential": 1.5}


@dataclass(frozen=True, eq=False)
class Geometry:
    """What `Matches.verify` found for its `kind` and `threshold`. It is false where the matches support no model.

    Attributes:
        matrix: 3x3, in the stored images' pixels, with x1 ~ H x0 or x1' F x0 = 0. It is None without a model.
            An essential matrix is for normalised coordinates, which are the pixels times the inverse camera matrix.
        inliers: Whether each match fits it, row for row with `points0` and `points1`.
        rotation, translation: With an essential matrix, the 3x3 R and the t of length 1 that take a point from camera
            0's frame to camera 1's, as R X + t. Otherwise None.
    """

    kind: str
    matrix: NDArray[np.float64] | None
    inliers: NDArray[np.bool_]
    threshold: float
    rotation: Matrix | None = None
    translation: Matrix | None = None

    @property
    def num_inliers(self) -> int:
        """How many matches fit the matrix."""
        return int(np.count_nonzero(self.inliers))

    def __bool__(self) -> bool:
        return self.matrix is not None

    def __str__(self) -> str:
        model = "homography" if self.kind == "homography" else f"{self.kind} matrix"
        if self:
            one = f"an {model}" if self.kind == "essential" else f"a {model}"
            return f"{self.num_inliers} of {len(self.inliers)} matches fit {one} within {self.threshold:.3g} px"
        needed = _inliers_needed(self.kind, len(self.inliers))
        return f"no {model}: of {len(self.inliers)} matches, fewer than {needed} agree on one beyond chance"

    def __repr__(self) -> str:
        return f"<Geometry: {self}>"

    def to_dict(self) -> dict[str, Any]:
        """Plain lists and numbers, for JSON."""
        return {
            "kind": self.kind,
            "matrix": None if self.matrix is None else self.matrix.tolist(),
            "threshold": self.threshold,
            "num_inliers": self.num_inliers,
            "inliers": self.inliers.tolist(),
            **{name: array.tolist() for name, array in pose_of(self).items()},
        }


def pose_of(geometry: Geometry) -> dict[str, Matrix]:
    """The rotation and the translation by name, if it has them."""
    parts = {"rotation": geometry.rotation, "translation": geometry.translation}
    return {name: array for name, array in parts.items() if array is not None}


def estimate(
    kind: str,
    points0: NDArray[Any],
    points1: NDArray[Any],
    threshold: float | None,
    pixel_size: float = 1.0,
    cameras: Matrix | None = None,
    confidence: NDArray[Any] | None = None,
) -> Geometry:
    """`pixel_size` is the most stored pixels that one of the detector's spans. The default threshold follows it."""
    with needing("opencv", "verifying matches"):
        import cv2  # noqa: F401

    if kind not in FEWEST_INLIERS:
        raise InputError(f"there is no geometry {kind!r}; choose from {', '.join(FEWEST_INLIERS)}")
    if kind == "essential" and cameras is None:
        raise InputError("an essential matrix needs the cameras' intrinsics; give them, or verify a fundamental one")
    if kind != "essential" and cameras is not None:
        raise InputError(f"intrinsics are for an essential matrix; verify that, or leave them out for a {kind} one")
    if threshold is None:
        # Enlarging a photo makes its keypoints no more exact.
        threshold = DEFAULT_PIXELS[kind] * max(1.0, pixel_size)
    if not (isinstance(threshold, int | float | np.number) and 0 < threshold < math.inf):
        raise InputError(f"the inlier threshold is {threshold!r}; give a positive number of pixels")

    threshold = float(threshold)

    def is_verified(fit: Fit) -> bool:
        first, second, fewest = points0[fit.inliers], points1[fit.inliers], FEWEST_INLIERS[kind]
        if len(first) < _inliers_needed(kind, len(points0)):
            return False
        # SIFT gives one spot a keypoint for each of its orientations, and those are no further evidence.
        if min(len(np.unique(points, axis=0)) for points in (first, second)) < fewest:
            return False
        return confidence is None or is_convincing(first, second, confidence[fit.inliers], max(1.0, pixel_size), fewest)

    fitter = Fitter(kind, points0, points1, threshold, cameras)
    # The first fit decides, since more tries would also find more chance agreement between unrelated photos.
    if len(points0) < FEWEST_INLIERS[kind] or (fit := fitter.fit()) is None or not is_verified(fit):
        return Geometry(kind, None, np.zeros(len(points0), bool), threshold)
    fit = fitter.refined(fit, is_verified)
    if cameras is None:
        return Geometry(kind, fit.matrix, fit.inliers, threshold)
    pose = relative_pose(fit.matrix, points0[fit.inliers], points1[fit.inliers], cameras)
    return Geometry(kind, fit.matrix, fit.inliers, threshold, *pose)


def _inliers_needed(kind: str, matches: int) -> int:
    return max(FEWEST_INLIERS[kind], math.ceil(LEAST_SHARE[kind] * matches))
