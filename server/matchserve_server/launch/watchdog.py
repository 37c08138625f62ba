"""Notices a model's process that has died or been paused. Triton does not, and goes on calling itself ready."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator

import psutil

LOOK_SECONDS = 1.0
# A process that Triton ends itself is a zombie for a moment, and for longer when its model has failed to load.
GRACE_SECONDS, LOADING_GRACE_SECONDS = 1.5, 5.0
# A failure this soon after a pause is put down to it.
AFTER_PAUSE_SECONDS = 30
# The name of a Python model's process starts with this.
STUB = "triton_python"
PAUSED = (
    "after a pause (SIGSTOP, `docker pause` or a suspended machine). Triton gives up on a model's process that is "
    "silent for a second, and its late answer then breaks the server; pause a server only while it is idle"
)


class Watchdog:
    """Watches Triton and its models' processes from a thread, and calls `end_server` if one of them is lost."""

    def __init__(self, supervisor: int, end_server: Callable[[], None]) -> None:
        self.is_loading = True
        # What was lost, as the rest of a sentence about tritonserver.
        self.loss: str | None = None
        self._supervisor, self._end_server = supervisor, end_server
        self._paused_at = -math.inf
        self._looked_at = time.time()
        self._closed = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def was_paused(self) -> bool:
        self._note_own_pause()
        return time.monotonic() - self._paused_at < AFTER_PAUSE_SECONDS

    def close(self) -> None:
        self._closed.set()

    def _note_own_pause(self) -> None:
        """A frozen container or a sleeping machine stops this process too, and only the wall clock shows it."""
        if time.time() - self._looked_at > 3 * LOOK_SECONDS:
            self._paused_at = time.monotonic()

    def _watch(self) -> None:
        since: dict[int, float] = {}
        while not self._closed.wait(LOOK_SECONDS):
            self._note_own_pause()
            self._looked_at, now, stalled = time.time(), time.monotonic(), self._stalled()
            since = {pid: since.get(pid, now) for pid in stalled}
            for pid, loss in stalled.items():
                if now - since[pid] > (LOADING_GRACE_SECONDS if self.is_loading else GRACE_SECONDS):
                    self.loss = loss
                    self._end_server()
                    return

    def _stalled(self) -> dict[int, str]:
        stalled = {}
        with contextlib.suppress(psutil.NoSuchProcess):
            # The supervisor's later children are orphans that it has adopted.
            oldest = sorted(psutil.Process(self._supervisor).children(), key=psutil.Process.create_time)[:1]
            for child in _down_to_stubs(oldest):
                if (status := child.status()) == psutil.STATUS_ZOMBIE:
                    stalled[child.pid] = "lost a model's process"
                elif status == psutil.STATUS_STOPPED:
                    self._paused_at = time.monotonic()
                    if child.ppid() == self._supervisor:
                        # Triton itself is paused, so it answers no probe, and may well be continued.
                        return {}
                    stalled[child.pid] = "was ended, as a model's process did not go on"
        return stalled


def _down_to_stubs(processes: list[psutil.Process]) -> Iterator[psutil.Process]:
    """What a model starts is its own affair, and may well be paused or never be waited for."""
    for process in processes:
        yield process
        if not process.name().startswith(STUB):
            yield from _down_to_stubs(process.children())
