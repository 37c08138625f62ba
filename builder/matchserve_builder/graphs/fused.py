"""A network as the fused kernels run it: the graph that is left for TensorRT, and the kernels' weights."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from matchserve_builder.graphs.affine import Affine
from matchserve_runtime.arrays import Tensors


class Fused(NamedTuple):
    graph: onnx.ModelProto
    weights: Tensors


def attention_inputs(query: Affine, key: Affine, value: Affine) -> Affine:
    """The kernel raises 2 to the logits, not e."""
    return Affine.side_by_side([query.scaled(math.log2(math.e)), key, value])


def stacked(layers: Mapping[str, Sequence[Affine]]) -> Tensors:
    """As `matchserve_plugins.fused.transformer` takes them."""
    weights: Tensors = {}
    for name, own in layers.items():
        weights[name] = np.array([layer.matrix for layer in own], np.float16)
        weights[f"{name}_bias"] = np.array([layer.bias for layer in own], np.float32)
    return weights
