"""What the fused extractors and matcher share."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from matchserve_plugins import kernels
from matchserve_runtime.arrays import Array
from matchserve_runtime.engines import compiled, cuda
from matchserve_runtime.engines.tensorrt import Lengths, TensorRtRunner
from matchserve_runtime.store.manifest import Manifest, read_intact


class FusedRunner(TensorRtRunner):
    def __init__(self, manifest: Manifest, role: str, folder: Path, device: int) -> None:
        super().__init__(manifest, role, manifest.read_network(folder, role), device)
        cuda.shrink_stacks()
        kernels.store = compiled
        stored = manifest.networks[role].kernels
        self._held: list[cuda.DeviceMemory] = []
        content = stored and read_intact(folder / stored.file, stored.sha256, manifest.rebuild_command)
        self.load(safetensors.numpy.load(content) if content else {})

    def load(self, weights: dict[str, Array]) -> None:
        raise NotImplementedError

    def hold(self, array: Array) -> int:
        """The address of a copy that lasts as long as the runner."""
        array = np.ascontiguousarray(array)
        self._held.append(cuda.DeviceMemory(array.nbytes))
        self.stream.upload(self._held[-1].address, array.ctypes.data, array.nbytes)
        return self._held[-1].address


def image_shape(lengths: Lengths) -> tuple[int, int, int]:
    return lengths["batch"], lengths["height"], lengths["width"]
