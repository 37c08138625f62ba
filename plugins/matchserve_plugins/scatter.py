"""ScatterND and ScatterElements on device memory. The plugins call this, and so does a model that is cut in two."""

import ctypes
import math
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver

from matchserve_plugins import kernels
from matchserve_plugins.errors import ScatterError
from matchserve_plugins.kernels import checked
from matchserve_plugins.operators import INDEX_TYPES, OPERATORS, REDUCTIONS, VALUE_TYPES

SOURCE = Path(__file__).with_suffix(".cu").read_text(encoding="utf-8")
# TensorRT's own limit.
MAX_RANK = 8
MAX_UPDATES = 2**31
SLOT_BYTES, TOTAL_BYTES = 4, 32

Shape = tuple[int, ...]


class DeviceTensor(NamedTuple):
    address: int
    shape: Shape
    dtype: np.dtype[Any]


class Geometry(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("count", "slice", "depth", "axis", "slot_bits", "direct")),
        *((name, ctypes.c_int64 * MAX_RANK) for name in ("lengths", "index_lengths")),
    )


class Scatter:
    """One ONNX node. `launch` only queues work, so it can be captured in a CUDA graph."""

    def __init__(self, operator: str, reduction: str = "none", axis: int = 0) -> None:
        for what, given, known in ("operator", operator, OPERATORS), ("reduction", reduction, REDUCTIONS):
            if given not in known:
                raise ScatterError(f"there is no {what} {given!r}; choose from {', '.join(known)}")
        self.operator, self.reduction, self.axis = operator, reduction, axis
        self._by_element = operator == "ScatterElements"
        self._fault: ctypes.c_int64 | None = None

    def workspace_bytes(self, indices_shape: Sequence[int], updates_shape: Sequence[int]) -> int:
        """Enough for any tensors up to these shapes: a table of each row's last update, then a mean's totals."""
        table = SLOT_BYTES << _slot_bits(self._count(indices_shape)) if self.reduction in ("none", "mean") else 0
        return table + (TOTAL_BYTES * math.prod(updates_shape) if self.reduction == "mean" else 0)

    def definitions(self, value_type: np.dtype[Any], index_type: np.dtype[Any]) -> tuple[str, ...]:
        """What the kernel is compiled with."""
        if value_type.name not in VALUE_TYPES or index_type.name not in INDEX_TYPES:
            raise ScatterError(
                f"{self.operator} has {value_type} data and {index_type} indices; give data of "
                f"{', '.join(VALUE_TYPES)} and indices of {', '.join(INDEX_TYPES)}"
            )
        if value_type.name == "bool" and self.reduction == "mean":
            raise ScatterError(f"{self.operator} has bool data, which has no mean; cast it to a number")
        return (
            f"Value={VALUE_TYPES[value_type.name]}",
            f"Index={VALUE_TYPES[index_type.name]}",
            f"REDUCTION={self.reduction.upper()}",
            f"ELEMENTS={int(self._by_element)}",
        )

    def launch(
        self, data: DeviceTensor, indices: DeviceTensor, updates: DeviceTensor, output: int, workspace: int, stream: int
    ) -> None:
        """An update whose index is out of range is skipped, and `raise_for_bad_index` reports it."""
        definitions = self.definitions(data.dtype, indices.dtype)
        geometry = self._geometry(data.shape, indices.shape, updates.shape)
        size = math.prod(data.shape) * data.dtype.itemsize
        if size and output != data.address:
            checked(driver.cuMemcpyDtoDAsync(output, data.address, size, stream))
        if not (elements := geometry.count * geometry.slice):
            return
        totals, fault = workspace + (SLOT_BYTES << geometry.slot_bits), ctypes.addressof(self._fault_flag())
        addresses = indices.address, workspace, totals, output, updates.address, fault
        arguments = [geometry, *map(ctypes.c_void_p, addresses)]
        if used := self.workspace_bytes(indices.shape, updates.shape):
            kernels.clear(workspace, used, stream)
            kernels.launch(SOURCE, definitions, "find_winners", geometry.count, arguments[:3], stream)
        kernels.launch(SOURCE, definitions, "apply_updates", elements, arguments, stream)
        if self.reduction == "mean":
            kernels.launch(SOURCE, definitions, "finish_means", elements, arguments[:5], stream)

    def raise_for_bad_index(self) -> None:
        """Call this once the stream has finished. It covers every launch since the last call."""
        if self._fault is not None and self._fault.value:
            update, self._fault.value = self._fault.value - 1, 0
            raise ScatterError(
                f"{self.operator} has an index out of range, for update {update}; "
                "an index into an axis of length n must be from -n to n - 1"
            )

    def _fault_flag(self) -> ctypes.c_int64:
        if self._fault is None:
            flags = driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP
            address = int(checked(driver.cuMemHostAlloc(ctypes.sizeof(ctypes.c_int64), flags)))
            weakref.finalize(self, driver.cuMemFreeHost, address).atexit = False
            self._fault = ctypes.c_int64.from_address(address)
            self._fault.value = 0
        return self._fault

    def _count(self, indices_shape: Sequence[int]) -> int:
        return math.prod(indices_shape if self._by_element else indices_shape[:-1])

    def _geometry(self, data: Shape, indices: Shape, updates: Shape) -> Geometry:
        self._require_fitting(data, indices, updates)
        depth, count = len(data) if self._by_element else indices[-1], self._count(indices)
        if count > MAX_UPDATES:
            raise ScatterError(f"{self.operator} has {count:,} updates, over the limit of {MAX_UPDATES:,}; split it")
        bits = _slot_bits(count)
        direct = math.prod(data[:depth]) <= 1 << bits
        return Geometry(count, math.prod(data[depth:]), depth, self.axis % len(data), bits, direct, data, indices)

    def _require_fitting(self, data: Shape, indices: Shape, updates: Shape) -> None:
        rank = len(data)
        if not (1 <= rank <= MAX_RANK and 1 <= len(indices) <= MAX_RANK):
            fits, rule = False, f"data and indices must have 1 to {MAX_RANK} axes"
        elif self._by_element:
            fits = updates == indices and len(indices) == rank and -rank <= self.axis < rank
            fits = fits and all(indices[axis] <= data[axis] for axis in range(rank) if axis != self.axis % rank)
            rule = f"updates must have the shape of indices, which must fit in the data except on axis {self.axis}"
        else:
            fits = indices[-1] <= rank and updates == indices[:-1] + data[indices[-1] :]
            rule = "updates must have the shape indices.shape[:-1] + data.shape[indices.shape[-1]:]"
        if not fits:
            raise ScatterError(f"{self.operator} has data {data}, indices {indices} and updates {updates}; {rule}")


def _slot_bits(count: int) -> int:
    """A table at most half full."""
    return max(2 * count - 1, 1).bit_length()
