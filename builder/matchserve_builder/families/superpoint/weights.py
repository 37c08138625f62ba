"""SuperPoint's weights, from either published layout, under the authors' names."""

from pathlib import Path

from matchserve_builder.weights import files
from matchserve_runtime.arrays import Tensors

FILE_NAME = "superpoint_v1.pth"
PUBLISHED_DIGEST = "492434331861ab5f44fcff49223910e0c48087eab7c5994156f854749538ea14"
TERMS = (
    "Magic Leap's, for non-commercial research only. You may not pass them on, nor the ONNX files and plans made from "
    "them. Terms: https://github.com/magicleap/SuperGluePretrainedNetwork/blob/master/LICENSE"
)

# Output channels, input channels and side of each convolution.
CONVOLUTIONS = {
    "1a": (64, 1, 3), "1b": (64, 64, 3), "2a": (64, 64, 3), "2b": (64, 64, 3),
    "3a": (128, 64, 3), "3b": (128, 128, 3), "4a": (128, 128, 3), "4b": (128, 128, 3),
    "Pa": (256, 128, 3), "Pb": (65, 256, 1), "Da": (256, 128, 3), "Db": (256, 256, 1),
}  # fmt: skip


def read_superpoint(path: Path) -> Tensors:
    tensors = files.read_tensors(path)
    files.require_exactly(tensors, _shapes(), path, "SuperPoint")
    return tensors


def from_hub_layout(stored: Tensors, path: Path) -> Tensors:
    files.require_exactly(stored, {_hub_name(name): shape for name, shape in _shapes().items()}, path, "SuperPoint")
    return {name: stored[_hub_name(name)] for name in _shapes()}


def _shapes() -> files.Shapes:
    shapes: files.Shapes = {}
    for name, (outputs, inputs, side) in CONVOLUTIONS.items():
        shapes |= {f"conv{name}.weight": (outputs, inputs, side, side), f"conv{name}.bias": (outputs,)}
    return shapes


def _hub_name(name: str) -> str:
    """What `transformers` calls a tensor of the authors'."""
    layer, part = name.split(".")
    stage, half = layer[-2], layer[-1]
    heads = {"P": "keypoint_decoder.conv_score", "D": "descriptor_decoder.conv_descriptor"}
    return f"{heads.get(stage) or f'encoder.conv_blocks.{int(stage) - 1}.conv'}_{half}.{part}"
