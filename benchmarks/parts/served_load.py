"""Ours under load from perf_analyzer, through the code of `matchserve bench`."""

import contextlib
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cases import MAIN
from matchserve import Client, Matches
from matchserve_bench import workloads
from matchserve_bench.perf_analyzer import find_perf_analyzer
from matchserve_bench.trial import Row, Trial
from matchserve_bench.workloads import Workload
from part import Part
from results import Measure

# A p99 needs more requests than a rate does.
SECONDS, POISSON_SECONDS = 3, 6
# A run is stopped once it has overrun by four times this.
GPU_REQUEST_TIMEOUT, CPU_REQUEST_TIMEOUT = 2.25, 60
# Each of perf_analyzer's threads steps through the requests by the number of threads, so this is a prime.
MIXED_REQUESTS, FEWEST_KEYPOINTS = 13, 100
SHARE_OF_PEAK = 0.7


class PoissonTrial(Trial):
    """Requests arrive at random, `rate` a second, whether or not the earlier ones have been answered."""

    def load_options(self) -> list[str]:
        return [f"--request-rate-range={self.rate:.3f}", "--request-distribution=poisson", "--async"]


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


class Load:
    def __init__(self, part: Part, url: str) -> None:
        self._part, self._url = part, url
        self._executable = find_perf_analyzer(part.perf_analyzer)
        with Client(url) as client:
            self._images, self._features = (
                make(client, part.model, MAIN.photos(part.folder), MAIN.settings)
                for make in (workloads.of_images, workloads.of_features)
            )

    def measure(self) -> None:
        """The accuracy beside a rate is that of the same request, sent alone: perf_analyzer drops the answers."""
        concurrencies = self._part.concurrencies
        if peak := self._best(Measure.IMAGE_LOAD, self._images, False, concurrencies):
            with self._part.attempt(Measure.ARRIVALS):
                self._run(PoissonTrial, Measure.ARRIVALS, self._images, False, 1, SHARE_OF_PEAK * peak.throughput)
        # Only through shared memory: else perf_analyzer spends longer on its copies of the inputs than on sending them.
        peak = self._best(Measure.FEATURE_LOAD, self._features, True, concurrencies)
        best = [peak.concurrency if peak else concurrencies[0]]
        self._best(Measure.MIXED_LOAD, with_mixed_counts(self._features), True, best)

    def _best(self, measure: Measure, workload: Workload, shared: bool, concurrencies: list[int]) -> Row | None:
        rows = []
        for concurrency in concurrencies:
            with self._part.attempt(measure):
                rows.append(self._run(Trial, measure, workload, shared, concurrency, 1 / workload.seconds))
        return max(rows, key=lambda row: row.throughput, default=None)

    def _run(
        self, kind: type[Trial], measure: Measure, workload: Workload, shared: bool, concurrency: int, rate: float
    ) -> Row:
        timeout = GPU_REQUEST_TIMEOUT if self._part.on_gpu else CPU_REQUEST_TIMEOUT
        seconds = SECONDS if kind is Trial else POISSON_SECONDS
        with contextlib.ExitStack() as stack:
            file = workload.write_input_file(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            run = kind(self._executable, self._url, workload, file, shared, concurrency, seconds, rate)
            row = run.measure(timeout)
        load = f"{concurrency} in flight" if kind is Trial else f"Poisson, {row.requests} requests"
        self._part.report(
            measure,
            None if workload.further else ends(workload.matches),
            detail=f"{load}, {'shared memory' if shared else 'gRPC'}",
            pairs_per_s=row.throughput,
            median_ms=row.p50_ms,
            p99_ms=row.p99_ms,
        )
        return row
