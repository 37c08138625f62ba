"""Ours under load from perf_analyzer, through the code of `matchserve bench`."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cases import MAIN
from matchserve import Client, Matches
from matchserve_bench.perf_analyzer import find_perf_analyzer
from matchserve_bench.trial import Trial
from matchserve_bench.workloads import Workload, of_features, of_images
from part import Part
from results import Measure

# A p99 needs more requests than a rate does.
SECONDS, POISSON_SECONDS = 3, 6
# A run is stopped once it has overrun by four times this.
GPU_REQUEST_TIMEOUT, CPU_REQUEST_TIMEOUT = 2.25, 60
# Each of perf_analyzer's threads steps through the requests by the number of threads, so this is a prime.
MIXED_REQUESTS, FEWEST_KEYPOINTS = 13, 100
SHARE_OF_PEAK = 0.7


def ends(matches: Matches) -> Any:
    return np.hstack([matches.points0, matches.points1])


def with_mixed_counts(features: Workload) -> Workload:
    """Each side's counts are spread evenly, and are paired at random."""
    spread = np.linspace(FEWEST_KEYPOINTS, len(features.tensors["scores0"]), MIXED_REQUESTS, dtype=int)
    requests = []
    for counts in np.random.default_rng(0).permuted([spread, spread], axis=1).T:
        tensors = dict(features.tensors)
        for side, count in enumerate(counts):
            for name, axis in ("keypoints", 0), ("scores", 0), ("descriptors", 1):
                tensors[f"{name}{side}"] = tensors[f"{name}{side}"].take(range(count), axis)
        requests.append(tensors)
    return replace(features, tensors=requests[0], further=requests[1:])


def measure_load(part: Part, url: str) -> None:
    """The accuracy beside a rate is that of the same request, sent alone: perf_analyzer drops the answers."""
    analyzer = find_perf_analyzer(part.perf_analyzer)
    with Client(url) as client:
        images, features = (
            x(client, part.model, MAIN.photos(part.folder), MAIN.settings) for x in (of_images, of_features)
        )

    def run(measure: Measure, workload: Workload, concurrency: int, rate: float | None = None) -> float:
        # Without shared memory, perf_analyzer spends longer on its copies of features than on sending them.
        shared = workload is not images
        seconds = POISSON_SECONDS if rate else SECONDS
        with part.attempt(measure), tempfile.TemporaryDirectory() as folder:
            file = workload.write_input_file(Path(folder))
            trial = Trial(analyzer, url, workload, file, shared, None if rate else concurrency, seconds, rate)
            row = trial.measure(GPU_REQUEST_TIMEOUT if part.on_gpu else CPU_REQUEST_TIMEOUT)
            figures = {"pairs_per_s": row.throughput, "median_ms": row.p50_ms, "p99_ms": row.p99_ms}
            detail = f"Poisson, {row.requests} requests" if rate else f"{concurrency} in flight"
            part.report(
                measure,
                None if workload.further or workload.matches is None else ends(workload.matches),
                detail=detail,
                **figures,
            )
            return row.throughput
        return 0

    if peak := max(run(Measure.IMAGE_LOAD, images, concurrency) for concurrency in part.concurrencies):
        run(Measure.ARRIVALS, images, 1, SHARE_OF_PEAK * peak)
    best = max(part.concurrencies, key=lambda concurrency: run(Measure.FEATURE_LOAD, features, concurrency))
    run(Measure.MIXED_LOAD, with_mixed_counts(features), best)
