"""SuperPoint (DeTone et al., 2018), from grey pixels to the best keypoints and their descriptors.

The graph sees a tile, which is the whole image unless that is large:

    tile       uint8 (batch, height, width)
    window     int32 (batch, 4)   left, top, right, bottom of where keypoints may lie, in the tile; multiples of 4
    placement  int32 (batch, 4)   x, y of the tile's corner (multiples of 8), width and height of the whole image
    extent     int32 (batch, 2)   width and height of the part of `tile` that is not padding
    mask       uint8 (batch, height, width)   0 where no keypoint may lie, and 1 elsewhere
    slots      int32 (count,)     only its length matters: how many keypoints to return

It returns keypoints in the whole image's pixels, by falling score. A slot with no keypoint has a score of 0 or less.
"""

import numpy as np
import onnx

from matchserve_builder.graphs import peaks
from matchserve_builder.graphs.fused import Fused
from matchserve_builder.graphs.graph import Graph, Value
from matchserve_builder.graphs.images import between, cleared, mask_input, within
from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.exports.dense import NMS_RADIUS, NMS_RECOVERY_ROUNDS
from matchserve_runtime.tiles import BORDER, CELL

DESCRIPTOR_WIDTH = 256
# Survivors of NMS are further apart than this, so top-k need only rank one candidate from each such square.
BLOCK = 4
# Smaller ones would break that, and larger ones would reach beyond the margin of a tile.
NMS_RADII = (3, 4, 5)


def superpoint_graph(
    weights: Tensors,
    precision: str,
    *,
    padded: bool,
    nms_radius: int = NMS_RADIUS,
    align_corners: bool = True,
    border: int = BORDER,
) -> onnx.ModelProto:
    """With `padded`, every layer sees zeros beyond `extent`, just as it would beyond the edge of an unpadded tile."""
    graph = Graph("superpoint")
    tile = graph.input("tile", np.uint8, ["batch", "height", "width"])
    window = graph.input("window", np.int32, ["batch", 4])
    placement = graph.input("placement", np.int32, ["batch", 4])
    extent = graph.input("extent", np.int32, ["batch", 2])
    slots = graph.input("slots", np.int32, ["count"])

    bounds = extent if padded else None
    heat, descriptor_map = _maps(stem(tile.cast(precision), weights, bounds), weights, bounds)
    write_features(heat, descriptor_map, window, placement, extent, slots.size(0), nms_radius, align_corners, border)
    return graph.model()


def write_features(
    heat: Value,
    descriptor_map: Value,
    window: Value,
    placement: Value,
    extent: Value,
    count: Value,
    nms_radius: int = NMS_RADIUS,
    align_corners: bool = True,
    border: int = BORDER,
) -> None:
    graph = heat.graph
    heat = peaks.suppress_neighbours(heat, within(heat, extent / CELL * CELL), nms_radius, NMS_RECOVERY_ROUNDS, CELL)
    heat = heat * mask_input(graph).slice(2, 0, heat.size(2)).slice(3, 0, heat.size(3))
    if border > BORDER:
        # `window` leaves out the usual border, but only in whole blocks.
        start, size = placement.slice(1, 0, 2), placement.slice(1, 2, 4) / CELL * CELL
        heat = heat.where(between(heat, start * -1 + border, size - start - border), 0)
    points, scores = _best_points(heat, window, count)
    corner, image_size = (placement.slice(1, start, start + 2).unsqueeze(1) for start in (0, 2))
    keypoints = (points + corner).cast(np.float32)

    graph.output("keypoints", keypoints, ["batch", "count", 2])
    graph.output("scores", scores, ["batch", "count"])
    descriptors = _sample(descriptor_map, keypoints, corner, image_size, align_corners)
    graph.output("descriptors", descriptors.transpose(0, 2, 1), ["batch", DESCRIPTOR_WIDTH, "count"])


def fused_superpoint(weights: Tensors) -> Fused:
    graph = Graph("superpoint_maps")
    x = graph.input("stem", np.float16, ["batch", "height_4", "width_4", len(weights["conv2b.bias"])])
    heat, descriptor_map = _maps(x.transpose(0, 3, 1, 2), weights, graph.input("extent", np.int32, ["batch", 2]))
    graph.output("heat", heat.squeeze(1), ["batch", "height", "width"])
    cells: list[int | str] = ["batch", "height_8", "width_8", DESCRIPTOR_WIDTH]
    graph.output("descriptor_map", descriptor_map.transpose(0, 2, 3, 1), cells)
    layers: Tensors = {}
    for name in "conv1a", "conv1b", "conv2a", "conv2b":
        layers[name] = _kernel(weights, name).astype(np.float16)
        layers[f"{name}_bias"] = weights[f"{name}.bias"].astype(np.float32)
    return Fused(graph.model(), layers)


def _kernel(weights: Tensors, name: str) -> Array:
    # n / 256 is exact in fp16 and n / 255 is not; the first kernel makes up the difference.
    return weights[f"{name}.weight"].astype(np.float64) * (256 / 255 if name == "conv1a" else 1)


def _convolve(x: Value, weights: Tensors, name: str) -> Value:
    kernel = _kernel(weights, name)
    return x.op("Conv", kernel, weights[f"{name}.bias"], pads=[kernel.shape[-1] // 2] * 4)


def _stage(x: Value, weights: Tensors, stage: int, extent: Value | None) -> Value:
    """Two convolutions, and pooling after all but the last. It takes and gives a cleared tensor."""
    stride = 2 ** (stage - 1)
    x = cleared(_convolve(x, weights, f"conv{stage}a").op("Relu"), extent, stride)
    x = _convolve(x, weights, f"conv{stage}b").op("Relu")
    if stride == CELL:
        return cleared(x, extent, stride)
    return cleared(x.op("MaxPool", kernel_shape=[2, 2], strides=[2, 2]), extent, 2 * stride)


def stem(tile: Value, weights: Tensors, extent: Value | None) -> Value:
    """The first two stages, from pixels of 0 to 255."""
    pixels = cleared(tile.unsqueeze(1) * (1 / 256), extent, 1)
    return _stage(_stage(pixels, weights, 1, extent), weights, 2, extent)


def _maps(x: Value, weights: Tensors, extent: Value | None) -> tuple[Value, Value]:
    """A score for each pixel and a descriptor for each cell, from what the stem gives."""
    x = _stage(_stage(x, weights, 3, extent), weights, 4, extent)
    logits, descriptor_map = (
        _convolve(_convolve(x, weights, f"conv{head}a").op("Relu"), weights, f"conv{head}b") for head in "PD"
    )
    # Neighbouring scores often differ by less than fp16 resolves, so ranking is done in fp32.
    cells = logits.cast(np.float32).op("Softmax", axis=1).slice(1, 0, CELL * CELL)
    return cells.op("DepthToSpace", blocksize=CELL), descriptor_map


def _best_points(heat: Value, window: Value, count: Value) -> tuple[Value, Value]:
    """The `count` best positions (x, y) inside the window, and their scores."""
    blocks = peaks.block_maxima(heat, BLOCK)
    left, top, right, bottom = (window.slice(1, side, side + 1) for side in range(4))
    xs, ys = blocks.positions(2) * BLOCK, blocks.positions(1) * BLOCK
    inside = (~(xs < left) & (xs < right)).unsqueeze(1) & (~(ys < top) & (ys < bottom)).unsqueeze(2)
    return peaks.strongest(heat, blocks.where(inside, 0), BLOCK, count)


def _sample(descriptor_map: Value, keypoints: Value, corner: Value, image_size: Value, align_corners: bool) -> Value:
    """Bilinear interpolation of unit descriptors, on the grid that the published weights were used with.

    Four gathers stand in for GridSample, whose coordinates would have to be fp16 like the map.
    """
    cells = (image_size / CELL).cast(np.float32)
    across = (keypoints - (CELL - 1) / 2) / (cells * CELL - (CELL + 1) / 2)
    # The authors' code mistakes PyTorch 1.10 and later for old versions, and then samples half a cell further out.
    position = across * (cells - 1) if align_corners else (across * cells - 0.5).op("Max", 0).op("Min", cells - 1.001)
    floor = position.op("Floor")
    rows, columns = (descriptor_map.size(axis).cast(np.int32) for axis in (2, 3))
    first = (floor.cast(np.int32) - corner / CELL).op("Max", 0).op("Min", columns.concat(0, rows) - 2)

    table = descriptor_map.transpose(0, 2, 3, 1).reshape(-1, DESCRIPTOR_WIDTH)
    image_start = (descriptor_map.positions(0) * (rows * columns)).unsqueeze(1, 2)
    step_x, step_y = np.array([0, 1, 0, 1]), np.array([0, 0, 1, 1])
    neighbours = image_start + (first.slice(2, 1, 2) + step_y) * columns + (first.slice(2, 0, 1) + step_x)

    fraction = position - floor
    share_x = fraction.slice(2, 0, 1) * (2 * step_x - 1) + (1 - step_x)
    share_y = fraction.slice(2, 1, 2) * (2 * step_y - 1) + (1 - step_y)
    corners = table.take(0, neighbours).cast(np.float32).unit(3)
    blend: Value = (corners * (share_x * share_y).unsqueeze(3)).sum(2)
    return blend.unit(2)
