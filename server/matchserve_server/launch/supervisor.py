"""Runs tritonserver for a parent process, and clears up after it however either of them ends.

    python supervisor.py SCRATCH_FOLDER COMMAND...

The end of standard input is the order to stop, so the parent's death gives it too, even by kill -9. If a number was
written first, Triton gets so many seconds to finish. Its shared memory must be named after the scratch folder.
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

# This is what requests in flight get by default.
DRAIN_SECONDS = 20
POLL_SECONDS = 0.1
PR_SET_CHILD_SUBREAPER = 36


def forgo_preemption() -> None:
    """Keeps the threads of this process, and of those that it starts, from taking a busy core when they are woken.

    With a limit on a queue, Triton wakes a model's batcher just before the instance counts as free. If the batcher
    takes the instance's core, it finds it busy, and sleeps for half a second or until the next request.
    """
    # An operator's own policy stands, and a sandbox may know no other.
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def supervise(scratch: Path, command: list[str]) -> int:
    # A service manager signals every process at once. The parent hears it too, and gives the order.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    # Python backend stubs that outlive Triton become our children, so that they can be waited for.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    forgo_preemption()
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    try:
        while server.poll() is None and not select.select([sys.stdin], [], [], POLL_SECONDS)[0]:
            # Triton makes them readable by all. Our models close their own, but a user's may be served beside them.
            for region in _regions(scratch):
                with contextlib.suppress(FileNotFoundError):
                    region.chmod(0o600)
        if server.returncode is None and (seconds := sys.stdin.read()):
            server.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(float(seconds))
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        status = server.wait()
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        for region in _regions(scratch):
            region.unlink(missing_ok=True)
        shutil.rmtree(scratch, ignore_errors=True)
    return status if status >= 0 else 128 - status


def _regions(scratch: Path) -> Iterator[Path]:
    for path in Path("/dev/shm").glob(f"{scratch.name}*"):
        # Any account can put a file or a link of such a name there.
        with contextlib.suppress(FileNotFoundError):
            if path.lstat().st_uid == os.geteuid():
                yield path


if __name__ == "__main__":
    sys.exit(supervise(Path(sys.argv[1]), sys.argv[2:]))
