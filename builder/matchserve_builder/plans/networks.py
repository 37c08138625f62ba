"""Describes a graph for the manifest: its tensors, and the shapes that it must accept."""

import onnx

from matchserve_runtime.files import digest
from matchserve_runtime.plan import FEWEST_PLACES
from matchserve_runtime.settings import MAX_KEYPOINTS
from matchserve_runtime.store.manifest import StoredNetwork, TensorSpec
from matchserve_runtime.tiles import SMALLEST_SIDE

BUCKETS = [256, 512, 1024, 2048, 4096, MAX_KEYPOINTS]

# Width, height and largest batch. These fit photos of 16:9, and of 3:2 or 4:3, at the default resize.
CAMERA_CANVASES = [[1600, 912, 1], [912, 1600, 1], [1600, 1200, 1], [1200, 1600, 1]]
CANVASES = [
    [640, 480, 2], [480, 640, 2], [800, 800, 1], [1024, 768, 1], [768, 1024, 1],
    [1280, 1024, 1], [1024, 1280, 1], *CAMERA_CANVASES,
]  # fmt: skip

# Few, since each takes seconds to compile. The last holds any image that such a network takes.
WHOLE_IMAGE_CANVASES = [[640, 480, 2], [1024, 1024, 1], *CAMERA_CANVASES, [1600, 1600, 1]]
RANGES = {
    "extractor": {
        "batch": [1, 2, 2],
        "height": [SMALLEST_SIDE, 480, 1600],
        "width": [SMALLEST_SIDE, 640, 1600],
        # TensorRT chooses each TopK's method at the middle value, where it must not look like one for a single place.
        "count": [FEWEST_PLACES, MAX_KEYPOINTS, MAX_KEYPOINTS],
    },
    "matcher": {"batch": [1, 1, 8], "bucket": [BUCKETS[0], 1024, BUCKETS[-1]]},
}


def describe(role: str, model: onnx.ModelProto, content: bytes) -> StoredNetwork:
    inputs, outputs = ([_spec(tensor) for tensor in side] for side in (model.graph.input, model.graph.output))
    return StoredNetwork(f"{role}.onnx", digest(content), inputs, outputs, RANGES[role])


def _spec(tensor: onnx.ValueInfoProto) -> TensorSpec:
    kind = tensor.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name
    return TensorSpec(tensor.name, dtype, [length.dim_param or length.dim_value for length in kind.shape.dim])
