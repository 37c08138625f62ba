"""Writes a deformable convolution as one GridSample, of every tap, and an ordinary convolution of those samples."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from matchserve_builder.convert.rewriting import Declined, Writer, nodes_of, rewrite

FLOAT = ir.DataType.FLOAT


def repair(model: ir.Model) -> str | None:
    count = rewrite(nodes_of(model, "DeformConv"), _sampled)
    return f"DeformConv: wrote {count} as GridSample" if count else None


def _sampled(op: Writer, node: ir.Node) -> Sequence[ir.Value]:
    x, kernel, offsets, bias, mask = [*node.inputs, None, None][:5]
    assert x
    assert kernel
    assert offsets
    if kernel.shape is None or not kernel.shape.is_static() or kernel.dtype is None:
        raise Declined("the shape of its kernel varies")
    if len(kernel.shape) != 4:
        raise Declined("it is not two-dimensional")
    outputs, group_width, rows, columns = kernel.shape.numpy()
    groups, offset_groups = (node.attributes.get_int(name, 1) for name in ("group", "offset_group"))
    strides, dilations = (node.attributes.get_ints(name, [1, 1]) for name in ("strides", "dilations"))
    pads, channels, taps = node.attributes.get_ints("pads", [0] * 4), group_width * groups, rows * columns

    def with_last_axes_of(like: ir.Value, tensor: ir.Value, *first: int) -> ir.Value:
        return op.Reshape(tensor, op.Concat(first, op.Shape(like, start=2), axis=0))

    # Each group of offsets becomes an item of the batch. Coordinates need fp32.
    moves, coordinates = with_last_axes_of(offsets, op.Cast(offsets, to=FLOAT), -1, taps, 2), []
    for axis, tap in enumerate(np.indices((rows, columns)).reshape(2, taps, 1, 1)):
        steps = op.Mul(op.Range(0, op.length(offsets, 2 + axis), 1), strides[axis])
        usual = op.Add(op.Unsqueeze(steps, [1 - axis]), tap * dilations[axis] - pads[axis])
        centres = op.Add(op.Add(op.Cast(usual, to=FLOAT), np.float32(0.5)), op.Gather(moves, axis, axis=2))
        half = op.Mul(op.Cast(op.length(x, 2 + axis), to=FLOAT), np.float32(0.5))
        coordinates.append(op.Unsqueeze(op.Sub(op.Div(centres, half), np.float32(1)), [-1]))
    grid = op.Reshape(op.Concat(*coordinates[::-1], axis=-1), [0, taps, -1, 2])
    samples = op.GridSample(with_last_axes_of(x, op.Cast(x, to=FLOAT), -1, channels // offset_groups), grid)
    samples = op.Cast(samples, to=kernel.dtype)
    if mask:
        samples = op.Mul(samples, op.Reshape(mask, op.Concat([-1, 1], op.Shape(grid, start=1, end=3), axis=0)))
    flat_kernel = op.Reshape(kernel, [outputs, group_width * taps, 1, 1])
    stacked = with_last_axes_of(offsets, samples, -1, channels * taps)
    return [op.Conv(stacked, flat_kernel, *([bias] if bias else []), group=groups, kernel_shape=[1, 1])]
