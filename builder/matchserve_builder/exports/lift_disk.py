"""Finds DISK's weights in an export by following its graph."""

from pathlib import Path

from matchserve_builder.convert.dataflow import DataFlow
from matchserve_builder.families.disk.graph import DOWN_WIDTHS, UP_WIDTHS
from matchserve_builder.families.disk.weights import from_hub_layout
from matchserve_runtime.arrays import Tensors
from matchserve_runtime.errors import BadInput

LAYERS = [
    *(f"unet.path_down.{level}.1" for level in range(len(DOWN_WIDTHS))),
    *(f"unet.path_up.{step}.conv" for step in range(len(UP_WIDTHS))),
]


def find_disk(flow: DataFlow, path: Path) -> Tensors | None:
    """The weights by the authors' names, if the graph has DISK's layers."""
    convolutions = [node for node in flow.graph.node if node.op_type == "Conv" and len(node.input) == 3]
    if len(convolutions) != len(LAYERS):
        return None
    found = {}
    for name, node in zip(LAYERS, convolutions, strict=True):
        found[f"{name}.3.weight"], found[f"{name}.3.bias"] = map(flow.constant, node.input[1:])
        if activation := flow.made_by(node.input[0], "PRelu"):
            lifted = flow.made_by(activation.input[1], "Reshape", "Unsqueeze")
            slopes = flow.constant(lifted.input[0] if lifted else activation.input[1])
            found[f"{name}.1.weight"] = None if slopes is None else slopes.ravel()
    try:
        return from_hub_layout({name: x.astype("float32") for name, x in found.items() if x is not None}, path)
    except BadInput:
        return None
