"""Decides what will run a model, and says why."""

from dataclasses import dataclass

from matchserve_runtime.engines import tensorrt_library, tf32
from matchserve_runtime.engines.gpu import gpu_name, outdated_driver, too_old
from matchserve_runtime.errors import BadInput, Failure
from matchserve_runtime.store.manifest import (
    ONNX_RUNTIME,
    PYTHON_BACKEND,
    STOCK_BACKEND,
    TENSORRT,
    TENSORRT_RTX,
    TF32_OFF,
)


@dataclass(frozen=True)
class Engine:
    name: str
    reason: str
    # TensorRT's version and the GPU's name. ONNX Runtime has neither.
    version: str | None = None
    gpu: str | None = None
    # The value of NVIDIA_TF32_OVERRIDE that its plans will record.
    tf32_override: str | None = TF32_OFF

    @property
    def allows_tf32(self) -> bool:
        return self.name == TENSORRT_RTX and self.tf32_override != TF32_OFF

    def rounds_like(self, precision: str) -> str:
        """The precision whose tolerances apply. TF32 keeps as many digits as fp16."""
        return "fp16" if self.allows_tf32 else precision

    @property
    def builds_plans(self) -> bool:
        return self.name != ONNX_RUNTIME

    @property
    def runs_here(self) -> bool:
        return self.gpu is not None or not self.builds_plans


def choose_engine(requested: str, backend: str = PYTHON_BACKEND, *, for_other_tools: bool = False) -> Engine:
    """The engine that was `requested`, or for "auto" the fastest one here that Triton's `backend` can load.

    Plans `for_other_tools` must load in a process whose environment matchserve has not changed.
    """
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
        if obstacle := too_old() or outdated_driver():
            return Engine(ONNX_RUNTIME, f"on the CPU and not the {gpu}, because {obstacle}")
        for name in filter(tensorrt_library.is_installed, (TENSORRT, TENSORRT_RTX)):
            return _tensorrt(name, f"because it is installed and there is an {gpu}", gpu, for_other_tools)
        install = tensorrt_library.install_command(TENSORRT_RTX)
        return Engine(ONNX_RUNTIME, f"on the CPU, because TensorRT is not installed; to use the {gpu}, run {install}")
    if requested not in (TENSORRT, TENSORRT_RTX):
        raise BadInput(
            f"there is no engine {requested!r}; choose from auto, {TENSORRT}, {TENSORRT_RTX}, {ONNX_RUNTIME}"
        )
    if requested == TENSORRT and gpu is None:
        raise Failure(f"{TENSORRT} needs a GPU to build on, and none is visible; --engine {TENSORRT_RTX} needs none")
    if obstacle := too_old():
        raise Failure(f"{requested} cannot use the {gpu}, because {obstacle}; use --engine {ONNX_RUNTIME}")
    return _tensorrt(requested, "as asked", gpu, for_other_tools)


def _tensorrt(name: str, reason: str, gpu: str | None, for_other_tools: bool) -> Engine:
    # Mainline TensorRT obeys the builder's flag. With TF32, the fp32 plans of RTX lose 4% of the matches.
    forbids = name == TENSORRT_RTX and not for_other_tools
    tf32.prefer(tf32.override() or (TF32_OFF if forbids else None))
    return Engine(name, reason, tensorrt_library.load(name).version, gpu, tf32.override())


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
    return Engine(
        TENSORRT, f"for a Triton whose stock backend has TensorRT {version} too", version, gpu, tf32.override()
    )
