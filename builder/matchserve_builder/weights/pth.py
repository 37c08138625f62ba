"""Reads the tensors of a PyTorch state dict without PyTorch.

A .pth file is a pickle, which may name any function. Only the few names that a state dict needs are accepted here,
and each is bound to a function of ours, so a file cannot run code.
"""

import io
import pickle
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from matchserve_runtime.arrays import Array, Tensors

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
STORAGE_TYPES = {"FloatStorage": "<f4", "HalfStorage": "<f2", "DoubleStorage": "<f8", "LongStorage": "<i8"}


@dataclass(frozen=True)
class _Tensor:
    """Where a tensor lies in a storage, whose bytes come later in the file. Counted in elements."""

    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="utf-8")
        self.storage_types: dict[str, np.dtype[Any]] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: _Tensor(storage, offset, shape, strides)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module == "torch" and name in STORAGE_TYPES:
            return STORAGE_TYPES[name]
        raise ValueError(f"it refers to {module}.{name}, and only plain tensors are loaded")

    def persistent_load(self, pid: Any) -> str:
        _, dtype, key, *_ = pid
        self.storage_types[key] = np.dtype(dtype)
        return str(key)


def read_pth(content: bytes, under: str | None = None) -> Tensors:
    """Both of PyTorch's formats: a zip archive, or before 1.6 a run of pickles followed by the storages."""
    file = io.BytesIO(content)
    state, storages = _read_archive(file) if content.startswith(b"PK") else _read_legacy(file)
    if isinstance(state, dict):
        state = state.get(under, state)
    if not isinstance(state, dict) or not all(isinstance(tensor, _Tensor) for tensor in state.values()):
        raise ValueError("it holds more than tensors; save the model's state_dict() alone")
    return {str(name): _view(tensor, storages[tensor.storage]) for name, tensor in state.items()}


def _read_archive(file: BinaryIO) -> tuple[Any, Tensors]:
    with zipfile.ZipFile(file) as archive:
        root = archive.namelist()[0].partition("/")[0]
        unpickler = _Unpickler(io.BytesIO(archive.read(f"{root}/data.pkl")))
        state = unpickler.load()
        types = unpickler.storage_types
        return state, {key: np.frombuffer(archive.read(f"{root}/data/{key}"), types[key]) for key in types}


def _read_legacy(file: BinaryIO) -> tuple[Any, Tensors]:
    if _Unpickler(file).load() != LEGACY_MAGIC:
        raise ValueError("it is not a PyTorch file")
    for _header in ("protocol version", "system information"):
        _Unpickler(file).load()
    unpickler = _Unpickler(file)
    state, storages = unpickler.load(), {}
    for key in _Unpickler(file).load():
        dtype, count = unpickler.storage_types[key], int.from_bytes(file.read(8), "little")
        storages[key] = np.frombuffer(file.read(count * dtype.itemsize), dtype, count)
    return state, storages


def _view(tensor: _Tensor, storage: Array) -> Array:
    # The constructor refuses a view that reaches outside its buffer.
    strides = [stride * storage.itemsize for stride in tensor.strides]
    return np.ndarray(tensor.shape, storage.dtype, storage, tensor.offset * storage.itemsize, strides)
