"""Groups a stream of pairs into requests, runs them side by side, and gives their results in order."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

# The work that the server is given ahead. More would only bring timeouts, and a backlog after Ctrl-C.
BACKLOG_SECONDS = 1.0
# One quick answer may be luck, so the backlog grows by at most this factor on it.
MOST_GROWTH = 4
# Enough that the server has a full batch waiting while the client deals with an answer.
BATCHES_AT_ONCE = 8
NEW_BYTES_AT_ONCE = 128 * 10**6
# A live source must not keep its pairs waiting for a batch to fill.
FILLING_SECONDS = 0.02


class Sized(Protocol):
    # What it costs the server, in any unit.
    work: int
    # What must be sent with it.
    new_bytes: int
    # The most jobs that its request may hold.
    largest_batch: int


Job = TypeVar("Job", bound=Sized)
Result = TypeVar("Result")


@dataclass
class _Batch(Generic[Job]):
    jobs: list[Job] = field(default_factory=list)
    work: int = 0
    # The share of `at_once` that it takes: 1 for each job, or more for a slow or a large one.
    weight: float = 0.0
    filling_seconds: float = 0.0


class Batches(Generic[Job, Result]):
    """`call` gives a result or an exception for each job. At most `at_once` jobs are read ahead."""

    def __init__(self, call: Callable[[list[Job]], Sequence[Result | Exception]], at_once: int, timeout: float) -> None:
        self._call, self._at_once = call, at_once
        self._backlog_seconds = min(BACKLOG_SECONDS, timeout / 4)
        # What the server gets through in that time. Until it has answered, two jobs go at once.
        self._backlog_work = 1.0
        self._pool = ThreadPoolExecutor(at_once, thread_name_prefix="matchserve")
        self._running: deque[tuple[_Batch[Job], Future[Sequence[Result | Exception]]]] = deque()
        self._running_weight = 0.0
        self._filling = _Batch[Job]()

    def run(self, jobs: Iterable[Job]) -> Generator[tuple[Job, Result | Exception], None, None]:
        remaining, failure = iter(jobs), None
        try:
            while True:
                start = time.monotonic()
                try:
                    job = next(remaining)
                except StopIteration:
                    break
                except Exception as error:
                    # The jobs that came before it still get their results.
                    failure = error
                    break
                self._add(job, time.monotonic() - start)
                while self._running and (
                    self._running_weight + self._filling.weight >= self._at_once
                    or (not self._filling.jobs and self._running[0][1].done())
                ):
                    yield from self._oldest()
            self._submit()
            while self._running:
                yield from self._oldest()
            if failure:
                raise failure
        finally:
            self._pool.shutdown(wait=False, cancel_futures=True)

    def _add(self, job: Job, waited_seconds: float) -> None:
        if len(self._filling.jobs) >= job.largest_batch:
            self._submit()
        batch, share = self._filling, max(job.work / self._backlog_work, job.new_bytes / NEW_BYTES_AT_ONCE)
        batch.jobs.append(job)
        batch.work += job.work
        batch.weight += max(1, min(share, 0.5) * self._at_once)
        batch.filling_seconds += waited_seconds
        if (
            len(batch.jobs) >= job.largest_batch
            or batch.weight >= self._at_once / BATCHES_AT_ONCE
            or batch.filling_seconds > FILLING_SECONDS
        ):
            self._submit()

    def _submit(self) -> None:
        batch, self._filling = self._filling, _Batch()
        if batch.jobs:
            queued = batch.work + sum(other.work for other, future in self._running if not future.done())
            self._running.append((batch, self._pool.submit(self._timed, batch.jobs, queued)))
            self._running_weight += batch.weight

    def _timed(self, jobs: list[Job], queued_work: int) -> Sequence[Result | Exception]:
        start = time.perf_counter()
        results = self._call(jobs)
        # A refusal says nothing of how long matching takes.
        if not any(isinstance(result, Exception) for result in results):
            in_time = queued_work * self._backlog_seconds / (time.perf_counter() - start)
            self._backlog_work = min(in_time, max(self._backlog_work, MOST_GROWTH * queued_work))
        return results

    def _oldest(self) -> Iterator[tuple[Job, Result | Exception]]:
        batch, future = self._running.popleft()
        self._running_weight = sum(other.weight for other, _ in self._running)
        return zip(batch.jobs, future.result(), strict=True)
