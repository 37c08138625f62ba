"""The two forms of the kernels that run between attentions. Each has its own layout of the weights."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from matchserve_plugins import kernels
from matchserve_plugins.fused import operands
from matchserve_plugins.fused.operands import GROUP_THREADS, HALF, PANEL, SKEW, SWIZZLE_BYTES, WIDTH, Array, kernel

# A test holds these to the constants of perceptron.cu and perceptron_hopper.cu.
WARPS, LOADS_AHEAD = 8, 16
HOPPER_ROWS, GROUPS, STAGES, CLUSTER = 64, 2, 4, 2


class Kernels(NamedTuple):
    begin: kernels.Kernel
    update: kernels.Kernel
    # Of one block.
    rows: int


class PortablePerceptron:
    def laid_out(self, perceptron: Sequence[Array], projection: Array) -> Array:
        """Each warp's columns of each product, in the order that it reads them, and room for its reading ahead."""
        shares = [
            operands.fragments(matrix, 32).reshape(len(matrix) // 16, WARPS, -1).swapaxes(0, 1).reshape(WARPS, -1)
            for matrix in (*perceptron, *np.hsplit(projection, 3))
        ]
        return np.concatenate([np.hstack(shares).ravel(), np.zeros(LOADS_AHEAD * 32 * 8, np.float16)])

    def kernels_for(self, tokens: int, *, normalised: bool) -> Kernels:
        # Larger blocks read less, but must not leave the GPU half empty. The size changes no bit of the result.
        rows = 64 if tokens // 32 > kernels.multiprocessor_count() else 32
        shared_bytes = rows * (2 * WIDTH + SKEW) * HALF
        begin, update = (
            kernel("perceptron.cu", name, 32 * WARPS, shared_bytes, ROW_TILES=rows // 16, NORMALISED=normalised)
            for name in ("begin", "update")
        )
        return Kernels(begin, update, rows)


class HopperPerceptron:
    def laid_out(self, perceptron: Sequence[Array], projection: Array) -> Array:
        # The tokens are stored in fp32, so a lane's 16 bytes hold half as many.
        runs = [*zip(perceptron, (32, 16), strict=False), (projection, 32)]
        products = [(part, run) for matrix, run in runs for part in np.hsplit(matrix, matrix.shape[1] // WIDTH)]
        return np.concatenate([operands.panels(*product) for product in products])

    def kernels_for(self, tokens: int, *, normalised: bool) -> Kernels:
        threads = (GROUPS + 1) * GROUP_THREADS
        shared_bytes = SWIZZLE_BYTES + (STAGES * PANEL + 2 * HOPPER_ROWS) * WIDTH * HALF
        begin, update = (
            kernel("perceptron_hopper.cu", name, threads, shared_bytes, CLUSTER=CLUSTER, NORMALISED=normalised)
            for name in ("begin", "update")
        )
        return Kernels(begin, update, HOPPER_ROWS)


Perceptron = PortablePerceptron | HopperPerceptron


def fastest_perceptron() -> Perceptron:
    return HopperPerceptron() if kernels.compute_capability() == kernels.HOPPER else PortablePerceptron()
