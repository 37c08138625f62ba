"""Works out what a matcher's tensors hold, from their names and shapes."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from matchserve_builder.convert.reading import spec_of
from matchserve_builder.exports.source import Source
from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.store.manifest import TensorSpec

# The patterns are tried in this order.
KINDS_BY_NAME = {
    "mask": "mask|valid",
    "size": "shape|size|wh|hw",
    "descriptors": "desc|feat",
    "scores": "score|conf|prob",
    "keypoints": "kp|point|pts|coord",
    "image": "im(a?g|\\d)",
}


def input_roles(source: Source, *, columns_if_square: bool) -> dict[str, str]:
    by_kind: dict[str, list[TensorSpec]] = defaultdict(list)
    roles = {
        spec.name: source.user_roles[spec.name] for spec in source.original.inputs if spec.name in source.user_roles
    }
    for spec in source.original.inputs:
        if spec.name not in roles:
            by_kind[_kind(spec) or source.ask(f"has an input {spec.name} of no known kind", spec.name)].append(spec)
    # The other tensors show which axis of the descriptors counts keypoints.
    others = [spec for kind in ("keypoints", "scores", "mask") for spec in by_kind.get(kind, [])]
    counts = {length for spec in (*others, *map(spec_of, source.flow.graph.output)) for length in spec.shape}
    for kind, specs in by_kind.items():
        taken = {role[-1] for role in roles.values() if _kind_of_role(role) == kind}
        sides = [side for side in "01" if side not in taken]
        if len(specs) != len(sides):
            source.ask(f"has {len(specs) + len(taken)} inputs that look like {kind}, not one for each image")
        for spec, side in zip(sorted(specs, key=lambda one: _digits(one.name)), sides, strict=True):
            if kind == "descriptors":
                roles[spec.name] = _layout(source, spec, counts, columns_if_square) + side
            else:
                roles[spec.name] = (_size_order(source, spec) if kind == "size" else kind) + side
    if {role[-1] for role in roles.values() if role.startswith("descriptor")} != {"0", "1"}:
        source.ask("does not take descriptors for two images")
    return roles


def _digits(name: str) -> list[int]:
    """Where names have none, the sort leaves the model's own order."""
    return [int(number) for number in re.findall(r"\d+", name)]


def _kind_of_role(role: str) -> str:
    return "descriptors" if role.startswith("descriptor") else "size" if "width" in role else role[:-1]


def _kind(spec: TensorSpec) -> str | None:
    entries = math.prod(length if isinstance(length, int) else 1 for length in spec.shape)
    is_short = bool(spec.shape) and isinstance(spec.shape[-1], int) and 2 <= entries <= 4 and len(spec.shape) <= 2
    named = next((kind for kind, words in KINDS_BY_NAME.items() if re.search(words, spec.name.lower())), None)
    if named:
        return "size" if named == "image" and is_short else named
    if spec.dtype == "bool":
        return "mask"
    if len(spec.shape) == 3:
        return "keypoints" if spec.shape[-1] == 2 else "descriptors"
    return "size" if is_short else {2: "scores", 4: "image"}.get(len(spec.shape))


def _layout(source: Source, spec: TensorSpec, counts: set[int | str], columns_if_square: bool) -> str:
    if len(spec.shape) < 2:
        source.ask(f"has descriptors {spec.name} with fewer than two axes", spec.name)
    for is_count in (lambda length: isinstance(length, str)), counts.__contains__:
        rows, columns = map(is_count, spec.shape[-2:])
        if rows != columns:
            return "descriptor_rows" if rows else "descriptor_columns"
    if not columns_if_square:
        source.ask(f"does not show which axis of {spec.name} counts keypoints", spec.name)
    return "descriptor_columns"


def _size_order(source: Source, spec: TensorSpec) -> str:
    """LightGlue's `image_size` is a width and a height, and a tensor's shape ends in a height and a width."""
    name = spec.name.lower()
    if spec.shape[-1:] != [2] or re.search("shape|hw", name):
        return "height_width"
    if not re.search("size|wh", name):
        source.ask(f"does not show whether {spec.name} starts with the width or the height", spec.name)
    return "width_height"


def output_roles(source: Source, outputs: Tensors, counts: Sequence[int]) -> dict[str, str]:
    """From what the model gave at these counts, which differ if it lets them."""
    roles = {name: role for name, role in source.user_roles.items() if name in outputs}

    def find(role: str, kinds: str, shape: tuple[int, ...], words: str) -> str | None:
        """The first that fits, since both sides' outputs do when the counts are equal."""
        if role not in roles.values():
            fitting = [
                name
                for name, array in outputs.items()
                if name not in roles and array.dtype.kind in kinds and array.shape in (shape, (1, *shape))
            ]
            fitting = [name for name in fitting if "f" not in kinds or _could_be(role, name, outputs[name], counts)]
            named = [name for name in fitting if re.search(words, name.lower())] or fitting
            roles.update(dict.fromkeys(sorted(named, key=_digits)[:1], role))
        return next((name for name, known in roles.items() if known == role), None)

    if find("matches0", "i", (counts[0],), "match|ind|idx"):
        for side in 0, 1:
            find(f"matching_scores{side}", "f", (counts[side],), "score|conf")
        return roles
    for length in {array.shape[-2] for array in outputs.values() if array.ndim > 1}:
        # A batched matcher gives the number of the pair of images in front.
        is_batched = any(array.shape == (length, 3) and not array[:, 0].any() for array in outputs.values())
        if find("pairs", "i", (length, 3 if is_batched else 2), "match|pair"):
            find("pair_scores", "f", (length,), "score|conf")
            return roles
    for dustbin in 1, 0:
        if find("log_assignment", "f", (counts[0] + dustbin, counts[1] + dustbin), "score|assign"):
            return roles
    return source.ask("gives no partner for each keypoint, no list of pairs and no log assignment")


def _could_be(role: str, name: str, values: Array, counts: Sequence[int]) -> bool:
    """Distances and similarities have the same shapes as confidences and assignments."""
    if role == "log_assignment":
        with np.errstate(over="ignore"):
            shares = np.exp(values[..., : counts[0], : counts[1]])
        # Sinkhorn leaves only one axis exactly normalised.
        return any((shares.sum(axis=axis) <= 1.01).all() for axis in (-2, -1))
    return not re.search("dist|cost|err", name.lower()) and bool(((values >= 0) & (values <= 1.001)).all())
