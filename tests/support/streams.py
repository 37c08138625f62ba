"""CUDA's streams, memory and graphs in the host's memory, so that `GpuDevice`'s own code runs with no GPU.

Each stream is a queued lane of lanes.py. Whenever one is given work, some stream may get a little further.
"""

import ctypes
from functools import partial

from matchserve_plugins import kernels
from matchserve_runtime.engines import cuda
from support.lanes import PoisonedMemory, QueuedLane, QueuedMark


class SimulatedStream(QueuedLane):
    def __init__(self, progress):
        super().__init__()
        self.handle, self._progress, self._recording = self, progress, None

    def queue(self, work):
        if self._recording is None:
            super().queue(work)
            self._progress()
        else:
            self._recording.append(work)

    def upload(self, device_address, host_address, size):
        """As from pinned memory, which is read only when the copy's turn comes."""
        self.queue(partial(ctypes.memmove, device_address, host_address, size))

    def download(self, host_address, device_address, size):
        self.queue(partial(ctypes.memmove, host_address, device_address, size))

    def record(self, enqueue):
        self._recording = recording = []
        enqueue()
        self._recording = None
        return recording

    def replay(self, recording):
        for work in recording:
            self.queue(work)


def simulate_cuda(monkeypatch, random, pace):
    """`pace` is the chance that a stream does some of its work after each call. With 0 they work only when awaited."""
    streams, freed = [], []

    def progress():
        if random.random() < pace:
            stream = random.choice(streams)
            QueuedMark(stream, stream.done + min(len(stream.waiting), random.randint(1, 4))).reach()

    def new_stream(urgent=False):
        streams.append(SimulatedStream(progress))
        return streams[-1]

    monkeypatch.setattr(cuda, "use_device", lambda index: None)
    monkeypatch.setattr(cuda, "Stream", new_stream)
    monkeypatch.setattr(cuda, "Event", QueuedMark)
    for kind in "DeviceMemory", "PinnedMemory":
        monkeypatch.setattr(cuda, kind, partial(PoisonedMemory, freed=freed))
    # A new device sets this for the whole process.
    monkeypatch.setattr(kernels, "code_cache", None)
    monkeypatch.setattr(kernels, "clear", lambda address, size, stream: stream.clear(address, size))
    monkeypatch.setattr(kernels.Kernel, "launch", lambda kernel, grid, stream, *x: stream.launch(kernel, grid, *x))
