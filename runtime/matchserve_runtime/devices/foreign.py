"""Tensors that another library has on the GPU, read in place through DLPack."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

# DLPack's code and bits for each type that the kernels read.
TYPES = {(1, 8): "uint8", (2, 16): "float16", (4, 16): "bfloat16", (2, 32): "float32", (2, 64): "float64"}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


# A prototype of our own, since the types of `ctypes.pythonapi`'s functions belong to the whole process.
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True, eq=False)
class Foreign:
    """Its values are ready for whatever the device's first feeder is given from now on. `steps` are in bytes."""

    address: int
    shape: tuple[int, ...]
    steps: tuple[int, ...]
    dtype: str
    # The capsule is never marked as consumed, so it keeps the memory, and lets go of it when it is dropped.
    capsule: Any

    @classmethod
    def of(cls, capsule: Any) -> "Foreign | None":
        """From what `__dlpack__` returned. None for a type that the kernels do not read."""
        tensor = _DLTensor.from_address(_pointer_in(capsule, b"dltensor"))
        if tensor.lanes != 1 or (dtype := TYPES.get((tensor.code, tensor.bits))) is None:
            return None
        shape = tuple(tensor.shape[: tensor.ndim])
        compact = [math.prod(shape[axis + 1 :]) for axis in range(tensor.ndim)]
        strides = tensor.strides[: tensor.ndim] if tensor.strides else compact
        steps = tuple(stride * tensor.bits // 8 for stride in strides)
        return cls(tensor.data + tensor.byte_offset, shape, steps, dtype, capsule)

    def with_axes(self, axes: Sequence[int]) -> "Foreign":
        """These of its axes in this order, at the first place along any other."""
        return replace(self, shape=tuple(self.shape[x] for x in axes), steps=tuple(self.steps[x] for x in axes))

    def as_image(self) -> "Foreign | None":
        """As (height, width, 1 or 3), from the layouts that an array on the host may have. None for any other."""
        image = self.with_axes((1, 2, 3)) if len(self.shape) == 4 and self.shape[0] == 1 else self
        if len(image.shape) == 2:
            image = replace(image, shape=(*image.shape, 1), steps=(*image.steps, 0))
        if len(image.shape) == 3 and image.shape[2] not in (1, 3, 4):
            image = image.with_axes((1, 2, 0))
        if len(image.shape) != 3 or image.shape[2] not in (1, 3, 4) or 0 in image.shape:
            return None
        return replace(image, shape=(*image.shape[:2], min(image.shape[2], 3)))
