"""The model that a run uses, with the settings that follow from the user's, the model's and the folder's."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from matchserve import versions
from matchserve.errors import InputError
from matchserve.matcher import IN_FLIGHT, Matcher
from matchserve.photo_sets.output.folder import OutputFolder
from matchserve.photo_sets.progress import Progress
from matchserve.photo_sets.request import PairsRequest
from matchserve.results import Features

BATCHES_IN_FLIGHT = 4
SETTINGS = ("resize", "resize_filter", "max_keypoints", "keypoint_threshold", "match_threshold")
# A reconstruction needs more keypoints than one pair does. These are hloc's and COLMAP's own counts.
LEARNED_KEYPOINTS, SIFT_KEYPOINTS = 4096, 8192
# Their authors' thresholds leave bare ground few keypoints, which breaks a survey. Elsewhere faint points rank low.
LOW_THRESHOLDS = {"aliked": 0.01, "superpoint": 0.0002}


def split_settings(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings of `Client.extract`, and those of `Client.match_features`."""
    matching = {name: value for name, value in settings.items() if name == "match_threshold"}
    return {name: value for name, value in settings.items() if name not in matching}, matching


class ServedModel:
    """`recorded` are the settings that a folder keeps to, and `used` adds those that the model chooses itself."""

    def __init__(
        self, client: Matcher, name: str | None, request: PairsRequest, output: OutputFolder, progress: Progress
    ) -> None:
        self.client = client
        self.name, self.fingerprint = client.identify(name)
        # A folder records this and the fingerprint, so a run can go on under whichever version has that build.
        self.plain_name = versions.split(self.name)[0]
        self.in_flight = request.in_flight or max(IN_FLIGHT, BATCHES_IN_FLIGHT * client.max_batch_size(self.name))
        self.info = info = client.describe(self.name)
        settings = dict(request.settings)
        # Of another program's features, this many are matched.
        self.import_limit: int = min(settings.get("max_keypoints", info.keypoint_limit), info.keypoint_limit)

        # Before these had defaults of their own here, a folder recorded them only if the user gave them.
        earlier = output.store.provenance()
        goes_on = not request.overwrite and earlier.model in (None, self.plain_name)
        goes_on &= earlier.settings is not None or bool(output.recorded())
        own_defaults = {"max_keypoints", "keypoint_threshold", "rotation"}
        lacking = own_defaults.difference(earlier.settings or ()) if goes_on else set()
        kept = []
        if "max_keypoints" not in settings:
            if "max_keypoints" in lacking:
                kept.append(f"{info.max_keypoints} keypoints")
            else:
                wanted = SIFT_KEYPOINTS if info.extractor == "sift" else LEARNED_KEYPOINTS
                settings["max_keypoints"] = min(wanted, info.keypoint_limit)
        low = LOW_THRESHOLDS.get(info.extractor or "", math.inf)
        if "keypoint_threshold" not in settings and low < info.keypoint_threshold:
            if "keypoint_threshold" in lacking:
                kept.append(f"a keypoint threshold of {info.keypoint_threshold:g}")
            else:
                settings["keypoint_threshold"] = low
        self.extraction, self.matching = split_settings(settings)
        if info.needs_turning:
            if "rotation" not in lacking or request.rotation == "auto":
                settings["rotation"] = request.rotation or "auto"
            elif request.rotation is None:
                kept.append("--rotation none")
        if kept:
            progress.note(
                f"{output.folder} was made with earlier defaults, and keeps them: {' and '.join(kept)}. "
                "For today's, choose another --out, or add --overwrite"
            )
        self.turns_photos = settings.get("rotation") == "auto"
        # A tilted picture has a shape of its own, and empty corners.
        self.can_tilt = info.takes_masks and len(info.resize) < 2
        self.needs_contrast = self.can_tilt and info.extractor == "aliked"
        self.recorded = settings | ({"masks": True} if request.masks else {})
        defaults = {name: getattr(info, name) for name in SETTINGS}
        self.used = {**defaults, "rotation": "none", "masks": False, **self.recorded}
        if request.masks and not info.takes_masks:
            raise InputError(f"{self.name} takes no masks, as it was built; run `{info.rebuild_command}`, and serve it")

    @property
    def on_gpu(self) -> bool:
        return not self.info.computed_by.startswith("onnxruntime")

    def require_matching_settings(self) -> None:
        """This matches two empty sets of features, which costs nothing, and fails if the matcher refuses a setting."""
        nothing = np.zeros((self.info.descriptor_width, 0), np.float32)
        empty = Features(nothing[:2].T, nothing[0], nothing, (1, 1))
        self.client.match_features(empty, empty, self.name, **self.matching)
