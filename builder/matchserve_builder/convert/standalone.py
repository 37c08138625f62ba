"""Makes a graph safe with nothing of matchserve around it: no output that counts bad indices, and no cut at a scatter.

A plan cannot raise an error. So a gather takes the nearest entry for an index that is out of range, and a scatter drops
that update, as the plugin does.
"""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from copy import deepcopy

import numpy as np
import onnx

from matchserve_builder.convert import native_scatters
from matchserve_builder.convert.dataflow import DataFlow, all_nodes, attributes_of, subgraphs, with_outputs
from matchserve_builder.convert.native_scatters import Operands
from matchserve_builder.convert.node_writer import NodeWriter
from matchserve_builder.convert.original import open_session
from matchserve_builder.convert.repairs.index_guards import BY_AXIS, needs_guard
from matchserve_builder.convert.scatters import Trials
from matchserve_plugins.operators import OPERATORS

PREFIX = "matchserve_bounds"


def make_standalone(
    model: onnx.ModelProto, scatters: Collection[str], trials: Trials, *, with_plugins: bool
) -> tuple[onnx.ModelProto, list[str]]:
    """A changed copy, and what changed.

    `scatters` names the outputs of those that TensorRT's own layer would get wrong. They are left for the plugins, or
    else written in native layers.
    """
    native = {} if with_plugins else _largest_operands(model, scatters, trials)
    opset = next(one.version for one in model.opset_import if one.domain in ("", "ai.onnx"))
    # The graph may have been through this before.
    earlier = [re.match(rf"{PREFIX}_(\d+)/", name) for node in all_nodes(model.graph) for name in node.output]
    first = max((int(found[1]) + 1 for found in earlier if found), default=0)
    result, numbers = deepcopy(model), itertools.count(first)
    _bound_graph(DataFlow(result.graph), numbers, native, set(scatters) - set(native), opset)
    note = "indices: out of range, a gather takes the nearest entry and a scatter drops the update"
    return result, [note] if scatters or next(numbers) > first else []


def _largest_operands(model: onnx.ModelProto, scatters: Collection[str], trials: Trials) -> dict[str, Operands]:
    nodes = [node for node in model.graph.node if node.output[0] in scatters]
    if not nodes:
        return {}
    session = open_session(with_outputs(model, [name for node in nodes for name in node.input]))
    seen = [{name: (one.dtype.name, one.shape) for name, one in session.run(x).items()} for x in trials.inputs()]

    def largest(name: str) -> list[int]:
        return [max(lengths) for lengths in zip(*(found[name][1] for found in seen), strict=True)]

    return {node.output[0]: Operands(seen[0][node.input[0]][0], *map(largest, node.input)) for node in nodes}


def _bound_graph(
    flow: DataFlow, numbers: Iterator[int], native: Mapping[str, Operands], for_plugins: set[str], opset: int
) -> None:
    nodes = []
    for node in flow.graph.node:
        for body in subgraphs(node):
            _bound_graph(DataFlow(body, flow), numbers, {}, set(), opset)
        if node.output[0] in native or (needs_guard(node, flow) and node.output[0] not in for_plugins):
            op = NodeWriter(f"{PREFIX}_{next(numbers)}")
            if node.op_type in OPERATORS:
                _scatter(op, node, native.get(node.output[0]), opset)
            else:
                _gather(op, node)
            nodes += op.nodes
        else:
            nodes.append(deepcopy(node))
    del flow.graph.node[:]
    flow.graph.node.extend(nodes)


def _from_the_start(op: NodeWriter, node: onnx.NodeProto) -> tuple[str, str]:
    """The node's indices, with those that count from the end turned round, and the lengths that they index."""
    data, attributes, indices = node.input[0], attributes_of(node), op.cast(node.input[1], np.int64)
    if node.op_type in BY_AXIS:
        lengths = op.length(data, attributes.get("axis", 0))
    else:
        indexed = op("Shape", data, start=attributes.get("batch_dims", 0))
        lengths = op("Slice", indexed, op.constant([0]), op("Shape", indices, start=-1))
    return op("Where", op("Less", indices, op.constant(0)), op("Add", indices, lengths), indices), lengths


def _gather(op: NodeWriter, node: onnx.NodeProto) -> None:
    indices, lengths = _from_the_start(op, node)
    nearest = op("Max", op("Min", indices, op("Sub", lengths, op.constant(1))), op.constant(0))
    op(node.op_type, node.input[0], nearest, output=node.output[0], name=node.name, **attributes_of(node))


def _scatter(op: NodeWriter, node: onnx.NodeProto, native: Operands | None, opset: int) -> None:
    """The data gets a spare entry at the end of an axis, which takes the bad updates and is then cut off."""
    data, axis, zero = node.input[0], attributes_of(node).get("axis", 0), op.constant(0)
    indices, lengths = _from_the_start(op, node)
    is_bad, spare = op("Or", op("Less", indices, zero), op("GreaterOrEqual", indices, lengths)), lengths
    if node.op_type == "ScatterND":
        is_bad = op.cast(op.reduce("ReduceSum", op.cast(is_bad, np.int32), -1, opset, keep=True), bool)
        spare = op("Where", op("Equal", op.count_to(op.length(indices, -1)), zero), lengths, zero)
    indices = op("Where", is_bad, spare, indices)
    longer = op("Concat", data, op.slice(data, axis, 0, 1), axis=axis)
    if native:
        written = native_scatters.write(op, node, longer, indices, native, opset)
    else:
        written = op(node.op_type, longer, indices, node.input[2], name=node.name, **attributes_of(node))
    op.slice(written, axis, 0, -1, output=node.output[0])
