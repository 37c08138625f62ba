"""Descriptors in GPU memory, which stand in for an array in `Features` and come to the host only if they are read."""

from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from matchserve_runtime.arrays import Array
from matchserve_runtime.engines import cuda
from matchserve_runtime.fused.arena import Arena, Loan

# Room for what an extractor finds in a full batch of pairs, at 4096 keypoints.
BATCH_BYTES = 64 << 20


class GpuDescriptors:
    """A matrix, or its first columns."""

    def __init__(self, stream: cuda.Stream, loan: Loan, shape: tuple[int, ...], dtype: type) -> None:
        self._stream, self._loan, self._stored_shape, self._dtype = stream, loan, shape, dtype
        self.shape = shape
        # As the kernels take it.
        self.matrix = loan.address, shape[1], 2 if dtype is np.float16 else 4

    def as_array(self) -> Array:
        return cast(Array, self)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        match index:
            case (slice(start=None, stop=None, step=None), slice(start=None, step=None) as columns):
                fewer = GpuDescriptors(self._stream, self._loan, self._stored_shape, self._dtype)
                fewer.shape = self.shape[0], columns.indices(self.shape[1])[1]
                return fewer
        return np.asarray(self)[index]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        array: Array = np.empty(self._stored_shape, self._dtype)
        self._stream.download(array.ctypes.data, self.matrix[0], array.nbytes)
        self._stream.wait()
        return np.asarray(array[:, : self.shape[1]], dtype)


class Uploader:
    """Takes descriptors to the GPU through pinned memory, so that the host need not wait for each."""

    def __init__(self, stream: cuda.Stream, batch_bytes: int) -> None:
        self._stream = stream
        self._device, self._pinned = Arena(cuda.DeviceMemory, batch_bytes), Arena(cuda.PinnedMemory, batch_bytes)
        self._in_transit: list[Loan] = []

    def start(self, descriptors: Array | GpuDescriptors, *, lasting: bool = False) -> GpuDescriptors:
        """Unless `lasting`, drop the result after the batch."""
        if isinstance(descriptors, GpuDescriptors):
            if not lasting:
                return descriptors
            descriptors = np.asarray(descriptors)
        dtype = np.float16 if descriptors.dtype == np.float16 else np.float32
        size = descriptors.size * np.dtype(dtype).itemsize
        source, target = self._pinned.lend(size), Loan(cuda.DeviceMemory(size)) if lasting else self._device.lend(size)
        np.ndarray(descriptors.shape, dtype, cast(cuda.PinnedMemory, source.memory).bytes, source.offset)[...] = (
            descriptors
        )
        self._stream.upload(target.address, source.address, size)
        self._in_transit.append(source)
        return GpuDescriptors(self._stream, target, descriptors.shape, dtype)

    def finish(self) -> None:
        if self._in_transit:
            self._stream.wait()
            self._in_transit.clear()
