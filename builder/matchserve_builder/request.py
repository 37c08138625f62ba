"""What a caller asks of any build, whatever it is made from."""

from collections.abc import Callable
from dataclasses import dataclass

from matchserve_runtime.store.manifest import PYTHON_BACKEND

Report = Callable[[str], object]

# The NumPy type that each precision computes in.
DTYPES = {"fp16": "float16", "fp32": "float32"}


@dataclass(frozen=True)
class Request:
    """The options of `build`, `build_exports` and `convert`.

    Attributes:
        name: The model's name in Triton. By default, that of the preset or the file.
        version: Install a matching model as this version, beside the others.
        engine: "auto", "tensorrt", "tensorrt-rtx" or "onnxruntime".
        precision: "fp16" or "fp32". By default, fp16 for a matching model on TensorRT, and otherwise fp32.
        backend: Triton's backend for the plans: "python", or "tensorrt" for the stock one.
        no_kernels: Let TensorRT run all of each network, without the fused kernels.
        lazy_shapes: Compile for the GPU only what the check runs, and leave other shapes to their first use.
        force: Build even if the model is up to date.
        overwrite: As `force`, and replace edited files (after a backup) or a model from another source.
        report: Called with each line of progress.
    """

    name: str | None = None
    version: int | None = None
    engine: str = "auto"
    precision: str | None = None
    backend: str = PYTHON_BACKEND
    no_kernels: bool = False
    lazy_shapes: bool = False
    force: bool = False
    overwrite: bool = False
    report: Report = lambda _: None
