"""Finds the scatters whose reduction PyTorch's exporters leave out. Such a file is wrong where an index repeats.

The TorchScript exporter writes `index_put(accumulate=True)`, `index_add` and, below opset 16, `scatter_add` as a plain
scatter into zeros, which it then adds. The dynamo exporter writes `scatter_reduce("mean")` as a plain scatter.
"""

import re
from collections.abc import Iterator

import onnx

from matchserve_builder.convert import distinct, repairs
from matchserve_builder.convert.dataflow import DataFlow, all_nodes, attributes_of, label, remove_attribute
from matchserve_builder.convert.repairs import opset
from matchserve_builder.convert.rewriting import metadata_of
from matchserve_runtime.errors import BadInput

SCATTERS = ("Scatter", "ScatterElements", "ScatterND")
# Where the dynamo exporter records the call that a node came from.
CALL = "pkg.torch.onnx.fx_node"
NAMED_REDUCTION = re.compile(r"aten\.(?:scatter|index)_reduce.*, (sum|prod|mean|amax|amin)\), kwargs")
SHAPING = ("Cast", "Expand", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def restore(model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[str]]:
    """The model with those sums put back that can only have been sums, and what changed."""
    _require_named_reductions(model)
    if not any(_certain_sums(model)):
        return model, []
    # A scatter takes a reduction from opset 16 on.
    model, notes = repairs.apply([opset.repair], model)
    for node in list(_certain_sums(model)):
        remove_attribute(node, "reduction")
        node.attribute.append(onnx.helper.make_attribute("reduction", "add"))
        notes.append(f"{label(node)}: restored the reduction add, which PyTorch's exporter drops")
    return model, notes


def possible_sums(model: onnx.ModelProto) -> Iterator[tuple[DataFlow, onnx.NodeProto]]:
    if model.producer_name != "pytorch":
        return
    for flow in DataFlow(model.graph).nested():
        for node in filter(_is_plain_scatter, flow.graph.node):
            readers = [(reader.op_type, reader.input[-1]) for reader in flow.consumers[node.output[0]]]
            is_added = readers == [("Add", node.output[0])] and not _call_of(node) and _is_zero(flow, node.input[0])
            if is_added and not distinct.from_structure(flow, node).is_distinct:
                yield flow, node


def refusal_of_sum(node: onnx.NodeProto) -> BadInput:
    return BadInput(
        f"{label(node)} may have lost the reduction add, which PyTorch's TorchScript exporter drops from index_add and "
        "index_put(accumulate=True), and the file does not show whether a repeated index should count once or each "
        "time; export the model with dynamo=True"
    )


def _certain_sums(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """An assignment to a repeated index means something only if its values agree, as they do in a mask or a copy."""
    for flow, node in possible_sums(model):
        indices, updates = (_unshaped(flow, name) for name in node.input[1:])
        source = flow.producer.get(updates)
        is_copy = source and source.op_type.startswith("Gather") and _unshaped(flow, source.input[1]) == indices
        if updates in flow.from_values and any(length != 1 for length in flow.shape(updates, [None])) and not is_copy:
            yield node


def _require_named_reductions(model: onnx.ModelProto) -> None:
    scatters = [node for node in all_nodes(model.graph) if node.op_type in SCATTERS]
    reducing = {_call_of(node) for node in scatters if not _is_plain_scatter(node)}
    for node in scatters:
        if (named := NAMED_REDUCTION.search(_call_of(node))) and _call_of(node) not in reducing:
            raise BadInput(
                f"{label(node)} was scatter_reduce with {named[1]} in PyTorch, and the exporter dropped that "
                "reduction; compute it from scatter_add, dividing a mean's sums by its counts, and export again"
            )


def _call_of(node: onnx.NodeProto) -> str:
    return metadata_of(node, CALL)


def _is_plain_scatter(node: onnx.NodeProto) -> bool:
    return node.op_type in SCATTERS and attributes_of(node).get("reduction", "none") == "none"


def _unshaped(flow: DataFlow, name: str) -> str:
    node = flow.made_by(name, *SHAPING)
    return _unshaped(flow, node.input[0]) if node else name


def _is_zero(flow: DataFlow, name: str) -> bool:
    name = _unshaped(flow, name)
    if node := flow.made_by(name, "ConstantOfShape"):
        return not any(onnx.numpy_helper.to_array(attribute.t).any() for attribute in node.attribute)
    values = flow.constant(name)
    return values is not None and not values.any()
