"""The one thread that runs a model, in batches of whatever its callers have queued.

The GPU's context and the processor's modes are set in this thread alone, and Ctrl-C never lands in it. Callers touch
only a SimpleQueue and plain locks, which an interrupt cannot leave half changed as it can a Future's condition.
"""

import contextlib
import gc
import queue
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from matchserve import errors
from matchserve.transport.forking import GATE
from matchserve.transport.retries import LONGEST_SECONDS, Deadline
from matchserve_runtime import errors as runtime_errors
from matchserve_runtime.devices import Pending
from matchserve_runtime.pipeline import BATCHES_IN_FLIGHT

# A caller wakes this often, to notice that the worker has gone, and on Windows to notice Ctrl-C.
WAKING_SECONDS = 0.2
# The garbage collector may run in a thread that the worker is waiting for, so the wait for its end has a limit.
STOPPING_SECONDS = 60


class Runner(Protocol):
    """An open model. Only the worker's thread uses it."""

    on_gpu: bool
    largest_batch: int

    def submit(self, requests: Sequence[Any]) -> Pending[list[Any]]:
        """A result or an exception for each request."""

    def close(self) -> None: ...


class _Job:
    def __init__(self, request: Any) -> None:
        self.request, self.is_abandoned = request, False
        self.outcome: Any = None
        self.unfinished = threading.Lock()
        self.unfinished.acquire()

    def finish(self, outcome: Any) -> None:
        self.request, self.outcome = None, as_client_error(outcome) if isinstance(outcome, Exception) else outcome
        self.unfinished.release()


class _Inbox:
    """All that the thread shares with its `Worker`, which can therefore be collected while the thread runs."""

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self.is_closed = False

    def take(self, most: int, *, wait: bool) -> list[_Job]:
        taken: list[_Job] = []
        with contextlib.suppress(queue.Empty):
            while len(taken) < most and (job := self.jobs.get(wait and not taken)):
                taken += [] if job.is_abandoned else [job]
        return taken


class Worker:
    """`opening` runs in the new thread. It gives the runner, and the `facts` about it that any thread may read."""

    def __init__(self, opening: Callable[[], tuple[Runner, Any]]) -> None:
        self._inbox, first = _Inbox(), _Job(opening)
        self._thread = threading.Thread(target=_live, args=(first, self._inbox), name="matchserve-model", daemon=True)
        # This runs at exit too, so that Python does not end under a network that is running.
        self.close = weakref.finalize(self, _stop, self._inbox, self._thread)
        try:
            self._thread.start()
            self.facts = self._outcome(first, Deadline(LONGEST_SECONDS))
            if isinstance(self.facts, Exception):
                raise self.facts
        except BaseException:
            self.close()
            raise

    def require_open(self) -> None:
        if self._inbox.is_closed or not self._thread.is_alive():
            raise errors.MatchserveError("this matcher is closed; load the model again")

    def run(self, requests: Sequence[Any], deadline: Deadline) -> list[Any]:
        """The result of each request, or its error. After a timeout or Ctrl-C, those that have not begun never run."""
        self.require_open()
        jobs = list(map(_Job, requests))
        try:
            for job in jobs:
                self._inbox.jobs.put(job)
            return [self._outcome(job, deadline) for job in jobs]
        finally:
            for job in jobs:
                job.is_abandoned = True

    def _outcome(self, job: _Job, deadline: Deadline) -> Any:
        while not job.unfinished.acquire(timeout=min(remaining := deadline.remaining, WAKING_SECONDS)):
            if job.unfinished.locked():
                self.require_open()
                if remaining <= WAKING_SECONDS:
                    raise errors.DeadlineExceeded(
                        f"the model did not answer within {deadline.seconds:g} s; give a longer timeout, "
                        "or ask for a smaller resize or fewer keypoints"
                    )
        return job.outcome


def _stop(inbox: _Inbox, thread: threading.Thread) -> None:
    inbox.is_closed = True
    inbox.jobs.put(None)
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join(STOPPING_SECONDS)


def _live(first: _Job, inbox: _Inbox) -> None:
    try:
        with GATE:
            runner, facts = first.request()
    except Exception as error:
        first.finish(error)
        return
    first.finish(facts)
    # A GPU has further batches queued, which keep it busy while this thread waits for the GIL or for a core.
    running: deque[tuple[list[_Job], Pending[list[Any]]]] = deque()
    while running or not inbox.is_closed:
        _step(runner, running, [] if inbox.is_closed else inbox.take(runner.largest_batch, wait=not running))
    runner.close()
    if runner.on_gpu:
        # The GPU's memory goes with the last reference to it, and some of those are in cycles.
        del runner
        gc.collect()


def _step(runner: Runner, running: deque[tuple[list[_Job], Pending[list[Any]]]], jobs: list[_Job]) -> None:
    # A fork waits for the step, so that the child inherits no lock that a library holds.
    with GATE:
        if jobs:
            try:
                running.append((jobs, runner.submit([job.request for job in jobs])))
            except Exception as error:
                for job in jobs:
                    job.finish(error)
        if running and not (jobs and runner.on_gpu and len(running) < BATCHES_IN_FLIGHT):
            jobs, pending = running.popleft()
            try:
                outcomes = pending.result()
            except Exception as error:
                outcomes = [error] * len(jobs)
            for job, outcome in zip(jobs, outcomes, strict=True):
                job.finish(outcome)


def as_client_error(error: Exception) -> errors.MatchserveError:
    """A new error with no traceback, since one that the caller keeps would keep the model's memory too."""
    if isinstance(error, runtime_errors.BadImage):
        return errors.BadImage(error.image, error.problem)
    if isinstance(error, runtime_errors.BadInput):
        return errors.InputError(str(error))
    if isinstance(error, errors.MatchserveError):
        return type(error)(*error.args)
    if isinstance(error, runtime_errors.Failure):
        return errors.MatchserveError(str(error))
    return errors.MatchserveError(f"internal error; please report it:\n{''.join(traceback.format_exception(error))}")
