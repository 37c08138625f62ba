"""A launcher's grid must be the one that its kernel was written for, and both languages name the sizes."""

import pytest

from matchserve_plugins.fused import assignment, attention, keypoints, operands, perceptron, stem
from matchserve_plugins.kernels import BLOCK_THREADS, compile_source

# For each source, what the compiler is told, and the value in Python of each of its constants.
SOURCES = {
    "assignment.cu": (
        {"BUCKET": 256, "ROWS": 8},
        {
            "THREADS": assignment.THREADS,
            "TILE": assignment.TILE,
            "PART": assignment.PART,
            "sizeof(uint64)": assignment.KEY_BYTES,
        },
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
        {"WARPS": perceptron.WARPS, "AHEAD": perceptron.LOADS_AHEAD, "WIDTH": operands.WIDTH, "SKEW": operands.SKEW},
    ),
}


def compiles_with(constants, kernel, architecture):
    assertions = "".join(f"static_assert({name} == {value});\n" for name, value in constants.items())
    return compile_source(kernel.source + assertions, kernel.definitions, architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize("file", SOURCES)
def test_the_kernels_compile_for_the_oldest_gpu_that_gets_them_with_the_launchers_constants(file):
    definitions, constants = SOURCES[file]
    assert compiles_with(constants, operands.kernel(file, "", **definitions), "sm_80")


@pytest.mark.parametrize("groups", [1, attention.MOST_GROUPS])
def test_hoppers_attention_compiles_with_the_launchers_constants(groups):
    kernel, queries = attention.hopper_attention(groups)
    constants = {
        "THREADS": kernel.threads,
        "QUERIES": queries,
        "SWIZZLE_BYTES + STAGES * STAGE * sizeof(half)": kernel.shared_bytes,
    }
    assert compiles_with(constants, kernel, "sm_90a")


@pytest.mark.parametrize("normalised", [False, True])
def test_hoppers_perceptron_compiles_with_the_launchers_constants(normalised):
    _, kernel, rows = perceptron.HopperPerceptron().kernels_for(512, normalised=normalised)
    constants = {
        "THREADS": kernel.threads,
        "ROWS": rows,
        "PANEL": operands.PANEL,
        "SWIZZLE_BYTES + (STAGES * STAGE + ROWS * HIDDEN) * sizeof(half)": kernel.shared_bytes,
    }
    assert compiles_with(constants, kernel, "sm_90a")


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (10, 0), (12, 0)])
def test_no_other_gpu_is_given_hoppers_instructions(monkeypatch, capability):
    monkeypatch.setattr(attention.kernels, "compute_capability", lambda: capability)
    assert attention.fastest_attention(2, 4096) == attention.portable_attention()
    assert isinstance(perceptron.fastest_perceptron(), perceptron.PortablePerceptron)
