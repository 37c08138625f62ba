"""SuperPoint's first four convolutions and two poolings.

    tile    uint8 (images, height, width)                  the sides are multiples of 8
    extent  int32 (images, 2)
    stem    float16 (images, height / 4, width / 4, 64)    the result, with zeros beyond the extent

The weights are `conv1a` to `conv2b` as PyTorch stores them, for pixels divided by 256, each with its `_bias`.
"""

from collections.abc import Mapping

import numpy as np

from matchserve_plugins import kernels
from matchserve_plugins.fused.operands import HALF, SKEW, Addresses, Array, Sizes, Upload, fragments, kernel

# A test holds these to the constants of convolution.cu.
CHANNELS, TILE, THREADS, BLOCKS_PER_PROCESSOR = 64, 16, 128, 2
SHARED_BYTES = (TILE + 2) ** 2 * (CHANNELS + SKEW) * HALF
# Name, source, target, level, and whether it pools.
LAYERS = [
    ("conv1b", "tile", "halved", 0, True),
    ("conv2a", "halved", "convolved", 1, False),
    ("conv2b", "convolved", "stem", 1, True),
]


class Stem:
    def __init__(self, weights: Mapping[str, Array], upload: Upload) -> None:
        def matrix(name: str) -> Array:
            return weights[name].transpose(2, 3, 1, 0).reshape(-1, CHANNELS)

        first = np.vstack([matrix("conv1a"), weights["conv1a_bias"], np.zeros((6, CHANNELS))])
        self._first = upload(fragments(first, 32))
        self._weights = {
            name: (upload(fragments(matrix(name), 16)), upload(weights[f"{name}_bias"])) for name, *_ in LAYERS
        }

    def sizes(self, images: int, height: int, width: int) -> Sizes:
        return dict.fromkeys(("halved", "convolved"), images * height * width // 4 * CHANNELS * HALF)

    def enqueue(self, at: Addresses, images: int, height: int, width: int, stream: int) -> None:
        blocks = BLOCKS_PER_PROCESSOR * kernels.multiprocessor_count()
        for name, source, target, level, pooled in LAYERS:
            convolve = kernel("convolution.cu", "convolve", THREADS, SHARED_BYTES, FROM_PIXELS=not level, POOLED=pooled)
            tensors = at[source], at[target], at["extent"], self._first, *self._weights[name]
            convolve.launch([blocks], stream, *tensors, images, height >> level, width >> level, level, early=level > 0)
