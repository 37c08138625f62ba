"""The little of CUDA's driver API that running a plan takes: memory, streams, events and recorded graphs.

cuda.core offers these too, but needs Python 3.11.
"""

import ctypes
import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver

from matchserve_plugins.kernels import checked
from matchserve_runtime.errors import Failure

_checked = functools.partial(checked, error=Failure)


def _release_with(owner: object, release: Callable[[Any], object], handle: Any) -> None:
    # At exit the driver frees everything, and may already be gone.
    weakref.finalize(owner, release, handle).atexit = False


def _free_with(owner: object, free: Callable[[int], object], address: int) -> None:
    """The garbage collector may do this in any thread, whose own context must stay as it is."""
    context = _checked(driver.cuCtxGetCurrent())

    def release(address: int) -> None:
        if not int(driver.cuCtxPushCurrent(context)[0]):
            free(address)
            driver.cuCtxPopCurrent()

    _release_with(owner, release, address)


def use_device(index: int) -> None:
    """Make the device's primary context, which TensorRT also uses, this thread's."""
    _checked(driver.cuInit(0))
    context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index))))
    _checked(driver.cuCtxSetCurrent(context))


def shrink_stacks() -> None:
    """A stack is set aside for every thread that the GPU can hold. The driver enlarges them if a kernel needs more."""
    _checked(driver.cuCtxSetLimit(driver.CUlimit.CU_LIMIT_STACK_SIZE, 16))


class DeviceMemory:
    def __init__(self, size: int) -> None:
        self.size = size
        self.address = int(_checked(driver.cuMemAlloc(max(size, 1))))
        _free_with(self, driver.cuMemFree, self.address)


class PinnedMemory:
    def __init__(self, size: int) -> None:
        self.size = size
        self.address = int(_checked(driver.cuMemHostAlloc(max(size, 1), 0)))
        self.bytes = np.ctypeslib.as_array((ctypes.c_uint8 * max(size, 1)).from_address(self.address))
        _free_with(self, driver.cuMemFreeHost, self.address)


class Recording:
    """A CUDA graph, ready to replay."""

    def __init__(self, graph: Any) -> None:
        self.handle = _checked(driver.cuGraphInstantiate(graph, 0))
        _release_with(self, driver.cuGraphExecDestroy, self.handle)


class Event:
    def __init__(self) -> None:
        self.handle = _checked(driver.cuEventCreate(0))
        _release_with(self, driver.cuEventDestroy, self.handle)

    def wait(self) -> None:
        _checked(driver.cuEventSynchronize(self.handle))

    def seconds_since(self, earlier: Any) -> float:
        return float(_checked(driver.cuEventElapsedTime(earlier.handle, self.handle))) / 1000


class Stream:
    def __init__(self, *, urgent: bool = False) -> None:
        """An `urgent` stream's kernels get the first processors that come free."""
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        self._stream = _checked(driver.cuStreamCreateWithPriority(flags, -1 if urgent else 0))
        self.handle = int(self._stream)
        _release_with(self, driver.cuStreamDestroy, self._stream)

    def upload(self, device_address: int, host_address: int, size: int) -> None:
        if size:
            _checked(driver.cuMemcpyHtoDAsync(device_address, host_address, size, self._stream))

    def download(self, host_address: int, device_address: int, size: int) -> None:
        if size:
            _checked(driver.cuMemcpyDtoHAsync(host_address, device_address, size, self._stream))

    def mark(self) -> Event:
        event = Event()
        _checked(driver.cuEventRecord(event.handle, self._stream))
        return event

    def after(self, event: Event) -> None:
        _checked(driver.cuStreamWaitEvent(self._stream, event.handle, 0))

    def wait(self) -> None:
        _checked(driver.cuStreamSynchronize(self._stream))

    def record(self, enqueue: Callable[[], None]) -> Recording:
        # In a stricter mode, the garbage collector would spoil the recording by freeing any memory meanwhile.
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _checked(driver.cuStreamBeginCapture(self._stream, mode))
        try:
            enqueue()
        finally:
            ended = driver.cuStreamEndCapture(self._stream)
        graph = _checked(ended)
        try:
            return Recording(graph)
        finally:
            driver.cuGraphDestroy(graph)

    def replay(self, recording: Recording) -> None:
        _checked(driver.cuGraphLaunch(recording.handle, self._stream))
