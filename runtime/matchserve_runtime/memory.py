"""How many cores and how much memory this process may use. Large but legal requests are held to that memory."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

from matchserve_runtime.errors import BadInput

# For control groups of version 2 and 1: the folder, the limit, the usage, and the part of it that can be dropped.
CONTROL_GROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def usable_cores() -> int:
    """Only some systems let a process be confined to a few."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_bytes(root: Path = Path("/"), process: psutil.Process | None = None) -> int:
    """psutil alone would give the host's, even where a container or `ulimit` allows far less.

    `process` is another of the same container, whose `ulimit` counts in place of this one's.
    """
    free = [int(psutil.virtual_memory().available)]
    if sys.platform != "linux":
        return free[0]
    used = (process := process or psutil.Process()).memory_info()
    for kind, taken in (psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data):
        if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
            free.append(limit - taken)
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text(errors="replace").splitlines():
            _, controller, group = line.split(":", 2)
            if controller in CONTROL_GROUPS:
                mount, *names = CONTROL_GROUPS[controller]
                own = Path(group.lstrip("/"))
                free += [room for folder in (own, *own.parents) for room in _room(root / mount / folder, *names)]
    return min(free)


def _room(group: Path, limit: str, usage: str, cache: str) -> Iterator[int]:
    """Nothing for a group that has no limit, or that a container cannot see."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        yield int((group / limit).read_text()) - int((group / usage).read_text()) + int(statistics[cache])


class MemoryBudget:
    """Threads work side by side within half of the free memory, and otherwise take turns."""

    def __init__(self) -> None:
        self._reserved = 0
        self._released = threading.Condition()

    @contextlib.contextmanager
    def reserving(self, needed: int) -> Iterator[None]:
        with self._released:
            self._released.wait_for(lambda: not self._reserved or self._reserved + needed <= free_bytes() / 2)
            if needed > free_bytes():
                raise BadInput(
                    f"needs up to {needed / 1e9:.1f} GB, more than the server has free; "
                    "shrink it, or give the server more memory"
                )
            self._reserved += needed
        try:
            yield
        finally:
            with self._released:
                self._reserved -= needed
                self._released.notify_all()
