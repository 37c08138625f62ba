"""`--backend tensorrt`: which plans NVIDIA's stock backend can run, and what their configs must say."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tritonclient.grpc import model_config_pb2 as triton

from matchserve_builder.plans.engine_choice import Engine, choose_engine
from matchserve_runtime.engines import tensorrt_library
from matchserve_runtime.engines.gpu import gpu_name
from matchserve_runtime.errors import BadInput, Failure
from matchserve_runtime.settings import MAX_QUEUE_LENGTH
from matchserve_runtime.store.manifest import PYTHON_BACKEND, STOCK_BACKEND, TENSORRT, TENSORRT_RTX, Manifest
from matchserve_runtime.store.repository import Role

PLATFORM = "tensorrt_plan"
PLAN_FILE = "model.plan"


def engine_for(backend: str, requested: str) -> Engine:
    if backend == PYTHON_BACKEND:
        return choose_engine(requested)
    if backend != STOCK_BACKEND:
        raise BadInput(f"there is no backend {backend!r}; choose from {PYTHON_BACKEND}, {STOCK_BACKEND}")
    if requested not in ("auto", TENSORRT):
        raise BadInput(
            f"Triton's {STOCK_BACKEND} backend cannot load what --engine {requested} makes; leave out one of the two"
        )
    return _stock_engine()


def _stock_engine() -> Engine:
    remedy = "build in NVIDIA's Triton image with `docker compose up`, or leave out --backend"
    if not tensorrt_library.is_installed(TENSORRT):
        raise Failure(
            f"--backend {STOCK_BACKEND} needs the {TENSORRT} package, which is not installed (plans from "
            f"{TENSORRT_RTX} do not load in that backend); install the version that your Triton has, {remedy}"
        )
    if gpu_name() is None:
        raise Failure(f"--backend {STOCK_BACKEND} needs a GPU to build on, and none is visible; use one, {remedy}")
    engine = choose_engine(TENSORRT)
    return dataclasses.replace(engine, reason=f"for a Triton whose stock backend has TensorRT {engine.version} too")


def place(manifest: Manifest, report: Callable[[str], object]) -> Manifest:
    """The manifest with the backend that its matcher can have."""
    if manifest.backend != STOCK_BACKEND:
        return manifest
    if manifest.networks["matcher"].parts:
        report(staying("a matcher that runs as exported needs Python to cut each pair back to its true counts"))
        return dataclasses.replace(manifest, backend=PYTHON_BACKEND)
    name = manifest.name
    report(f"Backend: {STOCK_BACKEND} for {name}_matcher, which {name}_features and {name}_cached call")
    if manifest.detector:
        report(
            f"Backend: {PYTHON_BACKEND} for {name} and {name}_extract, because each image decides how often and at "
            "what shapes the detector runs, which an ensemble cannot express"
        )
    return manifest


def staying(reason: str) -> str:
    return f"Backend: {PYTHON_BACKEND}, not {STOCK_BACKEND}, because {reason}"


def runs(manifest: Manifest, role: Role) -> bool:
    return manifest.backend == STOCK_BACKEND and role is Role.MATCHER


def plan_file(manifest: Manifest, network: str) -> str:
    return PLAN_FILE if manifest.backend == STOCK_BACKEND and network == "matcher" else f"{network}.plan"


def batch_limit(manifest: Manifest, role: Role) -> int | None:
    """This backend cannot split a batch, and an ensemble may take no more than its steps do."""
    bound = manifest.backend == STOCK_BACKEND and role in (Role.MATCHER, Role.FEATURES, Role.CACHED)
    return manifest.networks["matcher"].ranges["batch"][-1] if bound else None


def configure(config: Any) -> None:
    """What the config of any plan says."""
    config.platform = PLATFORM
    # With no list of GPUs, Triton puts an instance on each.
    config.instance_group.add(count=1, kind=triton.ModelInstanceGroup.KIND_GPU, profile=["0"])
    # The queue belongs to the batcher, which a model that does not batch may have too.
    config.dynamic_batching.default_queue_policy.max_queue_size = MAX_QUEUE_LENGTH


def configure_matcher(config: Any, manifest: Manifest) -> None:
    configure(config)
    # To this backend a ragged input is flattened. Without the mark, Triton batches the requests of one bucket.
    for tensor in config.input:
        tensor.allow_ragged_batch = False
    # Launching kernels costs most beside the work of a lone pair, so that is what is captured.
    config.optimization.cuda.graphs = True
    for bucket in manifest.buckets:
        lengths = {"batch": 1, "bucket": bucket}
        shapes = {spec.name: spec.shape_at(lengths)[1:] for spec in manifest.networks["matcher"].inputs}
        graph = config.optimization.cuda.graph_spec.add(batch_size=1)
        for name, shape in shapes.items():
            graph.input[name].dim.extend(shape)
        add_warm_up(config, f"{bucket} keypoints", shapes)


def add_warm_up(
    config: Any, name: str, shapes: Mapping[str, Sequence[int]], files: Mapping[str, str] | None = None
) -> None:
    """One request, whose inputs are zeros or come from `files` in the model's warmup folder."""
    request = config.model_warmup.add(name=name, batch_size=1)
    for tensor in config.input:
        data = {"input_data_file": files[tensor.name]} if files else {"zero_data": True}
        request.inputs[tensor.name].CopyFrom(
            triton.ModelWarmup.Input(data_type=tensor.data_type, dims=shapes[tensor.name], **data)
        )
