"""Attention yields many numbers under 1e-38. They change no result, and an x86 CPU is very slow with them."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

# glibc's fenv_t on x86-64 ends with the SSE control word.
_Environment = ctypes.c_uint32 * 8
FLUSH_TO_ZERO, DENORMALS_ARE_ZERO = 1 << 15, 1 << 6
_libm = ctypes.CDLL("libm.so.6") if (platform.machine(), platform.libc_ver()[0]) == ("x86_64", "glibc") else None


@contextlib.contextmanager
def flushed() -> Iterator[None]:
    """In this thread alone. With another C library or processor, nothing changes."""
    if _libm is None:
        yield
        return
    before = _Environment()
    _libm.fegetenv(before)
    _libm.fesetenv(_Environment(*before[:-1], before[-1] | FLUSH_TO_ZERO | DENORMALS_ARE_ZERO))
    try:
        yield
    finally:
        _libm.fesetenv(before)
