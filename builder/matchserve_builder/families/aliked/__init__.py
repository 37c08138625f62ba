"""ALIKED, with LightGlue."""

from pathlib import Path

from matchserve_builder.families.aliked.descriptors import DESCRIPTOR_WIDTH
from matchserve_builder.families.aliked.graph import aliked_graph
from matchserve_builder.families.aliked.weights import read_aliked
from matchserve_builder.families.lightglue.graph import fused_lightglue, lightglue_graph
from matchserve_builder.families.lightglue.weights import file_names, read_lightglue
from matchserve_builder.families.preset import Graphs, Preset, Weights
from matchserve_builder.plans import networks
from matchserve_builder.weights import files, hub
from matchserve_runtime.model import WHOLE_IMAGE
from matchserve_runtime.settings import Settings

# kornia keeps copies of the authors' own files on the hub.
EXTRACTOR_FILE = hub.HubFile(
    "kornia/aliked", "aliked-n16.pth", "5be8704840ed662d9d8c561bf7279c222092674e7eb05fd0feab94899e9d82f2"
)
MATCHER_FILE = hub.HubFile(
    "kornia/lightglue", "aliked_lightglue.pth", "d975e965b105311a6143194852297dff4f02aea5cc2e10cecfed966ca0e22503"
)


def _load_weights(folder: Path | None) -> Weights:
    if folder is None:
        extractor, matcher = EXTRACTOR_FILE.download(), MATCHER_FILE.download()
    else:
        extractor, matcher = files.locate(folder, [(EXTRACTOR_FILE.name, file_names("aliked"))])
    return {"extractor": read_aliked(extractor), "matcher": read_lightglue(matcher, DESCRIPTOR_WIDTH)}


def _graphs(weights: Weights, dtype: str, padded_images: bool) -> Graphs:
    return {
        "extractor": aliked_graph(weights["extractor"], dtype, padded=padded_images),
        "matcher": lightglue_graph(weights["matcher"], dtype),
    }


PRESETS = [
    Preset(
        name="lightglue-aliked",
        summary="ALIKED with LightGlue. The one to reconstruct with on a GPU",
        licence="ALIKED's weights are under the BSD-3-Clause licence and LightGlue's under Apache-2.0. Both allow "
        "commercial use.",
        commercial=True,
        detector=WHOLE_IMAGE,
        descriptor_width=DESCRIPTOR_WIDTH,
        defaults=Settings(max_keypoints=2048, keypoint_threshold=0.2, match_threshold=0.1),
        graphs=_graphs,
        fused={"matcher": fused_lightglue},
        load_weights=_load_weights,
        published={
            "extractor": "5bff188f98c7f485b11e842b6e435aa41ef9d3f398db796795c9bbf111ad998d",
            "matcher": "3b555e622ba5bb6544e7391bbf937d84a34e39ab4a099d9574b73f14883173a4",
        },
        canvases=networks.WHOLE_IMAGE_CANVASES,
    )
]
