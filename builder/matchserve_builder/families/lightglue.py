"""LightGlue, with DISK or with SuperPoint."""

from pathlib import Path

from matchserve_builder import networks
from matchserve_builder.families import Graphs, Preset, Weights
from matchserve_builder.graphs import disk, superpoint
from matchserve_builder.graphs.lightglue import fused_lightglue, lightglue_graph
from matchserve_builder.weights import disk as disk_weights
from matchserve_builder.weights import files, hub
from matchserve_builder.weights import superpoint as superpoint_weights
from matchserve_builder.weights.lightglue import read_lightglue, read_snapshot
from matchserve_runtime.model import WHOLE_IMAGE
from matchserve_runtime.settings import Settings

# kornia keeps copies of the authors' own files on the hub.
DISK_FILE = hub.HubFile(
    "kornia/disk", "depth-save.pth", "9c2ee4ded238892dfa51569941372601e35e4a74aa6f84ea80053d2ab1c07abe"
)
DISK_MATCHER_FILE = hub.HubFile(
    "kornia/lightglue", "disk_lightglue.pth", "b5b21d47ea24f2c5e501aec9c91b9716e4c8c3429a4dc1e615c133c4c9378335"
)
SUPERPOINT_MATCHER_FILE = hub.HubFile(
    "kornia/lightglue", "superpoint_lightglue.pth", "6ff7040d0a497fc6639337946d7538dae07428c18f77a067a0b5a960e7cc551a"
)
SUPERPOINT_MODEL = hub.HubModel("magic-leap-community/superpoint", "734450e9ffe229074f5998494ddc615475cdb20a")


def _locate(folder: Path, extractor_names: list[str], matcher: str) -> list[Path]:
    """The matcher may have its published name, or the one under which the authors' code or kornia caches it."""
    matcher_names = [f"{matcher}_lightglue{end}" for end in (".pth", "_v0-1_arxiv.pth", "_v0-1_arxiv-pth")]
    return files.locate(folder, [(extractor_names, matcher_names), (hub.FILE_NAME,)])


def _load_with_disk(folder: Path | None) -> Weights:
    if folder is None:
        paths = [DISK_FILE.download(), DISK_MATCHER_FILE.download()]
    else:
        paths = _locate(folder, [DISK_FILE.name, "disk-depth-save.pth"], "disk")
    if len(paths) == 1:
        detector, matcher = read_snapshot(paths[0], disk.DESCRIPTOR_WIDTH)
        return {"extractor": disk_weights.from_hub_layout(detector, paths[0]), "matcher": matcher}
    return {"extractor": disk_weights.read_disk(paths[0]), "matcher": read_lightglue(paths[1], disk.DESCRIPTOR_WIDTH)}


def _load_with_superpoint(folder: Path | None) -> Weights:
    width = superpoint.DESCRIPTOR_WIDTH
    if folder is None:
        path = SUPERPOINT_MODEL.download()
        detector, matcher = files.read_tensors(path), read_lightglue(SUPERPOINT_MATCHER_FILE.download(), width)
    else:
        path, *others = _locate(folder, [superpoint_weights.FILE_NAME], "superpoint")
        if others:
            return {"extractor": superpoint_weights.read_superpoint(path), "matcher": read_lightglue(others[0], width)}
        detector, matcher = read_snapshot(path, width)
    return {"extractor": superpoint_weights.from_hub_layout(detector, path), "matcher": matcher}


def _disk_graphs(weights: Weights, dtype: str, padded_images: bool) -> Graphs:
    return {
        "extractor": disk.disk_graph(weights["extractor"], dtype, padded=padded_images),
        "matcher": lightglue_graph(weights["matcher"], dtype),
    }


def _superpoint_graphs(weights: Weights, dtype: str, padded_images: bool) -> Graphs:
    return {
        "extractor": superpoint.superpoint_graph(weights["extractor"], dtype, padded=padded_images),
        "matcher": lightglue_graph(weights["matcher"], dtype),
    }


WITH_DISK = Preset(
    licence="DISK's and LightGlue's weights are under the Apache-2.0 licence, which allows commercial use.",
    detector=WHOLE_IMAGE,
    descriptor_width=disk.DESCRIPTOR_WIDTH,
    defaults=Settings(max_keypoints=1024, keypoint_threshold=0.0, match_threshold=0.1),
    graphs=_disk_graphs,
    fused={"matcher": fused_lightglue},
    load_weights=_load_with_disk,
    published={
        "extractor": "46674742eb4bdddee89fd4138513aa1798230a1307a1665072f1acf8eafd57be",
        "matcher": "1ec8db113f517a7f01a9f95d5f93e1427476d9ffa70cf6fe74929d47ce46b153",
    },
    # Few, since each takes seconds to compile. The last holds any image that the network takes.
    canvases=[[640, 480, 2], [1024, 1024, 1], *networks.CAMERA_CANVASES, [1600, 1600, 1]],
)
WITH_SUPERPOINT = Preset(
    licence=f"LightGlue's weights are under the Apache-2.0 licence, but SuperPoint's are {superpoint_weights.TERMS}",
    detector="superpoint",
    descriptor_width=superpoint.DESCRIPTOR_WIDTH,
    defaults=Settings(max_keypoints=1024, keypoint_threshold=0.0005, match_threshold=0.1),
    graphs=_superpoint_graphs,
    fused={"extractor": superpoint.fused_superpoint, "matcher": fused_lightglue},
    load_weights=_load_with_superpoint,
)
