"""From a user's model to a program: repaired, cut where it has to be, and built for the engine."""

import contextlib
import shlex
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import onnx

from matchserve_builder.convert import repairs, scatters
from matchserve_builder.convert.cutting import Piece, compute_constants, cut
from matchserve_builder.convert.dataflow import all_nodes, label, with_graph, with_outputs
from matchserve_builder.convert.original import LARGEST, SMALLEST, Original, open_session
from matchserve_builder.convert.profiles import Profile, has_end, range_of
from matchserve_builder.convert.reading import spec_of
from matchserve_builder.convert.repairs.index_guards import add_guards
from matchserve_builder.convert.standalone import make_standalone
from matchserve_builder.convert.support import build_or_explain, require_supported
from matchserve_builder.plans.compiler import ParsedGraph
from matchserve_builder.plans.engine_choice import Engine
from matchserve_plugins import register, takes_plugins
from matchserve_plugins.library import PluginLibrary
from matchserve_plugins.operators import OPERATORS, VALUE_TYPES
from matchserve_runtime.arrays import Tensors
from matchserve_runtime.checks.samples import Sample
from matchserve_runtime.engines import tensorrt_library
from matchserve_runtime.errors import BadInput
from matchserve_runtime.files import digest
from matchserve_runtime.store.manifest import TensorSpec
from matchserve_runtime.store.program import Program, Range, Stage


@dataclass(frozen=True)
class Target:
    engine: Engine
    precision: str
    scatternd: str = "auto"
    # Whether the result must be one graph or plan that needs no code of ours, but for the library of `plugins`.
    standalone: bool = False
    plugins: PluginLibrary | None = None

    @property
    def for_tensorrt(self) -> bool:
        """A standalone graph is for TensorRT, whichever engine checks it."""
        return self.engine.builds_plans or self.standalone

    @property
    def takes_plugins(self) -> bool:
        if self.standalone:
            return self.plugins is not None
        return self.engine.builds_plans and takes_plugins(tensorrt_library.load(self.engine.name).api)


@dataclass(frozen=True)
class BuiltProgram:
    program: Program
    files: dict[str, bytes]
    notes: list[str]
    # What the files were made from, and the outputs of those of its scatters that go to our kernels.
    graph: onnx.ModelProto
    plugin_nodes: set[str]

    def graph_for_tensorrt(self) -> onnx.ModelProto:
        graph = deepcopy(self.graph)
        _name_plugins(graph, self.plugin_nodes)
        return graph


def repair_for(
    original: Original, target: Target, further: Sequence[repairs.Repair] = ()
) -> tuple[onnx.ModelProto, list[str]]:
    """The model as the engine will get it, and what changed. Fails if the engine cannot run it."""
    wanted = [*repairs.FOR_ANY_ENGINE]
    wanted += repairs.FOR_TENSORRT if target.for_tensorrt else []
    wanted += further
    wanted += repairs.FOR_FP16 if target.precision == "fp16" else []
    try:
        model, notes = repairs.apply(wanted, original.model)
    except BadInput:
        # An operator that nobody knows is the usual reason why a repair cannot be made.
        require_supported(original.model, target.engine)
        raise
    require_supported(model, target.engine)
    if target.engine.builds_plans and any(spec.dtype == "float64" for spec in original.inputs):
        notes.append("float64: TensorRT computes it in float32")
    return model, [*original.repairs, *notes]


def build_program(
    original: Original, model: onnx.ModelProto, profile: Profile, samples: Sequence[Sample], target: Target, stem: str
) -> BuiltProgram:
    """`model` is the repaired one, and each sample holds all of its outputs. Files are named after `stem`."""
    trials = scatters.Trials(profile, cache(partial(_with_ends, original, profile, [one.inputs for one in samples])))
    scatters.require_unambiguous(original.model, trials)
    in_plan = target.takes_plugins
    ours = "our plugin" if in_plan else "our kernel, between plans" if target.engine.builds_plans else "our own"
    ours = "written out in native layers" if target.standalone and not in_plan else ours
    choice = scatters.choose(model, target.scatternd, trials, ours, on_cpu=not target.for_tensorrt)
    chosen, notes = choice.ours, choice.notes
    outputs = [_output_spec(tensor, samples) for tensor in model.graph.output]
    if target.standalone:
        model, bounded = make_standalone(model, chosen, trials, with_plugins=in_plan)
        notes, guards, chosen = notes + bounded, dict[str, str](), chosen if in_plan else set()
    else:
        model, guards = add_guards(model)
    if guards:
        notes.append(f"indices: one that is out of range is now an error, in {len(guards)} of the nodes")

    compute_constants(model.graph, chosen)
    pieces = cut(model, () if in_plan else chosen)
    crossing = {name for piece in pieces for name in (piece.inputs if isinstance(piece, Piece) else piece.input)}
    crossing |= {node.input[0] for node in model.graph.node if node.output[0] in chosen}
    traced = _trace(model, sorted(crossing - set(profile.shapes)), trials)
    types = {spec.name: spec.dtype for spec in (*original.inputs, *outputs)} | dict.fromkeys(guards, "int32")
    types |= {name: one.dtype for name, one in traced.items()}
    if target.for_tensorrt:
        _require_kernel_types(model, chosen, types)
    if holds_plugins := in_plan and bool(chosen) and not target.standalone:
        register(tensorrt_library.load(target.engine.name).api)

    shapes = profile.shapes | {name: one.shapes for name, one in traced.items()}
    known_values = profile.values | {name: one.values for name, one in traced.items() if one.values}
    stages, files, values = [], dict[str, bytes](), dict[str, Range]()
    for piece in pieces:
        if not isinstance(piece, Piece):
            stages.append(Stage(list(piece.input), list(piece.output), scatter=scatters.fields_of(piece)))
            continue
        # A length that the trials never saw change may still depend on the data, and only a plan needs its range.
        stated = shapes if target.engine.builds_plans else profile.shapes
        graph = _graph_of(piece, model, types, stated, chosen if target.engine.builds_plans else set())
        file = f"{stem}{f'.{len(files)}' if len(pieces) > 1 else ''}.{'plan' if target.engine.builds_plans else 'onnx'}"
        files[file] = graph
        if target.engine.builds_plans:
            parsed = ParsedGraph(target.engine.name, graph, target.plugins if chosen else None)
            shape_values = {name: _values_of(name, known_values, shapes[name]) for name in parsed.shape_inputs()}
            values |= {name: limits for name, limits in shape_values.items() if name in profile.shapes}
            limits = {name: shapes[name] for name in piece.inputs}
            files[file] = build_or_explain(parsed, file, limits, shape_values, target.precision)
        racing = choice.racing if target.engine.builds_plans else choice.racing | chosen
        serial = any(node.output[0] in racing for node in all_nodes(onnx.GraphProto(node=piece.nodes)))
        stages.append(Stage(piece.inputs, piece.outputs, file, digest(files[file]), serial=serial))

    specs = [_input_spec(spec, profile.shapes[spec.name]) for spec in original.inputs]
    program = Program(specs, outputs, profile.shapes, values, stages, guards, holds_plugins)
    return BuiltProgram(program, files, notes, model, chosen)


@dataclass(frozen=True)
class _Traced:
    dtype: str
    shapes: Range
    values: Range | None


def _with_ends(original: Original, profile: Profile, samples: list[Tensors]) -> list[Tensors]:
    inputs = list(samples)
    for end in SMALLEST, LARGEST:
        if not has_end(profile, end, samples):
            with contextlib.suppress(BadInput):
                inputs.append(original.random_sample(profile, end, samples).inputs)
    return inputs


def _trace(model: onnx.ModelProto, names: list[str], trials: scatters.Trials) -> dict[str, _Traced]:
    """What tensors inside the model look like, on the samples and at both ends of the profile."""
    if not names:
        return {}
    session = open_session(with_outputs(model, names))
    seen: dict[str, list[tuple[str, list[int], list[int] | None]]] = {name: [] for name in names}
    for found in map(session.run, trials.inputs()):
        for name, array in found.items():
            if not isinstance(array, np.ndarray):
                raise BadInput(f"the sequence {name!r} would cross a cut at a scatter; export it as one tensor")
            could_be_shape = array.dtype.kind == "i" and array.ndim <= 1 and array.size <= 8
            seen[name].append((array.dtype.name, list(array.shape), array.ravel().tolist() if could_be_shape else None))
    traced = {}
    for name, rows in seen.items():
        shapes = range_of([shape for _, shape, _ in rows], name)
        values = [one for _, _, one in rows if one is not None]
        traced[name] = _Traced(rows[0][0], shapes, range_of(values) if values and shapes[0] == shapes[2] else None)
    return traced


def _graph_of(
    piece: Piece, model: onnx.ModelProto, types: dict[str, str], shapes: dict[str, Range], plugins: set[str]
) -> bytes:
    def described(name: str, limits: Range | None = None) -> onnx.ValueInfoProto:
        lengths = None if limits is None else [a if a == b else None for a, _, b in zip(*limits, strict=True)]
        dtype = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(types[name]))
        return onnx.helper.make_tensor_value_info(name, dtype, lengths)

    inputs = [described(name, shapes.get(name)) for name in piece.inputs]
    graph = with_graph(model, piece.nodes, inputs, list(map(described, piece.outputs)))
    _name_plugins(graph, plugins)
    return bytes(graph.SerializeToString())


def _name_plugins(model: onnx.ModelProto, outputs: set[str]) -> None:
    for node in model.graph.node:
        if node.output[0] in outputs:
            node.op_type = OPERATORS[node.op_type]


def _require_kernel_types(model: onnx.ModelProto, chosen: set[str], types: dict[str, str]) -> None:
    for node in model.graph.node:
        if node.output[0] in chosen and types[node.input[0]] not in (*VALUE_TYPES, "float64"):
            raise BadInput(f"{label(node)} has {types[node.input[0]]} data; cast it to one of {', '.join(VALUE_TYPES)}")


def _values_of(name: str, known: dict[str, Range], shapes: Range) -> Range:
    if name not in known:
        example = ":".join("x".join([value] * int(np.prod(shapes[0]))) for value in ("1", "8", "64"))
        raise BadInput(
            f"the values of {name} decide a shape, so a plan needs their range; "
            f"add `--values {shlex.quote(f'{name}:{example}')}`, with values that suit you"
        )
    return known[name]


def _input_spec(spec: TensorSpec, limits: Range) -> TensorSpec:
    """An axis that the model leaves open stays open in Triton, so that our message reaches the caller, not its own."""
    declared = spec.shape if len(spec.shape) == len(limits[0]) else ["?"] * len(limits[0])
    return TensorSpec(spec.name, spec.dtype, list(declared))


def _output_spec(tensor: onnx.ValueInfoProto, samples: Sequence[Sample]) -> TensorSpec:
    arrays = [sample.outputs[tensor.name] for sample in samples]
    low, _, high = range_of([list(array.shape) for array in arrays], tensor.name)
    inferred = spec_of(tensor).shape if tensor.type.tensor_type.elem_type else []
    stated = inferred if len(inferred) == len(low) else ["?"] * len(low)
    shape = [length if length == a == b else "?" for length, a, b in zip(stated, low, high, strict=True)]
    return TensorSpec(tensor.name, arrays[0].dtype.name, shape)
