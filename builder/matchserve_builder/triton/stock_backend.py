"""`--backend tensorrt`: which plans NVIDIA's stock backend can run, and what their configs must say."""

from collections.abc import Mapping, Sequence
from typing import Any

from tritonclient.grpc import model_config_pb2 as triton

from matchserve_builder.request import Report
from matchserve_runtime.arrays import Tensors
from matchserve_runtime.store.manifest import PYTHON_BACKEND, STOCK_BACKEND, Manifest
from matchserve_runtime.store.program import Program
from matchserve_runtime.store.repository import Role

PLATFORM = "tensorrt_plan"
PLAN_FILE = "model.plan"
# The types that both the backend and NumPy have.
TYPES = ("bool", "float16", "float32", "int8", "int32", "int64", "uint8")


def backend_for_matcher(manifest: Manifest, report: Report) -> str:
    """The backend that was asked for, unless the matcher cannot run on it."""
    if manifest.backend != STOCK_BACKEND:
        return manifest.backend
    if manifest.networks["matcher"].parts:
        reason = "a matcher that runs as exported needs Python to cut each pair back to its true counts"
        return _python_instead(reason, report)
    name = manifest.name
    report(f"Backend: {STOCK_BACKEND} for {name}_matcher, which {name}_features and {name}_cached call")
    if manifest.detector:
        report(
            f"Backend: {PYTHON_BACKEND} for {name} and {name}_extract, because each image decides how often and at "
            "what shapes the detector runs, which an ensemble cannot express"
        )
    return STOCK_BACKEND


def backend_for_program(program: Program, requested: str, report: Report) -> str:
    """The backend that was asked for, unless a converted model needs more than one plan with nothing around it."""
    if requested != STOCK_BACKEND:
        return requested
    if reason := _obstacle(program):
        return _python_instead(reason, report)
    report(f"Backend: {STOCK_BACKEND}")
    return STOCK_BACKEND


def _python_instead(reason: str, report: Report) -> str:
    report(f"Backend: {PYTHON_BACKEND}, not {STOCK_BACKEND}, because {reason}")
    return PYTHON_BACKEND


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


def runs(manifest: Manifest, role: Role) -> bool:
    return manifest.backend == STOCK_BACKEND and role is Role.MATCHER


def plan_file(manifest: Manifest, network: str) -> str:
    return PLAN_FILE if manifest.backend == STOCK_BACKEND and network == "matcher" else f"{network}.plan"


def batch_limit(manifest: Manifest, role: Role) -> int | None:
    """This backend cannot split a batch, and an ensemble may take no more than its steps do."""
    bound = manifest.backend == STOCK_BACKEND and role in (Role.MATCHER, Role.FEATURES, Role.CACHED)
    return manifest.networks["matcher"].ranges["batch"][-1] if bound else None


def _configure_plan(config: Any) -> None:
    config.platform = PLATFORM
    # With no list of GPUs, Triton puts an instance on each.
    config.instance_group.add(count=1, kind=triton.ModelInstanceGroup.KIND_GPU, profile=["0"])


def configure_matcher(config: Any, manifest: Manifest) -> None:
    _configure_plan(config)
    # To this backend a ragged input is flattened. Without the mark, Triton batches the requests of one bucket.
    for tensor in config.input:
        tensor.allow_ragged_batch = False
    # A lone pair gains most from a CUDA graph, since launching kernels is a large share of its time.
    config.optimization.cuda.graphs = True
    for bucket in manifest.buckets:
        lengths = {"batch": 1, "bucket": bucket}
        shapes = {spec.name: spec.shape_at(lengths)[1:] for spec in manifest.networks["matcher"].inputs}
        graph = config.optimization.cuda.graph_spec.add(batch_size=1)
        for name, shape in shapes.items():
            graph.input[name].dim.extend(shape)
        _add_warm_up(config, f"{bucket} keypoints", shapes)


def configure_program(config: Any, program: Program, sample: Tensors | None) -> dict[str, bytes]:
    """Complete the config, and return the files that it names, by their path in the model's folder."""
    _configure_plan(config)
    for tensor in config.input:
        tensor.is_shape_tensor = tensor.name in program.values
    # A CUDA graph replays one shape.
    fixed = all(-1 not in tensor.dims for tensor in config.output) and not program.values
    config.optimization.cuda.graphs = fixed and all(low == high for low, _, high in program.shapes.values())
    if sample is None:
        return {}
    # Real values, since zeros may make no valid shape. A tensor's name may not suit a file.
    files = {name: f"input{index}" for index, name in enumerate(sample)}
    _add_warm_up(config, "sample", {name: array.shape for name, array in sample.items()}, files)
    return {f"warmup/{files[name]}": array.tobytes() for name, array in sample.items()}


def _add_warm_up(
    config: Any, name: str, shapes: Mapping[str, Sequence[int]], files: Mapping[str, str] | None = None
) -> None:
    """One request, whose inputs are zeros or come from `files` in the model's warmup folder."""
    request = config.model_warmup.add(name=name, batch_size=1)
    for tensor in config.input:
        data = {"input_data_file": files[tensor.name]} if files else {"zero_data": True}
        request.inputs[tensor.name].CopyFrom(
            triton.ModelWarmup.Input(data_type=tensor.data_type, dims=shapes[tensor.name], **data)
        )
