"""Comparisons by position, since the order of keypoints means nothing."""

import json

import cv2
import numpy as np

from matchserve import Features


def ends(matches):
    """(matches, 2 images, xy)"""
    return np.stack([matches.points0, matches.points1], axis=1)


def ends_of(keypoints0, keypoints1, matches0):
    return np.stack([keypoints0[matches0 >= 0], keypoints1[matches0[matches0 >= 0]]], axis=1)


def stored_ends(path):
    with np.load(path) as stored:
        return ends_of(stored["keypoints0"], stored["keypoints1"], stored["matches0"])


def agreement(found, expected, pixels):
    """How many expected matches were found with both ends within `pixels`, and how many others were found."""
    near = np.linalg.norm(expected[:, None] - found[None], axis=3).max(axis=2) <= pixels
    return int(near.any(axis=1).sum()), int((~near.any(axis=0)).sum())


def rescaled(points, size, new_size):
    return (points + 0.5) * np.divide(new_size, size) - 0.5


def best(features, count):
    arrays = features.keypoints[:count], features.scores[:count], features.descriptors[:, :count]
    return Features(*arrays, features.image_size)


def assert_same_features(found, expected, tolerance=1e-4):
    order, expected_order = (np.lexsort(features.keypoints.T) for features in (found, expected))
    np.testing.assert_array_equal(found.keypoints[order], expected.keypoints[expected_order])
    np.testing.assert_allclose(found.scores[order], expected.scores[expected_order], atol=tolerance)
    np.testing.assert_allclose(found.descriptors[:, order], expected.descriptors[:, expected_order], atol=tolerance)


def brute_force_ratio_test(features0, features1, ratio=0.8):
    """OpenCV's own matcher, as the oracle for `sift`."""
    matches0, matches1 = np.full(len(features0), -1), np.full(len(features1), -1)
    if len(features0) and len(features1) > 1:
        rows0, rows1 = (np.ascontiguousarray(features.descriptors.T) for features in (features0, features1))
        backwards = cv2.BFMatcher().match(rows1, rows0)
        for first, second in cv2.BFMatcher().knnMatch(rows0, rows1, k=2):
            if first.distance < ratio * second.distance and backwards[first.trainIdx].trainIdx == first.queryIdx:
                matches0[first.queryIdx], matches1[first.trainIdx] = first.trainIdx, first.queryIdx
    return {"matches0": matches0, "matches1": matches1}


def scannet_totals(client, model, data, pixels):
    """The authors try no turns."""

    def match(*names):
        pair = (data / "scannet" / "images" / name for name in names)
        return client.match(*pair, model, resize=(640, 480), resize_filter="linear", rotation="none")

    return scannet_totals_of(match, data, pixels)


def scannet_totals_of(match, data, pixels):
    """The authors' matches, those returned, the extra ones, and the epipolar-correct ones, over all 15 pairs."""
    totals = np.zeros(4, int)
    for index, line in enumerate((data / "scannet" / "pairs.txt").read_text().splitlines()):
        name0, name1, _, _, *numbers = line.split()
        matches = match(name0, name1)
        expected = stored_ends(data / "scannet" / "reference" / f"{index:02}.npz")
        found = rescaled(ends(matches), matches.image_size0, (640, 480))
        correct = _epipolar_correct(found, np.array(numbers, float), matches.image_size0)
        totals += len(expected), *agreement(found, expected, pixels), correct
    assert totals[0] == json.loads((data / "settings.json").read_text())["scannet"]["measured"]["matches"]
    return totals.tolist()


def _epipolar_correct(found, numbers, size):
    """The authors' measure: squared symmetric epipolar distance under 5e-4, in normalised coordinates."""
    cameras = np.diag([640 / size[0], 480 / size[1], 1]) @ numbers[:18].reshape(2, 3, 3)
    pose = numbers[18:].reshape(4, 4)
    essential = np.cross(pose[:3, 3], pose[:3, :3].T).T
    rays0, rays1 = (np.c_[found[:, side], np.ones(len(found))] @ np.linalg.inv(cameras[side]).T for side in (0, 1))
    lines1, lines0 = rays0 @ essential.T, rays1 @ essential
    weight = 1 / (lines0[:, :2] ** 2).sum(axis=1) + 1 / (lines1[:, :2] ** 2).sum(axis=1)
    return int(((rays1 * lines1).sum(axis=1) ** 2 * weight < 5e-4).sum())


def within_homography(matches, data, pixels):
    projected = cv2.perspectiveTransform(matches.points0[None], np.loadtxt(data / "graffiti" / "H1to3p.txt"))[0]
    return int((np.linalg.norm(projected - matches.points1, axis=1) < pixels).sum())
