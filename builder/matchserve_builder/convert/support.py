"""Lists every node that the engine cannot run, all at once."""

import bisect
from collections import defaultdict
from collections.abc import Mapping
from copy import deepcopy

import onnx

from matchserve_builder.convert.dataflow import DataFlow, all_nodes, inputs_of, label, remove_attribute, with_graph
from matchserve_builder.convert.reading import spec_of
from matchserve_builder.convert.rewriting import DECLINED, metadata_of
from matchserve_builder.plans.compiler import BuildRefused, ParsedGraph
from matchserve_builder.plans.engine_choice import Engine
from matchserve_plugins.operators import OPERATORS
from matchserve_runtime.engines import onnx_runtime
from matchserve_runtime.errors import BadInput
from matchserve_runtime.store.manifest import ONNX_RUNTIME, TENSORRT, TENSORRT_RTX
from matchserve_runtime.store.program import Range

UNKNOWN, UNCHECKABLE = "not a standard operator", "its result is random, and cannot be checked"
RANDOM = ("Random", "Bernoulli", "Multinomial")
# These parse in TensorRT for RTX, or half do, but it has no tensors whose shape depends on the data.
DATA_DEPENDENT = ("NonZero", "NonMaxSuppression")
# Mainline TensorRT has these, as layers or as plugins of NVIDIA's.
MAINLINE_ONLY = (*DATA_DEPENDENT, "DeformConv", "RoiAlign")

Faults = dict[str, tuple[str, str]]


def require_supported(model: onnx.ModelProto, engine: Engine) -> None:
    schemas = onnx_runtime.load_library().capi.onnxruntime_pybind11_state.get_all_operator_schema()
    known = {(schema.domain, schema.name) for schema in schemas}
    faults: Faults = {}
    for node in all_nodes(model.graph):
        if ("" if node.domain == "ai.onnx" else node.domain, node.op_type) not in known:
            faults[node.name] = node.op_type, UNKNOWN
        elif node.op_type.startswith(RANDOM):
            faults[node.name] = node.op_type, UNCHECKABLE
        elif engine.name == TENSORRT_RTX and node.op_type in DATA_DEPENDENT:
            faults[node.name] = node.op_type, "the shape of its output depends on the data"
    if engine.builds_plans:
        faults = _refused_by_parser(model, engine.name) | faults
    if not faults:
        return
    for node in all_nodes(model.graph):
        if node.name in faults and (declined := metadata_of(node, DECLINED)):
            faults[node.name] = node.op_type, f"{faults[node.name][1]}, and it cannot be rewritten, because {declined}"

    nodes = defaultdict(list)
    for name, fault in faults.items():
        nodes[fault].append(name)
    lines = [f"  {operator}, {reason}: {', '.join(names)}" for (operator, reason), names in nodes.items()]
    mainline_may = engine.name == TENSORRT_RTX and all(operator in MAINLINE_ONLY for operator, _ in nodes)
    others = f"{TENSORRT} or {ONNX_RUNTIME}" if mainline_may else ONNX_RUNTIME
    elsewhere = "" if any(reason in (UNKNOWN, UNCHECKABLE) for _, reason in nodes) else f", or try --engine {others}"
    remedy = f"Export the model without them{elsewhere}"
    raise BadInput("\n".join([f"{engine.name} cannot run {len(faults)} of the model's nodes:", *lines, remedy]))


def build_or_explain(
    parsed: ParsedGraph, file: str, shapes: Mapping[str, Range], values: Mapping[str, Range], precision: str
) -> bytes:
    """The plan. The builder's refusals seldom name a node, so the shortest start of the graph that fails is sought."""
    try:
        return parsed.build(file, shapes, values, precision)
    except BuildRefused as error:
        refusal = error
    model = onnx.shape_inference.infer_shapes(onnx.ModelProto.FromString(parsed.graph))
    flow, described = DataFlow(model.graph), {one.name: one for one in (*model.graph.value_info, *model.graph.output)}
    places = [at for at, node in enumerate(model.graph.node) if node.op_type != "Constant"]

    def fails(place: int) -> bool:
        nodes = list(model.graph.node)[: place + 1]
        read = {name for node in nodes for name in inputs_of(node)}
        ends = [name for node in nodes for name in node.output if name in described and name not in read]
        outputs = [described[name] for name in ends if not flow.made_by(name, "Constant")]
        start = ParsedGraph(
            parsed.engine, with_graph(model, nodes, model.graph.input, outputs).SerializeToString(), parsed.plugins
        )
        if start.errors or not outputs:
            return False
        try:
            start.build(
                file, shapes, {name: values[name] for name in start.shape_inputs() if name in values}, precision
            )
        except BuildRefused:
            return True
        return False

    node = model.graph.node[places[bisect.bisect_left(places[:-1], True, key=fails)]]
    operands = ", ".join(_described(name, model) for name in node.input if name)
    raise BadInput(
        f"{parsed.engine} cannot build {label(node)}: it has no layer for that operator on {operands}, or not at "
        f"every shape in the range. Export that step in other types or operators, narrow --shape, or use "
        f"--engine {ONNX_RUNTIME}.\nTensorRT said: {refusal.reason}"
    ) from refusal


def _described(name: str, model: onnx.ModelProto) -> str:
    """A tensor's type and shape, as far as the graph states them."""
    graph = model.graph
    weights = [onnx.helper.make_tensor_value_info(one.name, one.data_type, one.dims) for one in graph.initializer]
    for tensor in *graph.input, *graph.value_info, *graph.output, *weights:
        if tensor.name == name and tensor.type.tensor_type.elem_type:
            spec = spec_of(tensor)
            return f"{spec.dtype}[{', '.join('?' if isinstance(one, str) else str(one) for one in spec.shape)}]"
    return repr(name)


def _refused_by_parser(model: onnx.ModelProto, engine: str) -> Faults:
    """The parser stops at the first node that it fails to import, so that one is taken out and it is asked again."""
    trial = deepcopy(model)
    for node in trial.graph.node:
        if node.op_type in OPERATORS:
            # Our kernels take over where there is a reduction.
            remove_attribute(node, "reduction")
    described = {one.name: one for one in model.graph.value_info if one.type.tensor_type.HasField("shape")}
    faults: Faults = {}
    while errors := ParsedGraph(engine, trial.SerializeToString()).errors:
        new = {error.node or "(no name)": (error.operator or "the graph", error.reason) for error in errors}
        if new.keys() <= faults.keys():
            break
        faults |= new
        trial = _without(trial, set(faults), described)
    return faults


def _without(model: onnx.ModelProto, names: set[str], described: dict[str, onnx.ValueInfoProto]) -> onnx.ModelProto:
    """What the nodes gave becomes an input. Where its type is not known, whatever reads it goes too."""
    inputs, lost, nodes = list(model.graph.input), set[str](), []
    for node in model.graph.node:
        if node.name in names or lost.intersection(inputs_of(node)):
            inputs += [described[name] for name in node.output if name in described]
            lost.update(name for name in node.output if name not in described)
        else:
            nodes.append(node)
    # The parser imports every node, whether or not an output needs it.
    return with_graph(model, nodes, inputs, [])
