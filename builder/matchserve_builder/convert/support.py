"""Lists every node that the engine cannot run, all at once."""

from collections import defaultdict
from copy import deepcopy

import onnx

from matchserve_builder.convert.dataflow import all_nodes, inputs_of, remove_attribute, with_graph
from matchserve_builder.plans.compiler import ParsedGraph
from matchserve_builder.plans.engine_choice import Engine
from matchserve_plugins.operators import OPERATORS
from matchserve_runtime.engines import onnx_runtime
from matchserve_runtime.errors import BadInput
from matchserve_runtime.store.manifest import ONNX_RUNTIME, TENSORRT, TENSORRT_RTX

UNKNOWN, UNCHECKABLE = "not a standard operator", "its result is random, and cannot be checked"
RANDOM = ("Random", "Bernoulli", "Multinomial")
# These parse in TensorRT for RTX, or half do, but it has no tensors whose shape depends on the data.
DATA_DEPENDENT = ("NonZero", "NonMaxSuppression")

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

    nodes = defaultdict(list)
    for name, fault in faults.items():
        nodes[fault].append(name)
    lines = [f"  {operator}, {reason}: {', '.join(names)}" for (operator, reason), names in nodes.items()]
    others = f"{TENSORRT} or {ONNX_RUNTIME}" if engine.name == TENSORRT_RTX else ONNX_RUNTIME
    elsewhere = "" if any(reason in (UNKNOWN, UNCHECKABLE) for _, reason in nodes) else f", or try --engine {others}"
    remedy = f"Export the model without them{elsewhere}"
    raise BadInput("\n".join([f"{engine.name} cannot run {len(faults)} of the model's nodes:", *lines, remedy]))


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
