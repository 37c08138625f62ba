"""Describes a graph for the manifest: its tensors, and the shapes that it must accept."""

import dataclasses

import onnx
import safetensors.numpy

from matchserve_builder.graphs.fused import Fused
from matchserve_server.extractors.tiles import SMALLEST_SIDE
from matchserve_server.files import digest
from matchserve_server.manifest import Kernels, Network, TensorSpec
from matchserve_server.settings import MAX_KEYPOINTS

BUCKETS = [256, 512, 1024, 2048, MAX_KEYPOINTS]

# Width, height and largest batch. They fit the common sizes and the default resize, landscape and portrait.
CANVASES = [
    [640, 480, 2], [480, 640, 2], [800, 800, 1], [1024, 768, 1], [768, 1024, 1],
    [1280, 1024, 1], [1024, 1280, 1], [1600, 1200, 1], [1200, 1600, 1],
]  # fmt: skip

RANGES = {
    "extractor": {
        "batch": [1, 2, 2],
        "height": [SMALLEST_SIDE, 480, 1600],
        "width": [SMALLEST_SIDE, 640, 1600],
        "count": [2, 1024, MAX_KEYPOINTS],
    },
    "matcher": {"batch": [1, 1, 8], "bucket": [BUCKETS[0], 1024, BUCKETS[-1]]},
}


# Fused kernels need far less memory for each pair, so they can take the larger batches that fill a GPU.
FUSED_CANVASES = [[640, 480, 8], [480, 640, 2], *CANVASES[2:]]
_SIDES = {f"{side}_{by}": [n // by for n in RANGES["extractor"][side]] for side in ("height", "width") for by in (4, 8)}
FUSED_RANGES = {"extractor": {"batch": [1, 2, 8], **_SIDES}, "matcher": RANGES["matcher"]}


def fuse(role: str, whole: Network, fused: Fused) -> tuple[Network, dict[str, bytes]]:
    """The description of the same network with kernels, and its contents by role and by file."""
    graph, weights = fused.graph.SerializeToString(), safetensors.numpy.save(fused.weights)
    part = describe(role, fused.graph, graph)
    kernels = Kernels(f"{role}.safetensors", digest(weights), part.inputs, part.outputs, FUSED_RANGES[role])
    # Where the plan takes an input in fewer bits, so does the network.
    planned = {spec.name: spec for spec in part.inputs}
    inputs = [planned.get(spec.name, spec) for spec in whole.inputs]
    network = dataclasses.replace(whole, sha256=part.sha256, inputs=inputs, kernels=kernels)
    return network, {role: graph, kernels.file: weights}


def describe(role: str, model: onnx.ModelProto, content: bytes) -> Network:
    inputs, outputs = ([_spec(tensor) for tensor in side] for side in (model.graph.input, model.graph.output))
    return Network(f"{role}.onnx", digest(content), inputs, outputs, RANGES[role])


def _spec(tensor: onnx.ValueInfoProto) -> TensorSpec:
    kind = tensor.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name
    return TensorSpec(tensor.name, dtype, [length.dim_param or length.dim_value for length in kind.shape.dim])
