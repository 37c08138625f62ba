"""The models that `matchserve build` knows by name. A family is a folder here, and one entry in `FAMILIES`."""

from matchserve_builder.families import aliked, disk, sift, superglue, superpoint, xfeat
from matchserve_builder.families.preset import Preset
from matchserve_runtime.errors import BadInput

FAMILIES = [sift, superglue, superpoint, disk, aliked, xfeat]

PRESETS: dict[str, Preset] = {preset.name: preset for family in FAMILIES for preset in family.PRESETS}


def find_preset(name: str) -> Preset:
    if name not in PRESETS:
        raise BadInput(f"there is no preset {name!r}; choose from {', '.join(PRESETS)}")
    return PRESETS[name]
