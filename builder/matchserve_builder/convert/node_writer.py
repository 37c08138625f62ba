"""Writes a run of ONNX nodes as nested calls."""

from typing import Any

import numpy as np
import onnx


class NodeWriter:
    """Each call adds a node to `nodes`, and returns the name of its output. The names begin with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.nodes: list[onnx.NodeProto] = []

    def __call__(self, kind: str, *inputs: str, output: str = "", name: str = "", **attributes: Any) -> str:
        own = f"{self._prefix}/{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(kind, inputs, [output or own], name or own, **attributes))
        return output or own

    def constant(self, value: object, dtype: Any = np.int64) -> str:
        return self("Constant", value=onnx.numpy_helper.from_array(np.array(value, dtype)))

    def cast(self, tensor: str, dtype: Any) -> str:
        return self("Cast", tensor, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def length(self, tensor: str, axis: int) -> str:
        """The length of one axis, as a scalar."""
        return self("Gather", self("Shape", tensor), self.constant(axis))

    def slice(self, tensor: str, axis: int, start: int, stop: int, output: str = "") -> str:
        return self("Slice", tensor, *(self.constant([value]) for value in (start, stop, axis)), output=output)

    def unsqueeze(self, tensor: str, *axes: int) -> str:
        return self("Unsqueeze", tensor, self.constant(axes))

    def count_to(self, length: str) -> str:
        return self("Range", self.constant(0), length, self.constant(1))

    def reduce(self, kind: str, tensor: str, axis: int, opset: int, *, keep: bool = False) -> str:
        """Opset 18 turned the axes of all reductions into an input, as those of a sum already were."""
        if kind == "ReduceSum" or opset >= 18:
            return self(kind, tensor, self.constant([axis]), keepdims=int(keep))
        return self(kind, tensor, axes=[axis], keepdims=int(keep))
