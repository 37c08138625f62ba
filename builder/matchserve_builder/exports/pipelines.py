"""Parts a file that goes from two images to their matches into its extractor and its matcher.

The images are two inputs, as in LightGlue-ONNX 1.0, or neighbours in one batch, as in 2.0. The matcher starts at the
first matrix products after the convolutions.
"""

import re
from dataclasses import dataclass
from typing import NoReturn

import cv2
import numpy as np
import onnx
from onnx import helper

from matchserve_builder.convert.dataflow import SHAPE_READERS, inputs_of, with_graph
from matchserve_builder.exports import extractor_roles
from matchserve_builder.exports.source import Source
from matchserve_builder.request import Report
from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.errors import BadInput
from matchserve_runtime.exports.matcher import in_frame
from matchserve_runtime.exports.wiring import KEYPOINT_FRAMES

PRODUCTS = ("Einsum", "Gemm", "MatMul")
# It is not square, so that it shows how keypoints are normalised.
TRIAL_SIZE = (256, 192)
# A matcher may rearrange its inputs in this many steps before it multiplies them.
STEPS_BEFORE_PRODUCTS = 4


@dataclass(frozen=True)
class Halves:
    extractor: Source
    matcher: Source
    keypoint_frame: str | None


def is_pipeline(source: Source) -> bool:
    inputs, outputs = source.original.inputs, source.model.graph.output
    if len(inputs) > 2 or any(len(spec.shape) != 4 for spec in inputs):
        return False
    gives_matches = any(re.search(extractor_roles.MATCHES, one.name.lower()) for one in outputs)
    return source.role == "matcher" or (gives_matches and not source.user_roles)


def halves_of(source: Source, photo: Array, pixel_range: int | None, report: Report) -> Halves:
    """`photo` is in RGB."""
    flow, images = source.flow, _trial_images(source, photo, pixel_range or extractor_roles.pixel_range(source))
    early = flow.needed_for(node.output[0] for node in flow.graph.node if node.op_type in ("Conv", "GridSample"))
    before = {node.output[0] for node in early}
    matching = flow.downstream(
        node.output[0] for node in flow.graph.node if node.op_type in PRODUCTS and node.output[0] not in before
    )
    results = [tensor.name for tensor in flow.graph.output if tensor.name in matching]
    others = [tensor.name for tensor in flow.graph.output if tensor.name not in matching]
    near = _just_before(source, matching)
    rankings = [node.output[0] for node in flow.graph.node if node.op_type == "TopK" and node.output[0] not in matching]
    if not results or not others:
        _refuse(source, "does not give both keypoints and matches")
    found = source.original.run(images, [*others, *near, *rankings])

    sides = []
    for image, pixels in images.items():
        own = {name: found[name] for name in (*others, *near, *rankings) if name in flow.downstream([image])}
        sides.append(_features(source, own, others, len(pixels)))
    first, image = sides[0], next(iter(images))
    frame = _frame(source, found[first["pixels"]], found[first["keypoints"]], images[image], report)
    roles = {first["pixels"]: "keypoints", first["descriptor_rows"]: "descriptor_rows"}
    roles |= {first["scores"]: "scores"} if "scores" in first else {}
    cut = {side[kind]: f"{kind}{at}" for kind in ("keypoints", "descriptor_rows") for at, side in enumerate(sides)}
    report(f"Pipeline: {source.path} is parted into an extractor and a matcher at {', '.join(cut)}")
    matcher = _matcher(source, {name: found[name] for name in cut}, cut if len(sides) == 2 else {}, results)
    return Halves(_extractor(source, roles), matcher, frame)


def _refuse(source: Source, problem: str) -> NoReturn:
    raise BadInput(
        f"{source.path} is a whole pipeline, and it {problem}; export the two halves apart and give --extractor and "
        "--matcher, or serve the file as it is with `matchserve convert`"
    )


def _trial_images(source: Source, photo: Array, white: int) -> Tensors:
    inputs, images = source.original.inputs, {}
    for spec in inputs:
        usual = 3 - len(inputs), 3, *TRIAL_SIZE[::-1]
        shape = [fixed if isinstance(fixed, int) else length for fixed, length in zip(spec.shape, usual, strict=True)]
        if shape[0] != usual[0] or shape[1] not in (1, 3):
            _refuse(source, f"takes {spec.name} as {shape}, and not one pair of images with their channels first")
        pixels = cv2.resize(photo if shape[1] == 3 else cv2.cvtColor(photo, cv2.COLOR_RGB2GRAY), (shape[3], shape[2]))
        scaled = np.atleast_3d(pixels).transpose(2, 0, 1) * (white / 255 if spec.dtype.startswith("float") else 1)
        images[spec.name] = np.broadcast_to(scaled, shape).astype(spec.dtype, order="C")
    return images


def _just_before(source: Source, matching: set[str]) -> list[str]:
    """The tensors that the matcher reads from the extractor, and the last few before them, in running order."""
    flow, near = source.flow, set[str]()
    readers = [flow.producer[name] for name in matching]
    for _ in range(STEPS_BEFORE_PRODUCTS + 1):
        read = {name for node in readers if node.op_type not in SHAPE_READERS for name in inputs_of(node)}
        near |= (read & flow.from_values & flow.producer.keys()) - matching
        readers = [flow.producer[name] for name in near]
    return [name for name in flow.producer if name in near]


def _features(source: Source, own: Tensors, outputs: list[str], rows: int) -> dict[str, str]:
    """Among one input's tensors, its keypoints in pixels, and what the matcher takes. Later ones are nearer to that."""
    pixels = next((name for name in outputs if name in own and own[name].shape[::2] == (rows, 2)), None)
    if pixels is None or own[pixels].ndim != 3:
        _refuse(source, "gives no keypoints of shape (batch, count, 2) for each image")
    count, names = own[pixels].shape[1], {"pixels": pixels}
    for name, array in own.items():
        if array.ndim == 3 and array.shape[:2] == (rows, count) and array.shape[2] > 1:
            names["keypoints" if array.shape[2] == 2 else "descriptor_rows"] = name
        elif source.flow.made_by(name, "TopK") and array.shape[-1] == count:
            names["scores"] = name
    if "descriptor_rows" not in names:
        _refuse(source, "passes no descriptors of shape (batch, count, width) to its matcher")
    return names


def _frame(source: Source, pixels: Array, normalised: Array, image: Array, report: Report) -> str:
    pixels, normalised, size = pixels[0].astype(float), normalised[0], np.array(image.shape[:1:-1])
    for frame in KEYPOINT_FRAMES:
        if np.allclose(in_frame(pixels, size, frame), normalised, atol=2e-3):
            return frame
    slopes, offsets = np.transpose([np.polyfit(pixels[:, axis], normalised[:, axis], 1) for axis in (0, 1)])
    if not np.allclose([slopes[0] / slopes[1], offsets.min()], [1, -1], atol=2e-3):
        _refuse(source, "normalises its keypoints in no way that --keypoint-frame names")
    report(f"Pipeline: {source.path} normalises keypoints by the size that it was traced at. We take each image's own")
    return "lightglue"


def _extractor(source: Source, roles: dict[str, str]) -> Source:
    model, spec = source.original.model, source.original.inputs[0]
    nodes, dtype = source.flow.needed_for(roles), model.graph.input[0].type.tensor_type.elem_type
    if any(other.name in inputs_of(node) for other in source.original.inputs[1:] for node in nodes):
        _refuse(source, "reads both images to find the keypoints of one")
    image = spec.name
    if spec.shape[0] == 2:
        # Its batch is fixed, so it gets one image twice.
        image, roles, doubled = f"{spec.name}[0]", {f"{name}[0]": role for name, role in roles.items()}, roles
        nodes = [
            helper.make_node("Concat", [image, image], [spec.name], axis=0),
            *nodes,
            helper.make_node("Constant", [], [f"{image}/first"], value_ints=[0]),
            *(helper.make_node("Gather", [name, f"{image}/first"], [f"{name}[0]"]) for name in doubled),
        ]
    declared = helper.make_tensor_value_info(image, dtype, [1, *spec.shape[1:]])
    outputs = [onnx.ValueInfoProto(name=name) for name in roles]
    return source.part("extractor", with_graph(model, nodes, [declared], outputs), roles)


def _matcher(source: Source, given: Tensors, roles: dict[str, str], results: list[str]) -> Source:
    nodes = source.flow.needed_for(results, known=given)
    if any(spec.name in inputs_of(node) for spec in source.original.inputs for node in nodes):
        _refuse(source, "gives its matcher more than keypoints and descriptors")

    def taking(count: int | None) -> Source:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [len(x), count, x.shape[2]])
            for name, x in given.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in results]
        return source.part("matcher", with_graph(source.original.model, nodes, inputs, outputs), roles)

    try:
        (matcher := taking(None)).original.run({name: np.ascontiguousarray(x[:, :7]) for name, x in given.items()})
    except BadInput:
        # The exporter knew the number of keypoints, and wrote it into the matcher.
        return taking(next(iter(given.values())).shape[1])
    return matcher
