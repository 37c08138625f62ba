"""The weights of ALIKED-N(16), under the authors' names."""

from pathlib import Path

from matchserve_builder.families.aliked.descriptors import DESCRIPTOR_WIDTH, PATCH, PLACES
from matchserve_builder.weights import files
from matchserve_runtime.arrays import Tensors

# The channels of the pixels, and of each block's output.
WIDTHS = (3, 16, 32, 64, 128)
DEFORMABLE_BLOCKS = (3, 4)


def read_aliked(path: Path) -> Tensors:
    tensors = files.read_tensors(path)
    files.require_exactly(tensors, _shapes(), path, "ALIKED-N(16)")
    return tensors


def _shapes() -> files.Shapes:
    width, offsets = DESCRIPTOR_WIDTH, 2 * PLACES
    kernels: files.Shapes = {
        "score_head.0": (8, width, 1, 1),
        "score_head.2": (4, 8, 3, 3),
        "score_head.4": (4, 4, 3, 3),
        "score_head.6": (1, 4, 3, 3),
        "desc_head.sf_conv": (width, width, 1, 1),
    }
    with_bias: files.Shapes = {
        "desc_head.offset_conv.0": (offsets, width, PATCH, PATCH),
        "desc_head.offset_conv.2": (offsets, offsets, 1, 1),
    }
    shapes: files.Shapes = {"desc_head.agg_weights": (PLACES, width, width)}
    for block, outputs in enumerate(WIDTHS[1:], 1):
        kernels[f"conv{block}"] = width // 4, outputs, 1, 1
        if block > 1:
            with_bias[f"block{block}.downsample"] = outputs, WIDTHS[block - 1], 1, 1
        for index, inputs in (1, WIDTHS[block - 1]), (2, outputs):
            name = f"block{block}.conv{index}"
            if block in DEFORMABLE_BLOCKS:
                with_bias[f"{name}.offset_conv"] = 18, inputs, 3, 3
                name += ".regular_conv"
            kernels[name] = outputs, inputs, 3, 3
            for part in "weight", "bias", "running_mean", "running_var":
                shapes[f"block{block}.bn{index}.{part}"] = (outputs,)
    shapes |= {f"{name}.weight": shape for name, shape in (kernels | with_bias).items()}
    return shapes | {f"{name}.bias": shape[:1] for name, shape in with_bias.items()}
