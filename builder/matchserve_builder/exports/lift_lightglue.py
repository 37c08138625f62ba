"""Finds LightGlue's weights in an export that takes normalised keypoints, as LightGlue-ONNX's do."""

from collections.abc import Iterator

import numpy as np
import onnx
from onnx import helper, numpy_helper

from matchserve_builder.convert.dataflow import DataFlow
from matchserve_builder.exports.source import Lifted, NotLiftable
from matchserve_builder.families.lightglue.graph import STANDARD, Architecture, fused_lightglue, lightglue_graph
from matchserve_builder.graphs.fused import Fused
from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.exports.wiring import PER_AXIS

FRAMES = ("lightglue", PER_AXIS)
# The products of a layer in the order that they run, with their inputs and outputs as multiples of the width.
LAYER = {
    "self_attn.{}.Wqkv": (1, 3),
    "self_attn.{}.out_proj": (1, 1),
    "self_attn.{}.ffn.0": (2, 2),
    "self_attn.{}.ffn.3": (2, 1),
    "cross_attn.{}.to_qk": (1, 1),
    "cross_attn.{}.to_v": (1, 1),
    "cross_attn.{}.to_out": (1, 1),
    "cross_attn.{}.ffn.0": (2, 2),
    "cross_attn.{}.ffn.3": (2, 1),
}
NOT_LIGHTGLUE = "it is not a LightGlue that takes normalised keypoints"


def find_lightglue(flow: DataFlow) -> Tensors:
    """The weights, by the authors' names."""
    products = list(_products(flow))
    encodings = [(node, matrix) for node, matrix in products if len(matrix) == 2]
    products = [(node, matrix) for node, matrix in products if len(matrix) != 2]
    layers, others = divmod(len(products) - 2, len(LAYER))
    if len(encodings) != 1 or layers < 1 or others > 1 or flow.before(encodings[0][0].input[0], "Div", "Mul", "Sub"):
        raise NotLiftable(NOT_LIGHTGLUE)
    width, rates = len(products[-1][1]), encodings[0][1].T
    shapes = {"input_proj": (len(products[0][1]), width)} if others else {}
    for layer in range(layers):
        shapes |= {name.format(layer): (a * width, b * width) for name, (a, b) in LAYER.items()}
    head = f"log_assignment.{layers - 1}"
    shapes |= {f"{head}.final_proj": (width, width), f"{head}.matchability": (width, 1)}
    if list(shapes.values()) != [matrix.shape for _, matrix in products] or width % (2 * len(rates)):
        raise NotLiftable(NOT_LIGHTGLUE)

    weights = {"posenc.Wr.weight": rates}
    if not others and width != STANDARD.width:
        weights |= {"input_proj.weight": np.eye(width), "input_proj.bias": np.zeros(width)}
    for name, (node, matrix) in zip(shapes, products, strict=True):
        vectors = _vectors_after(flow, node, matrix.shape[1])
        weights |= {f"{name}.weight": matrix.T, f"{name}.bias": next(vectors)}
        if name.endswith("ffn.0"):
            weights[f"{name[:-1]}1.weight"], weights[f"{name[:-1]}1.bias"] = next(vectors), next(vectors)
    return {name: np.ascontiguousarray(tensor, np.float32) for name, tensor in weights.items()}


def _products(flow: DataFlow) -> Iterator[tuple[onnx.NodeProto, Array]]:
    """Each matrix of weights at its first use. An export may run the two images through it one after the other."""
    seen = set()
    for node in flow.graph.node:
        if node.op_type == "MatMul":
            turned = flow.made_by(node.input[1], "Transpose")
            matrix = flow.constant(turned.input[0] if turned else node.input[1])
            if matrix is not None and matrix.ndim == 2 and (key := hash(matrix.tobytes())) not in seen:
                seen.add(key)
                yield node, matrix.T if turned else matrix


def _vectors_after(flow: DataFlow, node: onnx.NodeProto, length: int) -> Iterator[Array]:
    """A product's bias, and then the weights of a norm that follows, whether that is one node or is written out."""
    while readers := [one for one in flow.consumers[node.output[0]] if one.op_type not in ("MatMul", "Shape")]:
        node = readers[-1]
        constants = map(flow.constant, node.input)
        yield from (vector for vector in constants if vector is not None and vector.shape == (length,))
    raise NotLiftable(NOT_LIGHTGLUE)


def lifted_lightglue(weights: Tensors, frame: str) -> Lifted:
    if frame not in FRAMES:
        raise NotLiftable(f"our LightGlue does not take keypoints in the frame {frame}")

    def framed(model: onnx.ModelProto) -> onnx.ModelProto:
        return _per_axis(model) if frame == PER_AXIS else model

    def fused() -> Fused:
        graph, tensors = fused_lightglue(weights)
        return Fused(framed(graph), tensors)

    has_kernels = Architecture.of(weights) == STANDARD
    return Lifted(lambda dtype, _: framed(lightglue_graph(weights, dtype)), fused if has_kernels else None)


def _per_axis(model: onnx.ModelProto) -> onnx.ModelProto:
    """Our graph divides both axes by the long side. So it is shown each image squeezed into a square of side 1."""
    for node in model.graph.node:
        node.input[:] = [f"square/{name}" if name in ("keypoints", "image_sizes") else name for name in node.input]
    model.graph.initializer.append(numpy_helper.from_array(np.array([2]), "square/axis"))
    squeezing = [
        helper.make_node("Unsqueeze", ["image_sizes", "square/axis"], ["square/sides"]),
        helper.make_node("Div", ["keypoints", "square/sides"], ["square/keypoints"]),
        helper.make_node("Div", ["image_sizes", "image_sizes"], ["square/image_sizes"]),
    ]
    for position, node in enumerate(squeezing):
        model.graph.node.insert(position, node)
    return model
