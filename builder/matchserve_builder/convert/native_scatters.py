"""A scatter that reduces, or whose indices repeat, in layers that every TensorRT has.

TensorRT's own scatter is exact once no index repeats. So every update is compared with every target, the updates of a
target are reduced to one, and only that one is written. Comparing, unlike a product with a one-hot matrix, keeps
integers, infinities and TF32 from changing the result. It costs targets times updates, so large scatters are refused.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx

from matchserve_builder.convert.dataflow import attributes_of, label
from matchserve_builder.convert.node_writer import NodeWriter
from matchserve_runtime.errors import BadInput

MAX_COMPARISONS = 2**28
# For each reduction, the operators that apply it along an axis and to two tensors.
OPERATORS = {
    "add": ("ReduceSum", "Add"),
    "mul": ("ReduceProd", "Mul"),
    "min": ("ReduceMin", "Min"),
    "max": ("ReduceMax", "Max"),
}
# TensorRT reduces no narrow integers or booleans, and TensorRT for RTX sums fp16 in fp16.
WIDER = {"float16": "float32"} | dict.fromkeys(("bool", "int8", "uint8", "int16", "uint16"), "int32")
REMEDY = (
    "build the plugin library with `matchserve plugins` and give its folder as --plugins (it needs tensorrt, or "
    "tensorrt-rtx 1.7), or leave out --out to have matchserve serve the model"
)


class Operands(NamedTuple):
    """The type of a scatter's data, and the largest shapes of its inputs."""

    dtype: str
    data: list[int]
    indices: list[int]
    updates: list[int]


def write(op: NodeWriter, node: onnx.NodeProto, data: str, indices: str, largest: Operands, opset: int) -> str:
    """Add the layers for `node`, and return their result.

    `data` must end in a spare entry along the scattered axis, and `indices` must lie from 0 to that entry.
    """
    reduction, updates = attributes_of(node).get("reduction", "none"), node.input[2]
    by_element = node.op_type == "ScatterElements"
    if by_element:
        axis, rank = attributes_of(node).get("axis", 0) % len(largest.data), len(largest.data)
        rows, count, table = largest.data[axis], largest.indices[axis], data
    else:
        axis, rank, depth = 0, 2, largest.indices[-1]
        if not depth:
            raise BadInput(f"{label(node)} has empty index tuples, which are not written in native layers; {REMEDY}")
        rows, count = math.prod(largest.data[:depth]), math.prod(largest.indices[:-1])
        table, indices = op("Flatten", data, axis=depth), _row_numbers(op, data, indices, largest)
        updates = op("Flatten", updates, axis=len(largest.indices) - 1)
    # The targets are the rows of the data where those are fewer than the updates, and otherwise the updates' own.
    by_row = reduction != "none" and rows < count
    each = count if reduction == "none" and not by_element else math.prod(largest.updates)
    _require_possible(node, reduction, (rows if by_row else count) * each)

    def numbers(length: str) -> str:
        counted = op.count_to(length)
        return op.unsqueeze(counted, *(other for other in range(rank) if other != axis)) if rank > 1 else counted

    targets = indices
    if by_row:
        first = op("Mul", op.reduce("ReduceSum", indices, axis, opset, keep=True), op.constant(0))
        targets = op("Add", first, numbers(op.length(table, axis)))
    same = op("Equal", op.unsqueeze(targets, axis + 1), op.unsqueeze(indices, axis))
    along = {"axis": axis} if by_element else {}
    if reduction != "none":
        old = op("GatherElements" if by_element else "GatherND", table, targets, **along)
        updates = _reduced(op, old, op.unsqueeze(updates, axis), same, reduction, largest.dtype, axis + 1, opset)
    if not by_row:
        # Of the updates of one target, all but the last go to spare entries. Floats count these exactly.
        length, spares = op.length(table, axis), op.length(indices, axis)
        order = op.cast(numbers(spares), np.float32)
        is_later = op("Greater", op.unsqueeze(order, axis), op.unsqueeze(order, axis + 1))
        rivals = op.reduce("ReduceSum", op.cast(op("And", same, is_later), np.float32), axis + 1, opset)
        is_last = op("Less", rivals, op.constant(0.5, np.float32))
        targets = op("Where", is_last, targets, op("Add", numbers(spares), length))
        # Each has its own, because TensorRT for RTX writes no more updates than the data has entries.
        entries = op("Min", op.count_to(op("Add", length, spares)), op("Sub", length, op.constant(1)))
        written = op(node.op_type, op("Gather", table, entries, axis=axis), targets, updates, name=node.name, **along)
        written = op("Gather", written, op.count_to(length), axis=axis)
    else:
        written = op(node.op_type, table, targets, updates, name=node.name, **along)
    return written if by_element else op("Reshape", written, op("Shape", data), allowzero=1)


def _require_possible(node: onnx.NodeProto, reduction: str, comparisons: int) -> None:
    if reduction != "none" and reduction not in OPERATORS:
        raise BadInput(f"{label(node)} reduces with {reduction}, which is not written in native layers; {REMEDY}")
    if comparisons > MAX_COMPARISONS:
        raise BadInput(
            f"{label(node)} needs {comparisons:,} comparisons at the largest shapes to be exact in native layers, and "
            f"the limit is {MAX_COMPARISONS:,}; lower --shape, or {REMEDY}"
        )


def _row_numbers(op: NodeWriter, data: str, indices: str, largest: Operands) -> str:
    """A ScatterND's indices as one column, which counts the rows of the flattened data."""
    tuples = op("Flatten", indices, axis=len(largest.indices) - 1)
    rows = op.slice(tuples, 1, 0, 1)
    for axis in range(1, largest.indices[-1]):
        rows = op("Add", op("Mul", rows, op.length(data, axis)), op.slice(tuples, 1, axis, axis + 1))
    return rows


def _reduced(
    op: NodeWriter, old: str, updates: str, same: str, reduction: str, dtype: str, axis: int, opset: int
) -> str:
    """Each target's `old` value, reduced with the updates that are the `same` target's."""
    wide = np.dtype(WIDER.get(dtype, dtype))
    lowest, highest = (-np.inf, np.inf) if wide.kind == "f" else (np.iinfo(wide).min, np.iinfo(wide).max)
    neutral = op.constant({"add": 0, "mul": 1, "min": highest, "max": lowest}[reduction], wide)
    along_axis, pairwise = OPERATORS[reduction]
    totals = op.reduce(along_axis, op("Where", same, op.cast(updates, wide), neutral), axis, opset)
    return op.cast(op(pairwise, op.cast(old, wide), totals), dtype)
