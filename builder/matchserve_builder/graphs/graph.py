"""A short way to write an ONNX graph node by node."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

# The newest opset and file format that every supported TensorRT and ONNX Runtime reads.
OPSET = 17
IR_VERSION = 8


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a graph. Numbers and arrays combined with it become constants of its type."""

    graph: Graph
    name: str
    dtype: np.dtype[Any]

    def op(self, kind: str, *others: Value | ArrayLike, dtype: DTypeLike | None = None, **attributes: Any) -> Value:
        inputs = [other if isinstance(other, Value) else self.graph.constant(other, self.dtype) for other in others]
        return self.graph.node(kind, [self, *inputs], [dtype or self.dtype], **attributes)[0]

    def __add__(self, other: Value | ArrayLike) -> Value:
        return self.op("Add", other)

    def __sub__(self, other: Value | ArrayLike) -> Value:
        return self.op("Sub", other)

    def __mul__(self, other: Value | ArrayLike) -> Value:
        return self.op("Mul", other)

    def __truediv__(self, other: Value | ArrayLike) -> Value:
        """Truncates on integers."""
        return self.op("Div", other)

    def __matmul__(self, other: Value | ArrayLike) -> Value:
        """TensorRT reads casts around an fp16 product as a wish for fp32 sums, and still multiplies in fp16.

        Without them, attention over thousands of keypoints gives 6% of them another partner.
        """
        if not isinstance(other, Value):
            other = self.graph.constant(other, self.dtype)
        return self.cast(np.float32).op("MatMul", other.cast(np.float32)).cast(self.dtype)

    def __lt__(self, other: Value | ArrayLike) -> Value:
        return self.op("Less", other, dtype=bool)

    def __gt__(self, other: Value | ArrayLike) -> Value:
        return self.op("Greater", other, dtype=bool)

    def __and__(self, other: Value) -> Value:
        return self.op("And", other)

    def __or__(self, other: Value) -> Value:
        return self.op("Or", other)

    def __invert__(self) -> Value:
        return self.op("Not")

    def equals(self, other: Value | ArrayLike) -> Value:
        return self.op("Equal", other, dtype=bool)

    def where(self, keep: Value, otherwise: Value | ArrayLike) -> Value:
        if not isinstance(otherwise, Value):
            otherwise = self.graph.constant(otherwise, self.dtype)
        return keep.op("Where", self, otherwise, dtype=self.dtype)

    def cast(self, dtype: DTypeLike) -> Value:
        if np.dtype(dtype) == self.dtype:
            return self
        return self.op("Cast", dtype=dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def size(self, axis: int) -> Value:
        """The length of a (non-negative) axis at run time, as a one-element tensor."""
        return self.op("Shape", dtype=np.int64, start=axis, end=axis + 1)

    def positions(self, axis: int) -> Value:
        """0, 1, 2, ... along an axis, as a vector of int32."""
        zero, one = (self.graph.constant(number, np.int32) for number in (0, 1))
        return zero.op("Range", self.size(axis).cast(np.int32).squeeze(0), one)

    def reshape(self, *shape: int | Value) -> Value:
        """As ONNX reads it: 0 keeps the length of that axis."""
        return self.op("Reshape", self.graph.integers(shape))

    def transpose(self, *order: int) -> Value:
        return self.op("Transpose", perm=order)

    def unsqueeze(self, *axes: int) -> Value:
        return self.op("Unsqueeze", self.graph.integers(axes))

    def squeeze(self, *axes: int) -> Value:
        return self.op("Squeeze", self.graph.integers(axes))

    def slice(self, axis: int, start: int, stop: int | Value) -> Value:
        return self.op("Slice", *(self.graph.integers([bound]) for bound in (start, stop, axis)))

    def take(self, axis: int, indices: Value | ArrayLike) -> Value:
        if not isinstance(indices, Value):
            indices = self.graph.constant(indices, np.int32)
        return self.op("Gather", indices, axis=axis)

    def take_along(self, axis: int, indices: Value) -> Value:
        return self.op("GatherElements", indices, axis=axis)

    def concat(self, axis: int, *others: Value) -> Value:
        return self.op("Concat", *others, axis=axis)

    def append(self, counts: Sequence[int], value: float) -> Value:
        """Add `counts[axis]` entries of `value` at the end of each axis."""
        return self.op("Pad", self.graph.integers([0] * len(counts) + list(counts)), value)

    def surround(self, counts: Sequence[int], value: float) -> Value:
        """Add `counts[axis]` entries of `value` at both ends of each axis."""
        return self.op("Pad", self.graph.integers([*counts, *counts]), value)

    def doubled(self) -> Value:
        """A (batch, channels, height, width) tensor at twice its height and width, interpolated bilinearly."""
        no_region, scales = Value(self.graph, "", self.dtype), self.graph.constant([1, 1, 2, 2], np.float32)
        return self.op("Resize", no_region, scales, mode="linear", coordinate_transformation_mode="half_pixel")

    def unit(self, axis: int) -> Value:
        """Scaled to length 1 along an axis."""
        return self / (self * self).sum(axis, keep=True).op("Sqrt").op("Max", 1e-12)

    def sum(self, axis: int, *, keep: bool = False) -> Value:
        return self.op("ReduceSum", self.graph.integers([axis]), keepdims=int(keep))

    def max(self, axis: int, *, keep: bool = False) -> Value:
        return self.op("ReduceMax", axes=[axis], keepdims=int(keep))

    def argmax(self, axis: int) -> Value:
        return self.op("ArgMax", dtype=np.int64, axis=axis, keepdims=0).cast(np.int32)

    def top(self, count: int | Value) -> tuple[Value, Value]:
        """The largest values along the last axis, falling, and their indices."""
        values, indices = self.graph.node("TopK", [self, self.graph.integers([count])], [self.dtype, np.int64])
        return values, indices.cast(np.int32)


class Graph:
    def __init__(self, name: str) -> None:
        self._graph = onnx.GraphProto(name=name)

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> Value:
        self._graph.input.append(_describe(name, np.dtype(dtype), shape))
        return Value(self, name, np.dtype(dtype))

    def output(self, name: str, value: Value, shape: Sequence[int | str]) -> None:
        self._graph.node.append(helper.make_node("Identity", [value.name], [name], name=name))
        self._graph.output.append(_describe(name, value.dtype, shape))

    def constant(self, array: ArrayLike, dtype: DTypeLike) -> Value:
        name = f"constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(array).astype(dtype), name))
        return Value(self, name, np.dtype(dtype))

    def integers(self, items: Sequence[int | Value]) -> Value:
        """An int64 vector from numbers and one-element tensors."""
        numbers = [item for item in items if isinstance(item, int)]
        if len(numbers) == len(items):
            return self.constant(numbers, np.int64)
        first, *rest = (item if isinstance(item, Value) else self.constant([item], np.int64) for item in items)
        return first.concat(0, *rest) if rest else first

    def node(self, kind: str, inputs: Sequence[Value], dtypes: Sequence[DTypeLike], **attributes: Any) -> list[Value]:
        name = f"{kind}_{len(self._graph.node)}"
        outputs = [Value(self, f"{name}.{index}", np.dtype(dtype)) for index, dtype in enumerate(dtypes)]
        self._graph.node.append(
            helper.make_node(kind, [x.name for x in inputs], [x.name for x in outputs], name=name, **attributes)
        )
        return outputs

    def model(self, *, prune_inputs: bool = False) -> onnx.ModelProto:
        """The graph without the nodes that no output depends on, and with `prune_inputs` without such inputs."""
        needed, nodes = {output.name for output in self._graph.output}, []
        for node in reversed(self._graph.node):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        constants = [constant for constant in self._graph.initializer if constant.name in needed]
        inputs = [tensor for tensor in self._graph.input if tensor.name in needed or not prune_inputs]
        return helper.make_model(
            helper.make_graph(nodes[::-1], self._graph.name, inputs, self._graph.output, constants),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="matchserve",
        )


def _describe(name: str, dtype: np.dtype[Any], shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
