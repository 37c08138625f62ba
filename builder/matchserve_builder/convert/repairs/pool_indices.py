"""Finds the indices of a MaxPool, which TensorRT does not give, by comparing each tap with the pooled value."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from matchserve_builder.convert.rewriting import Declined, Writer, nodes_of, rewrite

# Each tap takes five nodes.
MOST_TAPS = 15 * 15
NOWHERE = np.int32(np.iinfo(np.int32).max)


def repair(model: ir.Model) -> str | None:
    count = rewrite([node for node in nodes_of(model, "MaxPool") if len(node.outputs) == 2], _compared)
    return f"MaxPool: wrote the indices of {count} as comparisons" if count else None


def _compared(op: Writer, node: ir.Node) -> Sequence[ir.Value]:
    (x,), attributes = node.inputs, node.attributes
    window = attributes["kernel_shape"].as_ints()
    if attributes.get_int("storage_order", 0):
        raise Declined("its indices count down the columns")
    if attributes.get_string("auto_pad", "NOTSET").startswith("SAME"):
        raise Declined("its padding is automatic")
    if math.prod(window) > MOST_TAPS:
        raise Declined(f"its window has over {MOST_TAPS} entries")
    if x is None or x.dtype is None or not x.dtype.is_floating_point():
        raise Declined("its input is not known to hold floats")
    rank = len(window)
    strides, dilations = (np.array(attributes.get_ints(name, [1] * rank)) for name in ("strides", "dilations"))
    before, after = np.reshape(attributes.get_ints("pads", [0] * 2 * rank), (2, rank))
    # With `ceil_mode` the last window may reach up to a stride beyond the padding.
    pads = [0, 0, *before, 0, 0, *(after + strides)]

    pooled = op.MaxPool(x, **attributes)
    positions = op.Reshape(op.Cast(op.Range(0, op.Size(x), 1), to=ir.DataType.INT32), op.Shape(x))
    padded = op.Pad(x, pads, op.constant(-np.inf, x.dtype)), op.Pad(positions, pads, NOWHERE)
    reach, first = op.Mul(op.Shape(pooled, start=2), strides), None
    for tap in np.ndindex(*window):
        start = tap * dilations
        bounds = start, op.Add(reach, start), np.arange(2, 2 + rank), strides
        values, at = (op.Slice(tensor, *bounds) for tensor in padded)
        # Of equal values the first counts, as in ONNX Runtime and PyTorch.
        found = op.Where(op.Equal(values, pooled), at, NOWHERE)
        first = found if first is None else op.Min(first, found)
    return pooled, op.Cast(first, to=ir.DataType.INT64)
