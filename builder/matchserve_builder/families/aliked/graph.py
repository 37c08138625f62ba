"""ALIKED (Zhao et al., 2023), from colour pixels to the best keypoints and their descriptors.

The published model sees an image in the middle of a frame, whose sides are multiples of 32 and whose margins repeat
the image's edges. Here the frame lies at the top left of the canvas, and the rest counts in nothing.

Its 128 channels at the full size are never stored. The score head projects each level before enlarging it, which gives
the same sums, and descriptors.py computes the channels at the pixels that a descriptor reads.
"""

import numpy as np
import onnx

from matchserve_builder.families.aliked.descriptors import DESCRIPTOR_WIDTH, STRIDES, Pyramid, describe
from matchserve_builder.graphs import images, peaks
from matchserve_builder.graphs.graph import Graph, Value
from matchserve_builder.graphs.images import Canvas, cleared, convolve, side
from matchserve_runtime.arrays import Array, Tensors

CELL = STRIDES[-1]
NMS_RADIUS, NMS_RECOVERY_ROUNDS = 2, 2
# A keypoint moves to the mean position around its peak, weighted by the softmax of the scores at this temperature.
TEMPERATURE = 0.1


def aliked_graph(weights: Tensors, precision: str, *, padded: bool) -> onnx.ModelProto:
    """A keypoint's score is that of its peak. Without `padded`, the canvas must be no larger than the frame."""
    graph = Graph("aliked")
    canvas = Canvas(graph)
    frame = (canvas.extent + (CELL - 1)) / CELL * CELL
    margin = (frame - canvas.extent) / 2
    bounds = frame if padded else None
    pixels, mask = _framed(canvas, margin, precision)

    levels = _encode(cleared(pixels, bounds), weights, frame, bounds)
    finest, *coarser = (convolve(x, weights[f"conv{n}.weight"]).op("Selu") for n, x in enumerate(levels, 1))
    heat = _heat_map([finest, *coarser], weights, frame, padded)

    image = images.between(heat, margin, margin + canvas.extent)
    inner = images.between(heat, margin + NMS_RADIUS, margin + canvas.extent - NMS_RADIUS)
    candidates = peaks.suppress_neighbours(heat, image, NMS_RADIUS, NMS_RECOVERY_ROUNDS, CELL).where(inner, 0) * mask
    points, scores = peaks.best_peaks(candidates, NMS_RADIUS, canvas.count)
    keypoints = _refined(points.cast(np.float32).unsqueeze(2), heat, mask)

    per_image = (size.cast(np.float32).unsqueeze(1, 2) for size in (canvas.extent, margin, frame))
    pyramid = Pyramid(levels[0], coarser, *per_image)
    keypoints = keypoints - pyramid.margin
    canvas.write(keypoints.squeeze(2), scores, describe(keypoints, pyramid, weights), DESCRIPTOR_WIDTH)
    return graph.model()


def _framed(canvas: Canvas, margin: Value, precision: str) -> tuple[Value, Value]:
    """The pixels, as 256ths, and the mask, each moved by the margin into a tensor of whole cells."""
    zero, one = (margin.graph.constant(number, np.int32) for number in (0, 1))

    def sources(axis: int) -> Value:
        length = canvas.mask.size(axis).cast(np.int32)
        index = zero.op("Range", ((length + (CELL - 1)) / CELL * CELL).squeeze(0), one)
        return (index - side(margin, axis)).op("Min", side(canvas.extent, axis) - 1).op("Max", 0)

    xs, ys = sources(3), sources(2)
    # n / 256 is exact in fp16 and n / 255 is not; the first kernel makes up the difference.
    pixels = images.pick(canvas.pixels.cast(precision) * (1 / 256), xs, ys, channels=3)
    return pixels, images.pick(canvas.mask.transpose(0, 2, 3, 1), xs, ys)


def _encode(x: Value, weights: Tensors, frame: Value, bounds: Value | None) -> list[Value]:
    """The four blocks' outputs. The last three are residual, and the last two deformable."""

    def layer(x: Value, block: int, index: int, gain: float = 1) -> Value:
        name, norm = f"block{block}.conv{index}", f"block{block}.bn{index}"
        if f"{name}.weight" in weights:
            kernel, bias = images.with_batch_norm(weights[f"{name}.weight"] * np.float64(gain), weights, norm)
            return images.convolve_narrow(x, kernel, bias, 4 if bounds and block == 1 else 1)
        offsets = convolve(x, weights[f"{name}.offset_conv.weight"], weights[f"{name}.offset_conv.bias"])
        reach = frame.cast(np.float32).max(1, keep=True).unsqueeze(2, 3) / (4 * STRIDES[block - 1])
        offsets = offsets.cast(np.float32).op("Min", reach).op("Max", reach * -1)
        return _deformed(x, offsets, *images.with_batch_norm(weights[f"{name}.regular_conv.weight"], weights, norm))

    x = cleared(layer(x, 1, 1, gain=256 / 255).op("Selu"), bounds)
    levels = [cleared(layer(x, 1, 2).op("Selu"), bounds)]
    for block, stride in enumerate(STRIDES[1:], 2):
        x = images.averaged(levels[-1], stride // STRIDES[block - 2])
        skip = convolve(x, weights[f"block{block}.downsample.weight"], weights[f"block{block}.downsample.bias"])
        x = cleared(layer(x, block, 1).op("Selu"), bounds, stride)
        levels.append(cleared((layer(x, block, 2) + skip).op("Selu"), bounds, stride))
    return levels


def _deformed(x: Value, offsets: Value, kernel: Array, bias: Array) -> Value:
    """A deformable 3x3 convolution, which TensorRT has only as a plugin: it samples all nine taps, and sums them."""
    height, width = x.size(2), x.size(3)
    # The offsets come tap by tap, each as y and then x.
    moves = offsets.reshape(0, 9, 2, height, width).take(2, [1, 0]).transpose(0, 1, 3, 4, 2)
    taps = np.stack(np.divmod(np.arange(9), 3)[::-1], axis=1)[:, None, None] - 1
    places = images.grid_of(*(x.positions(axis).cast(np.float32).unsqueeze(0) for axis in (3, 2)))
    sampled = images.sample(x, (moves + places.unsqueeze(1) + taps).reshape(0, -1, width, 2)).cast(x.dtype)
    return convolve(sampled.reshape(0, kernel[0].size, height, width), kernel.reshape(len(kernel), -1, 1, 1), bias)


def _heat_map(levels: list[Value], weights: Tensors, frame: Value, padded: bool) -> Value:
    """Its last layer is fp32 at any precision, since neighbouring scores often differ by less than fp16 resolves."""
    shares = np.split(weights["score_head.0.weight"], len(levels), axis=1)
    finest, *coarser = (convolve(level, share) for level, share in zip(levels, shares, strict=True))
    x = finest.cast(np.float32)
    for level, stride in zip(coarser, STRIDES[1:], strict=True):
        x = x + images.resized(level, frame / stride, finest, frame, padded=padded, corners=True)
    for index, dtype in (2, finest.dtype), (4, finest.dtype), (6, np.dtype(np.float32)):
        x = cleared(x.op("Selu").cast(dtype), frame if padded else None)
        x = images.convolve_narrow(x, weights[f"score_head.{index}.weight"], None, 8 if padded else 1)
    return x.op("Sigmoid")


def _refined(points: Value, heat: Value, mask: Value) -> Value:
    """Moves (batch, count, 1, 2) peaks by a fraction of a pixel, unless that would take one out of the mask."""
    span = 2 * NMS_RADIUS + 1
    around = np.stack(np.divmod(np.arange(span * span), span)[::-1], axis=1) - NMS_RADIUS
    shares = (images.sample(heat, points + around, "nearest") / TEMPERATURE).op("Softmax", axis=3)
    moved: Value = points + (shares.transpose(0, 2, 3, 1) * around).sum(2, keep=True)
    return moved.where(images.sample(mask, moved, "nearest").transpose(0, 2, 3, 1) > 0, points)
