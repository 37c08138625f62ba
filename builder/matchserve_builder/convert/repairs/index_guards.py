"""Makes an index that is out of range an error. TensorRT answers one with zeros, or writes outside the tensor.

Each guarded node gets indices that are safe and not negative, and the graph gets an output that counts the bad ones.
"""

import itertools
from collections.abc import Iterator
from copy import deepcopy

import numpy as np
import onnx
from onnx import helper

from matchserve_builder.convert.dataflow import DataFlow, attributes_of, label, subgraphs
from matchserve_builder.convert.rewriting import SAFE_INDICES, metadata_of

BY_AXIS = ("Gather", "GatherElements", "ScatterElements")
BY_TUPLE = ("GatherND", "ScatterND")
PREFIX = "matchserve_guard"


def add_guards(model: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, str]]:
    """A guarded copy, and the node that each new output watches."""
    guarded = deepcopy(model)
    guards = _guard_graph(DataFlow(guarded.graph), (f"{PREFIX}_{number}" for number in itertools.count()))
    guarded.graph.output.extend(map(_count, guards))
    return guarded, guards


def needs_guard(node: onnx.NodeProto, flow: DataFlow) -> bool:
    """Indices that follow from shapes alone are tried by the check, at both ends of the profile."""
    return node.op_type in BY_AXIS + BY_TUPLE and node.input[1] in flow.from_values and not _are_ranks(node, flow)


def _guard_graph(flow: DataFlow, names: Iterator[str]) -> dict[str, str]:
    nodes, guards = [], dict[str, str]()
    for node in flow.graph.node:
        if needs_guard(node, flow):
            name = next(names)
            nodes += _guard(node, name)
            node.input[1], guards[name] = f"{name}/safe", label(node)
        for body in subgraphs(node):
            for inner, watched in _guard_graph(DataFlow(body, flow), names).items():
                name = next(names)
                nodes += (_out_of_branch if node.op_type == "If" else _out_of_loop)(node, body, inner, name)
                guards[name] = watched
        nodes.append(deepcopy(node))
    del flow.graph.node[:]
    flow.graph.node.extend(nodes)
    return guards


def _out_of_branch(node: onnx.NodeProto, body: onnx.GraphProto, inner: str, name: str) -> list[onnx.NodeProto]:
    (other,) = (branch for branch in subgraphs(node) if all(inner not in one.output for one in branch.node))
    other.node.append(_zero(f"{name}/none"))
    other.output.append(_count(f"{name}/none"))
    body.output.append(_count(inner))
    node.output.append(name)
    return []


def _out_of_loop(node: onnx.NodeProto, body: onnx.GraphProto, inner: str, name: str) -> list[onnx.NodeProto]:
    """The count becomes the first value that the loop carries. Returns the nodes that must come before the loop."""
    # A Loop's inputs start with its trip count and condition, and its body's outputs with the condition.
    inputs, outputs = (2, 1) if node.op_type == "Loop" else (0, 0)
    node.input.extend([""] * (inputs - len(node.input)))
    node.input.insert(inputs, f"{name}/none")
    body.input.insert(inputs, _count(f"{name}/before"))
    body.node.append(helper.make_node("Add", [f"{name}/before", inner], [f"{name}/after"], f"{name}/after"))
    body.output.insert(outputs, _count(f"{name}/after"))
    node.output.insert(0, name)
    return [_zero(f"{name}/none")]


def _count(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.INT32, [1])


def _zero(name: str) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], name, value=onnx.numpy_helper.from_array(np.zeros(1, np.int32)))


def _are_ranks(node: onnx.NodeProto, flow: DataFlow) -> bool:
    """Whether the indices came from ranking the same tensor along the same axis, or from a repair that vouches."""
    if metadata_of(node, SAFE_INDICES):
        return True
    source = flow.made_by(node.input[1], "TopK")
    if source is None or node.op_type in BY_TUPLE or (source.input[0], source.output[1]) != tuple(node.input[:2]):
        return False
    return bool(attributes_of(source).get("axis", -1) == attributes_of(node).get("axis", 0))


def _guard(node: onnx.NodeProto, name: str) -> list[onnx.NodeProto]:
    nodes: list[onnx.NodeProto] = []

    def op(kind: str, *inputs: str, output: str = "", **attributes: object) -> str:
        output = output or f"{name}/{len(nodes)}"
        nodes.append(helper.make_node(kind, inputs, [output], output, None, None, None, **attributes))
        return output

    def constant(value: object) -> str:
        return op("Constant", value=onnx.numpy_helper.from_array(np.array(value, np.int64)))

    data, attributes = node.input[0], attributes_of(node)
    indices, zero = op("Cast", node.input[1], to=onnx.TensorProto.INT64), constant(0)
    if node.op_type in BY_AXIS:
        lengths = op("Gather", op("Shape", data), constant(attributes.get("axis", 0)))
    else:
        indexed = op("Shape", data, start=attributes.get("batch_dims", 0))
        lengths = op("Slice", indexed, constant([0]), op("Shape", indices, start=-1))
    wrapped = op("Where", op("Less", indices, zero), op("Add", indices, lengths), indices)
    bad = op("Or", op("Less", wrapped, zero), op("GreaterOrEqual", wrapped, lengths))
    op("Where", bad, zero, wrapped, output=f"{name}/safe")
    op("ReduceSum", op("Reshape", op("Cast", bad, to=onnx.TensorProto.INT32), constant([-1])), output=name)
    return nodes
