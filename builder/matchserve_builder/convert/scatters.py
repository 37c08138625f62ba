"""Decides which scatter nodes the engine's own layer gets exactly right, and which need our kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from matchserve_builder.convert.flow import Flow, all_nodes, attributes_of, label, subgraphs, with_outputs
from matchserve_builder.convert.original import open_session
from matchserve_plugins.operators import OPERATORS
from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.errors import BadInput

MODES = ("auto", "plugin", "native")


def fields_of(node: onnx.NodeProto) -> dict[str, Any]:
    attributes = attributes_of(node)
    return {
        "operator": node.op_type,
        "reduction": attributes.get("reduction", "none"),
        "axis": attributes.get("axis", 0),
    }


def choose(model: onnx.ModelProto, mode: str, samples: Sequence[Tensors], ours: str) -> tuple[set[str], list[str]]:
    """The outputs of the nodes that go to our kernels, which are called `ours`, and a line on every choice."""
    flow = Flow(model.graph)
    nodes = [node for node in model.graph.node if node.op_type in OPERATORS]
    repeating = _repeat_indices(model, [node for node in nodes if node.input[1] not in flow.from_values], samples)
    chosen, notes = set(), []
    for node in nodes:
        reduction, source = fields_of(node)["reduction"], flow.producer.get(node.input[1])
        if reduction != "none":
            exact, why = False, f"it reduces with {reduction}"
        elif node.input[1] not in flow.from_values:
            exact = node.name not in repeating
            why = "its indices follow from shapes and do not repeat" if exact else "its indices repeat"
        else:
            exact = source is not None and _ranks_along_axis(source, node)
            why = "its indices come from a TopK" if exact else "its indices may repeat"

        if mode == "native" and reduction != "none":
            raise BadInput(f"{label(node)} reduces with {reduction}, which needs the plugin; drop --scatternd native")
        if mode == "plugin" or (mode == "auto" and not exact):
            chosen.add(node.output[0])
            notes.append(f"{label(node)}: {ours}, " + ("as asked" if mode == "plugin" else f"because {why}"))
        elif exact:
            notes.append(f"{label(node)}: native, because {why}")
        else:
            notes.append(f"{label(node)}: native, as asked, though {why} and then the result is undefined")
    inner = [one for node in model.graph.node for graph in subgraphs(node) for one in all_nodes(graph)]
    warning = "native, because it is inside an If or a Loop; repeated indices give an undefined result"
    return chosen, notes + [f"{label(node)}: {warning}" for node in inner if node.op_type in OPERATORS]


def _ranks_along_axis(source: onnx.NodeProto, node: onnx.NodeProto) -> bool:
    same_axis = attributes_of(source).get("axis", -1) == fields_of(node)["axis"]
    return bool(source.op_type == "TopK" and node.op_type == "ScatterElements" and same_axis)


def _repeat_indices(model: onnx.ModelProto, nodes: list[onnx.NodeProto], samples: Sequence[Tensors]) -> set[str]:
    if not nodes:
        return set()
    session = open_session(with_outputs(model, [name for node in nodes for name in node.input[:2]]))
    return {
        node.name
        for found in map(session.run, samples)
        for node in nodes
        if _repeats(node, found[node.input[0]].shape, found[node.input[1]])
    }


def _repeats(node: onnx.NodeProto, shape: tuple[int, ...], indices: Array) -> bool:
    if indices.size == 0:
        return False
    if node.op_type == "ScatterND":
        rows = np.ravel_multi_index(tuple(np.moveaxis(indices, -1, 0)), shape[: indices.shape[-1]], "wrap")
        ordered, axis = np.sort(rows, axis=None), 0
    else:
        axis = fields_of(node)["axis"]
        ordered = np.sort(indices % shape[axis], axis=axis)
    return not np.diff(ordered, axis=axis).all()
