"""What extractors do with (batch, channels, height, width) tensors whose entries fill only part of a canvas.

Sizes are int32 (batch, 2), as width and height. Positions are float32 (x, y) along the last axis, in pixels.
"""

import numpy as np

from matchserve_builder.graphs.graph import Graph, Value
from matchserve_runtime.arrays import Array, Tensors

BATCH_NORM_EPSILON = 1e-5


class Canvas:
    """Declares a whole-image extractor's inputs and outputs, as matchserve_runtime.ops.staging describes them."""

    def __init__(self, graph: Graph, channels: int = 3) -> None:
        self._graph = graph
        # From 0 to 255, with the channels last.
        self.pixels = graph.input("canvas", np.uint8, ["batch", "height", "width", channels])
        self.extent = graph.input("extent", np.int32, ["batch", 2])
        self.mask = mask_input(graph)
        self.count = graph.input("slots", np.int32, ["count"]).size(0)

    def write(self, keypoints: Value, scores: Value, descriptors: Value, descriptor_width: int) -> None:
        """The shapes are (batch, count, 2), (batch, count) and (batch, descriptor_width, count)."""
        self._graph.output("keypoints", keypoints.cast(np.float32), ["batch", "count", 2])
        self._graph.output("scores", scores, ["batch", "count"])
        self._graph.output("descriptors", descriptors, ["batch", descriptor_width, "count"])


def mask_input(graph: Graph) -> Value:
    """A float32 (batch, 1, height, width) tensor: 1 where a keypoint may lie, and 0 elsewhere."""
    return graph.input("mask", np.uint8, ["batch", "height", "width"]).cast(np.float32).unsqueeze(1)


def side(size: Value, axis: int) -> Value:
    """The (batch, 1) part of a size that belongs to axis 2 or 3 of an image."""
    return size.slice(1, 3 - axis, 4 - axis)


def within(image: Value, size: Value) -> Value:
    """Which pixels lie inside each entry's size."""
    rows, columns = (image.positions(axis) < side(size, axis) for axis in (2, 3))
    return columns.unsqueeze(1, 2) & rows.unsqueeze(1, 3)


def between(image: Value, low: Value, high: Value) -> Value:
    """Which pixels lie from each entry's `low` corner up to its `high` one."""
    rows, columns = (
        ~(image.positions(axis) < side(low, axis)) & (image.positions(axis) < side(high, axis)) for axis in (2, 3)
    )
    return columns.unsqueeze(1, 2) & rows.unsqueeze(1, 3)


def cleared(image: Value, size: Value | None, stride: int = 1) -> Value:
    """Puts zeros beyond `size / stride`, so that a convolution sees there what it would beyond an image's edge."""
    return image if size is None else image * within(image, size / stride).cast(image.dtype)


def convolve(image: Value, kernel: Array, bias: Array | None = None, stride: int = 1) -> Value:
    """A square kernel, with the zero padding that keeps the size."""
    parameters = [kernel] if bias is None else [kernel, bias]
    return image.op("Conv", *parameters, pads=[kernel.shape[-1] // 2] * 4, strides=[stride] * 2)


def convolve_narrow(image: Value, kernel: Array, bias: Array | None, run: int) -> Value:
    """As `convolve` with a 3x3 kernel, for few channels and a width that is a multiple of `run`.

    A GPU computes 128 output channels in the time of one, so each `run` pixels of a row become one wide pixel.
    """
    if run == 1:
        return convolve(image, kernel, bias)
    outputs, inputs, *_ = kernel.shape
    x = convolve_wide(widened(image, inputs, run), kernel, bias, run)
    return x.transpose(0, 2, 3, 1).reshape(0, 0, image.size(3), outputs).transpose(0, 3, 1, 2)


def widened(image: Value, channels: int, run: int) -> Value:
    """Each `run` pixels of a row as one wide pixel, which has the channels of each in turn."""
    return image.transpose(0, 2, 3, 1).reshape(0, 0, image.size(3) / run, run * channels).transpose(0, 3, 1, 2)


def convolve_wide(image: Value, kernel: Array, bias: Array | None, run: int, stride: int = 1) -> Value:
    """As `convolve` with a 3x3 kernel, from wide pixels of `run` to wide pixels of `run / stride`."""
    (outputs, inputs, *_), targets = kernel.shape, run // stride
    wide = np.zeros((targets, outputs, run, inputs, 3, 3))
    for target, tap in np.ndindex(targets, 3):
        neighbour, source = divmod(target * stride + tap - 1, run)
        wide[target, :, source, :, :, neighbour + 1] = kernel[..., tap]
    parameters = [wide.reshape(targets * outputs, run * inputs, 3, 3)]
    parameters += [] if bias is None else [np.tile(bias, targets)]
    return image.op("Conv", *parameters, pads=[1] * 4, strides=[stride, 1])


def averaged(image: Value, span: int) -> Value:
    return image.op("AveragePool", kernel_shape=[span, span], strides=[span, span])


def with_batch_norm(kernel: Array, weights: Tensors, name: str) -> tuple[Array, Array]:
    """The kernel and bias that do the work of a convolution with no bias and of the batch normalisation after it."""
    mean, variance = (weights[f"{name}.running_{part}"].astype(np.float64) for part in ("mean", "var"))
    gain = weights.get(f"{name}.weight", 1) / np.sqrt(variance + BATCH_NORM_EPSILON)
    return kernel * gain[:, None, None, None], weights.get(f"{name}.bias", 0) - mean * gain


def sample(image: Value, positions: Value, mode: str = "bilinear") -> Value:
    """(batch, channels, m, n) values at (batch, m, n, 2) positions, with zeros beyond the tensor's edges.

    It computes in fp32, because GridSample's positions have the type of its image.
    """
    size = image.size(3).concat(0, image.size(2)).cast(np.float32)
    grid = (positions * 2 + 1) / size - 1
    return image.cast(np.float32).op("GridSample", grid, mode=mode, padding_mode="zeros", align_corners=0)


def pick(image: Value, xs: Value, ys: Value, channels: int = 1) -> Value:
    """The int32 columns (batch, n) and rows (batch, m) of an image whose channels are last, with the channels first."""
    height, width = (image.size(axis).cast(np.int32) for axis in (1, 2))
    rows = image.positions(0).unsqueeze(1) * height + ys
    return image.reshape(-1, channels).take(0, (rows * width).unsqueeze(2) + xs.unsqueeze(1)).transpose(0, 3, 1, 2)


def grid_of(xs: Value, ys: Value) -> Value:
    """The (batch, rows, columns, 2) positions of (batch, columns) and (batch, rows) coordinates."""
    return xs.unsqueeze(1, 3) * [1, 0] + ys.unsqueeze(2, 3) * [0, 1]


def resized(image: Value, size: Value, like: Value, new_size: Value, *, padded: bool, corners: bool = False) -> Value:
    """Each entry's `size` stretched bilinearly to `new_size`, in an fp32 tensor with the height and width of `like`.

    `corners` aligns the centres of the corner pixels, and not the edges. Without `padded`, both tensors are full.
    """
    if not padded:
        unset = Value(image.graph, "", image.dtype)
        shape = image.graph.integers([image.size(0), image.size(1), like.size(2), like.size(3)])
        mapping = "align_corners" if corners else "half_pixel"
        plain = image.cast(np.float32)
        return plain.op("Resize", unset, unset, shape, mode="linear", coordinate_transformation_mode=mapping)

    def sources(axis: int) -> Value:
        old, new = (side(lengths, axis).cast(np.float32) for lengths in (size, new_size))
        index = like.positions(axis).cast(np.float32)
        position = index * ((old - 1) / (new - 1).op("Max", 1)) if corners else (index + 0.5) * (old / new) - 0.5
        return position.op("Max", 0).op("Min", old - 1)

    return sample(image, grid_of(sources(3), sources(2)))
