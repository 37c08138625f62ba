"""Who makes and who reads each tensor of a graph."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import onnx

from matchserve_runtime.arrays import Array

# These read a tensor's shape, and none of its values.
SHAPE_READERS = ("Shape", "Size")


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [graph for one in node.attribute for graph in ([one.g] if one.HasField("g") else one.graphs)]


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for inner in subgraphs(node):
            yield from all_nodes(inner)


def inputs_of(node: onnx.NodeProto) -> list[str]:
    """The tensors that a node reads, including those that the body of an If, a Loop or a Scan takes from outside."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        local = {tensor.name for tensor in (*graph.input, *graph.initializer)}
        local.update(name for inner in graph.node for name in inner.output)
        used = [*(name for inner in graph.node for name in inputs_of(inner)), *(one.name for one in graph.output)]
        names += [name for name in used if name not in local]
    return names


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    values = {one.name: onnx.helper.get_attribute_value(one) for one in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


def remove_attribute(node: onnx.NodeProto, name: str) -> None:
    for attribute in [one for one in node.attribute if one.name == name]:
        node.attribute.remove(attribute)


def label(node: onnx.NodeProto) -> str:
    return f"{node.op_type} node {node.name or node.output[0]!r}"


class DataFlow:
    """The graph must be in topological order, and must not change afterwards."""

    def __init__(self, graph: onnx.GraphProto, outer: "DataFlow | None" = None) -> None:
        """The body of an If, a Loop or a Scan also sees the tensors of the `outer` graph."""
        self.graph, self.is_body = graph, outer is not None
        self.weights: dict[str, onnx.TensorProto] = {tensor.name: tensor for tensor in graph.initializer}
        self.producer: dict[str, onnx.NodeProto] = {name: node for node in graph.node for name in node.output}
        described = (*graph.input, *graph.value_info, *graph.output)
        self._types: dict[str, onnx.TypeProto] = {tensor.name: tensor.type for tensor in described}
        self.consumers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in inputs_of(node):
                self.consumers[name].append(node)
        fed = [tensor.name for tensor in graph.input]
        if outer:
            self.weights, self.producer = outer.weights | self.weights, outer.producer | self.producer
            self._types, fed = outer._types | self._types, [*outer.from_values, *fed]
        # The inputs' values reach these tensors. Every other one follows from constants and shapes.
        self.from_values: set[str] = self.downstream(fed)

    def nested(self) -> Iterator["DataFlow"]:
        """This graph's flow, and that of every body within it."""
        yield self
        for node in self.graph.node:
            for body in subgraphs(node):
                yield from DataFlow(body, self).nested()

    def shape(self, name: str, unknown: Sequence[None] = ()) -> Sequence[int | None]:
        """A tensor's shape as far as the graph states it, with None for a length that varies."""
        if name not in self._types or not self._types[name].tensor_type.HasField("shape"):
            return unknown
        return [axis.dim_value or None for axis in self._types[name].tensor_type.shape.dim]

    def downstream(self, names: Iterable[str]) -> set[str]:
        """These tensors, and those that their values reach."""
        reached = set(names)
        for node in self.graph.node:
            if node.op_type not in SHAPE_READERS and reached.intersection(inputs_of(node)):
                reached.update(node.output)
        return reached

    def needed_for(self, names: Iterable[str], known: Collection[str] = ()) -> list[onnx.NodeProto]:
        """The nodes, in order, that compute these tensors from the `known` ones."""
        needed, nodes = {name for name in names if name not in known}, []
        for node in reversed(self.graph.node):
            if needed.intersection(node.output):
                needed.update(name for name in inputs_of(node) if name not in known)
                nodes.append(node)
        return nodes[::-1]

    def constant(self, name: str) -> Array | None:
        if node := self.made_by(name, "Identity"):
            return self.constant(node.input[0])
        literal = self.made_by(name, "Constant")
        tensor = attributes_of(literal).get("value") if literal else self.weights.get(name)
        return None if tensor is None else onnx.numpy_helper.to_array(tensor)

    def scalar_operand(self, node: onnx.NodeProto | None) -> float | None:
        """A node's second input, if that is one constant number."""
        value = self.constant(node.input[1]) if node and len(node.input) > 1 else None
        return None if value is None or value.size != 1 else round(float(value.item()), 8)

    def made_by(self, name: str, *kinds: str) -> onnx.NodeProto | None:
        """The node that makes a tensor, if it is of one of these kinds."""
        node = self.producer.get(name)
        return node if node and node.op_type in kinds else None

    def before(self, name: str, *kinds: str) -> onnx.NodeProto | None:
        """The nearest node of these kinds whose values reach a tensor."""
        return _nearest(self._making([name]), lambda node: self._making(node.input), kinds)

    def after(self, name: str, *kinds: str) -> onnx.NodeProto | None:
        """The nearest node of these kinds that a tensor's values reach."""
        return _nearest(self.consumers[name], lambda node: self._reading(node.output), kinds)

    def _making(self, names: Iterable[str]) -> list[onnx.NodeProto]:
        return [self.producer[name] for name in names if name in self.producer]

    def _reading(self, names: Iterable[str]) -> list[onnx.NodeProto]:
        return [node for name in names for node in self.consumers[name]]


def _nearest(
    start: Iterable[onnx.NodeProto], step: Callable[[onnx.NodeProto], Iterable[onnx.NodeProto]], kinds: Collection[str]
) -> onnx.NodeProto | None:
    waiting, seen = deque(start), set()
    while waiting:
        node = waiting.popleft()
        if node.op_type in kinds:
            return node
        if node.op_type not in SHAPE_READERS and node.output[0] not in seen:
            seen.add(node.output[0])
            waiting.extend(step(node))
    return None


def with_outputs(model: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    """A copy that computes just these tensors. Their types are left for the engine to work out."""
    names, flow = list(dict.fromkeys(names)), DataFlow(model.graph)
    outputs = [onnx.ValueInfoProto(name=name) for name in names]
    return with_graph(model, flow.needed_for(names), model.graph.input, outputs)


def with_graph(
    model: onnx.ModelProto,
    nodes: list[onnx.NodeProto],
    inputs: Iterable[onnx.ValueInfoProto],
    outputs: list[onnx.ValueInfoProto],
) -> onnx.ModelProto:
    used = {name for node in nodes for name in inputs_of(node)} | {tensor.name for tensor in outputs}
    weights = [tensor for tensor in model.graph.initializer if tensor.name in used]
    graph = onnx.helper.make_graph(nodes, model.graph.name or "model", list(inputs), outputs, weights)
    return onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
