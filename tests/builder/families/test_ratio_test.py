"""The ratio test's graph beside OpenCV's matcher, where counts and partners fall on the edges of strips and blocks."""

import numpy as np
import pytest

from matchserve_builder.graphs.ratio_test import ratio_test_graph
from matchserve_runtime.engines.onnx_runtime import Session
from matchserve_runtime.features import Features
from support.compare import brute_force_ratio_test

WIDTH = 16


@pytest.fixture(scope="module")
def session():
    return Session(ratio_test_graph(WIDTH).SerializeToString())


def described(descriptors):
    count = descriptors.shape[1]
    return Features(np.zeros((count, 2)), np.zeros(count), descriptors.astype(np.float32), (1, 1))


def noisy_copies(counts, random):
    """Of any length and sign, each side in its own order."""
    shared = random.normal(size=(WIDTH, max(counts))) * random.uniform(0.5, 2, max(counts))
    sides = [shared[:, random.permutation(max(counts))[:count]] for count in counts]
    return [described(side + random.normal(0, 0.4, side.shape)) for side in sides]


def matched(session, pairs, bucket):
    descriptors = np.full((len(pairs), 2, WIDTH, bucket), np.nan, np.float32)
    for padded, pair in zip(descriptors, pairs, strict=True):
        for target, side in zip(padded, pair, strict=True):
            target[:, : len(side)] = side.descriptors
    inputs = {
        "keypoints": np.zeros((len(pairs), 2, bucket, 2), np.float32),
        "scores": np.zeros((len(pairs), 2, bucket), np.float32),
        "descriptors": descriptors,
        "image_sizes": np.ones((len(pairs), 2, 2), np.float32),
        "counts": np.array([[len(side) for side in pair] for pair in pairs], np.int32),
        "match_threshold": np.full((len(pairs), 1), 0.2, np.float32),
    }
    return session.run(inputs)["matches"]


@pytest.mark.parametrize("bucket", [2, 33, 255, 256, 257, 1025])
def test_a_padded_batch_has_opencvs_matches(session, bucket):
    random = np.random.default_rng(bucket)
    counts = [(bucket, bucket), (1, bucket), (bucket, 1), (0, bucket), *random.integers(1, bucket + 1, (3, 2))]
    pairs = [noisy_copies(pair, random) for pair in counts]
    found = matched(session, pairs, bucket)
    assert (found[0] >= 0).mean() > 0.4
    for sides, pair in zip(found, pairs, strict=True):
        for matches, expected in zip(sides, brute_force_ratio_test(*pair).values(), strict=True):
            assert matches.tolist() == [*expected, *[-1] * (bucket - len(expected))]


@pytest.mark.parametrize("twin", [6, 40, 599], ids=["in one block", "in one strip", "in another strip"])
def test_of_equal_descriptors_only_the_first_is_matched(session, twin):
    descriptors = np.random.default_rng(0).integers(0, 9, (WIDTH, 600))
    doubled = descriptors.copy()
    doubled[:, twin] = doubled[:, 5]
    forwards, backwards = matched(
        session, [(described(a), described(b)) for a, b in [(doubled, descriptors), (descriptors, doubled)]], 600
    )
    assert forwards[0, [5, twin]].tolist() == [5, -1]
    assert backwards[0, 5] == -1
