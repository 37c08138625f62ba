"""SuperGlue (Sarlin et al., 2020) on padded keypoints, with attention masked so that padding changes nothing.

Both images of a pair pass through each layer together, as neighbours on the batch axis.
"""

import numpy as np
import onnx

from matchserve_builder.families.superglue import sinkhorn
from matchserve_builder.graphs.affine import Affine
from matchserve_builder.graphs.fused import Fused, attention_inputs, stacked
from matchserve_builder.graphs.graph import Graph, Value
from matchserve_builder.graphs.matching import PaddedPair
from matchserve_runtime.arrays import Tensors

WIDTH = 256
HEADS = 4
HEAD_WIDTH = WIDTH // HEADS
LAYERS = 18
ENCODER_WIDTHS = (3, 32, 64, 128, 256, WIDTH)
SINKHORN_ITERATIONS = 20
BATCH_NORM_EPSILON = 1e-5
# The published weights interleave the heads: this lists their channels head by head.
CHANNELS_BY_HEAD = np.arange(WIDTH).reshape(HEAD_WIDTH, HEADS).T.ravel()


def _normalised_layer(weights: Tensors, name: str, batch_norm: str) -> Affine:
    layer = Affine.linear(weights, name)
    gain, shift, mean, variance = (
        weights[f"{batch_norm}.{part}"].astype(np.float64) for part in ("weight", "bias", "running_mean", "running_var")
    )
    gain = gain / np.sqrt(variance + BATCH_NORM_EPSILON)
    return Affine(layer.matrix * gain, (layer.bias - mean) * gain + shift)


def superglue_graph(weights: Tensors, precision: str, iterations: int = SINKHORN_ITERATIONS) -> onnx.ModelProto:
    graph = Graph("superglue")
    pair = PaddedPair(graph, WIDTH)
    bucket = pair.scores.size(2)
    x = _embed(pair, weights).cast(precision).reshape(-1, bucket, WIDTH)

    own_mask, other_mask = pair.attention_masks(precision)
    for layer, name in enumerate(_layer_names(weights)):
        if layer % 2 == 0:
            source, source_mask = x, own_mask
        else:
            source, source_mask = x.reshape(-1, 2, bucket, WIDTH).take(1, [1, 0]).reshape(-1, bucket, WIDTH), other_mask
        x = x + _propagate(x, source, source_mask, weights, name)

    # Similarities are exponentiated, so their absolute error counts: fp16 would lose a few percent of each score.
    x = _final_projection(weights)(x).cast(np.float32).reshape(-1, 2, bucket, WIDTH)
    similarity = x.take(1, 0) @ x.take(1, 1).transpose(0, 2, 1)
    sinkhorn.assign(pair, similarity, float(weights["bin_score"]), iterations)
    return graph.model()


def fused_superglue(weights: Tensors, iterations: int = SINKHORN_ITERATIONS) -> Fused:
    graph = Graph("superglue_embedding")
    graph.output("tokens", _embed(PaddedPair(graph, WIDTH, "float16"), weights), ["batch", 2, "bucket", WIDTH])
    names = _layer_names(weights)
    projections = [attention_inputs(*_projections(weights, name)) for name in names]
    projections.append(_final_projection(weights).widened(3 * WIDTH))
    hidden, outputs = zip(*(_perceptron(weights, name) for name in names), strict=True)
    assignment = {"dustbin_score": np.array(weights["bin_score"], np.float32), "iterations": np.array(iterations)}
    layers = stacked({"projections": projections, "hidden": hidden, "outputs": outputs})
    return Fused(graph.model(prune_inputs=True), layers | assignment)


def _layer_names(weights: Tensors) -> list[str]:
    return [f"gnn.layers.{layer}" for layer in range(sum(name.endswith(".attn.merge.bias") for name in weights))]


def _final_projection(weights: Tensors) -> Affine:
    return Affine.linear(weights, "final_proj").scaled(WIDTH**-0.25)


def _embed(pair: PaddedPair, weights: Tensors) -> Value:
    """In fp32 at any precision: fp16 cannot tell neighbouring pixels of a large image apart."""
    sizes = pair.image_sizes.unsqueeze(2)
    x = ((pair.keypoints - sizes * 0.5) / (sizes.max(3, keep=True) * 0.7)).concat(3, pair.scores.unsqueeze(3))
    last = 3 * (len(ENCODER_WIDTHS) - 2)
    for index in range(0, last, 3):
        x = _normalised_layer(weights, f"kenc.encoder.{index}", f"kenc.encoder.{index + 1}")(x).op("Relu")
    encoding = Affine.linear(weights, f"kenc.encoder.{last}")(x)
    return pair.descriptors.cast(np.float32).transpose(0, 1, 3, 2) + encoding


def _projections(weights: Tensors, name: str) -> tuple[Affine, Affine, Affine]:
    query, key, value = (Affine.linear(weights, f"{name}.attn.proj.{n}").outputs(CHANNELS_BY_HEAD) for n in range(3))
    return query.scaled(HEAD_WIDTH**-0.5), key, value


def _perceptron(weights: Tensors, name: str) -> tuple[Affine, Affine]:
    # Nothing non-linear lies between the merge of the heads and the perceptron, so one product does both.
    merge = Affine.linear(weights, f"{name}.attn.merge")
    first = _normalised_layer(weights, f"{name}.mlp.0", f"{name}.mlp.1")
    merged = first.with_last_inputs_from(Affine(merge.matrix[CHANNELS_BY_HEAD], merge.bias))
    return merged, Affine.linear(weights, f"{name}.mlp.3")


def _propagate(x: Value, source: Value, mask: Value, weights: Tensors, name: str) -> Value:
    query, key, value = (
        layer(tokens).reshape(0, 0, HEADS, HEAD_WIDTH)
        for layer, tokens in zip(_projections(weights, name), (x, source, source), strict=True)
    )
    logits = query.transpose(0, 2, 1, 3) @ key.transpose(0, 2, 3, 1)
    message = (logits + mask).op("Softmax", axis=3) @ value.transpose(0, 2, 1, 3)
    hidden, output = _perceptron(weights, name)
    return output(hidden(x.concat(2, message.transpose(0, 2, 1, 3).reshape(0, 0, WIDTH))).op("Relu"))
