"""Arrays on the GPU by name, for launching kernels directly."""

import numpy as np

from matchserve_runtime.engines import cuda


class Gpu:
    def __init__(self):
        cuda.use_device(0)
        self.stream, self.at, self._memory = cuda.Stream(), {}, []

    def upload(self, array):
        array = np.ascontiguousarray(array)
        self._memory.append(cuda.DeviceMemory(array.nbytes))
        self.stream.upload(self._memory[-1].address, array.ctypes.data, array.nbytes)
        return self._memory[-1].address

    def give(self, **arrays):
        self.at |= {name: self.upload(array) for name, array in arrays.items()}

    def reserve(self, **sizes):
        self.give(**{name: np.full(size, 255, np.uint8) for name, size in sizes.items()})

    def read(self, name, shape, dtype):
        array = np.empty(shape, dtype)
        self.stream.download(array.ctypes.data, self.at[name], array.nbytes)
        self.stream.wait()
        return array
