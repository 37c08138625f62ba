"""A step's tally and timers as Triton's custom metrics.

Each update is a round trip to Triton's process, so a thread makes them, and only for what has changed. Triton's own
histograms take one observation to an update. Ours are therefore counters, named as a histogram's series are.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import triton_python_backend_utils as backend

from matchserve_server.steps.base import Step
from matchserve_server.steps.tally import Histogram

SECONDS_BETWEEN = 0.5
# Histograms are over a hundred series, and each update interrupts the model, so a busy one sends them less often.
BUSY_SECONDS_BETWEEN_HISTOGRAMS = 5
BUILD = "build_info"
MEANINGS = {
    BUILD: "Always 1, with the build that a process serves in its labels",
    "requests_total": "Requests by how they ended",
    "cache_entries_total": "Entries of keys that the feature cache had, lacked or was sent",
    "stage_seconds_total": "Time spent in each stage of the pipeline",
    "photos_total": "Photos by what decoded them",
    "batch_seconds": "The time that a batch spent in each stage",
    "keypoints": "The keypoints found in a photo",
    "matches": "The matches of a pair",
}


class _Series(NamedTuple):
    name: str
    suffix: str = ""
    labels: tuple[tuple[str, str], ...] = ()


class Metrics:
    def __init__(self, step: Step[Any], labels: Mapping[str, str]) -> None:
        # Processes with the same labels would share a counter, which Triton frees when the first is unloaded.
        self._step, self._labels = step, {**labels, "process": str(os.getpid())}
        self._families: dict[str, Any] = {}
        self._metrics: dict[_Series, Any] = {}
        self._published: dict[_Series, float] = {}
        self._stopped = threading.Event()
        # The series are there before the first request, so that Prometheus sees them rise from 0.
        self._publish(self._counters())
        self._thread = threading.Thread(target=self._keep_publishing, name="metrics", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopped.set()
        self._thread.join()
        # Triton wants each metric deleted before its family.
        self._metrics.clear()
        self._families.clear()

    def _keep_publishing(self) -> None:
        batches, due = 0, 0.0
        while not self._stopped.wait(SECONDS_BETWEEN):
            self._publish(self._counters())
            before, batches = batches, self._step.tally.batches
            if batches == before or time.monotonic() >= due:
                self._publish(self._histograms())
                due = time.monotonic() + BUSY_SECONDS_BETWEEN_HISTOGRAMS

    def _publish(self, totals: Iterable[tuple[_Series, float]]) -> None:
        with contextlib.suppress(backend.TritonModelException):
            for series, total in list(totals):
                if series not in self._metrics:
                    self._metrics[series], self._published[series] = self._new_metric(series), 0
                if total > self._published[series]:
                    self._metrics[series].increment(total - self._published[series])
                    self._published[series] = total

    def _counters(self) -> Iterator[tuple[_Series, float]]:
        tally, timers = self._step.tally, self._step.timers
        yield _Series(BUILD, labels=tuple(self._step.identity.items())), 1
        counters: list[tuple[str, str, Mapping[str, float]]] = [
            ("requests_total", "outcome", tally.outcomes),
            ("cache_entries_total", "result", tally.cache_entries),
            ("stage_seconds_total", "stage", timers.seconds if timers else {}),
            ("photos_total", "decoder", timers.photos if timers else {}),
        ]
        # These are copied, since requests add to them meanwhile.
        for name, label, totals in counters:
            yield from ((_Series(name, labels=((label, value),)), total) for value, total in dict(totals).items())

    def _histograms(self) -> Iterator[tuple[_Series, float]]:
        tally = self._step.tally
        yield from _histogram_series("keypoints", tally.keypoints)
        yield from _histogram_series("matches", tally.matches)
        # The count of whole batches goes last, so that a scrape which has it has all the rest.
        for stage, histogram in reversed(dict(tally.batch_seconds).items()):
            yield from _histogram_series("batch_seconds", histogram, ("stage", stage))

    def _new_metric(self, series: _Series) -> Any:
        name = f"matchserve_{series.name}{series.suffix}"
        if name not in self._families:
            kind = backend.MetricFamily.GAUGE if series.name == BUILD else backend.MetricFamily.COUNTER
            self._families[name] = backend.MetricFamily(name=name, description=MEANINGS[series.name], kind=kind)
        return self._families[name].Metric(labels=self._labels | dict(series.labels))


def _histogram_series(name: str, histogram: Histogram, *labels: tuple[str, str]) -> Iterator[tuple[_Series, float]]:
    buckets = histogram.cumulative()
    if count := buckets["+Inf"]:
        # From the top, so that a scrape between two updates never finds a bucket above the next.
        for bound in reversed(buckets):
            yield _Series(name, "_bucket", (*labels, ("le", bound))), buckets[bound]
        yield _Series(name, "_sum", labels), histogram.sum
        yield _Series(name, "_count", labels), count
