"""Two calibrated cameras, and their relative pose from an essential matrix."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from matchserve.errors import InputError
from matchserve.images import as_array

Matrix = NDArray[np.float64]
Size = tuple[int, int]

FORMS = "give a 3x3 camera matrix or (fx, fy, cx, cy), in pixels, or one of those for each image"
# OpenCV leaves out points further away than this many baselines, and its default is 50.
ANY_DEPTH = 1e9
# A focal length under this share of the long side would see more than 157 degrees. It is in some other unit.
SHORTEST_FOCAL_SHARE = 0.1


def cameras_from(intrinsics: ArrayLike, sizes: tuple[Size, Size] | None = None) -> Matrix:
    """Both camera matrices, (2, 3, 3), checked against the images' `sizes` if those are given."""
    try:
        given = as_array(intrinsics).astype(np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"intrinsics is not an array of numbers; {FORMS}") from error
    if given.shape not in ((3, 3), (1, 3, 3), (2, 3, 3), (4,), (1, 4), (2, 4)):
        raise InputError(f"intrinsics has shape {given.shape}; {FORMS}")
    if given.shape[-1] == 4:
        given = np.array([[[fx, 0, cx], [0, fy, cy], [0, 0, 1]] for fx, fy, cx, cy in given.reshape(-1, 4)])
    cameras = given.reshape(-1, 3, 3)
    if len(cameras) == 1 and sizes and sizes[0] != sizes[1]:
        raise InputError("the two images differ in size, so they cannot share intrinsics; give those of each")
    cameras = np.array([cameras[0], cameras[-1]])
    for side, camera in enumerate(cameras):
        is_camera = np.isfinite(camera).all() and np.allclose(camera[2], (0, 0, 1)) and camera[1, 0] == 0
        if not (is_camera and (focal := min(camera[0, 0], camera[1, 1])) > 0):
            raise InputError(
                f"the intrinsics of image {side} are no camera's; give [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]"
            )
        if sizes and focal < SHORTEST_FOCAL_SHARE * max(sizes[side]):
            raise InputError(
                f"image {side} is {max(sizes[side])} pixels long, and its focal length is {focal:g}; "
                "give that in the stored image's pixels"
            )
    return cameras


def relative_pose(
    essential: Matrix, points0: NDArray[Any], points1: NDArray[Any], cameras: Matrix
) -> tuple[Matrix, Matrix]:
    """Of the four poses that the matrix allows, the one that puts most of these inliers in front of both cameras."""
    import cv2

    both = rays(points0, cameras[0]), rays(points1, cameras[1])
    _, rotation, direction = cv2.recoverPose(essential, *both, np.eye(3), distanceThresh=ANY_DEPTH)[:3]
    return np.asarray(rotation, np.float64), np.asarray(direction, np.float64).ravel()


def rays(points: NDArray[Any], camera: Matrix) -> Matrix:
    return np.asarray((points - camera[:2, 2]) @ np.linalg.inv(camera[:2, :2]).T)
