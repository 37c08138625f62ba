"""Holds Triton's queue to the memory that there is, and gives back this process's own once it is idle.

Triton counts the requests in a queue, whatever their size. So when those that wait have taken half of the memory that
was free, a model answers large ones with "busy", which empties the queue as fast as they can be copied.
"""

import ctypes
import threading
import time
from collections.abc import Sequence

import psutil

from matchserve_runtime.errors import Failure
from matchserve_runtime.memory import free_bytes
from matchserve_server.steps.base import Request

SECONDS_BETWEEN_LOOKS = 0.1
# A full queue of smaller requests stays under this second figure, below which nothing is refused.
LARGE_REQUEST_BYTES, HARMLESS_QUEUE_BYTES = 1 << 20, 256 << 20
# Then one batch runs, in case it is not this model's queue that holds the memory.
LONGEST_REFUSAL_SECONDS = 2
IDLE_SECONDS = 5


class Busy(Failure):
    code = "busy"


class MemoryGuard:
    def __init__(self, triton: psutil.Process) -> None:
        self._triton = triton
        self._at_rest = self._held()
        self._next_look, self._refusing_since, self._batches = 0.0, 0.0, 0
        self._is_running = False
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._tidy_when_idle, name="memory", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopped.set()
        self._thread.join()

    def refusal(self, requests: Sequence[Request]) -> Busy | None:
        """What to answer a whole batch with, if it must not run. Call `finished` after either."""
        self._is_running = True
        if (now := time.monotonic()) < self._next_look:
            return None
        if self._is_short_of_memory(requests):
            self._refusing_since = self._refusing_since or now
            if now - self._refusing_since < LONGEST_REFUSAL_SECONDS:
                return Busy("the requests that wait have taken half of the server's free memory; send this one again")
        self._next_look, self._refusing_since = now + SECONDS_BETWEEN_LOOKS, 0
        return None

    def finished(self) -> None:
        self._is_running, self._batches = False, self._batches + 1

    def _is_short_of_memory(self, requests: Sequence[Request]) -> bool:
        if (own := sum(request.nbytes for request in requests)) < LARGE_REQUEST_BYTES * len(requests):
            return False
        held = self._held()
        self._at_rest = min(self._at_rest, held)
        # Triton may hold two copies of the batch itself, and running that is what frees them.
        waiting = held - self._at_rest - 2 * own
        return waiting > HARMLESS_QUEUE_BYTES and waiting > free_bytes(process=self._triton)

    def _held(self) -> int:
        memory = self._triton.memory_info()
        return int(memory.rss - memory.shared)

    def _tidy_when_idle(self) -> None:
        seen = tidied = self._batches
        while not self._stopped.wait(IDLE_SECONDS):
            if seen == self._batches and not self._is_running:
                self._at_rest = self._held()
                if tidied != seen:
                    tidied = seen
                    ctypes.CDLL(None).malloc_trim(0)
            seen = self._batches
