"""The models that `matchserve build` knows by name."""

from matchserve_builder.families import Graphs, Preset, Weights, lightglue, sift, superglue
from matchserve_runtime.errors import BadInput

__all__ = ["PRESETS", "Graphs", "Preset", "Weights", "find_preset"]

PRESETS = {
    "sift": sift.SIFT,
    "superglue-outdoor": superglue.OUTDOOR,
    "superglue-indoor": superglue.INDOOR,
    "lightglue-disk": lightglue.WITH_DISK,
    "lightglue-superpoint": lightglue.WITH_SUPERPOINT,
}


def find_preset(name: str) -> Preset:
    if name not in PRESETS:
        raise BadInput(f"there is no preset {name!r}; choose from {', '.join(PRESETS)}")
    return PRESETS[name]
