"""`--backend tensorrt`: which plans NVIDIA's stock backend can run, and what their configs must say."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tritonclient.grpc import model_config_pb2 as triton

from matchserve_builder.request import Report
from matchserve_plugins.library import PluginLibrary
from matchserve_runtime.arrays import Tensors
from matchserve_runtime.engines.plan import Plan
from matchserve_runtime.errors import BadInput
from matchserve_runtime.store.conversion import Conversion
from matchserve_runtime.store.manifest import PYTHON_BACKEND, STOCK_BACKEND, Manifest
from matchserve_runtime.store.program import Program
from matchserve_runtime.store.repository import Role

PLATFORM = "tensorrt_plan"
PLAN_FILE = "model.plan"
# The types that both the backend and NumPy have.
TYPES = ("bool", "float16", "float32", "int8", "int32", "int64", "uint8")
WITH_LIBRARY = "with --plugins it becomes one plan, which makes a bad index harmless"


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
    if reason := obstacle(program):
        return _python_instead(reason, report)
    report(f"Backend: {STOCK_BACKEND}")
    return STOCK_BACKEND


def library_files(plugins: PluginLibrary | None) -> dict[str, bytes]:
    """The plugin library as it is stored beside a plan, by name."""
    return {plugins.self_registering.name: plugins.self_registering.read_bytes()} if plugins else {}


def completed(
    conversion: Conversion, files: dict[str, bytes], plugins: PluginLibrary | None, uses_plugins: bool
) -> tuple[Conversion, dict[str, bytes]]:
    """A converted model's description and files, with what the stock backend needs beside the plan."""
    if conversion.backend != STOCK_BACKEND:
        if plugins:
            raise BadInput(f"{obstacle(conversion.program)}; leave out --plugins, to serve it from the Python backend")
        return conversion, files
    library = library_files(plugins if uses_plugins else None)
    conversion = replace(conversion, plugin_library=next(iter(library), None))
    return with_shape_outputs(conversion, files[PLAN_FILE]), files | library


def with_shape_outputs(conversion: Conversion, content: bytes) -> Conversion:
    """Only a loaded plan tells which outputs are shape tensors, and the backend asks it the same question."""
    if not conversion.gpu:
        return conversion
    plan = Plan(conversion, PLAN_FILE, content, 0)
    marked = [spec.name for spec in conversion.program.outputs if plan.engine.is_shape_inference_io(spec.name)]
    return replace(conversion, shape_outputs=marked)


def _python_instead(reason: str, report: Report) -> str:
    report(f"Backend: {PYTHON_BACKEND}, not {STOCK_BACKEND}, because {reason}")
    return PYTHON_BACKEND


def obstacle(program: Program) -> str | None:
    """Why the stock backend cannot run a converted model, if it cannot."""
    if program.holds_plugins or any(stage.scatter for stage in program.stages):
        return f"its scatters need our plugin, which is Python; {WITH_LIBRARY}"
    if program.guards:
        node = next(iter(program.guards.values()))
        return f"the stock backend could not refuse an index that is out of range in {node}; {WITH_LIBRARY}"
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


def configure_program(config: Any, conversion: Conversion, sample: Tensors | None) -> dict[str, bytes]:
    """Complete the config, and return the files that it names, by their path in the model's folder."""
    _configure_plan(config)
    for tensor in config.input:
        tensor.is_shape_tensor = tensor.name in conversion.program.values
    for tensor in config.output:
        tensor.is_shape_tensor = tensor.name in conversion.shape_outputs
    # There are no CUDA graphs. For a model that does not batch, the backend captures them under a batch size of 0,
    # and looks for them under 1.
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
