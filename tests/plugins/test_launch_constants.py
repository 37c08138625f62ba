"""A launcher's grid must be the one that its kernel was written for, and both languages name the sizes."""

import pytest

from matchserve_plugins.fused import assignment, keypoints, operands, stem, transformer
from matchserve_plugins.kernels import BLOCK_THREADS, compile_source

# For each source, what the compiler is told, and the value in Python of each of its constants.
SOURCES = {
    "assignment.cu": (
        {"BUCKET": 256, "ROWS": 8},
        {"THREADS": assignment.THREADS, "sizeof(uint64)": assignment.KEY_BYTES},
    ),
    "attention.cu": (
        {},
        {
            "HEAD": transformer.HEAD_WIDTH,
            "CHUNK": transformer.CHUNK,
            "ROWS * ROW_WARPS": transformer.QUERIES,
            "THREADS": 32 * transformer.WARPS,
        },
    ),
    "convolution.cu": (
        {"FROM_PIXELS": True, "POOLED": True},
        {"CHANNELS": stem.CHANNELS, "TILE": stem.TILE, "THREADS": stem.THREADS},
    ),
    "keypoints.cu": (
        {"RADIUS": 4, "SLOTS": 4096},
        {"CELL": keypoints.CELL, "BLOCK": keypoints.BLOCK, "TILE": keypoints.TILE, "THREADS": BLOCK_THREADS},
    ),
    "perceptron.cu": (
        {"ROW_TILES": 2, "NORMALISED": True},
        {"WARPS": transformer.WARPS, "AHEAD": transformer.LOADS_AHEAD, "WIDTH": operands.WIDTH, "SKEW": operands.SKEW},
    ),
}


@pytest.mark.parametrize("file", SOURCES)
def test_the_kernels_compile_for_the_oldest_gpu_that_gets_them_with_the_launchers_constants(file):
    definitions, constants = SOURCES[file]
    kernel = operands.kernel(file, "", **definitions)
    assertions = "".join(f"static_assert({name} == {value});\n" for name, value in constants.items())
    assert compile_source(kernel.source + assertions, kernel.definitions, "sm_80").startswith(b"\x7fELF")
