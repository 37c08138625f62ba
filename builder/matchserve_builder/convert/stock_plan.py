"""A converted model on NVIDIA's stock backend, which runs one plan and nothing around it."""

from collections.abc import Callable
from typing import Any

from matchserve_builder.triton import stock_backend
from matchserve_runtime.arrays import Tensors
from matchserve_runtime.store.manifest import PYTHON_BACKEND, STOCK_BACKEND
from matchserve_runtime.store.program import Program

# Those that both the backend and NumPy have.
TYPES = ("bool", "float16", "float32", "int8", "int32", "int64", "uint8")


def place(program: Program, requested: str, report: Callable[[str], object]) -> str:
    """The backend that the program can have."""
    if requested != STOCK_BACKEND:
        return requested
    reason = _obstacle(program)
    report(stock_backend.staying(reason) if reason else f"Backend: {STOCK_BACKEND}")
    return PYTHON_BACKEND if reason else STOCK_BACKEND


def _obstacle(program: Program) -> str | None:
    if program.holds_plugins or any(stage.scatter for stage in program.stages):
        return "its scatters need our plugin, which is Python, and the stock backend loads only shared libraries"
    if program.guards:
        return (
            f"the stock backend could not refuse an index that is out of range in {next(iter(program.guards.values()))}"
        )
    in_plan = {name for stage in program.stages for name in (*stage.inputs, *stage.outputs)}
    for spec in *program.inputs, *program.outputs:
        if not spec.shape:
            return f"{spec.name} is a scalar, which a config cannot describe; export it with shape [1]"
        if spec.dtype not in TYPES:
            return f"{spec.name} is {spec.dtype}, which the stock backend does not take"
        if spec.name not in in_plan:
            return f"{spec.name} is not a tensor of the plan, since no node uses it"
    return None


def configure(config: Any, program: Program, sample: Tensors | None) -> dict[str, bytes]:
    """Complete the config, and return the files that it names, by their path in the model's folder."""
    stock_backend.configure(config)
    for tensor in config.input:
        tensor.is_shape_tensor = tensor.name in program.values
    # A CUDA graph replays one shape.
    fixed = all(-1 not in tensor.dims for tensor in config.output) and not program.values
    config.optimization.cuda.graphs = fixed and all(low == high for low, _, high in program.shapes.values())
    if sample is None:
        return {}
    # Real values, since zeros may make no valid shape. A tensor's name may not suit a file.
    files = {name: f"input{index}" for index, name in enumerate(sample)}
    stock_backend.add_warm_up(config, "sample", {name: array.shape for name, array in sample.items()}, files)
    return {f"warmup/{files[name]}": array.tobytes() for name, array in sample.items()}
