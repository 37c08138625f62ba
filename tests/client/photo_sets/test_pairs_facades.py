"""Rows of equal windows give SIFT wrong matches, which an unknown focal length leaves room for."""

import cv2
import numpy as np
import pycolmap
import pytest

from sfm.mapping import read_cameras
from support.sets import copy_photos, run_pairs

NAMES = [f"{number:04}.jpg" for number in range(1, 7)]
WRONG_PIXELS = 2


@pytest.fixture
def folder(data, tmp_path):
    return copy_photos(data / "sets/castle/images", tmp_path / "photos", NAMES)


def inliers_beside_colmaps(out):
    """For each pair: its names and keypoints, our inliers, and those of COLMAP's verification of the same matches."""
    with pycolmap.Database.open(out / "database.db") as database:
        for pair_id, geometry in zip(*database.read_two_view_geometries(), strict=True):
            images = [database.read_image(one) for one in pycolmap.pair_id_to_image_pair(pair_id)]
            points = [database.read_keypoints(image.image_id)[:, :2] for image in images]
            first, second = (database.read_camera(image.camera_id) for image in images)
            matches = database.read_matches(*(image.image_id for image in images))
            options = {"ransac": {"random_seed": 0}}
            colmaps = pycolmap.estimate_two_view_geometry(first, points[0], second, points[1], matches, options)
            yield [image.name for image in images], points, geometry.inlier_matches, colmaps.inlier_matches


def count_right_and_wrong(fundamental, points, matches):
    first, second = (
        np.c_[own[column] - 0.5, np.ones(len(matches))] for own, column in zip(points, matches.T, strict=True)
    )
    squared = np.array([cv2.sampsonDistance(*ends, fundamental) for ends in zip(first, second, strict=True)])
    return np.bincount(squared > WRONG_PIXELS**2, minlength=2)


def test_fewer_inliers_contradict_the_measured_cameras_than_of_colmaps(url, data, folder, out):
    run_pairs(url, folder, out, "--exhaustive", "--format=colmap")
    intrinsics, poses = read_cameras(data / "sets/castle/cameras.txt")
    counts = np.zeros((2, 2), int)
    for (first, second), points, *both in inliers_beside_colmaps(out):
        move = poses[second] @ np.linalg.inv(poses[first])
        essential = np.cross(move[:3, 3], move[:3, :3], axis=0)
        fundamental = np.linalg.inv(intrinsics[second]).T @ essential @ np.linalg.inv(intrinsics[first])
        counts += [count_right_and_wrong(fundamental, points, inliers) for inliers in both]
    (right, wrong), (colmaps_right, colmaps_wrong) = counts
    assert right > 0.9 * colmaps_right > 1000
    assert wrong < 0.5 * colmaps_wrong


def test_with_known_focal_lengths_the_inliers_are_colmaps(url, folder, out):
    cameras = "--camera-model=pinhole", "--camera-params=1379.74,1382.08,760.595,503.655"
    run_pairs(url, folder, out, "--sequential=1", "--format=colmap", "--max-keypoints=2048", *cameras)
    pairs = list(inliers_beside_colmaps(out))
    assert len(pairs) == len(NAMES) - 1
    for _, _, ours, colmaps in pairs:
        np.testing.assert_array_equal(ours, colmaps)
