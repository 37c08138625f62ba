"""What a caller is told about a model. `matchserve.ModelInfo` has the same fields, and explains them."""

from typing import Any

from matchserve_runtime.model import SUPERPOINT, WHOLE_IMAGE
from matchserve_runtime.store.manifest import Manifest

SIFT = "sift"


def describe(manifest: Manifest) -> dict[str, Any]:
    defaults = manifest.defaults
    return {
        "name": manifest.name,
        "computed_by": manifest.computed_by,
        "fingerprint": manifest.result_fingerprint,
        "extractor": _extractor_family(manifest),
        "descriptor_width": manifest.descriptor_width,
        "keypoint_limit": manifest.buckets[-1],
        "max_keypoints": defaults.max_keypoints,
        "keypoint_threshold": defaults.keypoint_threshold,
        "match_threshold": defaults.match_threshold,
        "resize": defaults.resize,
        "resize_filter": defaults.resize_filter,
        "needs_turning": needs_turning(manifest),
        "takes_masks": takes_masks(manifest),
        # A user's own matcher may read them.
        "reads_scores": manifest.preset.startswith("superglue") or bool(manifest.networks["matcher"].parts),
        "rebuild_command": manifest.rebuild_command,
    }


def needs_turning(manifest: Manifest) -> bool:
    """SIFT gives each keypoint an orientation of its own."""
    return _extractor_family(manifest) not in (None, SIFT)


def _extractor_family(manifest: Manifest) -> str | None:
    if manifest.detector in (None, SUPERPOINT):
        return manifest.detector
    if manifest.detector == WHOLE_IMAGE:
        # Of users' files, only a DISK is lifted into such a graph.
        return manifest.preset.removeprefix("lightglue-") or "disk"
    return SIFT if str(manifest.detector).startswith(SIFT) else "exported"


def takes_masks(manifest: Manifest) -> bool:
    """An extractor's graph from an earlier release has no input for one."""
    if manifest.detector not in (SUPERPOINT, WHOLE_IMAGE):
        return manifest.detector is not None
    network = manifest.networks["extractor"]
    return bool(network.kernels) or any(spec.name == "mask" for spec in network.inputs)
