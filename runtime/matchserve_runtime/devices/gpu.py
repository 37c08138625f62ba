"""An NVIDIA GPU as a device. A lane is a stream, and each network is a CUDA graph for each of its shapes."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from matchserve_plugins import kernels
from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.devices import Lengths, Mark, Memory, Network, OnDevice, Pending, Tensor, laid_out
from matchserve_runtime.engines import compiled, cuda

# While one decodes, the host fills the other.
FEEDERS = 2
# A lane fills one pinned buffer of this size while the GPU reads its other one.
STAGING_BYTES = 16 << 20
SMALLEST_DOWNLOAD = 1 << 16

_Shape = tuple[Network, tuple[tuple[str, int], ...]]


class GpuLane:
    def __init__(self, *, urgent: bool = False) -> None:
        self.stream = cuda.Stream(urgent=urgent)
        self._filling, self._draining = cuda.PinnedMemory(STAGING_BYTES), cuda.PinnedMemory(STAGING_BYTES)
        self._filled, self._drained = 0, self.stream.mark()
        # Pinned memory takes a millisecond to allocate, so downloads reuse it, by size.
        self._spare: dict[int, list[cuda.PinnedMemory]] = defaultdict(list)

    def launch(self, kernel: kernels.Kernel, grid: Sequence[int], *arguments: Any) -> None:
        kernel.launch(grid, self.stream.handle, *arguments)

    def clear(self, address: int, size: int) -> None:
        kernels.clear(address, size, self.stream.handle)

    def upload(self, memory: Memory, offset: int, *arrays: Array) -> None:
        size = sum(array.nbytes for array in arrays)
        if size > STAGING_BYTES:
            for array in map(np.ascontiguousarray, arrays):
                # A copy from pageable memory has read it by the time that the call returns.
                self.stream.upload(memory.address + offset, array.ctypes.data, array.nbytes)
                offset += array.nbytes
            return
        if self._filled + size > STAGING_BYTES:
            self._drained.wait()
            self._filling, self._draining = self._draining, self._filling
            self._filled, self._drained = 0, self.stream.mark()
        start = end = self._filled
        for array in arrays:
            np.ndarray(array.shape, array.dtype, self._filling.bytes, end)[...] = array
            end += array.nbytes
        self._filled = end + -end % 64
        self.stream.upload(memory.address + offset, self._filling.address + start, size)

    def download(self, tensors: OnDevice) -> Pending[Tensors]:
        offsets, size = laid_out({name: tensor.spec for name, tensor in tensors.items()})
        spare = self._spare[size := max(1 << (size - 1).bit_length(), SMALLEST_DOWNLOAD)]
        pinned = spare.pop() if spare else cuda.PinnedMemory(size)
        for name, tensor in tensors.items():
            self.stream.download(pinned.address + offsets[name], tensor.address, tensor.spec.nbytes)
        done = self.stream.mark()

        def finish() -> Tensors:
            done.wait()
            arrays: Tensors = {}
            for name, tensor in tensors.items():
                arrays[name] = np.ndarray(*tensor.spec, pinned.bytes, offsets[name]).copy()
            spare.append(pinned)
            return arrays

        return Pending(finish)

    def call(self, function: Callable[[Tensors], Tensors], inputs: OnDevice, outputs: OnDevice) -> None:
        found = function(self.download(inputs).result())
        for name, tensor in outputs.items():
            self.upload(tensor.memory, tensor.offset, np.asarray(found[name], tensor.spec.dtype))

    def mark(self) -> Mark:
        return self.stream.mark()

    def after(self, mark: Mark) -> None:
        assert isinstance(mark, cuda.Event)
        self.stream.after(mark)

    def wait(self) -> None:
        self.stream.wait()


class GpuDevice:
    """A GPU, which only the thread that made this object may use."""

    def __init__(self, index: int) -> None:
        cuda.use_device(index)
        kernels.code_cache = compiled
        self.index = index
        self.compute, self.feeders = GpuLane(), [GpuLane(urgent=True) for _ in range(FEEDERS)]
        # These are called after shapes have been prepared, which may have compiled something worth keeping.
        self.after_preparing: list[Callable[[], None]] = []
        self._held: list[Memory] = []
        self._workspace: Memory | None = None
        self._tensors: dict[_Shape, OnDevice] = {}
        self._recordings: dict[_Shape, cuda.Recording] = {}

    def allocate(self, size: int) -> Memory:
        return cuda.DeviceMemory(size)

    def hold(self, array: Array) -> int:
        """The address of a copy that lasts as long as the device."""
        self._held.append(memory := self.allocate(array.nbytes))
        self.compute.upload(memory, 0, array)
        return memory.address

    def prepare(self, shapes: Sequence[tuple[Network, Lengths]]) -> None:
        # To TensorRT, memory is in use from the call that queues a plan, and queued runs still need the workspace.
        self.compute.wait()
        specs = [network.tensors(lengths) for network, lengths in shapes]
        layouts = list(map(laid_out, specs))
        workspace = self._workspace_of(max(size for _, size in layouts))
        for (network, lengths), own, (offsets, size) in zip(shapes, specs, layouts, strict=True):
            shape = _shape(network, lengths)
            at = {name: Tensor(workspace, offsets[name], spec) for name, spec in own.items()}
            if network.recordable:
                # The first run does set-up that cannot be recorded. Zeros ask the kernels for nothing.
                self.compute.clear(workspace.address, size)
                self.compute.wait()
                self.run(network, lengths, at)
                self.compute.wait()
                recording = self.compute.stream.record(functools.partial(self.run, network, lengths, at))
                self.compute.stream.replay(recording)
                self._recordings[shape] = recording
            self._tensors[shape] = at
        self.compute.wait()
        for function in self.after_preparing:
            function()

    def _workspace_of(self, size: int) -> Memory:
        if self._workspace is None or self._workspace.size < size:
            # Recordings hold addresses, so they go with the old memory, and are made again at their next use.
            self._recordings.clear()
            self._tensors.clear()
            self._workspace = None
            self._workspace = self.allocate(size)
        return self._workspace

    def tensors(self, network: Network, lengths: Lengths) -> OnDevice:
        if (shape := _shape(network, lengths)) not in self._tensors:
            self.prepare([(network, lengths)])
        return self._tensors[shape]

    def run(self, network: Network, lengths: Lengths, at: OnDevice) -> None:
        if recording := self._recordings.get(_shape(network, lengths)):
            self.compute.stream.replay(recording)
        else:
            for op in network.ops:
                op.enqueue(lengths, at)


def _shape(network: Network, lengths: Lengths) -> _Shape:
    return network, tuple(sorted(lengths.items()))
