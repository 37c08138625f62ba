"""The layers of SuperGlue or LightGlue, two kernels each. They attend in turn within an image and across a pair.

    tokens     float32 (images, bucket, 256)   changed in place; the images of a pair are neighbours
    turns      float32 (images, bucket, 64)    if there is one, a cosine and a sine for each two channels of a head
    counts     int32 (images,)                 either both of a pair are 0, or neither is
    projected  float16 (images, bucket, 768)   the result: the projections after the last layer

The weights are `projections`, `hidden` and `outputs`, as (layers, inputs, outputs), with one more projection than there
are layers. Each has its `_bias`. With `norms` (layers, 2, 512) the perceptron has LayerNorm and GELU in place of ReLU.
"""

from collections.abc import Mapping

import numpy as np

from matchserve_plugins import kernels
from matchserve_plugins.fused.attention import fastest_attention
from matchserve_plugins.fused.operands import HALF, SKEW, WIDTH, Addresses, Array, Sizes, Upload, fragments, kernel

# A test holds these to the constants of perceptron.cu.
WARPS, LOADS_AHEAD = 8, 16


class Transformer:
    def __init__(self, weights: Mapping[str, Array], upload: Upload) -> None:
        self._normalised = "norms" in weights
        projections, biases = weights["projections"], weights["projections_bias"]
        self._first = upload(_streams(np.hsplit(projections[0], 3))), upload(biases[0])
        self._layers = []
        for layer, (hidden, output) in enumerate(zip(weights["hidden"], weights["outputs"], strict=True)):
            vectors = [weights["hidden_bias"][layer], weights["outputs_bias"][layer], biases[layer + 1]]
            vectors += list(weights["norms"][layer]) if self._normalised else []
            matrices = _streams([hidden, output, *np.hsplit(projections[layer + 1], 3)])
            self._layers.append((upload(matrices), upload(np.concatenate(vectors))))

    def sizes(self, images: int, bucket: int) -> Sizes:
        return {"messages": images * bucket * WIDTH * HALF, "projected": images * bucket * 3 * WIDTH * HALF}

    def enqueue(self, at: Addresses, images: int, bucket: int, stream: int) -> None:
        # Larger blocks read less, but must not leave the GPU half empty. The size changes no bit of the result.
        rows = 64 if images * bucket // 32 > kernels.multiprocessor_count() else 32
        shared_bytes = rows * (2 * WIDTH + SKEW) * HALF
        begin, update = (
            kernel("perceptron.cu", name, 32 * WARPS, shared_bytes, ROW_TILES=rows // 16, NORMALISED=self._normalised)
            for name in ("begin", "update")
        )
        attention = fastest_attention(images, bucket)

        grid, turns, lengths = (bucket // rows, images), at.get("turns", 0), (at["counts"], bucket)
        begin.launch(grid, stream, at["tokens"], *self._first, turns, at["projected"], *lengths)
        for layer, weights in enumerate(self._layers):
            across = layer % 2
            attention.enqueue(at, images, bucket, stream, across=across)
            # Only attention within an image knows positions.
            next_turns = turns if across and layer + 1 < len(self._layers) else 0
            perceptron = at["tokens"], at["messages"], *weights, next_turns, at["projected"], *lengths
            update.launch(grid, stream, *perceptron, early=True)


def _streams(matrices: list[Array]) -> Array:
    """Each warp's columns of each product, in the order that it reads them, and room for its reading ahead."""
    shares = [
        fragments(matrix, 32).reshape(len(matrix) // 16, WARPS, -1).swapaxes(0, 1).reshape(WARPS, -1)
        for matrix in matrices
    ]
    return np.concatenate([np.hstack(shares).ravel(), np.zeros(LOADS_AHEAD * 32 * 8, np.float16)])
