"""What a model says about itself."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class ModelInfo:
    """The answer of `describe`.

    Attributes:
        name, computed_by, fingerprint: As its results carry them.
        extractor: "sift", "superpoint", "disk", "aliked", "xfeat", "exported" for a user's own, or None for none.
        descriptor_width: The D of the descriptors that it gives and takes.
        keypoint_limit: The most keypoints that it matches on a side.
        max_keypoints, keypoint_threshold, match_threshold, resize, resize_filter: Its defaults. A `resize` of ()
            shrinks only large images.
        needs_turning: Whether a turned photo troubles it, so that `rotation="auto"` tries turns.
        takes_masks: Whether its extractor takes a mask, which one from an earlier release may not.
        reads_scores: Whether its matcher needs the keypoints' scores.
        rebuild_command: The command that builds it again.
    """

    name: str
    computed_by: str
    fingerprint: str
    extractor: str | None
    descriptor_width: int
    keypoint_limit: int
    max_keypoints: int
    keypoint_threshold: float
    match_threshold: float
    resize: tuple[int, ...]
    resize_filter: str
    needs_turning: bool
    takes_masks: bool
    reads_scores: bool
    rebuild_command: str


def model_info(described: Mapping[str, Any]) -> ModelInfo:
    """A later server may say more."""
    known = {field.name: described[field.name] for field in fields(ModelInfo)}
    known["resize"] = tuple(known["resize"])
    return ModelInfo(**known)
