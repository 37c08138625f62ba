"""A device that behaves as a GPU does and needs none, so that every test run takes the GPU's way through the pipeline.

Its lanes do nothing until they are waited for, and then no more than they must, so a missing `after` or a slot that is
reused too soon gives a wrong result. Memory starts as poison, and returns to it when it is freed. The staging kernels
run from their own source, and ONNX graphs stand in for the networks.
"""

import ctypes
from collections import deque
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from matchserve_builder.plans import networks
from matchserve_runtime.devices import Pending, Tensor, laid_out
from matchserve_runtime.devices.host import HostDevice, HostLane, HostMemory, array_at, array_of
from matchserve_runtime.model import Model, function_network
from matchserve_runtime.ops.host_staging import HostStaging
from matchserve_runtime.ops.kernel_staging import KernelStaging
from matchserve_runtime.pipeline import Pipeline
from support import emulation

POISON = 0xFF


class PoisonedMemory(HostMemory):
    def __init__(self, size, freed):
        super().__init__(np.full(size, POISON, np.uint8))
        self._freed = freed

    def __del__(self):
        # It stays mapped, so that a kernel that still reads it fails a test and does not crash.
        self.bytes[:] = POISON
        self._freed.append(self.bytes)


@dataclass
class QueuedMark:
    lane: "QueuedLane"
    position: int

    def reach(self):
        while self.lane.done < self.position:
            self.lane.done += 1
            self.lane.waiting.popleft()()

    def wait(self):
        self.lane.waits += self.lane.done < self.position
        self.reach()

    def seconds_since(self, earlier):
        assert self.lane.done >= self.position >= earlier.position
        return 1e-6 * (self.position - earlier.position)


class QueuedLane(HostLane):
    def __init__(self, eager=False):
        self.waiting, self.done, self.waits, self.eager = deque(), 0, 0, eager

    def queue(self, work):
        self.waiting.append(work)
        if self.eager:
            self.mark().reach()

    def launch(self, kernel, grid, *arguments):
        self.queue(partial(emulation.launch, kernel, grid, *arguments))

    def clear(self, address, size):
        self.queue(partial(ctypes.memset, address, 0, size))

    def upload(self, memory, offset, *arrays):
        for array in arrays:
            self.queue(partial(np.copyto, array_at(memory, offset, array.shape, array.dtype), array.copy()))
            offset += array.nbytes

    def download(self, tensors):
        sources, arrays = {name: array_of(tensor) for name, tensor in tensors.items()}, {}
        self.queue(lambda: arrays.update({name: source.copy() for name, source in sources.items()}))
        done = self.mark()
        return Pending(lambda: done.wait() or arrays)

    def mark(self):
        return QueuedMark(self, self.done + len(self.waiting))

    def after(self, mark):
        self.queue(mark.reach)

    def wait(self):
        self.mark().wait()


class QueuedDevice(HostDevice):
    """With `eager_feeders` those run as far ahead of the compute lane as they may, and otherwise as far behind."""

    def __init__(self, eager_feeders=False):
        self.compute, self.feeders = QueuedLane(), [QueuedLane(eager_feeders), QueuedLane(eager_feeders)]
        self.allocations, self.runs, self._freed, self._tensors = [], [], [], {}

    def allocate(self, size):
        self.allocations.append(size)
        return PoisonedMemory(size, self._freed)

    def prepare(self, shapes):
        specs = [network.tensors(lengths) for network, lengths in shapes]
        workspace = self.allocate(max(laid_out(own)[1] for own in specs))
        for (network, lengths), own in zip(shapes, specs, strict=True):
            at = {name: Tensor(workspace, offset, own[name]) for name, offset in laid_out(own)[0].items()}
            self._tensors[network, frozenset(lengths.items())] = at

    def tensors(self, network, lengths):
        at = self._tensors[network, frozenset(lengths.items())]
        for tensor in at.values():
            self.compute.queue(partial(ctypes.memset, tensor.address, POISON, tensor.spec.nbytes))
        return at

    def run(self, network, lengths, at):
        self.runs.append(dict(lengths))
        super().run(network, lengths, at)


class FusedModel(Model):
    """Its pairs of any counts share a batch, which may have empty places."""

    @property
    def pair_shapes(self):
        return replace(super().pair_shapes, fused=True)


def queued_pipeline(manifest, graphs, canvases, *, fused=False, **options):
    """`graphs` are by role, and the extractor's must take padding."""
    contents = {f"{role}.onnx": graph.SerializeToString() for role, graph in graphs.items()}
    described = {role: networks.describe(role, graph, b"") for role, graph in graphs.items()}
    manifest, device = replace(manifest, networks=described, canvases=canvases), QueuedDevice(**options)
    opened = {role: function_network(manifest, lambda file, _: contents[file], role, device) for role in graphs}
    staging = KernelStaging(device.compute, device.feeders, device.allocate)
    return Pipeline((FusedModel if fused else Model)(manifest, device, staging, opened).prepared())


def staged(kind):
    """A device and its staging: "host", "queued" or "gpu"."""
    if kind == "host":
        return HostDevice(), HostStaging()
    if kind == "gpu":
        from matchserve_runtime.devices.gpu import GpuDevice
    device = GpuDevice(0) if kind == "gpu" else QueuedDevice()
    return device, KernelStaging(device.compute, device.feeders, device.allocate)
