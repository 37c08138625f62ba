"""Lets the requests inside an ensemble finish when the server stops.

Triton stops every model's queue at once, so a request that has passed one step is refused by the next. But it first
closes its HTTP port, and waits for the connections that are open. So the launcher holds one while the first step turns
new requests away and the later steps finish theirs. Two files in the server's scratch folder tell each of the other.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from matchserve_runtime.errors import Failure

SCRATCH_VARIABLE = "MATCHSERVE_SCRATCH"
STOPPING, BUSY = "stopping", "busy"
# Requests that are on their way as readiness drops are still taken for this long.
NOTICE_SECONDS = 1.0
# A step with a queue takes its next batch far sooner than this.
QUIET_SECONDS = 1.0


class Stopping(Failure):
    code = "stopping"

    def __str__(self) -> str:
        return "the server is stopping; send the request again, to another server or once this one is back"


class StepActivity:
    """A step's side. Without the launcher it does nothing."""

    def __init__(self) -> None:
        self._scratch = os.environ.get(SCRATCH_VARIABLE)
        self._busy = os.open(Path(self._scratch, BUSY), os.O_CREAT | os.O_RDWR, 0o600) if self._scratch else None

    def is_stopping(self) -> bool:
        return self._scratch is not None and Path(self._scratch, STOPPING).exists()

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        if self._busy is None:
            yield
            return
        fcntl.flock(self._busy, fcntl.LOCK_SH)
        try:
            yield
        finally:
            os.utime(self._busy)
            fcntl.flock(self._busy, fcntl.LOCK_UN)


def finish_ensembles(scratch: Path, seconds: float) -> None:
    """The launcher's side. It returns once no step has work, or after `seconds`."""
    deadline = time.monotonic() + seconds
    time.sleep(min(NOTICE_SECONDS, seconds))
    # The file is missing if no such step has ever run, and the folder if the server has already ended.
    with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as opened:
        (scratch / STOPPING).touch()
        busy = opened.enter_context((scratch / BUSY).open())
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(busy, fcntl.LOCK_EX | fcntl.LOCK_NB)
                idle_seconds = time.time() - os.fstat(busy.fileno()).st_mtime
                fcntl.flock(busy, fcntl.LOCK_UN)
                if idle_seconds > QUIET_SECONDS:
                    return
            time.sleep(0.05)
