"""XFeat, with mutual nearest neighbours or with LighterGlue, a small LightGlue."""

from pathlib import Path

from matchserve_builder.families.lightglue.graph import Architecture, lightglue_graph
from matchserve_builder.families.lightglue.weights import read_lightglue
from matchserve_builder.families.preset import Graphs, Preset, Weights
from matchserve_builder.families.xfeat.graph import DESCRIPTOR_WIDTH, xfeat_graph
from matchserve_builder.families.xfeat.nearest import nearest_graph
from matchserve_builder.families.xfeat.weights import read_xfeat
from matchserve_builder.plans import networks
from matchserve_builder.weights import files, hub
from matchserve_runtime.model import WHOLE_IMAGE
from matchserve_runtime.settings import Settings

# vismatch and kornia keep copies of the authors' own files on the hub.
EXTRACTOR_FILE = hub.HubFile(
    "vismatch/xfeat", "xfeat.pt", "0f5187fd7bedd26c7fe6acc9685444493a165a35ecc087b33c2db3627f3ea10b"
)
MATCHER_FILE = hub.HubFile(
    "kornia/lightglue", "xfeat-lighterglue.pt", "766102df37f11189efe5b0811d1f47c72b22629b79bfabfcfff9d2a2f84654b8"
)
EXTRACTOR_DIGEST = "b7db7999092e5ee06e84143f86b070a0b409437458450569ffe8c9ba899540a0"
LIGHTERGLUE = Architecture(width=96, heads=1, layers=6)


def _find(folder: Path | None, *wanted: hub.HubFile) -> list[Path]:
    return files.locate(folder, [[file.name for file in wanted]]) if folder else [file.download() for file in wanted]


def _load_extractor(folder: Path | None) -> Weights:
    return {"extractor": read_xfeat(*_find(folder, EXTRACTOR_FILE))}


def _load_both(folder: Path | None) -> Weights:
    extractor, matcher = _find(folder, EXTRACTOR_FILE, MATCHER_FILE)
    return {"extractor": read_xfeat(extractor), "matcher": read_lightglue(matcher, DESCRIPTOR_WIDTH, LIGHTERGLUE)}


def _graphs(weights: Weights, dtype: str, padded_images: bool) -> Graphs:
    matcher = lightglue_graph(weights["matcher"], dtype) if "matcher" in weights else nearest_graph(DESCRIPTOR_WIDTH)
    return {"extractor": xfeat_graph(weights["extractor"], dtype, padded=padded_images), "matcher": matcher}


PRESETS = [
    Preset(
        name="xfeat",
        summary="XFeat with mutual nearest neighbours. The fastest, also on a CPU. Verify its matches",
        licence="XFeat's weights are under the Apache-2.0 licence, which allows commercial use.",
        commercial=True,
        detector=WHOLE_IMAGE,
        descriptor_width=DESCRIPTOR_WIDTH,
        defaults=Settings(max_keypoints=4096, keypoint_threshold=0.0, match_threshold=0.0),
        graphs=_graphs,
        load_weights=_load_extractor,
        published={"extractor": EXTRACTOR_DIGEST},
        canvases=networks.WHOLE_IMAGE_CANVASES,
    ),
    Preset(
        name="lightglue-xfeat",
        summary="XFeat with LighterGlue. Cleaner matches than xfeat's, at a small part of LightGlue's cost",
        licence="XFeat's and LighterGlue's weights are under the Apache-2.0 licence, which allows commercial use.",
        commercial=True,
        detector=WHOLE_IMAGE,
        descriptor_width=DESCRIPTOR_WIDTH,
        defaults=Settings(max_keypoints=2048, keypoint_threshold=0.0, match_threshold=0.1),
        graphs=_graphs,
        load_weights=_load_both,
        published={
            "extractor": EXTRACTOR_DIGEST,
            "matcher": "5963cc46524affd1ecfb2aa8319e067f70d3f525c50bc76f2fd7a126d9118243",
        },
        canvases=networks.WHOLE_IMAGE_CANVASES,
    ),
]
