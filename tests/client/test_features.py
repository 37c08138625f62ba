"""`Features` in the forms and counts that people have them."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from matchserve import Features, InputError


@pytest.fixture(scope="module")
def pair(client, small):
    return [client.extract(image, "sift", max_keypoints=200) for image in small]


def as_lightglue(features):
    arrays = {
        "keypoints": features.keypoints,
        "keypoint_scores": features.scores,
        "descriptors": features.descriptors.T,
        "image_size": features.image_size,
    }
    return {name: torch.tensor(array, dtype=torch.float32, requires_grad=True)[None] for name, array in arrays.items()}


# With 128, the descriptors are square.
@pytest.mark.parametrize("count", [0, 1, 100, 128])
def test_other_libraries_forms(pair, count):
    own = pair[0][:count]
    batched = as_lightglue(own)
    keypoints, scores, rows, size = (tensor[0] for tensor in batched.values())
    forms = [
        Features(batched),
        Features(*batched.values()),
        Features({"keypoints": keypoints, "scores": scores, "descriptors": rows}, image_size=size),
        Features({"keypoints": [keypoints], "scores": (scores,), "descriptors": [rows.T], "image_size": size}),
        Features(batched | {"image_size": None, "image": torch.zeros(1, 3, 216, 320)}),
        Features(SimpleNamespace(keypoints=keypoints, descriptors=rows, detection_scores=scores), image_size=size),
    ]
    for found in forms:
        assert (found.image_size, found.has_scores) == ((320, 216), True)
        for name in "keypoints", "scores", "descriptors":
            np.testing.assert_array_equal(getattr(found, name), getattr(own, name), strict=True)
    with pytest.raises(InputError, match="have no image_size"):
        Features({"keypoints": keypoints, "descriptors": rows})


def test_indexing_keeps_all_but_the_other_keypoints(pair):
    features = pair[0]
    left = features.keypoints[:, 0] < 160
    for chosen in left, torch.tensor(left)[None], np.flatnonzero(left).tolist():
        np.testing.assert_array_equal(features[chosen].descriptors, features.descriptors[:, left])
    assert (features[left].view, len(features[[]])) == (features.view, 0)
    assert repr(features[:7]) == "<Features: 7 keypoints with 128-wide descriptors in 320x216, by sift>"
    for bad in left[1:], 3, [200]:
        with pytest.raises(InputError, match="cannot choose from 200 keypoints"):
            features[bad]


def test_only_a_matcher_that_reads_scores_needs_them(client, pair, small):
    def bare(features):
        return Features(features.keypoints, descriptors=features.descriptors, image_size=features.image_size)

    assert not pickle.loads(pickle.dumps(bare(pair[0])[:5])).has_scores
    expected = client.match_features(*pair, "sift").matches0
    np.testing.assert_array_equal(client.match_features(*map(bare, pair), "sift").matches0, expected)
    learned = client.extract(small[0][:64, :64], "superglue-outdoor")
    with pytest.raises(InputError, match="features1 has no scores, and superglue-outdoor reads them"):
        client.match_features(learned, bare(learned), "superglue-outdoor")


def test_match_takes_features_on_either_side(client, pair, small):
    expected = client.match(*small, "sift", max_keypoints=200)
    assert len(expected) > 50
    for sides in (pair[0], small[1]), (small[0], as_lightglue(pair[1])), pair:
        np.testing.assert_array_equal(client.match(*sides, "sift", max_keypoints=200).points1, expected.points1)
    with pytest.raises(InputError, match=r"^image1 is not an image"):
        client.match(pair[0], b"junk", "sift")
    with pytest.raises(InputError, match="mask0 is for an image"):
        client.match(*pair, "sift", mask0=small[0])


def test_past_the_limit_the_best_are_matched_under_their_own_indices(client):
    random = np.random.default_rng(0)
    descriptors = random.random((128, 12_000), np.float32)
    scores = random.permutation(12_000)
    many = Features(
        random.random((12_000, 2)) * 99, scores, descriptors / np.linalg.norm(descriptors, axis=0), (99, 99)
    )
    picked = random.choice(12_000, 60, replace=False)
    is_kept = scores[picked] >= 12_000 - 8192
    assert 0 < is_kept.sum() < 60
    with pytest.warns(UserWarning, match="matching the 8192 with the best scores"):
        forwards = client.match_features(many[picked], many, "sift")
    with pytest.warns(UserWarning, match="8192"):
        (backwards,) = client.match_many([(many, many[picked])], "sift")
    for partners, others in (forwards.matches0, forwards.matches1), (backwards.matches1, backwards.matches0):
        np.testing.assert_array_equal(partners, np.where(is_kept, picked, -1))
        assert len(others) == 12_000
        np.testing.assert_array_equal(others[picked], np.where(is_kept, np.arange(60), -1))
    np.testing.assert_array_equal(backwards.points0, backwards.points1)
    assert backwards.confidence.min() > 0.9
