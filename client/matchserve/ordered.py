"""Runs a stream of jobs side by side, in batches where they allow it, and gives their results in order."""

import contextlib
import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Generic, TypeVar

# `in_order` keeps this much work under way. More would only bring timeouts, and a backlog after Ctrl-C.
IN_ORDER_SECONDS = 2.0
# One quick answer may be luck, so the backlog grows by at most this factor on it.
MOST_GROWTH = 4
# With this many, the server has a full batch waiting while the client deals with an answer.
BATCHES_AT_ONCE = 8
NEW_BYTES_AT_ONCE = 128 * 10**6
# A live source must not keep its jobs waiting for a batch to fill.
FILLING_SECONDS = 0.02
# A caller who stops early may then close the source, so a read that is under way gets this long to end.
LAST_READ_SECONDS = 1.0

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(slots=True)
class Job(Generic[Item]):
    """`work` is its cost in any unit, `new_bytes` go with it, and its batch may hold `largest_batch` jobs."""

    item: Item
    work: int = 1
    new_bytes: int = 0
    largest_batch: int = 1


@dataclass
class _Batch(Generic[Item]):
    items: list[Item] = field(default_factory=list)
    work: int = 0
    # This is its share of `at_once`: 1 for each job, or more for a slow or a large one.
    weight: float = 0.0
    filling_seconds: float = 0.0


class Window(Generic[Item, Result]):
    """`call` gives a result for each item of a batch. It reads ahead `at_once` jobs, or `backlog_seconds` of work."""

    def __init__(self, call: Callable[[list[Item]], Sequence[Result]], at_once: int, backlog_seconds: float) -> None:
        self._call, self._at_once, self._backlog_seconds = call, at_once, backlog_seconds
        # This is the work that gets done in `backlog_seconds`. Until that has been measured, two jobs go at once.
        self._backlog_work = 1.0
        self._pool = ThreadPoolExecutor(at_once, thread_name_prefix="matchserve")
        self._running: deque[tuple[_Batch[Item], Future[Sequence[Result]]]] = deque()
        self._running_weight = 0.0
        self._filling = _Batch[Item]()

    def run(self, jobs: Iterable[Job[Item]]) -> Generator[tuple[Item, Result], None, None]:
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
                while self._running and (self._is_full or (not self._filling.items and self._running[0][1].done())):
                    yield from self._oldest()
            self._submit()
            while self._running:
                yield from self._oldest()
            if failure:
                raise failure
        finally:
            self._pool.shutdown(wait=False, cancel_futures=True)

    @property
    def _is_full(self) -> bool:
        return self._running_weight + self._filling.weight >= self._at_once

    def _add(self, job: Job[Item], waited_seconds: float) -> None:
        if len(self._filling.items) >= job.largest_batch:
            self._submit()
        batch, share = self._filling, max(job.work / self._backlog_work, job.new_bytes / NEW_BYTES_AT_ONCE)
        batch.items.append(job.item)
        batch.work += job.work
        batch.weight += max(1, min(share, 0.5) * self._at_once)
        batch.filling_seconds += waited_seconds
        if (
            len(batch.items) >= job.largest_batch
            or batch.weight >= self._at_once / BATCHES_AT_ONCE
            or batch.filling_seconds > FILLING_SECONDS
        ):
            self._submit()

    def _submit(self) -> None:
        batch, self._filling = self._filling, _Batch()
        if batch.items:
            queued = batch.work + sum(other.work for other, future in self._running if not future.done())
            self._running.append((batch, self._pool.submit(self._timed, batch.items, queued)))
            self._running_weight += batch.weight

    def _timed(self, items: list[Item], queued_work: int) -> Sequence[Result]:
        start = time.perf_counter()
        results = self._call(items)
        # A refusal says nothing of how long the work takes.
        if not any(isinstance(result, Exception) for result in results):
            in_time = queued_work * self._backlog_seconds / max(time.perf_counter() - start, 1e-6)
            self._backlog_work = min(in_time, max(self._backlog_work, MOST_GROWTH * queued_work))
        return results

    def _oldest(self) -> Iterator[tuple[Item, Result]]:
        batch, future = self._running.popleft()
        self._running_weight = sum(other.weight for other, _ in self._running)
        return zip(batch.items, future.result(), strict=True)


class LiveWindow(Window[Item, Result]):
    """It reads the jobs in a thread of its own, so that no result waits for a source that is waiting itself."""

    def __init__(self, call: Callable[[list[Item]], Sequence[Result]], at_once: int, backlog_seconds: float) -> None:
        super().__init__(call, at_once, backlog_seconds)
        # It guards the batches, and is told when they change or either side ends.
        self._changed = threading.Condition()
        self._has_ended, self._failure = False, list[BaseException]()

    def run(self, jobs: Iterable[Job[Item]]) -> Generator[tuple[Item, Result], None, None]:
        reader = threading.Thread(
            target=contextvars.copy_context().run, args=(self._read, jobs), name="matchserve-pairs", daemon=True
        )
        reader.start()
        try:
            while future := self._next_future():
                wait([future])
                with self._changed:
                    outcomes = self._oldest()
                    self._changed.notify_all()
                yield from outcomes
            if self._failure:
                raise self._failure.pop()
        finally:
            self._end()
            self._pool.shutdown(wait=False, cancel_futures=True)
            # The garbage collector may close this generator from any thread.
            if reader is not threading.current_thread():
                reader.join(LAST_READ_SECONDS)

    def _next_future(self) -> Future[Sequence[Result]] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._running or self._filling.items or self._has_ended)
            # A batch fills only while there is another to wait for.
            if self._has_ended or not self._running:
                self._submit()
            return self._running[0][1] if self._running else None

    def _read(self, jobs: Iterable[Job[Item]]) -> None:
        try:
            start = time.monotonic()
            for job in jobs:
                with self._changed:
                    if not self._has_ended:
                        self._add(job, time.monotonic() - start)
                        self._changed.notify_all()
                    self._changed.wait_for(lambda: self._has_ended or not self._is_full)
                    if self._has_ended:
                        break
                start = time.monotonic()
        except BaseException as error:
            # The jobs that came before it still get their results.
            self._failure.append(error)
        finally:
            self._end()

    def _end(self) -> None:
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()


@contextlib.contextmanager
def behind(most_waiting: int) -> Iterator[Callable[[Callable[[], object]], None]]:
    """Gives a function that has one thread make calls in their order. After one fails, it and the block's end raise."""
    waiting = deque[Future[None]]()

    def run(call: Callable[[], object], before: Future[None] | None) -> None:
        if before:
            before.result()
        call()

    def later(call: Callable[[], object]) -> None:
        if len(waiting) >= most_waiting:
            waiting.popleft().result()
        waiting.append(thread.submit(run, call, waiting[-1] if waiting else None))

    with ThreadPoolExecutor(1, "matchserve-writer") as thread:
        yield later
        for future in waiting:
            future.result()


def in_order(call: Callable[[Item], Result], items: Iterable[Item], at_once: int) -> Generator[Result, None, None]:
    """Like `map`, reading at most `at_once` items ahead, and fewer while calls are slow."""
    window = Window[Item, Result](lambda batch: [call(batch[0])], at_once, IN_ORDER_SECONDS)
    with contextlib.closing(window.run(map(Job, items))) as outcomes:
        yield from (result for _, result in outcomes)
