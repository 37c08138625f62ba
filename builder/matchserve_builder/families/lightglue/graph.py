"""LightGlue (Lindenberger et al., 2023) on padded keypoints, with attention masked so that padding changes nothing.

All layers run on every keypoint. Stopping early and pruning would make shapes depend on the data, and a pair's
cost on its neighbours in the batch. Both images pass through each layer together, as neighbours on the batch axis.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx

from matchserve_builder.graphs.affine import Affine
from matchserve_builder.graphs.fused import Fused, attention_inputs, stacked
from matchserve_builder.graphs.graph import Graph, Value
from matchserve_builder.graphs.matching import NEVER, PaddedPair
from matchserve_runtime.arrays import Array, Tensors

LAYER_NORM_EPSILON = 1e-5


class Architecture(NamedTuple):
    width: int
    heads: int
    layers: int

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @property
    def assignment(self) -> str:
        """The name of the last layer's head, which is the only one that runs."""
        return f"log_assignment.{self.layers - 1}"

    @classmethod
    def of(cls, weights: Tensors) -> "Architecture":
        width = len(weights["self_attn.0.out_proj.bias"])
        layers = sum(name.endswith(".Wqkv.bias") for name in weights)
        return cls(width, width // (2 * len(weights["posenc.Wr.weight"])), layers)


# The authors' own, and the only width and number of heads that the fused kernels run.
STANDARD = Architecture(width=256, heads=4, layers=9)


def lightglue_graph(weights: Tensors, precision: str) -> onnx.ModelProto:
    graph, (width, heads, layers) = Graph("lightglue"), Architecture.of(weights)
    pair, x = _embed(graph, weights, "float32")
    bucket = pair.scores.size(2)
    x = x.cast(precision).reshape(-1, bucket, width)

    def partner(tokens: Value) -> Value:
        return tokens.reshape(-1, 2, bucket, width).take(1, [1, 0]).reshape(-1, bucket, width)

    def split(tokens: Value) -> Value:
        return tokens.reshape(0, 0, heads, width // heads)

    def attend(queries: Value, keys: Value, values: Value, mask: Value) -> Value:
        logits = queries.transpose(0, 2, 1, 3) @ keys.transpose(0, 2, 3, 1)
        message = (logits + mask).op("Softmax", axis=3) @ values.transpose(0, 2, 1, 3)
        return message.transpose(0, 2, 1, 3).reshape(0, 0, width)

    # Position turns channels 2i and 2i + 1 of a head together. The even ones go first, so that a slice parts them.
    in_halves = np.arange(width).reshape(heads, -1, 2).transpose(0, 2, 1).ravel()
    turn = _rotary_encoding(pair, weights, bucket, precision)
    own_mask, other_mask = pair.attention_masks(precision)
    for layer in range(layers):
        name = f"self_attn.{layer}"
        query, key, value = _self_projections(weights, name, in_halves)
        message = attend(turn(split(query(x))), turn(split(key(x))), split(value(x)), own_mask)
        x = x + _update(x, message, weights, name)

        name = f"cross_attn.{layer}"
        keys, values = (projection(x) for projection in _cross_projections(weights, name))
        message = attend(split(keys), split(partner(keys)), split(partner(values)), other_mask)
        x = x + _update(x, message, weights, name)

    _assign(pair, x.cast(np.float32).reshape(-1, 2, bucket, width), weights)
    return graph.model()


def fused_lightglue(weights: Tensors) -> Fused:
    graph, architecture = Graph("lightglue_embedding"), Architecture.of(weights)
    width, head_width = architecture.width, architecture.head_width
    pair, tokens = _embed(graph, weights, "float16")
    graph.output("tokens", tokens, ["batch", 2, "bucket", width])
    # A cosine is the sine of a quarter turn more.
    angles = _angles(pair, np.repeat(weights["posenc.Wr.weight"].T, 2, axis=1)) + np.resize([np.pi / 2, 0], head_width)
    graph.output("turns", angles.op("Sin"), ["batch", 2, "bucket", head_width])

    names, projections = [], []
    for layer in range(architecture.layers):
        names += [f"self_attn.{layer}", f"cross_attn.{layer}"]
        key, value = _cross_projections(weights, names[-1])
        projections.append(attention_inputs(*_self_projections(weights, names[-2], np.arange(width))))
        projections.append(attention_inputs(key, key, value))
    last = [_final_projection(weights), Affine.linear(weights, f"{architecture.assignment}.matchability")]
    projections.append(Affine.side_by_side(last).widened(3 * width))
    hidden, outputs = zip(*(_perceptron(weights, name) for name in names), strict=True)
    norms = np.array([_norm(weights, name) for name in names], np.float32)
    layers = stacked({"projections": projections, "hidden": hidden, "outputs": outputs})
    return Fused(graph.model(prune_inputs=True), layers | {"norms": norms})


def _embed(graph: Graph, weights: Tensors, descriptor_type: str) -> tuple[PaddedPair, Value]:
    projection = Affine.linear(weights, "input_proj") if "input_proj.weight" in weights else None
    pair = PaddedPair(graph, len(projection.matrix) if projection else STANDARD.width, descriptor_type)
    x = pair.descriptors.cast(np.float32).transpose(0, 1, 3, 2)
    return pair, projection(x) if projection else x


def _logit_scale(weights: Tensors) -> float:
    """Queries and keys each take this, so that their product is divided by the root of a head's width."""
    return float(Architecture.of(weights).head_width ** -0.25)


def _self_projections(weights: Tensors, name: str, channels: Array) -> tuple[Affine, Affine, Affine]:
    # The published projection interleaves query, key and value, channel by channel.
    joined = Affine.linear(weights, f"{name}.Wqkv")
    query, key = (joined.outputs(3 * channels + part).scaled(_logit_scale(weights)) for part in (0, 1))
    return query, key, joined.outputs(3 * np.arange(len(channels)) + 2)


def _cross_projections(weights: Tensors, name: str) -> tuple[Affine, Affine]:
    """The first gives both queries and keys."""
    return Affine.linear(weights, f"{name}.to_qk").scaled(_logit_scale(weights)), Affine.linear(weights, f"{name}.to_v")


def _perceptron(weights: Tensors, name: str) -> tuple[Affine, Affine]:
    # Nothing non-linear lies between the merge of the heads and the perceptron, so one product does both.
    merge = Affine.linear(weights, f"{name}.out_proj" if name.startswith("self") else f"{name}.to_out")
    return Affine.linear(weights, f"{name}.ffn.0").with_last_inputs_from(merge), Affine.linear(weights, f"{name}.ffn.3")


def _norm(weights: Tensors, name: str) -> tuple[Array, Array]:
    return weights[f"{name}.ffn.1.weight"], weights[f"{name}.ffn.1.bias"]


def _final_projection(weights: Tensors) -> Affine:
    architecture = Architecture.of(weights)
    return Affine.linear(weights, f"{architecture.assignment}.final_proj").scaled(architecture.width**-0.25)


def _angles(pair: PaddedPair, rates: Array) -> Value:
    """In fp32 at any precision: fp16 cannot tell neighbouring pixels of a large image apart."""
    half_sizes = pair.image_sizes.unsqueeze(2) * 0.5
    points = (pair.keypoints - half_sizes) / half_sizes.max(3, keep=True)
    angles: Value = points.slice(3, 0, 1) * rates[0] + points.slice(3, 1, 2) * rates[1]
    return angles


def _rotary_encoding(pair: PaddedPair, weights: Tensors, bucket: Value, precision: str) -> Callable[[Value], Value]:
    half = len(weights["posenc.Wr.weight"])
    angles = _angles(pair, np.tile(weights["posenc.Wr.weight"].T, 2)).reshape(-1, bucket, 1, 2 * half)
    cosines, sines = angles.op("Cos").cast(precision), (angles.op("Sin") * np.repeat([-1, 1], half)).cast(precision)
    return lambda heads: heads * cosines + heads.slice(3, half, 2 * half).concat(3, heads.slice(3, 0, half)) * sines


def _update(x: Value, message: Value, weights: Tensors, name: str) -> Value:
    first, last = _perceptron(weights, name)
    hidden = first(x.concat(2, message)).cast(np.float32)
    hidden = hidden.op("LayerNormalization", *_norm(weights, name), axis=-1, epsilon=LAYER_NORM_EPSILON)
    gelu = hidden * ((hidden / np.sqrt(2)).op("Erf") + 1) * 0.5
    return last(gelu.cast(x.dtype))


def _assign(pair: PaddedPair, x: Value, weights: Tensors) -> None:
    projected = _final_projection(weights)(x)
    similarity = projected.take(1, 0) @ projected.take(1, 1).transpose(0, 2, 1)
    matchability = f"{Architecture.of(weights).assignment}.matchability"
    logits = (x * weights[f"{matchability}.weight"]).sum(3) + weights[f"{matchability}.bias"]
    dual_softmax(pair, similarity, logits)


def dual_softmax(pair: PaddedPair, similarity: Value, logits: Value) -> None:
    """A pair scores the softmax of its row, times that of its column, times how matchable each of its ends is."""
    present0, present1 = pair.present.take(1, 0).unsqueeze(2), pair.present.take(1, 1).unsqueeze(1)
    similarity = similarity.where(present0 & present1, NEVER)
    log_matchable = logits.op("Min", 0) - (logits.op("Abs").op("Neg").op("Exp") + 1).op("Log")
    # Padding's own sums are of nothing, and would cancel its mask.
    log_rows = (log_matchable.take(1, 0).unsqueeze(2) - _log_sum_exp(similarity, 2)).where(present0, 0)
    log_columns = (log_matchable.take(1, 1).unsqueeze(1) - _log_sum_exp(similarity, 1)).where(present1, 0)
    by_row = similarity * 2 + log_columns
    confidence = (by_row.max(2) + log_rows.squeeze(2)).op("Exp")
    pair.keep_mutual(by_row.argmax(2), (similarity * 2 + log_rows).argmax(1), confidence)


def _log_sum_exp(x: Value, axis: int) -> Value:
    largest = x.max(axis, keep=True)
    return largest + (x - largest).op("Exp").sum(axis, keep=True).op("Log")
