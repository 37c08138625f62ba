"""XFeat (Potje et al., 2024), from colour pixels to the best keypoints and their descriptors.

The published model sees the mean of an image's channels, shrunk until its sides are multiples of 32, and normalised.
That is the frame here. It lies at the top left of the canvas, and the rest counts in nothing.
"""

import numpy as np
import onnx

from matchserve_builder.graphs import images, peaks
from matchserve_builder.graphs.graph import Graph, Value
from matchserve_builder.graphs.images import Canvas, cleared, convolve, side
from matchserve_runtime.arrays import Tensors
from matchserve_runtime.exports.dense import LOWEST_HEAT, RELIABLE_NMS_RADIUS
from matchserve_runtime.tiles import CELL

DESCRIPTOR_WIDTH = 64
COARSEST = 32
INSTANCE_NORM_EPSILON = 1e-5


def xfeat_graph(weights: Tensors, precision: str, *, padded: bool) -> onnx.ModelProto:
    """A keypoint's score is its peak's, times its cell's reliability. Without `padded`, a batch is one image."""
    graph = Graph("xfeat")
    canvas = Canvas(graph)
    frame = (canvas.extent / COARSEST * COARSEST).op("Max", COARSEST)
    grey = _normalised(_framed(canvas, frame, padded), frame, padded)
    features = _feature_map(grey.cast(precision), weights, frame, padded)

    # Neighbouring scores often differ by less than fp16 resolves, and this head is small.
    logits = _layers(grey.op("SpaceToDepth", blocksize=CELL), weights, "keypoint_head")
    heat = logits.op("Softmax", axis=1).slice(1, 0, CELL * CELL).op("DepthToSpace", blocksize=CELL)
    heat = cleared(heat, frame if padded else None)
    # The published code reads a score of 0 in the last row and column.
    is_peak = heat.equals(peaks.nearby_max(heat, RELIABLE_NMS_RADIUS, COARSEST)) & (heat > LOWEST_HEAT)
    heat = heat.where(is_peak & images.within(heat, frame - 1), 0)

    reliability = _layers(features, weights, "heatmap_head").cast(np.float32).op("Sigmoid")
    heat = heat * _reliability_of_pixels(reliability, heat, frame) * _mask_of_frame(canvas, heat, frame)
    points, scores = peaks.best_peaks(heat, RELIABLE_NMS_RADIUS, canvas.count)

    points, size = points.cast(np.float32), frame.cast(np.float32).unsqueeze(1)
    units = cleared(features.cast(np.float32).unit(1), frame if padded else None, CELL)
    descriptors = images.sample(units, _in_cells(points, size).unsqueeze(2), "bicubic").squeeze(3).unit(1)
    canvas.write(points * (canvas.extent.cast(np.float32).unsqueeze(1) / size), scores, descriptors, DESCRIPTOR_WIDTH)
    return graph.model()


def _framed(canvas: Canvas, frame: Value, padded: bool) -> Value:
    grey = (canvas.pixels.cast(np.float32).sum(3) * (1 / (3 * 255))).unsqueeze(1)
    room = like = grey.append([0, 0, COARSEST, COARSEST], 0)
    for axis in 2, 3:
        if padded:
            like = like.slice(axis, 0, (grey.size(axis) / COARSEST * COARSEST).op("Max", COARSEST))
        else:
            extent, length = (side(size, axis).reshape(1).cast(np.int64) for size in (canvas.extent, frame))
            room, like = room.slice(axis, 0, extent), like.slice(axis, 0, length)
    return images.resized(grey if padded else room, canvas.extent, like, frame, padded=padded)


def _normalised(grey: Value, frame: Value, padded: bool) -> Value:
    bounds = frame if padded else None
    cells = (side(frame, 2) * side(frame, 3) / CELL**2).cast(np.float32).unsqueeze(2, 3)

    def mean(x: Value) -> Value:
        # Cells first, because TensorRT pools ten times as fast as it sums.
        return images.averaged(x, CELL).sum(2, keep=True).sum(3, keep=True) / cells

    centred = cleared(grey - mean(cleared(grey, bounds)), bounds)
    return centred / (mean(centred * centred) + INSTANCE_NORM_EPSILON).op("Sqrt")


def _feature_map(grey: Value, weights: Tensors, frame: Value, padded: bool) -> Value:
    bounds = frame if padded else None
    skip = convolve(images.averaged(grey, 4), weights["skip1.1.weight"], weights["skip1.1.bias"])
    first = _layers(grey, weights, "block1", bounds, 1, halving=(1, 3)) if padded else _wide_block1(grey, weights)
    x = cleared(first + skip, bounds, 4)
    fine = x = _layers(_layers(x, weights, "block2", bounds, 4), weights, "block3", bounds, 4, halving=(0,))
    total = fine
    for name, stride in ("block4", 8), ("block5", 16):
        x = _layers(x, weights, name, bounds, stride, halving=(0,))
        total = total + images.resized(x, frame / (2 * stride), fine, frame / CELL, padded=padded).cast(x.dtype)
    return _layers(cleared(total, bounds, CELL), weights, "block_fusion", bounds, CELL)


def _wide_block1(grey: Value, weights: Tensors) -> Value:
    """In wide pixels of 16 channels, since a CPU fills up fewer to that many. Its two halvings leave plain pixels."""
    x = images.widened(grey, 1, 4)
    for index, (run, stride) in enumerate([(4, 1), (4, 2), (2, 1), (2, 2)]):
        name = f"block1.{index}.layer"
        kernel, bias = images.with_batch_norm(weights[f"{name}.0.weight"], weights, f"{name}.1")
        x = images.convolve_wide(x, kernel, bias, run, stride).op("Relu")
    return x


def _layers(
    x: Value, weights: Tensors, name: str, bounds: Value | None = None, stride: int = 1, halving: tuple[int, ...] = ()
) -> Value:
    """A block's convolutions with batch normalisation and ReLU, and then its plain convolution if it has one."""
    index = 0
    while (kernel := weights.get(f"{name}.{index}.layer.0.weight")) is not None:
        step = 2 if index in halving else 1
        kernel, bias = images.with_batch_norm(kernel, weights, f"{name}.{index}.layer.1")
        is_narrow = bounds and step == 1 and len(kernel) <= 8
        x = (images.convolve_narrow(x, kernel, bias, 8) if is_narrow else convolve(x, kernel, bias, step)).op("Relu")
        index, stride = index + 1, stride * step
        x = cleared(x, bounds, stride)
    if f"{name}.{index}.weight" in weights:
        return convolve(x, weights[f"{name}.{index}.weight"], weights[f"{name}.{index}.bias"])
    return x


def _in_cells(pixels: Value, length: Value) -> Value:
    """Where the published code samples a map of cells: the first and last pixels lie on its outer edges."""
    return pixels * (length / CELL / (length - 1)) - 0.5


def _reliability_of_pixels(reliability: Value, heat: Value, frame: Value) -> Value:
    """Bilinear interpolation with zeros outside the frame, as a product on each side."""

    def shares(axis: int) -> Value:
        length = side(frame, axis).cast(np.float32).unsqueeze(2)
        cells, pixels = (x.positions(axis).cast(np.float32) for x in (reliability, heat))
        nearness = ((_in_cells(pixels.unsqueeze(1), length) - cells).op("Abs") * -1 + 1).op("Relu")
        return nearness.where(cells < length / CELL, 0).unsqueeze(1)

    return shares(2) @ reliability @ shares(3).transpose(0, 1, 3, 2)


def _mask_of_frame(canvas: Canvas, heat: Value, frame: Value) -> Value:
    """The mask at the pixel of the image where each pixel of the frame would put its keypoint."""

    def sources(axis: int) -> Value:
        extent, length = (side(size, axis).cast(np.float32) for size in (canvas.extent, frame))
        index = (heat.positions(axis).cast(np.float32) * (extent / length)).op("Round").op("Min", extent - 1)
        return index.op("Max", 0).cast(np.int32)

    return images.pick(canvas.mask.transpose(0, 2, 3, 1), sources(3), sources(2))
