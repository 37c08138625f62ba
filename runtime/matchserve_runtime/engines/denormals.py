"""Attention yields many numbers under 1e-38. They change no result, and a CPU is very slow with them."""

import contextlib
import ctypes
from collections.abc import Iterator

# glibc's fenv_t on x86-64 ends with the SSE control word. Elsewhere it is shorter, and nothing changes.
_Environment = ctypes.c_uint32 * 8
FLUSH_TO_ZERO, DENORMALS_ARE_ZERO = 1 << 15, 1 << 6
_libm = ctypes.CDLL("libm.so.6")


@contextlib.contextmanager
def flushed() -> Iterator[None]:
    """In this thread alone."""
    before = _Environment()
    _libm.fegetenv(before)
    _libm.fesetenv(_Environment(*before[:-1], before[-1] | FLUSH_TO_ZERO | DENORMALS_ARE_ZERO))
    try:
        yield
    finally:
        _libm.fesetenv(before)
