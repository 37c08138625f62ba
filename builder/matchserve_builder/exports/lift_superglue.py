"""Finds SuperGlue's weights and settings in an export by following its graph, since exporters rename every tensor."""

from dataclasses import dataclass

import numpy as np
import onnx

from matchserve_builder.convert.dataflow import DataFlow, attributes_of
from matchserve_builder.exports.source import NotLiftable
from matchserve_builder.families.superglue.graph import BATCH_NORM_EPSILON, ENCODER_WIDTHS, WIDTH
from matchserve_runtime.arrays import Tensors

PRODUCTS = ("Einsum", "MatMul")
NORM_PARTS = ("weight", "bias", "running_mean", "running_var")


@dataclass(frozen=True)
class FoundSuperGlue:
    # The weights go by the authors' names, and lack `bin_score`.
    weights: Tensors
    layers: int
    iterations: int
    # None if the model leaves the choice of matches to its caller.
    match_threshold: float | None
    # A tensor whose last entry is the dustbin's score. Folding can leave it nowhere else.
    couplings: str


def find_superglue(flow: DataFlow) -> FoundSuperGlue:
    sums = [node for node in flow.graph.node if node.op_type == "ReduceLogSumExp"]
    if not sums or len(sums) % 2:
        raise NotLiftable("it is not SuperGlue")
    weights: Tensors = {}
    node = next((one for one in flow.graph.node if one.op_type == "Conv" and _inputs(flow, one) == 3), None)
    for index, width in enumerate(ENCODER_WIDTHS[1:]):
        norm = f"kenc.encoder.{3 * index + 1}" if index < len(ENCODER_WIDTHS) - 2 else None
        weights |= _layer(flow, node, f"kenc.encoder.{3 * index}", (width, ENCODER_WIDTHS[index]), norm)
        node = _next_layer(flow, node)

    # Each layer is there twice, once for each image.
    seen: set[bytes] = set()
    for softmax in (one for one in flow.graph.node if one.op_type == "Softmax"):
        name = f"gnn.layers.{len(seen)}"
        layer = _attention_layer(flow, softmax, name)
        if (key := layer[f"{name}.attn.proj.0.weight"].tobytes()) not in seen:
            seen.add(key)
            weights |= layer
    weights |= _layer(flow, flow.before(sums[0].input[0], "Conv"), "final_proj", (WIDTH, WIDTH))
    threshold = flow.scalar_operand(flow.after(sums[-1].output[0], "Greater"))
    return FoundSuperGlue(weights, len(seen), len(sums) // 2, threshold and round(threshold, 6), sums[0].input[0])


def _attention_layer(flow: DataFlow, softmax: onnx.NodeProto, name: str) -> Tensors:
    logits, message = flow.before(softmax.input[0], *PRODUCTS), flow.after(softmax.output[0], *PRODUCTS)
    if logits is None or message is None or len(logits.input) != 2 or len(message.input) != 2:
        raise NotLiftable("its attention is not SuperGlue's")
    values = message.input[1] if flow.before(message.input[0], "Softmax", "Conv") == softmax else message.input[0]
    weights: Tensors = {}
    for index, operand in enumerate((*logits.input, values)):
        weights |= _layer(flow, flow.before(operand, "Conv"), f"{name}.attn.proj.{index}", (WIDTH, WIDTH))
    merge = _next_layer(flow, message)
    hidden = _next_layer(flow, merge)
    weights |= _layer(flow, merge, f"{name}.attn.merge", (WIDTH, WIDTH))
    weights |= _layer(flow, hidden, f"{name}.mlp.0", (2 * WIDTH, 2 * WIDTH), f"{name}.mlp.1")
    return weights | _layer(flow, _next_layer(flow, hidden), f"{name}.mlp.3", (WIDTH, 2 * WIDTH))


def _inputs(flow: DataFlow, convolution: onnx.NodeProto) -> int | None:
    kernel = flow.constant(convolution.input[1])
    return None if kernel is None else int(kernel.shape[1])


def _next_layer(flow: DataFlow, node: onnx.NodeProto | None) -> onnx.NodeProto | None:
    return flow.after(node.output[0], "Conv") if node else None


def _layer(
    flow: DataFlow, node: onnx.NodeProto | None, name: str, shape: tuple[int, int], norm: str | None = None
) -> Tensors:
    # An exporter may leave out a bias of zeros.
    kernel, bias, *_ = [*map(flow.constant, node.input[1:]), np.zeros(shape[0], np.float32)] if node else (None, None)
    if node is None or kernel is None or bias is None or kernel.shape != (*shape, 1):
        raise NotLiftable(f"its {name} is not SuperGlue's")
    weights = {f"{name}.weight": kernel, f"{name}.bias": bias}
    if norm is None:
        return weights
    # Most exports have folded the normalisation into the convolution.
    parts = [np.full(shape[0], value) for value in (1, 0, 0, 1 - BATCH_NORM_EPSILON)]
    for reader in flow.consumers[node.output[0]]:
        stored = [part for part in map(flow.constant, reader.input[1:]) if part is not None]
        if reader.op_type == "BatchNormalization" and len(stored) == len(NORM_PARTS):
            parts = [*stored[:3], stored[3] + attributes_of(reader).get("epsilon", 1e-5) - BATCH_NORM_EPSILON]
    return weights | {f"{norm}.{part}": array for part, array in zip(NORM_PARTS, parts, strict=True)}
