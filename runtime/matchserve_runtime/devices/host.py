"""The CPU as a device. Its lane does each piece of work as it is queued."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.devices import Lengths, Mark, Memory, Network, OnDevice, Pending, Tensor


class HostMemory:
    def __init__(self, array: Array) -> None:
        self.bytes = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        self.address, self.size = self.bytes.ctypes.data, self.bytes.size


def array_at(memory: Memory, offset: int, shape: Sequence[int], dtype: DTypeLike) -> Array:
    assert isinstance(memory, HostMemory)
    return np.ndarray(shape, dtype, memory.bytes, offset)


def array_of(tensor: Tensor) -> Array:
    """For work that a host lane is running, and nothing else."""
    return array_at(tensor.memory, tensor.offset, *tensor.spec)


@dataclass
class HostMark:
    seconds: float

    def wait(self) -> None:
        """It has been passed by the time that it is made."""

    def seconds_since(self, earlier: Mark) -> float:
        assert isinstance(earlier, HostMark)
        return self.seconds - earlier.seconds


class HostLane:
    def queue(self, work: Callable[[], object]) -> None:
        work()

    def upload(self, memory: Memory, offset: int, *arrays: Array) -> None:
        for array in arrays:
            array_at(memory, offset, array.shape, array.dtype)[...] = array
            offset += array.nbytes

    def download(self, tensors: OnDevice) -> Pending[Tensors]:
        arrays = {name: array_of(tensor).copy() for name, tensor in tensors.items()}
        return Pending(lambda: arrays)

    def call(self, function: Callable[[Tensors], Tensors], inputs: OnDevice, outputs: OnDevice) -> None:
        def work() -> None:
            found = function({name: array_of(tensor) for name, tensor in inputs.items()})
            for name, tensor in outputs.items():
                array_of(tensor)[...] = found[name]

        self.queue(work)

    def mark(self) -> Mark:
        return HostMark(time.perf_counter())

    def after(self, mark: Mark) -> None:
        """Every mark has been passed by the time that it is made."""

    def wait(self) -> None:
        """Nothing is ever left in the queue."""


class HostDevice:
    def __init__(self) -> None:
        self.compute = HostLane()
        self.feeders: Sequence[HostLane] = [self.compute]

    def allocate(self, size: int) -> HostMemory:
        return HostMemory(np.empty(size, np.uint8))

    def prepare(self, shapes: Sequence[tuple[Network, Lengths]]) -> None:
        """Nothing is compiled for a shape here, so one small run of each network does for all."""
        for network in {network for network, _ in shapes if network.recordable}:
            lengths = min((own for other, own in shapes if other is network), key=lambda own: sum(own.values()))
            at = self.tensors(network, lengths)
            for tensor in at.values():
                array_of(tensor)[...] = 1
            self.run(network, lengths, at)
        self.compute.wait()

    def tensors(self, network: Network, lengths: Lengths) -> OnDevice:
        return {name: Tensor(self.allocate(spec.nbytes), 0, spec) for name, spec in network.tensors(lengths).items()}

    def run(self, network: Network, lengths: Lengths, at: OnDevice) -> None:
        for op in network.ops:
            op.enqueue(lengths, at)
