"""What the staging kernels' launchers share."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from importlib.resources import files
from typing import Any, Protocol

from matchserve_plugins.kernels import BLOCK_THREADS, Kernel

# The most jobs in one launch. Their table is an argument of the kernel, and so costs no copy of its own.
MOST_JOBS = 16


class Launcher(Protocol):
    def launch(self, kernel: Kernel, grid: Sequence[int], *arguments: Any) -> None: ...

    def clear(self, address: int, size: int) -> None: ...


@functools.cache
def kernel(file: str, name: str, **definitions: int) -> Kernel:
    source = "\n".join(files(__package__).joinpath(part).read_text("utf-8") for part in ("common.cu", file))
    definitions |= {"THREADS": BLOCK_THREADS, "MOST_JOBS": MOST_JOBS}
    return Kernel(source, tuple(f"{key}={value}" for key, value in definitions.items()), name)


def table(layout: struct.Struct, jobs: Sequence[Sequence[float]]) -> Any:
    """The rows after the last job are zeros."""
    packed = ctypes.create_string_buffer(MOST_JOBS * layout.size)
    for row, job in enumerate(jobs):
        layout.pack_into(packed, row * layout.size, *job)
    return packed


def blocks(count: int, each: int) -> int:
    return -(-count // each)
