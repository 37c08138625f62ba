"""Cuts a graph at some of its nodes, into the graphs that run before, between and after them."""

from collections.abc import Collection
from dataclasses import dataclass

import onnx

from matchserve_builder.convert.dataflow import DataFlow, inputs_of


@dataclass(frozen=True)
class Piece:
    nodes: list[onnx.NodeProto]
    inputs: list[str]
    outputs: list[str]


def cut(model: onnx.ModelProto, at: Collection[str]) -> list[Piece | onnx.NodeProto]:
    """`at` names the outputs of the nodes to leave out. They come back as they are, in running order."""
    flow = DataFlow(model.graph)
    cuts = [node for node in flow.graph.node if node.output[0] in at]
    available = {tensor.name for tensor in model.graph.input}
    # A tensor that decides a shape cannot easily cross between plans, so what follows from shapes is computed again.
    crossing = flow.downstream([*available, *at])
    steps: list[tuple[list[onnx.NodeProto], list[str]]] = []
    for wanted, node in [
        *((list(node.input), node) for node in cuts),
        ([one.name for one in model.graph.output], None),
    ]:
        nodes = flow.needed_for(wanted, available)
        steps.append((nodes, wanted))
        available.update(name for one in nodes for name in one.output if name in crossing)
        available.update(node.output if node else ())

    pieces: list[Piece | onnx.NodeProto] = []
    later: set[str] = set()
    for (nodes, wanted), node in reversed(list(zip(steps, [*cuts, None], strict=True))):
        made = dict.fromkeys(name for one in nodes for name in one.output if name)
        read = dict.fromkeys(name for one in nodes for name in inputs_of(one))
        inputs = [name for name in read if name not in made and name not in flow.weights]
        outputs = [name for name in made if name in wanted or (name in later and name in crossing)]
        pieces += ([node] if node else []) + ([Piece(nodes, inputs, outputs)] if outputs else [])
        later.update(inputs, wanted)
    return pieces[::-1]


def compute_constants(graph: onnx.GraphProto, at: Collection[str]) -> None:
    """Only a node's output can leave a piece, so a weight that is an output, or an operand at a cut, gets a node."""
    outputs = {tensor.name for tensor in graph.output}
    for tensor in [tensor for tensor in graph.initializer if tensor.name in outputs]:
        graph.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
        graph.initializer.remove(tensor)
    weights = {tensor.name for tensor in graph.initializer}
    for node in [node for node in graph.node if node.output[0] in at]:
        for position, name in enumerate(node.input):
            if name in weights:
                node.input[position] = f"{node.output[0]}/operand{position}"
                graph.node.insert(0, onnx.helper.make_node("Identity", [name], [node.input[position]]))
