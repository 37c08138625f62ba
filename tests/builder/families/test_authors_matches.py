"""Through Triton, in fp32, the presets give what the authors' own code gives."""

import json

import cv2
import numpy as np
import pytest

from matchserve.photo_sets.evaluation import scoring
from support import authors
from support.compare import (
    agreement,
    assert_same_features,
    brute_force_ratio_test,
    ends,
    ends_of,
    scannet_totals_of,
    stored_ends,
    within_homography,
)
from support.in_process import matchserve_here

MODEL = "superglue-outdoor"


@pytest.fixture(scope="module")
def scannet(url, data):
    """The report of `matchserve eval`, and the matches that it scored, by the names of their photos."""
    scored, score = {}, scoring._score

    def score_and_keep(pair, truth, sides, matches):
        scored[tuple(pair.names)] = matches
        return score(pair, truth, sides, matches)

    words = "eval", data / "scannet/images", "--pairs", data / "scannet/pairs.txt", "--resize", 640, 480
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scoring, "_score", score_and_keep)
        result = matchserve_here(*words, "--url", url, "--model=superglue-indoor", "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), scored


def test_eval_gives_the_figures_published_for_scannet(scannet, data):
    (report, _), published = scannet, json.loads((data / "settings.json").read_text())["scannet"]
    print({name: report[name] for name in ("auc", "precision", "matching_score", "matches")})
    for name in "precision", "matching_score":
        assert report[name] == pytest.approx(published["authors_readme"][name], abs=0.1)


def test_scannet(scannet, data):
    _, scored = scannet
    total, returned, extra, correct = scannet_totals_of(lambda *names: scored[names], data, pixels=0.5)
    print(f"ScanNet: {returned} of {total} returned, {extra} extra, {correct} correct")
    assert returned >= 0.995 * total
    assert extra <= 0.005 * total
    assert abs(correct - 1142) <= 0.005 * total


def test_graffiti_superglue(client, data):
    matches = client.match(data / "graffiti/graf1.png", data / "graffiti/graf3.png", MODEL)
    expected = stored_ends(data / "graffiti/superglue_outdoor.npz")
    returned, extra = agreement(ends(matches), expected, pixels=0.5)
    print(f"graffiti: {returned} of {len(expected)} returned, {extra} extra")
    assert returned >= 0.995 * len(expected)
    assert extra <= 0.005 * len(expected)


def test_graffiti_sift(client, data):
    matches = client.match(data / "graffiti/graf1.png", data / "graffiti/graf3.png", "sift")
    correct = within_homography(matches, data, pixels=3)
    print(f"graffiti, sift: {correct} of {len(matches)} within 3 px")
    assert correct >= 500


@pytest.mark.parametrize("size", [(16, 16), (23, 17), (317, 211), (203, 1101), (1003, 971), (4000, 41)], ids=str)
def test_superpoint_at_any_size(client, greys, size):
    """The last three are cut into tiles."""
    image = cv2.resize(greys[0], size)
    assert_same_features(client.extract(image, MODEL, resize=-1), authors.superpoint(image))


@pytest.mark.parametrize(("limit", "threshold"), [(1, 0.005), (333, 0.005), (1025, 0.2), (4096, 0.0), (4096, 0.0005)])
def test_limit_and_threshold_are_per_request(client, greys, limit, threshold):
    image = greys[0][100:388, 160:560]
    found = client.extract(image, MODEL, max_keypoints=limit, keypoint_threshold=threshold)
    assert_same_features(found, authors.superpoint(image, limit, threshold))
    assert len(found) == limit or limit > 1024
    assert (np.diff(found.scores) <= 0).all()


def test_the_full_4096_keypoints(client, greys, many_features):
    found = client.extract(cv2.resize(greys[0], (1040, 704)), MODEL, max_keypoints=4096, keypoint_threshold=0)
    assert len(found) == 4096
    assert_same_features(found, many_features[0])


@pytest.mark.parametrize("match_threshold", [0.2, 0.0, 0.9])
def test_two_images_of_different_odd_sizes(client, greys, match_threshold):
    images = cv2.resize(greys[0], (371, 251)), cv2.resize(greys[1][:, 100:500], (237, 295))
    features = [authors.superpoint(image) for image in images]
    matches0 = authors.superglue(*features, match_threshold=match_threshold)["matches0"]
    expected = ends_of(features[0].keypoints, features[1].keypoints, matches0)
    found = client.match(*images, MODEL, match_threshold=match_threshold, rotation="none")
    assert len(expected) > 50
    assert agreement(ends(found), expected, pixels=0) == (len(expected), 0)


@pytest.mark.parametrize("ratio", [0.8, 0.6])
def test_sift_is_opencv_with_a_ratio_test(client, greys, ratio):
    points, descriptors = cv2.SIFT_create(contrastThreshold=0.01).detectAndCompute(greys[0], None)
    features = [client.extract(grey, "sift") for grey in greys]
    best = int(np.argmax([point.response * point.size**2 for point in points]))
    root = np.sqrt(descriptors[best] / descriptors[best].sum())
    assert set(map(tuple, (features[0].keypoints + 0.25).tolist())) <= {point.pt for point in points}
    assert np.abs(features[0].descriptors.T[:4] - root).max(axis=1).min() < 1e-6

    matches = client.match(*greys, "sift", match_threshold=1 - ratio)
    assert len(matches) > 300
    np.testing.assert_array_equal(matches.matches0, brute_force_ratio_test(*features, ratio)["matches0"])
