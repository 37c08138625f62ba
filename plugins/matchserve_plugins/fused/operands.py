"""What the fused kernels' launchers share: their source, and the layouts of their operands."""

import functools
from collections.abc import Callable, Mapping
from importlib.resources import files
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from matchserve_plugins.kernels import BLOCK_THREADS, Kernel

Array: TypeAlias = NDArray[Any]
Addresses: TypeAlias = Mapping[str, int]
# Bytes by name.
Sizes: TypeAlias = dict[str, int]
# Copies an array to the GPU, where it stays, and gives its address.
Upload: TypeAlias = Callable[[Array], int]

# A test holds these to the constants of common.cu.
WIDTH, SKEW = 256, 8
HALF, SINGLE = 2, 4
# And these to those of hopper.cu.
GROUP_THREADS, PANEL, SWIZZLE_BYTES = 128, 64, 1024

# What a source needs before it, beside the two that all have.
NEEDS = {
    "attention_hopper.cu": ["hopper.cu"],
    "perceptron.cu": ["channels.cu"],
    "perceptron_hopper.cu": ["hopper.cu", "channels.cu"],
}


@functools.cache
def _source(file: str) -> str:
    parts = "tensor_core.cu", "common.cu", *NEEDS.get(file, []), file
    return "\n".join(files("matchserve_plugins.fused").joinpath(part).read_text("utf-8") for part in parts)


def kernel(file: str, name: str, threads: int = BLOCK_THREADS, shared_bytes: int = 0, **definitions: int) -> Kernel:
    defined = tuple(f"{key}={int(value)}" for key, value in definitions.items())
    return Kernel(_source(file), defined, name, threads, shared_bytes)


def fragments(matrix: Array, run: int) -> Array:
    """A (depth, columns) matrix as right operands of tensor cores, of shape (depth / 16, columns / 16, lanes, 8).

    Columns are dealt so that each lane ends up with a quarter of every `run` of them, side by side.
    """
    depth, columns = matrix.shape
    parts = matrix.astype(np.float16).reshape(depth // 16, 2, 4, 2, columns // run, 4, run // 16, 2, 2)
    return parts.transpose(0, 4, 6, 5, 8, 2, 7, 1, 3).reshape(depth // 16, columns // 16, 32, 8)


def panels(matrix: Array, run: int) -> Array:
    """A (depth, columns) matrix as Hopper's right operands, of shape (depth / 64, columns, 64). `run` is as above."""
    depth, columns = matrix.shape
    parts = matrix.astype(np.float16).reshape(depth // PANEL, 8, 8, columns // run, 4, run // 8, 2)
    pieces = parts.transpose(0, 3, 5, 4, 6, 1, 2).reshape(depth // PANEL, columns, 8, 8)
    rows = np.arange(columns)[:, None]
    return pieces[:, rows, np.arange(8) ^ rows % 8].reshape(depth // PANEL, columns, PANEL)
