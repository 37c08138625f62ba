"""A launcher's grid must be the one that its kernel was written for, and both languages name the sizes."""

import pytest

from matchserve_plugins.fused import assignment, attention, keypoints, operands, stem, transformer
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
            "HEAD": attention.HEAD_WIDTH,
            "CHUNK": attention.CHUNK,
            "ROWS * ROW_WARPS": attention.QUERIES,
            "THREADS": attention.THREADS,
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


@pytest.mark.parametrize("groups", [1, attention.MOST_GROUPS])
def test_hoppers_attention_compiles_with_the_launchers_constants(groups):
    kernel, queries = attention.hopper_attention(groups)
    constants = {
        "THREADS": kernel.threads,
        "QUERIES": queries,
        "SWIZZLE_BYTES + (QUERIES + 4 * CHUNK) * HEAD * sizeof(half)": kernel.shared_bytes,
    }
    assertions = "".join(f"static_assert({name} == {value});\n" for name, value in constants.items())
    assert compile_source(kernel.source + assertions, kernel.definitions, "sm_90a").startswith(b"\x7fELF")


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (10, 0), (12, 0)])
def test_no_other_gpu_is_given_hoppers_instructions(monkeypatch, capability):
    monkeypatch.setattr(attention.kernels, "compute_capability", lambda: capability)
    assert attention.fastest_attention(2, 4096) == attention.portable_attention()
