"""Linear layers, which can be rearranged and folded together before they enter a graph."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from matchserve_builder.graphs.graph import Value
from matchserve_runtime.arrays import Array, Tensors


@dataclass(frozen=True)
class Affine:
    """x @ matrix + bias, held in fp64 so that folding layers together adds no rounding."""

    matrix: Array
    bias: Array

    @classmethod
    def linear(cls, weights: Tensors, name: str) -> "Affine":
        """From a linear layer or a one-wide convolution, as PyTorch stores them."""
        matrix, bias = (weights[f"{name}.{part}"].astype(np.float64) for part in ("weight", "bias"))
        return cls(matrix.reshape(len(bias), -1).T, bias)

    @classmethod
    def side_by_side(cls, layers: Sequence["Affine"]) -> "Affine":
        return cls(np.hstack([layer.matrix for layer in layers]), np.hstack([layer.bias for layer in layers]))

    def widened(self, outputs: int) -> "Affine":
        """The added outputs are always 0."""
        added = 0, outputs - len(self.bias)
        return Affine(np.pad(self.matrix, [(0, 0), added]), np.pad(self.bias, added))

    def scaled(self, factor: float) -> "Affine":
        return Affine(self.matrix * factor, self.bias * factor)

    def outputs(self, chosen: Array) -> "Affine":
        return Affine(self.matrix[:, chosen], self.bias[chosen])

    def with_last_inputs_from(self, earlier: "Affine") -> "Affine":
        """One layer that does what this one does when its last inputs have been through `earlier`."""
        direct, fed = np.split(self.matrix, [-len(earlier.bias)])
        return Affine(np.concatenate([direct, earlier.matrix @ fed]), self.bias + earlier.bias @ fed)

    def __call__(self, x: Value) -> Value:
        return x @ self.matrix + self.bias
