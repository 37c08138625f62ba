"""A step's timers as Triton's custom metrics."""

import contextlib
import os
import threading
from typing import Any

import triton_python_backend_utils as backend

from matchserve_runtime.timers import Timers

STAGE_SECONDS, PHOTOS = "matchserve_stage_seconds_total", "matchserve_photos_total"
# Each update is a round trip to Triton's process, so requests do not make them.
SECONDS_BETWEEN = 0.5


class Metrics:
    def __init__(self, model: str, timers: Timers) -> None:
        self._model, self._timers = model, timers
        self._families = {
            label: backend.MetricFamily(name=name, description=meaning, kind=backend.MetricFamily.COUNTER)
            for label, name, meaning in (
                ("stage", STAGE_SECONDS, "Time spent in each stage of the pipeline"),
                ("decoder", PHOTOS, "Photos by what decoded them"),
            )
        }
        self._metrics: dict[tuple[str, str], Any] = {}
        self._published: dict[tuple[str, str], float] = {}
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._publish, name="metrics", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopped.set()
        self._thread.join()
        # Triton wants each metric deleted before its family.
        self._metrics.clear()
        self._families.clear()

    def _publish(self) -> None:
        while not self._stopped.wait(SECONDS_BETWEEN):
            totals: dict[str, dict[str, Any]]
            totals = {"stage": dict(self._timers.seconds), "decoder": dict(self._timers.photos)}
            with contextlib.suppress(backend.TritonModelException):
                for label, by_value in totals.items():
                    for value, total in by_value.items():
                        self._raise_to(total, label, value)

    def _raise_to(self, total: float, label: str, value: str) -> None:
        key = label, value
        if key not in self._metrics:
            # Processes with the same labels would share a counter, which Triton frees when the first is unloaded.
            labels = {"model": self._model, "process": str(os.getpid()), label: value}
            self._metrics[key] = self._families[label].Metric(labels=labels)
        if total > (before := self._published.get(key, 0)):
            self._metrics[key].increment(total - before)
            self._published[key] = total
