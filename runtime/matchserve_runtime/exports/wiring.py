"""What each tensor of a user's own extractor or matcher means."""

import json
from dataclasses import asdict, dataclass

import msgspec

from matchserve_runtime.store.program import Program

# The detectors of models whose extractor is the user's own, taking grey or RGB.
EXPORTED_DETECTOR, EXPORTED_COLOUR_DETECTOR = "own", "own-rgb"

EXTRACTOR_INPUTS = ("image", "image_channels_last")
EXTRACTOR_OUTPUTS = (
    "keypoints", "keypoints_yx", "scores", "descriptor_rows", "descriptor_columns",
    "score_map", "score_cells", "reliability_map", "descriptor_map", "unused",
)  # fmt: skip
# These take a side, 0 or 1, at the end.
MATCHER_INPUTS = (
    "keypoints", "scores", "descriptor_rows", "descriptor_columns", "width_height", "height_width", "image", "mask",
)  # fmt: skip
MATCHER_OUTPUTS = (
    "matches0", "matching_scores0", "matching_scores1", "pairs", "pair_scores", "log_assignment", "unused",
)  # fmt: skip
# What keypoints are divided by once they are centred, as a share of the image's long side.
# In the last frame it is a share of each axis's own side.
PER_AXIS = "per-axis"
KEYPOINT_FRAMES = {"pixels": None, "superglue": 0.7, "lightglue": 0.5, PER_AXIS: 0.5}


@dataclass(frozen=True)
class Wiring:
    # By tensor name. Every output has a role, if only "unused".
    roles: dict[str, str]
    keypoint_frame: str = "pixels"
    # An extractor's image is padded to a multiple of this.
    side_multiple: int = 1
    # The value of white, where that image is of floats.
    pixel_range: int = 1
    # Whether a matcher takes both images in one tensor, and the most keypoints that one of any count was built for.
    equal_counts: bool = False
    most_keypoints: int | None = None

    @property
    def summary(self) -> str:
        """The roles, as `--tensor` would give them."""
        return "read as " + " ".join(f"{name}={role}" for name, role in self.roles.items())


def to_json(program: Program, wiring: Wiring) -> bytes:
    """The manifest that names this file carries the format's version."""
    return json.dumps({"wiring": asdict(wiring), "program": asdict(program)}, indent=1).encode()


def from_json(content: bytes) -> tuple[Program, Wiring]:
    fields = json.loads(content)
    return msgspec.convert(fields["program"], Program), msgspec.convert(fields["wiring"], Wiring)
