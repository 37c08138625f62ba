"""Triton's config for each model, generated from its manifest or its conversion."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as triton
from tritonclient.utils import np_to_triton_dtype

from matchserve_builder.triton import stock_backend
from matchserve_runtime.arrays import Tensors
from matchserve_runtime.files import digest
from matchserve_runtime.model import ROLES
from matchserve_runtime.settings import CPU_QUEUE_LENGTH, MAX_QUEUE_LENGTH
from matchserve_runtime.store.conversion import USUAL_REQUEST_PARAMETER, Conversion
from matchserve_runtime.store.manifest import ONNX_RUNTIME, STOCK_BACKEND, Manifest, TensorSpec
from matchserve_runtime.store.repository import CONFIG, CONVERTED, FINGERPRINT_PARAMETER, ROLE_PARAMETER, Role, roles_of

MAX_BATCH_SIZE = 16
# Larger batches of images gain little, and lengthen the tail of the latencies, since all wait for the last.
# Keys are small, and what bounds NAME_cached is the time that its caller's Python spends on each request.
FUSED_BATCH_SIZES = {Role.MATCH: 8, Role.EXTRACT: 8, Role.DIRECT: 8, Role.CACHED: 64}
# Triton hands a process its next batch only once the last is answered, so a lone one leaves a GPU idle in between.
FUSED_INSTANCES = {Role.DIRECT: 2, Role.PAD: 6, Role.MATCHER: 2, Role.UNPAD: 2}
# A CPU takes a second or more for a pair, however many it is given, and answers a batch only as a whole. So a batch is
# one pair at work and another being decoded. Those behind stay in the queue, where Triton drops any whose caller left.
CPU_BATCH_SIZE = 2
# A request's own `timeout` counts only where it is shorter than the queue's.
LONGEST_WAIT_MICROSECONDS = 3600 * 10**6
PADDING_STEPS = (Role.PAD, Role.MATCHER, Role.UNPAD)

Specs = list[TensorSpec]


def networks_of(manifest: Manifest, role: Role) -> list[str]:
    """The networks that a Triton model runs, and so keeps beside its manifest."""
    if _steps(manifest, role) or role in (Role.PAD, Role.UNPAD):
        return []
    wanted = {Role.MATCH: ROLES, Role.DIRECT: ROLES, Role.EXTRACT: ("extractor",)}.get(role, ("matcher",))
    return [network for network in wanted if network in manifest.networks]


def _steps(manifest: Manifest, role: Role) -> Sequence[Role]:
    """The steps of an ensemble. With kernels, NAME_cached is none, since it keeps its features on the GPU."""
    if role in (Role.MATCH, Role.EXTRACT):
        return [Role.DIRECT] if Role.DIRECT in roles_of(manifest) else []
    return PADDING_STEPS if role is Role.FEATURES or (role is Role.CACHED and not manifest.is_fused) else []


def _instances(manifest: Manifest, role: Role) -> int:
    # A whole plan needs gigabytes of scratch memory in each process.
    all_fused = all(manifest.networks[network].kernels for network in networks_of(manifest, role))
    return FUSED_INSTANCES.get(role, 1) if manifest.is_fused and all_fused else 1


def configs_digest(manifest: Manifest) -> str:
    """A digest of the configs that this release writes for the model."""
    current = replace(manifest, configs="current")
    return digest("".join(config_text(current, role) for role in roles_of(current)).encode())


def runs_python(manifest: Manifest, role: Role) -> bool:
    return not _steps(manifest, role) and not stock_backend.runs(manifest, role)


def config_text(manifest: Manifest, role: Role) -> str:
    inputs, outputs = _tensors(manifest, role)
    largest_batch = stock_backend.batch_limit(manifest, role) or MAX_BATCH_SIZE
    if manifest.is_fused:
        largest_batch = FUSED_BATCH_SIZES.get(role, largest_batch)
    config = triton.ModelConfig(name=role.model_name(manifest.name), max_batch_size=largest_batch)
    is_ensemble = bool(_steps(manifest, role))
    for spec in inputs:
        fields = _fields(spec, spec.shape[1:])
        # A key stands in for features. NAME_features has no optional input, which perf_analyzer would refuse.
        optional = role in (Role.PAD, Role.DIRECT) or (role is Role.CACHED and spec.name != "keys")
        # Ragged inputs let requests of different counts share a batch.
        config.input.add(**fields, allow_ragged_batch=-1 in fields["dims"] and not is_ensemble, optional=optional)
    for spec in outputs:
        config.output.add(**_fields(spec, spec.shape[1:]))
    config.parameters[ROLE_PARAMETER].string_value = role.value
    if role is Role.CACHED:
        config.parameters[FINGERPRINT_PARAMETER].string_value = manifest.fingerprint
    if is_ensemble:
        config.platform = "ensemble"
        _wire_ensemble(config, manifest, _steps(manifest, role))
    elif stock_backend.runs(manifest, role):
        stock_backend.configure_matcher(config, manifest)
    else:
        on_gpu = manifest.engine != ONNX_RUNTIME and bool(networks_of(manifest, role))
        _configure_python(config, _instances(manifest, role), on_gpu)
        if manifest.engine == ONNX_RUNTIME and networks_of(manifest, role):
            config.dynamic_batching.preferred_batch_size.append(CPU_BATCH_SIZE)
            config.dynamic_batching.default_queue_policy.max_queue_size = CPU_QUEUE_LENGTH
    return _text(config, "build")


def converted_config(conversion: Conversion, warm_up: Tensors | None) -> dict[str, bytes]:
    """The config of a converted model and the files that it names, by their path in the model's folder."""
    shapes = conversion.program.shapes
    most_rows = next(iter(shapes.values()))[-1][0] if conversion.batched else 0
    config, files = triton.ModelConfig(name=conversion.name, max_batch_size=most_rows), {}
    for tensors, specs in (config.input, conversion.program.inputs), (config.output, conversion.program.outputs):
        for spec in specs:
            # A config cannot describe a scalar. The step takes the axis off inputs, and sends outputs without it.
            tensors.add(**_fields(spec, spec.shape[conversion.batched :] or [1]))
    config.parameters[ROLE_PARAMETER].string_value = CONVERTED
    usual_request = {
        "shapes": {name: low[:1] + usual[1:] if most_rows else usual for name, (low, usual, _) in shapes.items()},
        "values": {name: usual for name, (_, usual, _) in conversion.program.values.items()},
        "computed_by": conversion.computed_by,
    }
    config.parameters[USUAL_REQUEST_PARAMETER].string_value = json.dumps(usual_request)
    if conversion.backend == STOCK_BACKEND:
        files = stock_backend.configure_program(config, conversion, warm_up)
    else:
        _configure_python(config, 1, on_gpu=conversion.engine != ONNX_RUNTIME)
    return {CONFIG: _text(config, "convert").encode(), **files}


def _configure_python(config: Any, instances: int, on_gpu: bool) -> None:
    config.backend, kinds = "python", triton.ModelInstanceGroup
    config.instance_group.add(count=instances, kind=kinds.KIND_GPU if on_gpu else kinds.KIND_CPU)


def _text(config: Any, command: str) -> str:
    if config.platform != "ensemble":
        # The queue has no delay: a batch is whatever arrived while the last one ran, so a lone request never waits.
        policy = config.dynamic_batching.default_queue_policy
        policy.max_queue_size = policy.max_queue_size or MAX_QUEUE_LENGTH
        policy.default_timeout_microseconds, policy.allow_timeout_override = LONGEST_WAIT_MICROSECONDS, True
    text: str = text_format.MessageToString(config, use_short_repeated_primitives=True)
    return f"# Generated by `matchserve {command}`, which replaces it when the model changes.\n{text}"


def _fields(spec: TensorSpec, shape: Sequence[int | str]) -> dict[str, Any]:
    dtype = np_to_triton_dtype(np.dtype(spec.dtype)).replace("BYTES", "STRING")
    dims = [-1 if isinstance(length, str) else length for length in shape]
    return {"name": spec.name, "data_type": f"TYPE_{dtype}", "dims": dims}


def _tensors(manifest: Manifest, role: Role) -> tuple[Specs, Specs]:
    def spec(name: str, dtype: str, *shape: int | str) -> TensorSpec:
        return TensorSpec(name, dtype, ["batch", *shape])

    def both(specs: Sequence[TensorSpec]) -> Specs:
        return [TensorSpec(f"{one.name}{side}", one.dtype, one.shape) for side in (0, 1) for one in specs]

    def sided(specs: Sequence[TensorSpec]) -> Specs:
        """The tensors of one image, and those of a pair."""
        return [*specs, *both(specs)]

    image, origin = spec("image", "object", 1), [spec("computed_by", "object", 1), spec("fingerprint", "object", 1)]
    points = [spec("keypoints", "float32", "n", 2), spec("scores", "float32", "n"), spec("image_size", "int32", 2)]
    descriptors = spec("descriptors", "float32", manifest.descriptor_width, "n")
    view_size, view_to_image = spec("view_size", "int32", 2), spec("view_to_image", "float64", 2, 3)
    features = [*points, descriptors]
    matches = [*both([spec("matches", "int32", "n"), spec("matching_scores", "float32", "n")]), *origin]
    keys, cached_keys = spec("keys", "object", 2), spec("cached_keys", "object", 2)
    turns, matcher = spec("turns", "int32", 1), manifest.networks["matcher"]

    direct_inputs, direct_outputs = [spec("handoff", "uint8", "n")], [spec("handoff_reply", "uint8", "n"), *matches]
    if manifest.detector:
        # Only this model takes masks, since perf_analyzer's shared memory refuses one with an optional input.
        direct_inputs += sided([image, spec("file", "uint8", "n"), spec("mask", "object", 1)])
        direct_outputs += [*sided([*points, view_size]), descriptors, view_to_image, turns]
    # Whoever chose the stock backend wants features to go through it.
    if manifest.backend != STOCK_BACKEND:
        direct_inputs += both([*points, replace(descriptors, dtype=manifest.descriptor_type)])
    return {
        Role.MATCH: (both([image]), [*both(points), *matches, turns]),
        Role.EXTRACT: ([image], [*features, view_size, view_to_image, *origin]),
        Role.FEATURES: (both(features), matches),
        Role.CACHED: ([*both(features), keys], [*matches, cached_keys]),
        Role.DIRECT: (direct_inputs, direct_outputs),
        Role.PAD: ([*both(features), keys], [*matcher.inputs, cached_keys]),
        Role.MATCHER: (matcher.inputs, matcher.outputs),
        Role.UNPAD: ([*matcher.outputs, spec("counts", "int32", 2)], matches),
    }[role]


def _wire_ensemble(config: Any, manifest: Manifest, steps: Sequence[Role]) -> None:
    inputs, outputs = ({tensor.name for tensor in side} for side in (config.input, config.output))
    for role in steps:
        step = config.ensemble_scheduling.step.add(model_name=role.model_name(manifest.name), model_version=-1)
        sides = zip((step.input_map, step.output_map), _tensors(manifest, role), (inputs, outputs), strict=True)
        for wiring, specs, public in sides:
            for spec in specs:
                if spec.name in public:
                    wiring[spec.name] = spec.name
                elif role is not Role.DIRECT and spec.name not in ("keys", "cached_keys"):
                    wiring[spec.name] = f"padded_{spec.name}"
