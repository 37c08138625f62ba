"""Pads descriptors on the GPU.

sources      MATRIX (images,)
counts       int32 (images,)
descriptors  float16 (images, width, bucket)   the result
"""

from matchserve_plugins.fused.operands import Addresses, kernel
from matchserve_plugins.kernels import BLOCK_THREADS

ROWS = 8


def pad_descriptors(at: Addresses, images: int, width: int, bucket: int, stream: int) -> None:
    grid = bucket // BLOCK_THREADS, width // ROWS, images
    kernel("padding.cu", "pad_descriptors").launch(grid, stream, at["sources"], at["counts"], at["descriptors"], bucket)
