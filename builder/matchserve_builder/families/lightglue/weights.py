"""LightGlue's weights, from either published layout, under the names in the authors' files."""

import re
from pathlib import Path

import numpy as np

from matchserve_builder.families.lightglue.graph import STANDARD, Architecture
from matchserve_builder.weights import files, hub
from matchserve_runtime.arrays import Tensors
from matchserve_runtime.errors import BadInput

# In order, from a name of the authors' to the one in `transformers`.
HUB_RENAMES = (
    (r"^(self|cross)_attn\.(\d)\.ffn\.", r"transformer_layers.\2.\1_mlp."),
    (r"^(self|cross)_attn\.(\d)\.", r"transformer_layers.\2.\1_attention."),
    (r"mlp\.0", "mlp.fc1"),
    (r"mlp\.1", "mlp.layer_norm"),
    (r"mlp\.3", "mlp.fc2"),
    (r"out_proj|to_out", "o_proj"),
    (r"to_v", "v_proj"),
    (r"posenc\.Wr", "positional_encoder.projector"),
    (r"log_assignment", "match_assignment_layers"),
    (r"(input|final)_proj", r"\1_projection"),
)
# Projections that the authors fuse or share, and `transformers` keeps apart.
HUB_PARTS = {"Wqkv": ("q_proj", "k_proj", "v_proj"), "to_qk": ("q_proj", "k_proj")}


def file_names(extractor: str) -> list[str]:
    """The published name, and those under which the authors' code and kornia cache the file."""
    return [f"{extractor}_lightglue{end}" for end in (".pth", "_v0-1_arxiv.pth", "_v0-1_arxiv-pth")]


def read_lightglue(path: Path, descriptor_width: int, architecture: Architecture = STANDARD) -> Tensors:
    """As published, or as the authors' present code saves it, with the layers under `transformers`.

    A checkpoint from glue-factory has them under `matcher`, beside the extractor that it was trained with.
    """
    stored = files.read_tensors(path)
    stored = {name.removeprefix("matcher."): x for name, x in stored.items() if not name.startswith("extractor.")}
    tensors = {
        re.sub(r"^transformers\.(\d+)\.(\w+)", r"\2.\1", name): tensor
        for name, tensor in _used(stored, architecture).items()
    }
    files.require_exactly(tensors, _shapes(descriptor_width, architecture), path, _described(descriptor_width))
    return tensors


def read_snapshot(path: Path, descriptor_width: int) -> tuple[Tensors, Tensors]:
    """The detector's tensors as they are stored, and the matcher's under the authors' names."""
    hub.require_architecture(path, {"num_attention_heads": STANDARD.heads, "hidden_act": "gelu"})
    detector, stored = hub.split_detector(_used(files.read_tensors(path), STANDARD))
    shapes = _shapes(descriptor_width, STANDARD)
    expected = {
        part: (STANDARD.width, *shape[1:]) if ".Wqkv." in name else shape
        for name, shape in shapes.items()
        for part in _hub_names(name)
    }
    files.require_exactly(stored, expected, path, _described(descriptor_width))
    matcher = {}
    for name, shape in shapes.items():
        parts = [stored[part] for part in _hub_names(name)]
        if ".to_qk." in name and not np.array_equal(parts[0], parts[1]):
            raise BadInput(
                f"{path} has {' and '.join(_hub_names(name))} that differ, where LightGlue shares one projection; "
                "give the published weights, or ones trained with the two tied"
            )
        # The authors' fused projection interleaves its three, channel by channel.
        matcher[name] = np.stack(parts, axis=1).reshape(shape) if ".Wqkv." in name else parts[0]
    return detector, matcher


def _described(descriptor_width: int) -> str:
    return f"LightGlue for {descriptor_width}-wide descriptors"


def _used(tensors: Tensors, architecture: Architecture) -> Tensors:
    """Leaves out what stopping early and pruning need, and a factor that the authors' own code no longer reads."""
    heads = rf"(log_assignment|match_assignment_layers)\.([0-{architecture.layers - 2}]\.|\d\.r$)"
    unused = re.compile(rf"token_confidence\.|confidence_thresholds$|{heads}")
    return {name: tensor for name, tensor in tensors.items() if not unused.match(name)}


def _shapes(descriptor_width: int, architecture: Architecture) -> files.Shapes:
    width = architecture.width
    weights: files.Shapes = {
        f"{architecture.assignment}.final_proj": (width, width),
        f"{architecture.assignment}.matchability": (1, width),
    }
    if descriptor_width != width:
        weights["input_proj"] = width, descriptor_width
    for layer in range(architecture.layers):
        own, cross = f"self_attn.{layer}", f"cross_attn.{layer}"
        weights |= {f"{own}.Wqkv": (3 * width, width), f"{own}.out_proj": (width, width)}
        weights |= {f"{cross}.{part}": (width, width) for part in ("to_qk", "to_v", "to_out")}
        for name in own, cross:
            weights[f"{name}.ffn.0"] = 2 * width, 2 * width
            weights[f"{name}.ffn.1"] = (2 * width,)
            weights[f"{name}.ffn.3"] = width, 2 * width
    shapes: files.Shapes = {"posenc.Wr.weight": (architecture.head_width // 2, 2)}
    for name, shape in weights.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def _hub_names(name: str) -> list[str]:
    for pattern, replacement in HUB_RENAMES:
        name = re.sub(pattern, replacement, name)
    for whole, parts in HUB_PARTS.items():
        if whole in name:
            return [name.replace(whole, part) for part in parts]
    return [name]
