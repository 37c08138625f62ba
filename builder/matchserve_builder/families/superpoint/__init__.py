"""SuperPoint, with LightGlue. SuperGlue's presets use it too."""

from pathlib import Path

from matchserve_builder.families.lightglue.graph import fused_lightglue, lightglue_graph
from matchserve_builder.families.lightglue.weights import file_names, read_lightglue, read_snapshot
from matchserve_builder.families.preset import Graphs, Preset, Weights
from matchserve_builder.families.superpoint.graph import DESCRIPTOR_WIDTH, fused_superpoint, superpoint_graph
from matchserve_builder.families.superpoint.weights import FILE_NAME, TERMS, from_hub_layout, read_superpoint
from matchserve_builder.weights import files, hub
from matchserve_runtime.model import SUPERPOINT
from matchserve_runtime.settings import Settings

EXTRACTOR_MODEL = hub.HubModel("magic-leap-community/superpoint", "734450e9ffe229074f5998494ddc615475cdb20a")
MATCHER_FILE = hub.HubFile(
    "kornia/lightglue", "superpoint_lightglue.pth", "6ff7040d0a497fc6639337946d7538dae07428c18f77a067a0b5a960e7cc551a"
)


def _load_weights(folder: Path | None) -> Weights:
    if folder is None:
        path = EXTRACTOR_MODEL.download()
        detector, matcher = files.read_tensors(path), read_lightglue(MATCHER_FILE.download(), DESCRIPTOR_WIDTH)
    else:
        path, *others = files.locate(folder, [(FILE_NAME, file_names("superpoint")), (hub.FILE_NAME,)])
        if others:
            return {"extractor": read_superpoint(path), "matcher": read_lightglue(others[0], DESCRIPTOR_WIDTH)}
        detector, matcher = read_snapshot(path, DESCRIPTOR_WIDTH)
    return {"extractor": from_hub_layout(detector, path), "matcher": matcher}


def _graphs(weights: Weights, dtype: str, padded_images: bool) -> Graphs:
    return {
        "extractor": superpoint_graph(weights["extractor"], dtype, padded=padded_images),
        "matcher": lightglue_graph(weights["matcher"], dtype),
    }


PRESETS = [
    Preset(
        name="lightglue-superpoint",
        summary="SuperPoint with LightGlue",
        licence=f"LightGlue's weights are under the Apache-2.0 licence, but SuperPoint's are {TERMS}",
        commercial=False,
        detector=SUPERPOINT,
        descriptor_width=DESCRIPTOR_WIDTH,
        defaults=Settings(max_keypoints=1024, keypoint_threshold=0.0005, match_threshold=0.1),
        graphs=_graphs,
        fused={"extractor": fused_superpoint, "matcher": fused_lightglue},
        load_weights=_load_weights,
    )
]
