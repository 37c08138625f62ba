"""Decides what will run a model, and says why."""

from dataclasses import dataclass

from matchserve_runtime.engines import tensorrt_library
from matchserve_runtime.engines.gpu import gpu_name
from matchserve_runtime.errors import BadInput, Failure
from matchserve_runtime.store.manifest import ONNX_RUNTIME, PYTHON_BACKEND, STOCK_BACKEND, TENSORRT, TENSORRT_RTX


@dataclass(frozen=True)
class Engine:
    name: str
    reason: str
    # TensorRT's version and the GPU's name. ONNX Runtime has neither.
    version: str | None = None
    gpu: str | None = None

    @property
    def builds_plans(self) -> bool:
        return self.name != ONNX_RUNTIME

    @property
    def runs_here(self) -> bool:
        return self.gpu is not None or not self.builds_plans


def choose_engine(requested: str, backend: str = PYTHON_BACKEND) -> Engine:
    """The engine that was `requested`, or for "auto" the fastest one here that Triton's `backend` can load."""
    if backend == STOCK_BACKEND:
        return _stock_engine(requested)
    if backend != PYTHON_BACKEND:
        raise BadInput(f"there is no backend {backend!r}; choose from {PYTHON_BACKEND}, {STOCK_BACKEND}")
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


def _stock_engine(requested: str) -> Engine:
    if requested not in ("auto", TENSORRT):
        raise BadInput(
            f"Triton's {STOCK_BACKEND} backend cannot load what --engine {requested} makes; leave out one of the two"
        )
    remedy = "build in NVIDIA's Triton image with `docker compose up`, or leave out --backend"
    if not tensorrt_library.is_installed(TENSORRT):
        raise Failure(
            f"--backend {STOCK_BACKEND} needs the {TENSORRT} package, which is not installed (plans from "
            f"{TENSORRT_RTX} do not load in that backend); install the version that your Triton has, {remedy}"
        )
    if (gpu := gpu_name()) is None:
        raise Failure(f"--backend {STOCK_BACKEND} needs a GPU to build on, and none is visible; use one, {remedy}")
    version = tensorrt_library.load(TENSORRT).version
    return Engine(TENSORRT, f"for a Triton whose stock backend has TensorRT {version} too", version, gpu)
