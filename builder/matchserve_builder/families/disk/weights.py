"""DISK's weights, under the authors' names."""

import re
from pathlib import Path

from matchserve_builder.families.disk.graph import DOWN_WIDTHS, KERNEL, UP_WIDTHS
from matchserve_builder.weights import files
from matchserve_runtime.arrays import Tensors
from matchserve_runtime.errors import BadInput

COLOURS = 3


def read_disk(path: Path) -> Tensors:
    tensors = files.read_tensors(path, under="extractor")
    files.require_exactly(tensors, _shapes(), path, "DISK")
    return tensors


def from_hub_layout(stored: Tensors, path: Path) -> Tensors:
    """`transformers` has no DISK, and so no names for it. The authors' are taken, below whatever module wraps them."""
    tensors = {re.sub(r"^.*\.(?=unet\.)", "", name): tensor for name, tensor in stored.items()}
    if len(tensors) != len(stored) or not tensors.keys() & _shapes().keys():
        raise BadInput(
            f"{path} does not hold one DISK under its authors' names (unet.path_down...); "
            "give a folder with their depth-save.pth and disk_lightglue.pth"
        )
    files.require_exactly(tensors, _shapes(), path, "DISK")
    return tensors


def _shapes() -> files.Shapes:
    down_inputs = COLOURS, *DOWN_WIDTHS[:-1]
    up_inputs = map(sum, zip((DOWN_WIDTHS[-1], *UP_WIDTHS[:-1]), DOWN_WIDTHS[-2::-1], strict=True))
    names = [f"unet.path_down.{level}.1" for level in range(len(DOWN_WIDTHS))]
    names += [f"unet.path_up.{step}.conv" for step in range(len(UP_WIDTHS))]
    shapes: files.Shapes = {}
    for name, inputs, outputs in zip(names, (*down_inputs, *up_inputs), DOWN_WIDTHS + UP_WIDTHS, strict=True):
        shapes |= {f"{name}.3.weight": (outputs, inputs, KERNEL, KERNEL), f"{name}.3.bias": (outputs,)}
        # The pixels pass through no PReLU.
        if name != names[0]:
            shapes[f"{name}.1.weight"] = (inputs,)
    return shapes
