"""Photos or features to matches, on any device.

    file -> decode, turn, shrink -> canvas -> extract -> slot -> pad -> match
                                               features --^

Jobs are queued in batches, and nothing is read back until a batch's one wait. A bad job fails alone.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np

from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.devices import Mark, Pending, Result
from matchserve_runtime.extraction import GROUP_PHOTOS, Extraction, Task, Work
from matchserve_runtime.features import Features
from matchserve_runtime.imaging.photos import Photo, open_photo
from matchserve_runtime.model import Model
from matchserve_runtime.padding import require_finite
from matchserve_runtime.plan import runs_within
from matchserve_runtime.settings import Settings
from matchserve_runtime.slots import Lease, Slot, Slots, cache_bytes
from matchserve_runtime.timers import MATCH, Timers

BATCH_JOBS = 8
# A small file can hold a very large image.
BATCH_HOST_BYTES = 256 << 20
# While the device works on two, the host queues a third.
BATCHES_IN_FLIGHT = 3
MATCHER_RESULTS = "lengths", "keypoints", "scores", "matches", "matching_scores"

Side = Photo | Features | Slot


class Matched(NamedTuple):
    """One side of a matched pair. The keypoints are in the pixels of its view."""

    keypoints: Array
    scores: Array
    matches: Array
    matching_scores: Array


class _Job(NamedTuple):
    sides: list[Task | Features | Slot]
    settings: Settings

    @property
    def tasks(self) -> list[Task]:
        return [side for side in self.sides if isinstance(side, Task)]


# From the slots of each job that has them all, to a function that gives its result after the wait.
_Ending = Callable[[Sequence[tuple[list[Slot], Settings]], Work], list[Callable[[], Any]]]


@dataclass
class _Batch:
    jobs: list[_Job]
    ending: _Ending
    work: Work
    readers: dict[int, Callable[[], Any]]
    done: Mark


class Pipeline:
    """Runs a model's networks on photos or features. Only one thread may use it at a time."""

    def __init__(self, model: Model) -> None:
        self.model, self.timers = model, Timers()
        self._device = model.device
        self._slots = Slots(model.device.allocate, cache_bytes(on_cpu=model.on_cpu))
        self._extraction = Extraction(model, self.timers)
        self._pair_shapes = model.pair_shapes
        self._in_flight: deque[Pending[list[Any]]] = deque()

    def warm_up(self) -> None:
        """A GPU compiles the staging kernels at their first use, which a request would otherwise wait a second for."""
        model, settings = self.model, self.model.manifest.defaults
        if not model.on_cpu and "extractor" in model.networks:
            noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
            photo = open_photo(cv2.imencode(".jpg", noise)[1].tobytes(), settings, "noise")
            self.extract([(photo, settings)] * 2 * GROUP_PHOTOS).result()
        self.timers.reset()

    def close(self) -> None:
        """Ends the threads that decode. The memory goes with the last reference to the pipeline."""
        self._extraction.close()

    def lease(self) -> Lease:
        """For finding features in the cache and keeping them there, on the compute lane. Close it after the results."""
        return Lease(self._slots)

    def extract(self, jobs: Sequence[tuple[Photo, Settings]]) -> Pending[list[Features | Exception]]:
        """The features of each photo, in the pixels of its view."""
        return self._submit([self._job([photo], settings) for photo, settings in jobs], self._download)

    def match(self, jobs: Sequence[tuple[Side, Side, Settings]]) -> Pending[list[tuple[Matched, Matched] | Exception]]:
        return self._submit([self._job(job[:2], job[2]) for job in jobs], self._match)

    def _job(self, sides: Sequence[Side], settings: Settings) -> _Job:
        return _Job([self._extraction.task(x, settings) if isinstance(x, Photo) else x for x in sides], settings)

    def _submit(self, jobs: list[_Job], ending: _Ending) -> Pending[list[Any]]:
        def host_bytes(job: _Job) -> int:
            return sum(map(self._extraction.host_bytes, job.tasks))

        batches = []
        for batch in runs_within(jobs, BATCH_JOBS, BATCH_HOST_BYTES, host_bytes):
            while len(self._in_flight) >= BATCHES_IN_FLIGHT:
                self._in_flight[0].result()
            batches.append(self._enqueue(batch, ending))
        return Pending(lambda: [result for batch in batches for result in batch.result()])

    def _enqueue(self, jobs: list[_Job], ending: _Ending) -> Pending[list[Any]]:
        work = Work(self.lease())
        try:
            self._extraction.enqueue([task for job in jobs for task in job.tasks], work)
            whole = {index: job for index, job in enumerate(jobs) if not _fault_of(job)}
            readers = ending(self._slotted(list(whole.values()), work), work)
        except Exception as error:
            for lane in *self._device.feeders, self._device.compute:
                lane.wait()
            work.lease.close()
            results = [error] if len(jobs) == 1 else [self._alone(job, ending, []) for job in jobs]
            return Pending(lambda: results)
        batch = _Batch(jobs, ending, work, dict(zip(whole, readers, strict=True)), self._device.compute.mark())

        def finish() -> list[Any]:
            self._in_flight.remove(pending)
            return self._finish(batch)

        self._in_flight.append(pending := Pending(finish))
        return pending

    def _slotted(self, jobs: Sequence[_Job], work: Work) -> list[tuple[list[Slot], Settings]]:
        feeder = self._device.feeders[0]

        def slot_of(side: Task | Features | Slot) -> Slot:
            if isinstance(side, Features):
                return work.lease.upload(side, feeder)
            slot = side.outcome if isinstance(side, Task) else side
            assert isinstance(slot, Slot)
            return work.lease.hold(slot)

        slotted = [(list(map(slot_of, job.sides)), job.settings) for job in jobs]
        if any(isinstance(side, Features) for job in jobs for side in job.sides):
            self._device.compute.after(feeder.mark())
        return slotted

    def _download(self, jobs: Sequence[tuple[list[Slot], Settings]], work: Work) -> list[Callable[[], Any]]:
        return [slot.download(self._device.compute).result for (slot,), _ in jobs]

    def _match(self, jobs: Sequence[tuple[list[Slot], Settings]], work: Work) -> list[Callable[[], Any]]:
        network, compute = self.model.networks["matcher"], self._device.compute
        readers: dict[int, Callable[[], Any]] = {}
        with work.timing(MATCH, compute):
            for lengths, chosen in self._pair_shapes.plan([max(map(self._most_keypoints, x)) for x, _ in jobs]):
                at = self._device.tensors(network, lengths)
                pairs = [(jobs[index][0][0], jobs[index][0][1], jobs[index][1].match_threshold) for index in chosen]
                self.model.staging.gather(pairs, at)
                self._device.run(network, lengths, at)
                pending = compute.download({name: at[name] for name in MATCHER_RESULTS})
                readers |= {index: partial(_row_of, pending, row) for row, index in enumerate(chosen)}
        return [readers[index] for index in range(len(jobs))]

    def _most_keypoints(self, slot: Slot) -> int:
        """A CPU can read the count for nothing, and its work grows with the padding."""
        if not self._pair_shapes.exact:
            return slot.capacity
        return int(self._device.compute.download({"count": slot.tensors["count"]}).result()["count"][0])

    def _finish(self, batch: _Batch) -> list[Any]:
        batch.done.wait()
        for stage, start, end in batch.work.timed:
            self.timers.seconds[stage] += end.seconds_since(start)
        results = [self._result(batch, index, job) for index, job in enumerate(batch.jobs)]
        batch.work.lease.close()
        if not self._in_flight:
            self.model.staging.trim()
        return results

    def _result(self, batch: _Batch, index: int, job: _Job) -> Any:
        result: Any = _fault_of(job)
        try:
            result = result or batch.readers[index]()
        except Exception as error:
            result = error
        if undecoded := [task for task in job.tasks if not self._extraction.was_decoded(task)]:
            return self._alone(job, batch.ending, undecoded)
        self.timers.photos.update(task.decoder for task in job.tasks)
        return result

    def _alone(self, job: _Job, ending: _Ending, for_the_host: Sequence[Task]) -> Any:
        """Runs the job again in a batch of its own, with the host decoding the files of `for_the_host`."""
        sides = [x.again(on_host=x in for_the_host) if isinstance(x, Task) else x for x in job.sides]
        return self._enqueue([_Job(sides, job.settings)], ending).result()[0]


def succeeded(result: Result | Exception) -> Result:
    """Returns a job's result, or raises its error."""
    if isinstance(result, Exception):
        raise result
    return result


def _fault_of(job: _Job) -> Exception | None:
    return next((task.outcome for task in job.tasks if isinstance(task.outcome, Exception)), None)


def _row_of(pending: Pending[Tensors], row: int) -> tuple[Matched, Matched]:
    lengths, *arrays = pending.result().values()
    first, second = (Matched(*(array[row, side, : lengths[row, side]] for array in arrays)) for side in (0, 1))
    require_finite(first.matching_scores)
    return first, second
