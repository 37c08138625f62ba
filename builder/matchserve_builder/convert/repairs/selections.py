"""Gives a NonZero a fixed shape, where what it selects is only computed on, and then scattered or reduced.

The new node lists every position, with the selected ones first. The rest are padding, which is computed on like them,
and is set aside where it would reach a result.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from matchserve_builder.convert import axes
from matchserve_builder.convert.axes.operators import reduced_axes
from matchserve_builder.convert.axes.state import shape_of
from matchserve_builder.convert.repairs import shapes
from matchserve_builder.convert.repairs.masked_assignment import READS_A_PREFIX
from matchserve_builder.convert.rewriting import Declined, Writer, label, nodes_of, replace, rewrite

INT32, INT64 = ir.DataType.INT32, ir.DataType.INT64
REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")
GATHERS = ("Gather", "GatherND")


def repair(model: ir.Model, *, pad_outputs: bool = False) -> str | None:
    """With `pad_outputs`, a selection may be an output too. Its padding is then -1."""
    if not nodes_of(model, "NonZero"):
        return None
    # Exporters write a NonZero for each use of one mask.
    common.CommonSubexpressionEliminationPass()(model)
    shapes.infer(model)
    count = rewrite(nodes_of(model, "NonZero"), partial(_padded, pad_outputs=pad_outputs))
    if count:
        shapes.repair(model)
    return f"NonZero: padded {count} to a fixed shape" if count else None


class _Padding:
    """Tells the selected items from the padding, in any tensor that has their axis."""

    def __init__(self, followed: axes.Followed, is_real: ir.Value) -> None:
        self._followed, self.is_real = followed, is_real

    def where_real(self, op: Writer, like: ir.Value, x: ir.Value, otherwise: ir.Value) -> ir.Value:
        shape = [-1 if axis == self._followed.axes[like] else 1 for axis in range(len(shape_of(like)))]
        return op.Where(op.Reshape(self.is_real, shape), x, otherwise)

    def filled(self, op: Writer, x: ir.Value, filling: float) -> ir.Value:
        return self.where_real(op, x, x, op.constant(filling, x.dtype))


Change = Callable[[_Padding], None]


def _padded(op: Writer, node: ir.Node, *, pad_outputs: bool) -> Sequence[ir.Value]:
    (mask,), (found,) = node.inputs, node.outputs
    if mask is None or mask.shape is None or not len(mask.shape) or node.graph is None:
        raise Declined("the rank of its input is not known")
    followed = axes.Followed(node.graph, {found: 1})
    try:
        changes = [change for other in node.graph.all_nodes() for change in _changes_to(other, followed)]
    except Declined as reason:
        raise Declined(f"it counts its results along an axis, and {reason}") from None
    for value in node.graph.outputs:
        if value in followed.lengths or (value in followed.axes and (not pad_outputs or value is found)):
            raise Declined("the number of its results decides the shape or the value of an output")
        if value in followed.axes:
            _require_plain(followed, value)
            changes.append(partial(_fill_output, value))

    flags = op.Cast(op.Cast(op.Reshape(mask, [-1]), to=ir.DataType.BOOL), to=INT32)
    every = op.Cast(op.Range(0, op.Size(mask), 1), to=INT32)
    so_far, count = op.CumSum(flags, 0), op.ReduceSum(flags, keepdims=0)
    later = op.Add(count, op.Sub(every, so_far))
    places = op.Where(op.Greater(flags, np.int32(0)), op.Sub(so_far, flags), later)
    order, coordinates = op.Cast(op.safe(op.ScatterElements(every, places, every)), to=INT64), []
    for axis in range(len(mask.shape) - 1, 0, -1):
        coordinates.append(op.Mod(order, op.length(mask, axis)))
        order = op.Div(order, op.length(mask, axis))
    padding = _Padding(followed, op.Less(every, count))
    result = op.Concat(*(op.Unsqueeze(one, [0]) for one in (order, *coordinates[::-1])), axis=0)
    for change in changes:
        change(padding)
    return [result]


def _changes_to(node: ir.Node, followed: axes.Followed) -> list[Change]:
    """Follow the axis through a node, and say what must change there for padding to do no harm."""
    kind, is_near = node.op_type, node.graph is followed.graph and followed.reaches(node)
    first, second, third = [*map(followed.axis, node.inputs), None, None, None][:3]
    if is_near and first == 0 and READS_A_PREFIX in node.metadata_props:
        return []
    change: Callable[[ir.Node, _Padding], None] | None = None
    if is_near and first is not None and kind in REDUCTIONS and first in reduced_axes(node):
        _require_plain(followed, node.inputs[0])
        return [partial(_reduce_real, node)]
    if is_near and first is None and second is not None and second == third and _scatters_along(node, second):
        _require_plain(followed, node.inputs[1])
        return [partial(_scatter_real, node)]
    axes.follow(followed, node)
    if second is not None and kind in (*GATHERS, "GatherElements", "ScatterElements"):
        change = partial(_fill_operand, filling=0)
    elif second is not None and kind in ("Div", "Mod"):
        change = partial(_fill_operand, filling=1)
    if change is None:
        return []
    _require_plain(followed, node.inputs[1])
    return [partial(change, node)]


def _require_plain(followed: axes.Followed, value: ir.Value | None) -> None:
    if value is None or value in followed.in_blocks or value.dtype is None or value.shape is None:
        maker = value and value.producer()
        raise Declined(f"{label(maker) if maker else 'a node'} gives a tensor in which those results cannot be told")


def _scatters_along(node: ir.Node, axis: int) -> bool:
    if node.op_type not in ("ScatterElements", "ScatterND"):
        return False
    rank = len(shape_of(node.inputs[0])), len(shape_of(node.inputs[1]))
    return axis < rank[1] - 1 if node.op_type == "ScatterND" else axis == node.attributes.get_int("axis", 0) % rank[0]


def _fill_operand(node: ir.Node, padding: _Padding, filling: int) -> None:
    """What the mask left out may be no valid index or divisor."""
    assert node.inputs[1]
    node.replace_input_with(1, padding.filled(Writer(node), node.inputs[1], filling))


def _fill_output(value: ir.Value, padding: _Padding) -> None:
    graph = value.graph
    assert isinstance(graph, ir.Graph)
    graph.append(last := ir.node("Identity", [None]))
    last.replace_input_with(0, padding.filled(Writer(last), value, -1))
    (result,) = last.outputs
    result.name, result.type, value.name = value.name, value.type, f"{value.name}/unfilled"
    graph.outputs[list(graph.outputs).index(value)] = result


def _reduce_real(node: ir.Node, padding: _Padding) -> None:
    op, x = Writer(node), node.inputs[0]
    assert x
    assert x.dtype
    if node.op_type == "ReduceMean":
        attributes = {"keepdims": node.attributes.get_int("keepdims", 1)}
        ones = op.Expand(op.constant(1, x.dtype), op.Shape(x))
        sums = [
            op.Cast(padding.where_real(op, x, one, op.constant(0, x.dtype)), to=ir.DataType.FLOAT) for one in (x, ones)
        ]
        mean = op.Div(*(op.ReduceSum(one, reduced_axes(node), **attributes) for one in sums))
        replace(node, [op.Cast(mean, to=x.dtype)])
        return
    lowest, highest = (-np.inf, np.inf) if x.dtype.is_floating_point() else (x.dtype.min, x.dtype.max)
    neutral = {"ReduceSum": 0, "ReduceMax": lowest, "ReduceMin": highest}[node.op_type]
    node.replace_input_with(0, padding.filled(op, x, cast("float", neutral)))


def _scatter_real(node: ir.Node, padding: _Padding) -> None:
    """The padding goes to a spare slice in front of the data, which is cut off again."""
    op, (data, indices, updates) = Writer(node), node.inputs
    assert indices
    axis = node.attributes.get_int("axis", 0)
    wide = op.Cast(indices, to=INT64)
    # An index that was out of range stays so.
    shift = op.Sub(
        op.Cast(op.GreaterOrEqual(wide, 0), to=INT64), op.Cast(op.Less(wide, op.Neg(op.length(data, axis))), to=INT64)
    )
    if node.op_type == "ScatterND":
        shift = op.Mul(shift, op.Cast(op.Equal(op.Range(0, op.length(indices, -1), 1), 0), to=INT64))
    moved = padding.where_real(op, indices, op.Add(wide, shift), op.constant(0))
    longer = op.Concat(op.Slice(data, [0], [1], [axis]), data, axis=axis)
    scattered = getattr(op, node.op_type)(longer, moved, updates, **node.attributes)
    if made := scattered.producer():
        made.name, node.name = node.name, None
    replace(node, [op.Slice(scattered, [1], [np.iinfo(np.int32).max], [axis])])
