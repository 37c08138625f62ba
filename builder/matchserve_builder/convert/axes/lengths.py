"""Follows the length of the axis through the arithmetic of shapes. It may size a tensor, and never be a value."""

import contextlib

import numpy as np
import onnx_ir as ir

from matchserve_builder.convert.axes.state import COUNT, MULTIPLE, Entry, Followed, shape_of
from matchserve_builder.convert.rewriting import Declined, constant_of

# The operand of each of these that is the shape of its result.
SHAPE_OPERANDS = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Resize": 3}
INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)


def follow(followed: Followed, node: ir.Node) -> bool:
    """Whether the node only computes a shape."""
    holding = [position for position, value in enumerate(node.inputs) if value in followed.lengths]
    if node.op_type not in ("Shape", "Size") and holding in ([], [SHAPE_OPERANDS.get(node.op_type)]):
        return False
    entries = _result(followed, node)
    if COUNT in entries or MULTIPLE in entries:
        followed.lengths[node.outputs[0]] = entries
    elif entries:
        followed.other_lengths[node.outputs[0]] = entries
    return True


def follow_others(followed: Followed, node: ir.Node) -> None:
    """Anything may be computed from the other lengths. Knowing where they end up only helps to prove a reshape."""
    if any(value in followed.other_lengths for value in node.inputs):
        with contextlib.suppress(Declined):
            if entries := _result(followed, node):
                followed.other_lengths[node.outputs[0]] = entries


def _result(followed: Followed, node: ir.Node) -> list[Entry]:
    kind, first, attributes = node.op_type, node.inputs[0], node.attributes
    constants = [constant_of(value) for value in node.inputs[1:]]
    if kind in ("Shape", "Size"):
        if first is None or first not in followed.axes:
            return []
        entries = followed.shape_entries(first)
        return [MULTIPLE] if kind == "Size" else entries[attributes.get_int("start") : attributes.get_int("end")]
    if kind == "Equal" and _is_negative(node.inputs[1]):
        return []
    if kind == "Where" and (test := first and first.producer()) and test.op_type == "Equal":
        # The exporter turns each length of -1 into 1, and no real length is negative.
        if test.inputs[0] is node.inputs[2] and _is_negative(test.inputs[1]) and node.inputs[1] not in followed.lengths:
            return [None if entry == -1 else entry for entry in followed.entries(node.inputs[2])]
    elif kind == "Concat":
        return [entry for value in node.inputs for entry in followed.entries(value)]
    elif kind == "Mul":
        factors = [followed.entries(value) for value in node.inputs]
        if all(len(one) == 1 for one in factors) and sum(value in followed.lengths for value in node.inputs) == 1:
            return [MULTIPLE]
    elif all(value is not None for value in constants) and len(shape_of(node.outputs[0])) <= 1:
        entries, numbers = followed.entries(first), [np.ravel(value).tolist() for value in constants]  # type: ignore[arg-type]
        if kind in ("Identity", "Reshape", "Squeeze", "Unsqueeze"):
            return entries
        if kind == "Cast" and attributes.get_int("to") in INDEX_TYPES:
            return entries
        if kind == "Gather" and all(-len(entries) <= index < len(entries) for index in numbers[0]):
            return [entries[index] for index in numbers[0]]
        if kind == "Slice" and numbers[3:] in ([], [[1]]):
            return entries[numbers[0][0] : numbers[1][0]]
    raise Declined("computes with the length of that axis")


def _is_negative(value: ir.Value | None) -> bool:
    """Whether a tensor is a negative constant, or ones that are multiplied by one."""
    product = value.producer() if value else None
    if product and product.op_type == "Mul" and (ones := product.inputs[0] and product.inputs[0].producer()):
        filling = ones.attributes.get_tensor("value") if ones.op_type == "ConstantOfShape" else None
        return filling is not None and bool((filling.numpy() == 1).all()) and _is_negative(product.inputs[1])
    known = constant_of(value)
    return known is not None and bool((known < 0).all())
