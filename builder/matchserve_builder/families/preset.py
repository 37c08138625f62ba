"""What a family says about each model that it offers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from matchserve_builder.graphs.fused import Fused
from matchserve_builder.plans import networks
from matchserve_runtime.arrays import Tensors
from matchserve_runtime.settings import Settings

# Both by network: "matcher", and "extractor" unless the detector needs none.
Weights = dict[str, Tensors]
Graphs = dict[str, onnx.ModelProto]


@dataclass(frozen=True)
class Preset:
    """All that the builder knows of a model. The help texts and the manual's table are made from these."""

    name: str
    # What it is and when to choose it, in one line.
    summary: str
    licence: str
    # Whether that licence allows commercial use.
    commercial: bool
    # What runs the extractor: one of the detectors of matchserve_runtime.model.
    detector: str
    descriptor_width: int
    defaults: Settings
    # From the weights, the NumPy type to compute in, and whether images will be padded to canvases.
    graphs: Callable[[Weights, str, bool], Graphs]
    # From the folder that the user named, or else the hub. None where there is nothing to load.
    load_weights: Callable[[Path | None], Weights] | None = None
    # Digests of the published tensors, by network.
    published: Mapping[str, str] = field(default_factory=dict)
    # The networks that fused kernels can run in fp16, each made from its weights.
    fused: Mapping[str, Callable[[Tensors], Fused]] = field(default_factory=dict)
    # Why this model is never built in fp16.
    needs_fp32: str | None = None
    # Width, height and largest batch of each shape that a GPU's images are padded to.
    canvases: list[list[int]] = field(default_factory=lambda: networks.CANVASES)
