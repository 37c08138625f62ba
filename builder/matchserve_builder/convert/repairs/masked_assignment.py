"""Writes `y[mask] = v`, which PyTorch exports as a NonZero and a ScatterND, at a fixed shape.

Each true entry of the mask takes the value whose number is the count of true entries so far.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from matchserve_builder.convert.rewriting import Declined, Writer, constant_of, made_by, nodes_of, rewrite

# This marks the node that takes the values. They may be followed by any padding, which is never read.
READS_A_PREFIX = "matchserve.reads_a_prefix"
INT32 = ir.DataType.INT32


def repair(model: ir.Model) -> str | None:
    plain = [node for node in nodes_of(model, "ScatterND") if node.attributes.get_string("reduction", "none") == "none"]
    count = rewrite([node for node in plain if _mask_of(node.inputs[1])], _chosen)
    common.RemoveUnusedNodesPass()(model)
    return f"NonZero: wrote {count} assignments through a mask at a fixed shape" if count else None


def _mask_of(indices: ir.Value | None) -> ir.Value | None:
    if (lifted := made_by(indices, "Unsqueeze")) and (column := made_by(lifted.inputs[0], "Squeeze")):
        axes = [np.ravel(constant_of(node.inputs[-1])).tolist() for node in (lifted, column)]  # type: ignore[arg-type]
        indices = column.inputs[0] if all(axis in ([1], [-1]) for axis in axes) else None
    turned = made_by(indices, "Transpose")
    found = (
        turned and list(turned.attributes.get_ints("perm", [1, 0])) == [1, 0] and made_by(turned.inputs[0], "NonZero")
    )
    return found.inputs[0] if found else None


def _chosen(op: Writer, node: ir.Node) -> Sequence[ir.Value]:
    data, indices, updates = node.inputs
    mask = _mask_of(indices)
    if not (data and mask) or data.shape is None or data.dtype is None or mask.shape is None:
        raise Declined("the ranks or the types of its inputs are not known")
    rank = len(mask.shape)
    values, may_be_longer, repeats = _given_values(op, updates)
    # What another mask selected may be too few values, and then its padding would be read.
    from_this_mask = all(_is_same_mask(other.inputs[0], mask) for other in _makers(values, "NonZero"))
    values = op.Identity(values)
    if from_this_mask and (marked := values.producer()):
        marked.metadata_props[READS_A_PREFIX] = "true"
    rows = op.Reshape(values, op.Concat([-1], op.Shape(data, start=rank), axis=0))

    flags = op.Cast(op.Cast(op.Reshape(mask, [-1]), to=ir.DataType.BOOL), to=INT32)
    ranks, length = op.CumSum(flags, 0), op.Cast(op.length(rows, 0), to=INT32)
    fits = op.Equal(op.ReduceSum(flags, keepdims=0), length)
    if repeats:
        wrapped = op.Add(op.Mod(op.Sub(ranks, flags), op.Max(length, np.int32(1))), np.int32(1))
        ranks, fits = op.Where(repeats, wrapped, ranks), op.Or(fits, repeats)
    # Row 0 is a dummy, so that there may be no values at all. The wrong number of them is an index out of range.
    ranks = op.Mul(ranks, flags)
    if not may_be_longer:
        ranks = op.Where(fits, ranks, op.Add(length, np.int32(1)))
    dummy = op.Expand(op.constant(0, data.dtype), op.Concat([1], op.Shape(data, start=rank), axis=0))
    taken = op.Gather(op.Concat(dummy, rows, axis=0), ranks)
    if gather := taken.producer():
        gather.name = f"{node.name} (it takes one value for each true entry of its mask)"
    spread = op.Concat(op.Shape(data, end=rank), *[[1]] * (len(data.shape) - rank), axis=0)
    return [op.Where(op.Reshape(op.Greater(flags, np.int32(0)), spread), op.Reshape(taken, op.Shape(data)), data)]


def _given_values(op: Writer, updates: ir.Value | None) -> tuple[ir.Value | None, bool, ir.Value | None]:
    """The values before the exporter fitted them to the count, if there may be too many, and if one row repeats."""
    if (cut := made_by(updates, "Slice")) and _is_prefix(cut):
        return cut.inputs[0], True, None
    flattening = made_by(updates, "Reshape")
    is_flat = flattening and np.array_equal(constant_of(flattening.inputs[1]), [-1])  # type: ignore[arg-type]
    spread = made_by(flattening.inputs[0] if flattening and is_flat else updates, "Expand")
    if spread and (shape := spread.inputs[1]):
        joined = made_by(shape, "Concat")
        first, *others = joined.inputs if joined else [shape]
        if first and first.shape == ir.Shape([1]) and _follows(first, "NonZero", "ReduceSum"):
            values = op.Expand(spread.inputs[0], op.Concat([1], *others, axis=0))
            if _is_selection(spread.inputs[0]):
                return values, True, None
            return values, False, op.Equal(op.length(values, 0), 1)
    return updates, _is_selection(updates), None


def _is_selection(values: ir.Value | None) -> bool:
    """Whether the first axis may count what a NonZero found, and so will be padded."""
    is_fixed = values is not None and values.shape is not None and (not len(values.shape) or values.shape.is_static(0))
    return not is_fixed and _follows(values, "NonZero")


def _is_prefix(cut: ir.Node) -> bool:
    start, _, *axes = (constant_of(value) for value in cut.inputs[1:])
    from_start = all(value is not None and value.tolist() == [0] for value in (start, *axes)) and len(axes) < 2
    return from_start and _follows(cut.inputs[2], "NonZero")


def _is_same_mask(first: ir.Value | None, second: ir.Value | None) -> bool:
    """Exporters cast and expand a mask for an assignment, and compute it anew for each use."""

    def bare(mask: ir.Value | None) -> ir.Value | None:
        while node := _reshaper(mask) or _cast_to_flags(mask):
            mask = node.inputs[0]
        return mask

    return _is_same(bare(first), bare(second))


def _reshaper(mask: ir.Value | None) -> ir.Node | None:
    return made_by(mask, "Expand") or made_by(mask, "Unsqueeze") or made_by(mask, "Identity")


def _cast_to_flags(mask: ir.Value | None) -> ir.Node | None:
    node = made_by(mask, "Cast")
    return node if node and node.attributes.get_int("to") == ir.DataType.BOOL else None


def _is_same(first: ir.Value | None, second: ir.Value | None) -> bool:
    if first is second or first is None or second is None:
        return first is second
    if (constant := constant_of(first)) is not None:
        return np.array_equal(constant, constant_of(second))  # type: ignore[arg-type]
    one, other = first.producer(), second.producer()
    if not (one and other) or "Random" in one.op_type:
        return False
    operations = [
        (node.op_type, len(node.inputs), value.index(), {name: x.value for name, x in node.attributes.items()})
        for node, value in ((one, first), (other, second))
    ]
    return operations[0] == operations[1] and all(map(_is_same, one.inputs, other.inputs))


def _follows(value: ir.Value | None, *kinds: str) -> bool:
    return any(True for _ in _makers(value, *kinds))


def _makers(value: ir.Value | None, *kinds: str) -> Iterator[ir.Node]:
    """The nodes of these kinds that help to compute a tensor."""
    waiting, seen = [value], set()
    while waiting:
        node = one.producer() if (one := waiting.pop()) else None
        if node and node not in seen:
            if node.op_type in kinds:
                yield node
            seen.add(node)
            waiting += node.inputs
