"""What of the comparison with other libraries can run without a GPU."""

import sys
import time

import numpy as np
import pytest
import torch

import ratios
from matchserve_bench import workloads
from part import Part
from parts import served_load
from parts.pytorch_peer import FusedSuperGlue
from results import Measure, Result
from support import authors
from support.compare import best
from turns import PartProcess


def test_the_pytorch_peer_is_the_authors_network(small, weights):
    sides = [best(authors.superpoint(grey), 128) for grey in small]
    inputs = {
        f"{name}{index}": torch.tensor(getattr(side, name))[None]
        for index, side in enumerate(sides)
        for name in ("keypoints", "scores", "descriptors")
    }
    found = FusedSuperGlue(weights, sides[0].image_size, "cpu", torch.float32)(inputs)
    expected = authors.superglue(*sides)
    assert (expected["matches0"] >= 0).sum() > 50
    for name, array in expected.items():
        np.testing.assert_allclose(found[name][0], array, atol=1e-3)


def test_mixed_counts_are_whole_requests(client, small):
    features = [client.extract(grey, "sift", max_keypoints=200) for grey in small]
    tensors = {
        f"{name}{index}": getattr(side, name)
        for index, side in enumerate(features)
        for name in ("keypoints", "scores", "descriptors")
    }
    mixed = served_load.with_mixed_counts(workloads.Workload("features", "sift_features", tensors, {}, None, 1))
    for side in 0, 1:
        counts = [len(request[f"scores{side}"]) for request in (mixed.tensors, *mixed.further)]
        assert (min(counts), max(counts), len(set(counts))) == (100, 200, served_load.MIXED_REQUESTS)
        for request, count in zip((mixed.tensors, *mixed.further), counts, strict=True):
            assert np.array_equal(request[f"keypoints{side}"], features[side].keypoints[:count])
            assert np.array_equal(request[f"descriptors{side}"], features[side].descriptors[:, :count])


def test_a_peer_counts_at_its_fastest_correct_precision():
    results = [
        Result(ratios.IN_PROCESS, Measure.ON_DEVICE, median_ms=1, agreement=(100, 99, 1)),
        Result("B", Measure.ON_DEVICE, "fp32", median_ms=4, agreement=(100, 100, 0)),
        Result("B", Measure.ON_DEVICE, "TF32", median_ms=2.5, agreement=(100, 94, 6)),
        Result("B", Measure.ON_DEVICE, "loses some", median_ms=2, agreement=(100, 93, 0)),
        Result("B", Measure.ON_DEVICE, "adds some", median_ms=2, agreement=(100, 100, 7)),
    ]
    _, row = ratios.table(results)
    assert row.endswith("| B, 2.50 ms (TF32; 94.0% of 100, 6.0% extra) | 2.5 |")


@pytest.mark.parametrize(("seconds", "reason"), [(60, "No module named 'parts.absent'"), (0, "took too long")])
def test_a_part_that_fails_says_why(seconds, reason, capsys):
    job = dict.fromkeys(Part.__annotations__.keys() - {"channel"}) | {"who": "B", "module": "absent"}
    process = PartProcess(sys.executable, job)
    assert not process.get_ready(time.monotonic() + seconds)
    assert process.failed
    assert reason in capsys.readouterr().out.partition("\n")[0]
