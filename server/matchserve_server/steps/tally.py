"""What a step has done since it was loaded. Requests only add to these numbers, and `metrics` publishes them."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

from matchserve_runtime.arrays import Tensors

OK = "ok"
# All but the first are the codes of errors.
OUTCOMES = OK, "bad_input", "bad_image", "not_cached", "busy", "stopping", "failed"
# An entry of `keys` named features that the cache had, or that it lacked, or it brought its own.
HIT, MISS, SENT = "hit", "miss", "sent"
QUEUE, TRANSPORT, WHOLE = "queue", "transport", "whole"

COUNT_BOUNDS = 0, 16, 64, 128, 256, 512, 1024, 2048, 4096, 8192
SECONDS_BOUNDS = 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts, self.sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.sum += value

    def cumulative(self) -> dict[str, int]:
        """How many values were at most each bound, as Prometheus wants it."""
        bounds = [*(f"{bound:g}" for bound in self._bounds), "+Inf"]
        return dict(zip(bounds, accumulate(self._counts.copy()), strict=True))


class Tally:
    def __init__(self) -> None:
        # A series that began at 1 would hide the first failure from `increase()`.
        self.outcomes = Counter(dict.fromkeys(OUTCOMES, 0))
        self.cache_entries: Counter[str] = Counter()
        self.keypoints, self.matches = Histogram(COUNT_BOUNDS), Histogram(COUNT_BOUNDS)
        self.batch_seconds: dict[str, Histogram] = {}
        self.batches = 0
        self._stage_totals: dict[str, float] = {}

    def add_results(self, outputs: Tensors) -> None:
        """Takes the outputs of one request, with their batch axis."""
        for name in "scores", "scores0", "scores1":
            if name in outputs:
                self.keypoints.observe(outputs[name].shape[1])
        # Features without keypoints are how a client asks which build it is talking to.
        if "matches0" in outputs and ("scores0" in outputs or outputs["matches0"].size or outputs["matches1"].size):
            for row in outputs["matches0"]:
                self.matches.observe(int(np.count_nonzero(row >= 0)))

    def add_batch(self, seconds: float, stage_totals: Mapping[str, float]) -> None:
        """`stage_totals` are the timers' seconds since the start."""
        self.batches += 1
        self._observe(WHOLE, seconds)
        for stage, total in stage_totals.items():
            # Each request waits for itself, so the sum of a batch's waits says nothing.
            if stage != QUEUE and (spent := total - self._stage_totals.get(stage, 0)):
                self._stage_totals[stage] = total
                self._observe(stage, spent)

    def _observe(self, stage: str, seconds: float) -> None:
        if stage not in self.batch_seconds:
            self.batch_seconds[stage] = Histogram(SECONDS_BOUNDS)
        self.batch_seconds[stage].observe(seconds)
