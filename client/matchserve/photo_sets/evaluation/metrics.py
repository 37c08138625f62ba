"""How good matches are, given the true cameras: the measures of the SuperGlue paper (Sarlin et al., 2020)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matchserve.errors import InputError
from matchserve.extras import needing

with needing("opencv", "`matchserve eval`"):
    import cv2

Array = NDArray[Any]

# This limit is on the squared symmetric epipolar distance, in normalised coordinates.
CORRECT_BELOW = 5e-4
RANSAC_CONFIDENCE = 0.99999
FEWEST_FOR_A_POSE = 5
# OpenCV leaves out points further away than this many baselines, and its default is 50.
ANY_DEPTH = 1e9


@dataclass(frozen=True)
class Truth:
    cameras: Array  # (2, 3, 3)
    # These lead from the first camera's frame to the second's.
    rotation: Array
    translation: Array

    @classmethod
    def from_fields(cls, numbers: Sequence[float]) -> "Truth":
        """Its errors continue a sentence about the line that the numbers came from."""
        if not numbers:
            raise InputError("has no ground truth; give the 38 fields name0 name1 rot0 rot1 K0 K1 T_0to1")
        cameras, pose = np.reshape(numbers[:18], (2, 3, 3)), np.reshape(numbers[18:], (4, 4))
        for side, camera in enumerate(cameras):
            if not (np.allclose(camera[2], (0, 0, 1)) and np.isclose(camera[1, 0], 0) and (np.diag(camera) > 0).all()):
                raise InputError(f"has a K{side} that is no camera matrix; give fx 0 cx 0 fy cy 0 0 1")
        rotation, translation = pose[:3, :3], pose[:3, 3]
        is_rotation = np.allclose(rotation @ rotation.T, np.eye(3), atol=0.02) and np.linalg.det(rotation) > 0
        if not (is_rotation and np.allclose(pose[3], (0, 0, 0, 1), atol=1e-4)):
            raise InputError("has a T_0to1 that is no rigid motion; give the 4x4 matrix row by row, ending 0 0 0 1")
        if not translation.any():
            raise InputError("has both cameras in one place, where epipolar errors mean nothing; leave that pair out")
        return cls(cameras, rotation, translation)


def rays(points: Array, camera: Array) -> Array:
    """Pixels to normalised coordinates, with a third of 1."""
    return np.asarray(np.c_[points, np.ones(len(points))] @ np.linalg.inv(camera).T)


def count_correct(rays0: Array, rays1: Array, truth: Truth) -> int:
    essential = np.cross(truth.translation, truth.rotation, axisb=0, axisc=0)
    lines1, lines0 = rays0 @ essential.T, rays1 @ essential
    residuals = np.einsum("ij,ij->i", rays1, lines1)
    # A point on the epipole has no line, and so is not counted.
    with np.errstate(divide="ignore", invalid="ignore"):
        squared = sum((residuals / np.hypot(lines[:, 0], lines[:, 1])) ** 2 for lines in (lines0, lines1))
    return int(np.count_nonzero(squared < CORRECT_BELOW))


def pose_error(rays0: Array, rays1: Array, truth: Truth, threshold: float) -> float:
    """In degrees, the worse of the rotation and the direction of travel. Infinite where no pose is found."""
    if len(rays0) < FEWEST_FOR_A_POSE:
        return math.inf
    points = rays0[:, :2].copy(), rays1[:, :2].copy()
    stacked, inliers = cv2.findEssentialMat(*points, np.eye(3), cv2.RANSAC, RANSAC_CONFIDENCE, threshold)
    if stacked is None:
        return math.inf
    # Five points can give several solutions. The true one puts the most points in front of both cameras.
    candidates = [
        cv2.recoverPose(essential, *points, np.eye(3), distanceThresh=ANY_DEPTH, mask=inliers.copy())[:3]
        for essential in stacked.reshape(-1, 3, 3)
    ]
    in_front, rotation, direction = max(candidates, key=lambda candidate: candidate[0])
    if not in_front:
        return math.inf
    turn = (np.trace(rotation.T @ truth.rotation) - 1) / 2
    # The paper does not count the sign of the translation.
    travel = abs(direction.ravel() @ truth.translation) / np.linalg.norm(truth.translation)
    return math.degrees(math.acos(np.clip(min(turn, travel), -1, 1)))


def pose_auc(errors: Sequence[float], limit: float) -> float:
    """The area under the curve of recall against error up to `limit`, from 0 to 1. Straight lines join the pairs."""
    within = np.sort([error for error in errors if error < limit])
    # Each pair adds its step of recall from halfway between the error before and its own.
    halfway = (np.r_[0, within][:-1] + within) / 2
    return float((limit - halfway).sum() / (limit * len(errors)))
