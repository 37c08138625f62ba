"""Writes the Attention of opset 23 as products and a softmax. TensorRT's own takes no cache, and few kinds of mask."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from matchserve_builder.convert.rewriting import Declined, Writer, nodes_of, rewrite

FLOAT = ir.DataType.FLOAT
NEVER = np.float32(-np.inf)


def repair(model: ir.Model) -> str | None:
    count = rewrite(nodes_of(model, "Attention"), _written_out)
    return f"Attention: wrote {count} as products and a softmax" if count else None


def _written_out(op: Writer, node: ir.Node) -> Sequence[ir.Value]:
    query, key, value, mask, past_key, past_value, lengths = [*node.inputs, *[None] * 4][:7]
    attributes = node.attributes
    if lengths:
        raise Declined("it takes the length of each sequence, from opset 24")
    if len(node.outputs) > 3:
        raise Declined("it gives its logits too")
    if not query or query.shape is None or query.dtype is None or (mask and mask.dtype is None):
        raise Declined("the types or the ranks of its inputs are not known")
    is_flat = len(query.shape) == 3

    def by_head(x: ir.Value | None, heads: str) -> ir.Value:
        if is_flat:
            return op.Transpose(op.Reshape(x, [0, 0, attributes.get_int(heads), -1]), perm=[0, 2, 1, 3])
        return op.Identity(x)

    queries, keys, values = by_head(query, "q_num_heads"), by_head(key, "kv_num_heads"), by_head(value, "kv_num_heads")
    if past_key and past_value:
        keys, values = op.Concat(past_key, keys, axis=2), op.Concat(past_value, values, axis=2)

    def product(left: ir.Value, right: ir.Value) -> ir.Value:
        """Query heads that share a head of keys take it as further rows."""
        grouped = op.Reshape(left, op.Concat(op.Shape(right, end=2), [-1], op.Shape(left, start=3), axis=0))
        shape = op.Concat(op.Shape(left, end=3), op.Shape(right, start=3), axis=0)
        return op.Reshape(op.MatMul(grouped, right), shape)

    logits = op.Cast(product(queries, op.Transpose(keys, perm=[0, 1, 3, 2])), to=FLOAT)
    if (scale := attributes.get_float("scale")) is None:
        logits = op.Div(logits, op.Sqrt(op.Cast(op.length(queries, 3), to=FLOAT)))
    else:
        logits = op.Mul(logits, np.float32(scale))
    if cap := np.float32(attributes.get_float("softcap", 0.0)):
        logits = op.Mul(op.Tanh(op.Div(logits, cap)), cap)
    if mask:
        is_bool = mask.dtype == ir.DataType.BOOL
        logits = op.Where(mask, logits, NEVER) if is_bool else op.Add(logits, op.Cast(mask, to=FLOAT))
    if attributes.get_int("is_causal", 0):
        rows, columns = (op.Range(0, op.length(logits, axis), 1) for axis in (2, 3))
        rows = op.Add(rows, op.length(past_key, 2)) if past_key else rows
        logits = op.Where(op.LessOrEqual(columns, op.Unsqueeze(rows, [1])), logits, NEVER)
    shares = op.Softmax(logits, axis=-1)
    if mask:
        # A query that may see no key gives zeros, where the softmax gives NaN.
        shares = op.Where(op.Equal(op.ReduceMax(logits, [-1]), NEVER), np.float32(0), shares)
    result = product(op.Cast(shares, to=query.dtype), values)
    if is_flat:
        result = op.Reshape(op.Transpose(result, perm=[0, 2, 1, 3]), [0, 0, -1])
    return [result, keys, values][: len(node.outputs)]
