"""Works out what an extractor's tensors hold, from their names and from what it gives for a photo."""

import re

import numpy as np

from matchserve_builder.exports.source import Source
from matchserve_runtime.arrays import Tensors
from matchserve_runtime.errors import BadInput
from matchserve_runtime.tiles import CELL

MATCHES = "(?<![a-z])match(es)?(?![a-z])"


def input_role(source: Source) -> dict[str, str]:
    inputs = source.original.inputs
    for name in (tensor.name for tensor in source.flow.graph.output if tensor.name not in source.user_roles):
        if re.search(MATCHES, name.lower()):
            raise whole_pipeline(source, f"gives {name}")
    if len(inputs) != 1 or not 2 <= len(inputs[0].shape) <= 4:
        source.ask("does not take one image and nothing else")
    (spec,) = inputs
    channels_last = len(spec.shape) > 2 and spec.shape[-1] in (1, 3)
    return {spec.name: source.user_roles.get(spec.name, "image_channels_last" if channels_last else "image")}


def whole_pipeline(source: Source, sign: str) -> BadInput:
    return BadInput(
        f"{source.path}, given as the extractor, {sign}, so it holds a matcher too, which would be left out; give "
        "it alone as --matcher to use both halves, or serve the file as it is with `matchserve convert`"
    )


def pixel_range(source: Source) -> int:
    """255 if the model's first arithmetic is to scale its image down by that, and otherwise 1."""
    node = source.flow.after(source.original.inputs[0].name, "Add", "Conv", "Div", "Mul", "Sub")
    scales = {"Div": 255, "Mul": 1 / 255}
    if node is None or node.op_type not in scales:
        return 1
    factors = [factor for factor in map(source.flow.constant, node.input) if factor is not None]
    return 255 if any(np.allclose(factor, scales[node.op_type], rtol=0.01) for factor in factors) else 1


def output_roles(source: Source, outputs: Tensors, size: tuple[int, int]) -> dict[str, str]:
    roles = {name: role for name, role in source.user_roles.items() if name in outputs}
    shapes = {name: _without_batch(array.shape) for name, array in outputs.items()}

    def assign(role: str, names: list[str], words: str) -> None:
        names = [name for name in names if name not in roles]
        names = [name for name in names if re.search(words, name.lower())] or names
        if role not in roles.values() and len(names) > 1:
            source.ask(f"has several outputs that could be its {role}", names[0])
        roles.update({name: role for name in names if role not in roles.values()})

    def named(*wanted: str) -> str | None:
        return next((name for name, role in roles.items() if role in wanted), None)

    if not named("keypoints_yx"):
        assign("keypoints", [name for name, shape in shapes.items() if shape[1:] == (2,)], "kp|point|pts")
    if points := named("keypoints", "keypoints_yx"):
        count = shapes[points][0]
        assign("scores", [name for name, shape in shapes.items() if shape in ((count,), (count, 1))], "score|conf")
        tables = {name: shape for name, shape in shapes.items() if len(shape) == 2 and min(shape) > 2}
        if not named("descriptor_rows", "descriptor_columns"):
            if square := next((name for name, shape in tables.items() if shape == (count, count)), None):
                source.ask(f"does not show which axis of {square} counts keypoints", square)
            for axis, role in enumerate(("descriptor_rows", "descriptor_columns")):
                assign(role, [name for name, shape in tables.items() if shape[axis] == count], "desc|feat")
        if points not in source.user_roles and count:
            roles[points] = _point_order(source, points, outputs, size)
        if named("descriptor_rows", "descriptor_columns"):
            return source.with_unused(roles)

    maps = {name: shape for name, shape in shapes.items() if len(shape) == 3}
    assign("score_cells", [name for name, shape in maps.items() if shape[0] == CELL * CELL + 1], "semi|score")
    planes = [name for name, shape in shapes.items() if len(shape) == 2 and min(shape) > 2]
    assign("reliability_map", [name for name in planes if "reliab" in name.lower()], "reliab")
    assign("score_map", [name for name in planes if shapes[name] == size[::-1]], "score|heat|prob")
    assign("descriptor_map", list(maps), "desc|feat")
    if not (named("score_cells", "score_map") and named("descriptor_map")):
        source.ask("gives neither keypoints with descriptors nor a score map with a descriptor map")
    # XFeat calls its map of reliabilities `heatmap`.
    cells = shapes[str(named("descriptor_map"))][1:]
    shares = [name for name in planes if shapes[name] == cells and 0 <= outputs[name].min() <= outputs[name].max() <= 1]
    assign("reliability_map", shares if named("score_cells") else [], "heat")
    if other := next((name for name in planes if name not in roles), None):
        source.ask(f"gives a map, {other}, that may bear on which keypoints are best", other)
    return source.with_unused(roles)


def _without_batch(shape: tuple[int, ...]) -> tuple[int, ...]:
    return _without_batch(shape[1:]) if len(shape) > 1 and shape[0] == 1 else shape


def _point_order(source: Source, name: str, outputs: Tensors, size: tuple[int, int]) -> str:
    """Unless the photo is square, only one order keeps every point inside it."""
    extent = outputs[name].reshape(-1, 2).max(axis=0)
    if extent.max() <= 1:
        source.ask(f"gives {name} in normalised coordinates, where matchserve needs pixels", name)
    return "keypoints_yx" if (extent > size).any() and (extent[::-1] <= size).all() else "keypoints"
