"""DISK, with LightGlue."""

from pathlib import Path

from matchserve_builder.families.disk.graph import DESCRIPTOR_WIDTH, disk_graph
from matchserve_builder.families.disk.weights import from_hub_layout, read_disk
from matchserve_builder.families.lightglue.graph import fused_lightglue, lightglue_graph
from matchserve_builder.families.lightglue.weights import file_names, read_lightglue, read_snapshot
from matchserve_builder.families.preset import Graphs, Preset, Weights
from matchserve_builder.plans import networks
from matchserve_builder.weights import files, hub
from matchserve_runtime.model import WHOLE_IMAGE
from matchserve_runtime.settings import Settings

# kornia keeps copies of the authors' own files on the hub.
EXTRACTOR_FILE = hub.HubFile(
    "kornia/disk", "depth-save.pth", "9c2ee4ded238892dfa51569941372601e35e4a74aa6f84ea80053d2ab1c07abe"
)
MATCHER_FILE = hub.HubFile(
    "kornia/lightglue", "disk_lightglue.pth", "b5b21d47ea24f2c5e501aec9c91b9716e4c8c3429a4dc1e615c133c4c9378335"
)


def _load_weights(folder: Path | None) -> Weights:
    if folder is None:
        paths = [EXTRACTOR_FILE.download(), MATCHER_FILE.download()]
    else:
        published = [EXTRACTOR_FILE.name, "disk-depth-save.pth"], file_names("disk")
        paths = files.locate(folder, [published, (hub.FILE_NAME,)])
    if len(paths) == 1:
        detector, matcher = read_snapshot(paths[0], DESCRIPTOR_WIDTH)
        return {"extractor": from_hub_layout(detector, paths[0]), "matcher": matcher}
    return {"extractor": read_disk(paths[0]), "matcher": read_lightglue(paths[1], DESCRIPTOR_WIDTH)}


def _graphs(weights: Weights, dtype: str, padded_images: bool) -> Graphs:
    return {
        "extractor": disk_graph(weights["extractor"], dtype, padded=padded_images),
        "matcher": lightglue_graph(weights["matcher"], dtype),
    }


PRESETS = [
    Preset(
        name="lightglue-disk",
        summary="DISK with LightGlue",
        licence="DISK's and LightGlue's weights are under the Apache-2.0 licence, which allows commercial use.",
        commercial=True,
        detector=WHOLE_IMAGE,
        descriptor_width=DESCRIPTOR_WIDTH,
        defaults=Settings(max_keypoints=1024, keypoint_threshold=0.0, match_threshold=0.1),
        graphs=_graphs,
        fused={"matcher": fused_lightglue},
        load_weights=_load_weights,
        published={
            "extractor": "46674742eb4bdddee89fd4138513aa1798230a1307a1665072f1acf8eafd57be",
            "matcher": "1ec8db113f517a7f01a9f95d5f93e1427476d9ffa70cf6fe74929d47ce46b153",
        },
        canvases=networks.WHOLE_IMAGE_CANVASES,
    )
]
