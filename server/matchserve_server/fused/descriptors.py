"""Descriptors in GPU memory, which stand in for an array in `Features` and come to the host only if they are read."""

from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import DTypeLike

from matchserve_server.arrays import Array
from matchserve_server.engines import cuda


class _Block(NamedTuple):
    memory: cuda.PooledMemory
    stream: cuda.Stream
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class GpuDescriptors:
    """The first `count` columns of a block."""

    def __init__(self, block: _Block, count: int) -> None:
        self._block = block
        self.shape = block.shape[0], count
        # As the kernels take it.
        self.matrix = block.memory.address, block.shape[1], block.dtype.itemsize

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: DTypeLike, stream: cuda.Stream) -> "GpuDescriptors":
        dtype = np.dtype(dtype)
        return cls(_Block(stream.allocate(shape[0] * shape[1] * dtype.itemsize), stream, shape, dtype), shape[1])

    @classmethod
    def of(cls, descriptors: "Array | GpuDescriptors", stream: cuda.Stream) -> "GpuDescriptors":
        if isinstance(descriptors, GpuDescriptors):
            return descriptors
        array = np.ascontiguousarray(descriptors, np.float16 if descriptors.dtype == np.float16 else np.float32)
        copy = cls.empty(array.shape, array.dtype, stream)
        # From memory that is not pinned, this returns only once the array has been read.
        stream.upload(copy._block.memory.address, array.ctypes.data, array.nbytes)
        return copy

    def as_array(self) -> Array:
        return cast(Array, self)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        match index:
            case (slice() as rows, slice(start=None, step=None) as columns) if rows == slice(None):
                return GpuDescriptors(self._block, columns.indices(self.shape[1])[1])
        return np.asarray(self)[index]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        memory, stream, shape, stored = self._block
        array = np.empty(shape, stored)
        stream.download(array.ctypes.data, memory.address, array.nbytes)
        stream.wait()
        return np.asarray(array[:, : self.shape[1]], dtype)
