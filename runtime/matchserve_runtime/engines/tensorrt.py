"""Runs a TensorRT plan. Each set of lengths gets a context and a CUDA graph of upload, plan and download."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from matchserve_runtime.arrays import Tensors
from matchserve_runtime.engines import cuda
from matchserve_runtime.engines.plan import Plan
from matchserve_runtime.store.manifest import Manifest, TensorSpec

ALIGNMENT = 256

Lengths = Mapping[str, int]


@dataclass
class Session:
    """One context at one set of lengths. Its tensors lie end to end: uploaded, downloaded, and then the rest."""

    lengths: Lengths
    context: Any
    offsets: dict[str, int]
    uploaded_bytes: int
    host_bytes: int
    device_bytes: int
    scratch_bytes: int
    recording: cuda.Recording | None = None
    # The uploaded and downloaded tensors, in pinned memory that all sessions share.
    on_host: Tensors = field(default_factory=dict)


class TensorRtRunner:
    """A subclass may put kernels of its own around the plan, and exchange other tensors with the host."""

    def __init__(self, manifest: Manifest, role: str, plan: bytes, device: int) -> None:
        cuda.use_device(device)
        network = manifest.networks[role]
        self._planned = network.planned
        self.uploaded, self.downloaded = network.inputs, network.outputs
        self.stream = cuda.Stream()
        self._plan = Plan(manifest, network.file, plan, device)
        self._sessions: dict[frozenset[tuple[str, int]], Session] = {}
        self._host, self._device, self._scratch = cuda.PinnedMemory(0), cuda.DeviceMemory(0), cuda.DeviceMemory(0)

    def extra_sizes(self, lengths: Lengths) -> dict[str, int]:
        """The bytes of tensors that neither the host nor the plan sees."""
        return {}

    def enqueue(self, session: Session, at: Mapping[str, int]) -> None:
        if not session.context.execute_async_v3(self.stream.handle):
            raise self._plan.failure("run")

    def prepare(self, shapes: Sequence[Lengths]) -> None:
        # All are opened before any is recorded, so that memory has stopped growing.
        for session in list(map(self._session, shapes)):
            self.replay(self.ready(session.lengths))
        self._plan.save_kernels()

    def run(self, inputs: Tensors) -> Tensors:
        named = (pair for spec in self.uploaded for pair in zip(spec.shape, inputs[spec.name].shape, strict=True))
        session = self.ready({name: length for name, length in named if isinstance(name, str)})
        for spec in self.uploaded:
            session.on_host[spec.name][...] = inputs[spec.name]
        return self.replay(session)

    def ready(self, lengths: Lengths) -> Session:
        """The caller fills in its uploaded tensors, and replays it before asking for another."""
        session = self._session(lengths)
        if session.recording is None:
            session.recording = self._record(session)
        return session

    def replay(self, session: Session) -> Tensors:
        assert session.recording
        self.stream.replay(session.recording)
        self.stream.wait()
        return {spec.name: session.on_host[spec.name].copy() for spec in self.downloaded}

    def address_of(self, session: Session, name: str) -> int:
        """Of a tensor on the GPU, which lasts until the next replay."""
        return self._device.address + session.offsets[name]

    def _session(self, lengths: Lengths) -> Session:
        key = frozenset(lengths.items())
        if key not in self._sessions:
            session = self._open(lengths)
            self._make_room(session)
            self._sessions[key] = session
        return self._sessions[key]

    def _open(self, lengths: Lengths) -> Session:
        context = self._plan.new_context()
        if not all(context.set_input_shape(spec.name, spec.shape_at(lengths)) for spec in self._planned.inputs):
            raise self._plan.failure(f"give the lengths {lengths} to")
        offsets: dict[str, int] = {}
        ends, end = [], 0
        planned = _sizes(self._planned.inputs + self._planned.outputs, lengths) | self.extra_sizes(lengths)
        for sizes in _sizes(self.uploaded, lengths), _sizes(self.downloaded, lengths), planned:
            for name, size in sizes.items():
                if name not in offsets:
                    offsets[name] = end
                    end += -(-size // ALIGNMENT) * ALIGNMENT
            ends.append(end)
        return Session(lengths, context, offsets, ends[0], ends[1], end, context.update_device_memory_size_for_shapes())

    def _make_room(self, session: Session) -> None:
        """Sessions run one at a time and share their memory. Recordings hold addresses, so they go when it moves."""
        before = self._host.size, self._device.size, self._scratch.size
        if session.host_bytes > self._host.size:
            self._host = cuda.PinnedMemory(session.host_bytes)
        if session.device_bytes > self._device.size:
            self._device = cuda.DeviceMemory(session.device_bytes)
        if session.scratch_bytes > self._scratch.size:
            self._scratch = cuda.DeviceMemory(session.scratch_bytes)
        if before != (self._host.size, self._device.size, self._scratch.size):
            for other in self._sessions.values():
                other.recording = None

    def _record(self, session: Session) -> cuda.Recording:
        host, device, split = self._host.address, self._device.address, session.uploaded_bytes
        at = {name: self.address_of(session, name) for name in session.offsets}
        session.context.set_device_memory(self._scratch.address, self._scratch.size)
        for spec in self._planned.inputs + self._planned.outputs:
            session.context.set_tensor_address(spec.name, at[spec.name])
        for spec in self.uploaded + self.downloaded:
            shape, offset = spec.shape_at(session.lengths), session.offsets[spec.name]
            session.on_host[spec.name] = np.ndarray(shape, spec.dtype, self._host.bytes, offset)

        def enqueue() -> None:
            self.stream.upload(device, host, split)
            self.enqueue(session, at)
            self.stream.download(host + split, device + split, session.host_bytes - split)

        # The first run after a change of shape does set-up that cannot be captured. Zeros ask the kernels for nothing.
        self._host.bytes[:split] = 0
        enqueue()
        self.stream.wait()
        return self.stream.record(enqueue)


def _sizes(specs: Sequence[TensorSpec], lengths: Lengths) -> dict[str, int]:
    return {spec.name: math.prod(spec.shape_at(lengths)) * np.dtype(spec.dtype).itemsize for spec in specs}
