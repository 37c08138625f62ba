"""Descriptors in GPU memory, which stand in for an array in `Features` and come to the host only if they are read."""

from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from matchserve_server.arrays import Array
from matchserve_server.engines import cuda
from matchserve_server.fused.pool import Loan, Pool

# Few sizes make for few idle blocks.
SMALLEST_BYTES = 1 << 18


class GpuDescriptors:
    """A matrix, or its first columns."""

    def __init__(
        self, store: "DescriptorStore", loan: Loan[cuda.DeviceMemory], shape: tuple[int, ...], dtype: type
    ) -> None:
        self._store, self._loan, self._stored_shape, self._dtype = store, loan, shape, dtype
        self.shape = shape
        # As the kernels take it.
        self.matrix = loan.memory.address, shape[1], 2 if dtype is np.float16 else 4

    def as_array(self) -> Array:
        return cast(Array, self)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        match index:
            case (slice(start=None, stop=None, step=None), slice(start=None, step=None) as columns):
                fewer = GpuDescriptors(self._store, self._loan, self._stored_shape, self._dtype)
                fewer.shape = self.shape[0], columns.indices(self.shape[1])[1]
                return fewer
        return np.asarray(self)[index]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        array: Array = np.empty(self._stored_shape, self._dtype)
        self._store.stream.download(array.ctypes.data, self.matrix[0], array.nbytes)
        self._store.stream.wait()
        return np.asarray(array[:, : self.shape[1]], dtype)


class DescriptorStore:
    def __init__(self, stream: cuda.Stream) -> None:
        self.stream = stream
        self.device, self.pinned = Pool(cuda.DeviceMemory, SMALLEST_BYTES), Pool(cuda.PinnedMemory, SMALLEST_BYTES)
        self._in_transit: list[Loan[cuda.PinnedMemory]] = []

    def empty(self, width: int, count: int) -> GpuDescriptors:
        return GpuDescriptors(self, self.device.lend(4 * width * count), (width, count), np.float32)

    def place(self, descriptors: Array | GpuDescriptors) -> GpuDescriptors:
        """Starts the upload, if there is need of one. Call `settle` afterwards."""
        if isinstance(descriptors, GpuDescriptors):
            return descriptors
        dtype = np.float16 if descriptors.dtype == np.float16 else np.float32
        size = descriptors.size * np.dtype(dtype).itemsize
        source, target = self.pinned.lend(size), self.device.lend(size)
        np.ndarray(descriptors.shape, dtype, source.memory.bytes)[...] = descriptors
        self.stream.upload(target.memory.address, source.memory.address, size)
        self._in_transit.append(source)
        return GpuDescriptors(self, target, descriptors.shape, dtype)

    def settle(self) -> None:
        if self._in_transit:
            self.stream.wait()
            self._in_transit.clear()
