"""Under a long mixed load, every request gets its own answer or its own error, and memory stays flat."""

import os
from pathlib import Path

import numpy as np
import pytest

from matchserve_builder.build import build
from support.soak import soak
from support.soak_cases import Cases
from support.soak_clients import Tally, connect, judge, send

MODEL = "superglue-outdoor"


def test_a_short_soak(repository):
    counts = soak(repository, "sift", 640, variety=8, cache_mb=1, seconds=300)
    assert 0 < counts["sent again"] < counts["cached"]


def test_the_soak_tells_rounding_from_another_requests_answer(url):
    with connect(url) as client:
        cases = list(Cases(client, "sift").good(3, with_large=False))
        for case in cases:
            case.alone = send(client, case, case.in_full or case.tensors)
    for case in cases:
        tally = Tally()
        for other in cases:
            rounded = {
                name: array.astype(np.float16) if "scores" in name or name == "descriptors" else array
                for name, array in other.alone.items()
            }
            judge(case, rounded, tally)
            assert tally.counts["close"] + tally.counts["identical"] <= 1
        assert tally.faults.total() == len(cases) - 1


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.timeout(1200)
def test_a_long_soak_on_the_gpu(request, tmp_path):
    """The GPU's memory is read for the whole card. The manual lists its variables."""
    import pynvml

    pynvml.nvmlInit()
    cards = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    built = os.environ.get("MATCHSERVE_SOAK_REPOSITORY")
    if not built:
        assert build(MODEL, tmp_path, weights=request.getfixturevalue("weights")).gpu
    soak(
        Path(built or tmp_path),
        MODEL,
        int(os.environ.get("MATCHSERVE_SOAK_REQUESTS", "100000")),
        variety=48,
        cache_mb=16,
        seconds=float(os.environ.get("MATCHSERVE_SOAK_SECONDS", "240")),
        with_large=True,
        gpu_bytes=lambda: sum(pynvml.nvmlDeviceGetMemoryInfo(card).used for card in cards),
    )
