"""XFeat's weights, under the authors' names."""

from pathlib import Path

from matchserve_builder.weights import files
from matchserve_runtime.arrays import Tensors

# Each block's input channels, and the output channels and side of each of its normalised convolutions.
BLOCKS = {
    "block1": (1, [(4, 3), (8, 3), (8, 3), (24, 3)]),
    "block2": (24, [(24, 3), (24, 3)]),
    "block3": (24, [(64, 3), (64, 3), (64, 1)]),
    "block4": (64, [(64, 3), (64, 3), (64, 3)]),
    "block5": (64, [(128, 3), (128, 3), (128, 3), (64, 1)]),
    "block_fusion": (64, [(64, 3), (64, 3)]),
    "heatmap_head": (64, [(64, 1), (64, 1)]),
    "keypoint_head": (64, [(64, 1), (64, 1), (64, 1)]),
}
# The output and input channels of the plain convolutions.
PLAIN = {"skip1.1": (24, 1), "block_fusion.2": (64, 64), "heatmap_head.2": (1, 64), "keypoint_head.3": (65, 64)}


def read_xfeat(path: Path) -> Tensors:
    """Leaves out the refinement of semi-dense matches, which no preset runs."""
    tensors = {name: x for name, x in files.read_tensors(path).items() if not name.startswith("fine_matcher.")}
    files.require_exactly(tensors, _shapes(), path, "XFeat")
    return tensors


def _shapes() -> files.Shapes:
    shapes: files.Shapes = {}
    for name, (outputs, inputs) in PLAIN.items():
        shapes |= {f"{name}.weight": (outputs, inputs, 1, 1), f"{name}.bias": (outputs,)}
    for block, (inputs, layers) in BLOCKS.items():
        for index, (outputs, side) in enumerate(layers):
            shapes[f"{block}.{index}.layer.0.weight"] = outputs, inputs, side, side
            shapes |= {f"{block}.{index}.layer.1.running_{part}": (outputs,) for part in ("mean", "var")}
            inputs = outputs
    return shapes
