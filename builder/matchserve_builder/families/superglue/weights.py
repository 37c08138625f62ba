"""SuperPoint's and SuperGlue's weights, from either published layout, under the authors' names and shapes."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from matchserve_builder.families.superglue.graph import CHANNELS_BY_HEAD, ENCODER_WIDTHS, HEADS, LAYERS, WIDTH
from matchserve_builder.families.superpoint import weights as superpoint
from matchserve_builder.weights import files, hub
from matchserve_builder.weights.files import Shapes
from matchserve_runtime.arrays import Array, Tensors


def load_superglue(variant: str, folder: Path | None, source: hub.HubModel) -> dict[str, Tensors]:
    if folder is None:
        paths = [source.download()]
    else:
        paths = files.locate(folder, [(superpoint.FILE_NAME, f"superglue_{variant}.pth"), (hub.FILE_NAME,)])
    if len(paths) == 1:
        return _from_hub_layout(paths[0])
    extractor, matcher = superpoint.read_superpoint(paths[0]), files.read_tensors(paths[1])
    files.require_exactly(matcher, _superglue_shapes(), paths[1], "SuperGlue")
    return {"extractor": extractor, "matcher": matcher}


def _superglue_shapes() -> Shapes:
    def linear(name: str, inputs: int, outputs: int) -> Shapes:
        return {f"{name}.weight": (outputs, inputs, 1), f"{name}.bias": (outputs,)}

    def perceptron(name: str, widths: tuple[int, ...]) -> Iterator[Shapes]:
        for index, (inputs, outputs) in enumerate(pairwise(widths)):
            yield linear(f"{name}.{3 * index}", inputs, outputs)
            if index < len(widths) - 2:
                parts = "weight", "bias", "running_mean", "running_var"
                yield {f"{name}.{3 * index + 1}.{part}": (outputs,) for part in parts}

    layers: list[Shapes] = [{"bin_score": ()}, linear("final_proj", WIDTH, WIDTH)]
    layers += perceptron("kenc.encoder", ENCODER_WIDTHS)
    for name in (f"gnn.layers.{index}" for index in range(LAYERS)):
        layers += [linear(f"{name}.attn.{part}", WIDTH, WIDTH) for part in ("proj.0", "proj.1", "proj.2", "merge")]
        layers += perceptron(f"{name}.mlp", (2 * WIDTH, 2 * WIDTH, WIDTH))
    return {name: shape for layer in layers for name, shape in layer.items()}


def _from_hub_layout(path: Path) -> dict[str, Tensors]:
    layers = ["self", "cross"] * (LAYERS // 2)
    hub.require_architecture(path, {"num_attention_heads": HEADS, "gnn_layers_types": layers})
    detector, stored = hub.split_detector(files.read_tensors(path))
    shapes = _superglue_shapes()
    # The hub stores one-dimensional convolutions as linear layers.
    files.require_exactly(stored, {_hub_name(name): shape[:2] for name, shape in shapes.items()}, path, "SuperGlue")
    matcher = {name: _interleave_heads(name, stored[_hub_name(name)].reshape(shape)) for name, shape in shapes.items()}
    return {"extractor": superpoint.from_hub_layout(detector, path), "matcher": matcher}


def _hub_name(name: str) -> str:
    """What `transformers` calls a tensor of the authors'."""
    if found := re.fullmatch(r"(kenc\.encoder|.*\.mlp)\.(\d+)\.(\w+)", name):
        is_encoder = found[1] == "kenc.encoder"
        index, is_batch_norm = divmod(int(found[2]), 3)
        is_last = index == (len(ENCODER_WIDTHS) - 2 if is_encoder else 1)
        kind = "" if is_last else ".batch_norm" if is_batch_norm else ".linear"
        return f"{'keypoint_encoder.encoder' if is_encoder else found[1]}.{index}{kind}.{found[3]}"
    for authors, theirs in (
        ("attn.proj.0", "attention.self.query"),
        ("attn.proj.1", "attention.self.key"),
        ("attn.proj.2", "attention.self.value"),
        ("attn.merge", "attention.output.dense"),
        ("final_proj", "final_projection.final_proj"),
    ):
        name = name.replace(authors, theirs)
    return name


def _interleave_heads(name: str, tensor: Array) -> Array:
    """The hub lists attention channels head by head. Every shape fits either way, so only results show a mistake."""
    order = np.argsort(CHANNELS_BY_HEAD)
    if ".attn.proj." in name:
        return tensor[order]
    return tensor[:, order] if name.endswith(".attn.merge.weight") else tensor
