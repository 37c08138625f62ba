"""Padding and batching change no match."""

from functools import cache, partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from matchserve import Features
from matchserve_builder.plans.networks import BUCKETS
from matchserve_runtime import padding
from matchserve_runtime.features import Features as ServerFeatures
from matchserve_runtime.plan import CPU_BATCH_KEYPOINTS
from support import authors
from support.compare import best, brute_force_ratio_test
from support.running import all_at_once, batches_above_one

# A CPU pads a pair only to its longer side. The GPU tests take SuperGlue to the edges of every bucket.
COUNTS = [(0, 0), (0, 40), (40, 0), (1, 1), (1, 40), (40, 1), (2, 2), (2, 300), (256, 256), (255, 205), (207, 257)]
COUNTS += [(512, 462), (463, 513), (600, 1025), (2048, 600)]
# The ratio test costs next to nothing. Each edge is the longer side in turn.
EDGES = [count for bucket in BUCKETS for count in (bucket - 1, bucket, bucket + 1) if count <= 4096]
AT_EDGES = [(count, min(count - 50, 600))[:: (-1) ** index] for index, count in enumerate(EDGES)]
CASES = {"superglue-outdoor": COUNTS, "sift": sorted({*COUNTS, *AT_EDGES, (1024, 1024)})}


@pytest.fixture(scope="module")
def cases(client, greys, many_features):
    """Gives a model's pair of features of those counts, and what the unpadded oracle makes of it."""
    sift = [client.extract(grey, "sift", resize=1400, max_keypoints=4096) for grey in greys]
    assert [len(side) for side in (*sift, *many_features)] == [4096] * 4

    @cache
    def case(model, counts):
        features, oracle = (sift, brute_force_ratio_test) if model == "sift" else (many_features, authors.superglue)
        return (pair := tuple(map(best, features, counts))), oracle(*pair)

    return case


def assert_as_expected(found, expected):
    for name, value in expected.items():
        np.testing.assert_allclose(getattr(found, name), value, rtol=0, atol=1e-3, equal_nan=False, err_msg=name)
        assert getattr(found, name).shape == value.shape


@pytest.mark.parametrize(("model", "counts"), [(model, x) for model in CASES for x in CASES[model]], ids=str)
def test_alone(client, model, cases, counts):
    pair, expected = cases(model, counts)
    found = client.match_features(*pair, model)
    assert_as_expected(found, expected)
    assert len(found) > 30 or min(counts) <= 2


@pytest.mark.parametrize("model", CASES)
def test_batched_with_other_counts(public_client, url, model, cases):
    """On a CPU, a long pair runs alone even within Triton's batch. One such pair shows that for the slow model."""
    batched = [cases(model, x) for x in CASES[model] if model == "sift" or max(x) <= CPU_BATCH_KEYPOINTS + 1]
    before = batches_above_one(url, f"{model}_matcher")
    results = all_at_once([partial(public_client.match_features, *pair, model) for pair, _ in batched])
    for found, (_, expected) in zip(results, batched, strict=True):
        assert_as_expected(found, expected)
    assert batches_above_one(url, f"{model}_matcher") > before


@pytest.mark.parametrize("route", ["client", "public_client"])
def test_each_request_of_a_batch_keeps_its_own_threshold(request, route, many_features):
    client = request.getfixturevalue(route)
    pair = [best(side, 200) for side in many_features]
    thresholds = [0.0, 0.2, 0.5, 0.9, 0.99] * 2
    call = partial(client.match_features, *pair, "superglue-outdoor")
    results = all_at_once([partial(call, match_threshold=threshold) for threshold in thresholds])
    assert len({len(found) for found in results}) >= 4
    for found, threshold in zip(results, thresholds, strict=True):
        np.testing.assert_array_equal(found.matches0 >= 0, found.matching_scores0 > threshold)


def test_image_requests_share_batches_and_keep_their_settings(client, url, small):
    calls = [
        partial(client.match, *small, "superglue-outdoor", max_keypoints=limit, resize=resize, rotation="none")
        for limit, resize in [(50, -1), (120, 250), (300, (301, 199)), (7, -1), (120, -1), (256, 200)]
    ]
    before = batches_above_one(url, "superglue-outdoor~direct")
    for together, call in zip(all_at_once(calls), calls, strict=True):
        np.testing.assert_array_equal(together.matches0, call().matches0)
    assert batches_above_one(url, "superglue-outdoor~direct") > before


def test_many_copies_of_one_keypoint_do_not_overflow_sinkhorn(client, many_features):
    """Hundreds of rows that want one column are the worst case for scale factors kept outside the log domain."""
    one = best(many_features[0], 1)
    copies = Features(one.keypoints.repeat(500, 0), one.scores.repeat(500), one.descriptors.repeat(500, 1), (1040, 704))
    found = client.match_features(copies, one, "superglue-outdoor")
    expected = authors.superglue(copies, one)
    np.testing.assert_allclose(found.matching_scores1, expected["matching_scores1"], rtol=1e-2, equal_nan=False)


@given(st.integers(0, 8192), st.integers(0, 8192), st.integers(0, 2**32 - 1))
def test_unpad_undoes_pad(count0, count1, seed):
    random = np.random.default_rng(seed)
    sides = [
        ServerFeatures(*(random.random(shape, np.float32) + 1 for shape in ((n, 2), n, (3, n))), (5, 4))
        for n in (count0, count1)
    ]
    pair = padding.Pair(*sides, 0.2)
    size = padding.bucket_for(pair.longest, BUCKETS)
    padded = padding.pad(pair, size)
    assert pair.longest <= size < max(2 * pair.longest, BUCKETS[0] + 1)
    assert np.count_nonzero(padded["descriptors"]) == 3 * (count0 + count1)
    back = padding.unpad({"matches": padded["keypoints"], "matching_scores": padded["scores"]}, padded["counts"][0])
    for index, side in enumerate(sides):
        np.testing.assert_array_equal(back[f"matches{index}"][0], side.keypoints)
        np.testing.assert_array_equal(back[f"matching_scores{index}"][0], side.scores)
