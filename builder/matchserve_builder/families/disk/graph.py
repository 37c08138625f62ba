"""DISK (Tyszkiewicz et al., 2020), from colour pixels to the best keypoints and their descriptors.

Its inputs and outputs are those of matchserve_runtime.ops.staging. Scores are the raw values of the heat map.

The published model sees an image filled with zeros to a multiple of 16, and those zeros count in its statistics. That
region is the frame here. The rest of the canvas counts in nothing.
"""

from dataclasses import dataclass
from functools import reduce
from itertools import product

import numpy as np
import onnx

from matchserve_builder.graphs import peaks
from matchserve_builder.graphs.graph import Graph, Value
from matchserve_builder.graphs.images import Canvas
from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.plan import WHOLE_IMAGE_CELL as CELL

DESCRIPTOR_WIDTH = 128
# The channels that each level of the U-Net gives, on the way down and on the way up. The very last is the heat map.
DOWN_WIDTHS = (16, 32, 64, 64, 64)
UP_WIDTHS = (64, 64, 64, DESCRIPTOR_WIDTH + 1)
KERNEL = 5
REACH = KERNEL // 2
NMS_RADIUS = 2
INSTANCE_NORM_EPSILON = 1e-5


def disk_graph(weights: Tensors, precision: str, *, padded: bool) -> onnx.ModelProto:
    """Without `padded`, the canvas must be the frame."""
    graph = Graph("disk")
    canvas = Canvas(graph)
    frame_size = (canvas.extent + (CELL - 1)) / CELL * CELL
    features = _all_but_last_layer(canvas.pixels.cast(precision).transpose(0, 3, 1, 2), weights, frame_size, padded)

    # The last layer is four fifths of the network's work. Only its heat map is needed at every pixel.
    kernel, bias = (weights[f"unet.path_up.{len(UP_WIDTHS) - 1}.conv.3.{part}"] for part in ("weight", "bias"))
    heat = _strict_maxima(_heat_map(features, kernel[-1]) + bias[-1], canvas.extent) * canvas.mask
    points, scores = peaks.best_peaks(heat, NMS_RADIUS, canvas.count)
    descriptors = (_convolve_at(features, points, kernel[:-1]) + bias[:-1]).unit(2)
    canvas.write(points, scores, descriptors.transpose(0, 2, 1), DESCRIPTOR_WIDTH)
    return graph.model()


@dataclass(frozen=True)
class _Frame:
    """The frame at one level of the U-Net. Its statistics are fp32 at any precision."""

    size: Value
    padded: bool
    # The side of a cell at this level. Every tensor is whole cells.
    cell: int

    def _along(self, x: Value, axis: int, edge: float = 1) -> Value:
        """A factor for each row (axis 2) or column (axis 3): 1 in the frame, `edge` next to padding, and 0 there."""
        index, length = x.positions(axis), self.size.slice(1, 3 - axis, 4 - axis)
        factor = (index < length).cast(np.float32)
        if edge != 1:
            at_edge = index.equals(length - 1) & (length < x.size(axis).cast(np.int32))
            factor = factor.where(~at_edge, edge)
        return factor.unsqueeze(1, 5 - axis)

    def cleared(self, x: Value) -> Value:
        return x * (self._along(x, 2) * self._along(x, 3)) if self.padded else x

    def mean(self, x: Value) -> Value:
        """Of a cleared tensor. Cells first, because TensorRT pools ten times as fast as it sums."""
        if self.cell > 1:
            x = x.op("AveragePool", kernel_shape=[self.cell] * 2, strides=[self.cell] * 2)
        width, height = (self.size.slice(1, side, side + 1).cast(np.float32).unsqueeze(2, 3) for side in (0, 1))
        return x.sum(2, keep=True).sum(3, keep=True) * self.cell**2 / (height * width)

    def centred(self, x: Value) -> Value:
        x = x.cast(np.float32)
        return self.cleared(x - self.mean(self.cleared(x)))

    def enlarged(self, half_size: Value) -> Value:
        """Bilinear doubling of a cleared tensor to this level, in fp32."""
        x = half_size.doubled().cast(np.float32)
        if not self.padded:
            return x
        # The last row and column should repeat their source. Next to padding, a quarter of them came from its zeros.
        return x * (self._along(x, 2, edge=4 / 3) * self._along(x, 3, edge=4 / 3))

    def activated(self, centred: Value, slopes: Array) -> Value:
        """The rest of instance normalisation, then PReLU. Both leave zeros as they are."""
        scale = (self.mean(centred * centred) + INSTANCE_NORM_EPSILON).op("Sqrt").op("Reciprocal")
        return (centred * scale).op("PRelu", slopes[:, None, None])


def _all_but_last_layer(pixels: Value, weights: Tensors, frame_size: Value, padded: bool) -> Value:
    precision = pixels.dtype
    frames = [_Frame(frame_size / 2**level, padded, CELL >> level) for level in range(len(DOWN_WIDTHS))]

    def convolve(x: Value, name: str, gain: float = 1.0) -> Value:
        # No bias: the next normalisation would subtract it, and until then it would use up fp16's digits.
        return x.op("Conv", weights[f"{name}.3.weight"].astype(np.float64) * gain, pads=[REACH] * 4)

    # Averaging and doubling both keep a mean of zero, so each output is centred once for all its uses.
    # n / 256 is exact in fp16 and n / 255 is not; the first kernel makes up the difference.
    skips = [frames[0].centred(convolve(pixels * (1 / 256), "unet.path_down.0.1", 256 / 255))]
    for level, frame in enumerate(frames[1:], start=1):
        name = f"unet.path_down.{level}.1"
        x = skips[-1].op("AveragePool", kernel_shape=[2, 2], strides=[2, 2])
        skips.append(frame.centred(convolve(frame.activated(x, weights[f"{name}.1.weight"]).cast(precision), name)))

    x = skips.pop()
    for step, frame in enumerate(reversed(frames[:-1])):
        name = f"unet.path_up.{step}.conv"
        slopes = np.split(weights[f"{name}.1.weight"], [-DOWN_WIDTHS[len(skips) - 1]])
        parts = frame.enlarged(x.cast(precision)), skips.pop()
        below, across = (frame.activated(*part).cast(precision) for part in zip(parts, slopes, strict=True))
        x = below.concat(1, across)
        if skips:
            x = frame.centred(convolve(x, name))
    return x


def _shifted(padded: Value, like: Value, axis: int, start: int) -> Value:
    return padded.slice(axis, start, like.size(axis) + start)


def _heat_map(features: Value, kernel: Array) -> Value:
    """A convolution to one channel, as a product for each tap of the kernel and a sum of those in fp32.

    Neighbouring scores often differ by less than fp16 resolves, and one output channel would leave a GPU idle.
    """
    taps = kernel.reshape(len(kernel), -1).T
    # Tensor cores want a multiple of 8 channels.
    products = features.op("Conv", np.pad(taps, [(0, -len(taps) % 8), (0, 0)])[:, :, None, None])
    products = products.surround([0, 0, REACH, REACH], 0)
    terms = (
        _shifted(_shifted(products.slice(1, tap, tap + 1), features, 2, down), features, 3, along)
        for tap, (down, along) in enumerate(product(range(KERNEL), repeat=2))
    )
    return reduce(Value.__add__, (term.cast(np.float32) for term in terms))


def _strict_maxima(heat: Value, extent: Value) -> Value:
    """Zero except at pixels that exceed all the others in a window which lies wholly inside the image."""

    def highest_beside(x: Value, axis: int) -> Value:
        # With shifts alone, TensorRT would sum the heat map again for each place in the window.
        # Padding comes last, because some versions of ONNX Runtime fold it into a pooling that they then refuse.
        pads = [(NMS_RADIUS - 1) * (axis == other) for other in (2, 3)]
        runs = x.op("MaxPool", kernel_shape=[pad + 1 for pad in pads], pads=pads * 2)
        runs = runs.surround([int(axis == other) for other in range(4)], 0)
        return _shifted(runs, x, axis, 0).op("Max", _shifted(runs, x, axis, NMS_RADIUS + 1))

    def inside(axis: int) -> Value:
        index, length = heat.positions(axis), extent.slice(1, 3 - axis, 4 - axis)
        return (~(index < NMS_RADIUS) & (index < length - NMS_RADIUS)).unsqueeze(1, 5 - axis)

    in_row = highest_beside(heat, 3)
    in_window = in_row.op("Max", highest_beside(in_row.op("Max", heat), 2))
    return heat.where((heat > in_window) & inside(2) & inside(3), 0)


def _convolve_at(features: Value, points: Value, kernel: Array) -> Value:
    """A convolution at the keypoints alone, in fp32. None is so near the edge that its patch would cross it."""
    rows, columns = (features.size(axis).cast(np.int32) for axis in (2, 3))
    table = features.transpose(0, 2, 3, 1).reshape(-1, kernel.shape[1])
    image_start = (features.positions(0) * (rows * columns)).unsqueeze(1, 2)
    # Empty slots may lie in the corner.
    corners = (points - REACH).op("Max", 0)
    down, along = np.divmod(np.arange(KERNEL * KERNEL), KERNEL)
    members = image_start + (corners.slice(2, 1, 2) + down) * columns + (corners.slice(2, 0, 1) + along)
    patches = table.take(0, members).cast(np.float32).reshape(0, 0, kernel[0].size)
    return patches @ kernel.transpose(2, 3, 1, 0).reshape(-1, len(kernel))
