"""Decides what will run a model, and says why."""

from dataclasses import dataclass

from matchserve_runtime.engines import tensorrt_library
from matchserve_runtime.engines.gpu import gpu_name
from matchserve_runtime.errors import BadInput, Failure
from matchserve_runtime.store.manifest import ONNX_RUNTIME, TENSORRT, TENSORRT_RTX


@dataclass(frozen=True)
class Engine:
    name: str
    reason: str
    # Both None for ONNX Runtime.
    version: str | None = None
    gpu: str | None = None

    @property
    def builds_plans(self) -> bool:
        return self.name != ONNX_RUNTIME

    @property
    def runs_here(self) -> bool:
        return self.gpu is not None or not self.builds_plans


def choose_engine(requested: str) -> Engine:
    if requested == ONNX_RUNTIME:
        return Engine(ONNX_RUNTIME, "as asked")
    gpu = gpu_name()
    if requested == "auto":
        if gpu is None:
            return Engine(ONNX_RUNTIME, "on the CPU, because no NVIDIA GPU is visible")
        for name in filter(tensorrt_library.is_installed, (TENSORRT, TENSORRT_RTX)):
            return Engine(
                name, f"because it is installed and there is an {gpu}", tensorrt_library.load(name).version, gpu
            )
        install = tensorrt_library.install_command(TENSORRT_RTX)
        return Engine(ONNX_RUNTIME, f"on the CPU, because TensorRT is not installed; to use the {gpu}, run {install}")
    if requested not in (TENSORRT, TENSORRT_RTX):
        raise BadInput(
            f"there is no engine {requested!r}; choose from auto, {TENSORRT}, {TENSORRT_RTX}, {ONNX_RUNTIME}"
        )
    if requested == TENSORRT and gpu is None:
        raise Failure(f"{TENSORRT} needs a GPU to build on, and none is visible; --engine {TENSORRT_RTX} needs none")
    return Engine(requested, "as asked", tensorrt_library.load(requested).version, gpu)
