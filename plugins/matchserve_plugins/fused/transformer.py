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

from matchserve_plugins.fused.attention import fastest_attention
from matchserve_plugins.fused.operands import HALF, WIDTH, Addresses, Array, Sizes, Upload
from matchserve_plugins.fused.perceptron import fastest_perceptron


class Transformer:
    def __init__(self, weights: Mapping[str, Array], upload: Upload) -> None:
        self._normalised, self._perceptron = "norms" in weights, fastest_perceptron()
        projections, biases = weights["projections"], weights["projections_bias"]
        self._first = upload(self._perceptron.laid_out([], projections[0])), upload(biases[0])
        self._layers = []
        for layer, (hidden, output) in enumerate(zip(weights["hidden"], weights["outputs"], strict=True)):
            vectors = [weights["hidden_bias"][layer], weights["outputs_bias"][layer], biases[layer + 1]]
            vectors += list(weights["norms"][layer]) if self._normalised else []
            matrices = self._perceptron.laid_out([hidden, output], projections[layer + 1])
            self._layers.append((upload(matrices), upload(np.concatenate(vectors))))

    def sizes(self, images: int, bucket: int) -> Sizes:
        return {"messages": images * bucket * WIDTH * HALF, "projected": images * bucket * 3 * WIDTH * HALF}

    def enqueue(self, at: Addresses, images: int, bucket: int, stream: int) -> None:
        begin, update, rows = self._perceptron.kernels_for(images * bucket, normalised=self._normalised)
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
