"""Finds SuperPoint's weights and settings in an export by following its graph."""

from dataclasses import dataclass

from matchserve_builder.convert.dataflow import DataFlow, attributes_of
from matchserve_builder.exports.keypoint_limit import keypoint_limit
from matchserve_builder.exports.source import NotLiftable
from matchserve_builder.families.superpoint.graph import NMS_RADII
from matchserve_builder.families.superpoint.weights import CONVOLUTIONS
from matchserve_runtime.arrays import Tensors
from matchserve_runtime.exports.dense import NMS_RADIUS
from matchserve_runtime.tiles import BORDER

ENCODER = ("1a", "1b", "2a", "2b", "3a", "3b", "4a", "4b")


@dataclass(frozen=True)
class FoundSuperPoint:
    # The weights go by the authors' names.
    weights: Tensors
    # The tensors that the two heads give.
    score_cells: str
    descriptor_map: str
    nms_radius: int
    align_corners: bool
    # An export may clear a wider border than this many pixels in `candidates`, the map that it picks keypoints from.
    border: int
    candidates: str | None
    # Each of these is None if the export does not apply one.
    keypoint_threshold: float | None
    max_keypoints: int | None


def find_superpoint(flow: DataFlow) -> FoundSuperPoint:
    convolutions = [node for node in flow.graph.node if node.op_type == "Conv"]
    if len(convolutions) != len(CONVOLUTIONS):
        raise NotLiftable("it is not SuperPoint")
    nodes = dict(zip(ENCODER, convolutions, strict=False))
    for last in convolutions[len(ENCODER) :]:
        kernel, first = flow.constant(last.input[1]), flow.before(last.input[0], "Conv")
        if kernel is not None and kernel.shape[2:] == (1, 1) and first:
            head = "P" if len(kernel) == CONVOLUTIONS["Pb"][0] else "D"
            nodes |= {f"{head}a": first, f"{head}b": last}

    weights: Tensors = {}
    for name, (outputs, inputs, side) in CONVOLUTIONS.items():
        operands = nodes[name].input[1:] if name in nodes else []
        kernel, bias = map(flow.constant, operands) if len(operands) == 2 else (None, None)
        if kernel is None or bias is None or kernel.shape != (outputs, inputs, side, side):
            raise NotLiftable("it is not SuperPoint")
        weights |= {f"conv{name}.weight": kernel, f"conv{name}.bias": bias}

    cells, descriptors = nodes["Pb"].output[0], nodes["Db"].output[0]
    pool, sampler = flow.after(cells, "MaxPool"), flow.after(descriptors, "GridSample")
    radius = attributes_of(pool)["kernel_shape"][0] // 2 if pool else NMS_RADIUS
    if radius not in NMS_RADII:
        raise NotLiftable(f"its NMS radius is {radius}, and ours can be {NMS_RADII[0]} to {NMS_RADII[-1]}")
    selection = flow.after(cells, "NonZero")
    comparison = flow.before(selection.input[0], "Greater") if selection else None
    chooser = comparison or flow.after(cells, "TopK")
    return FoundSuperPoint(
        weights,
        cells,
        descriptors,
        nms_radius=radius,
        align_corners=bool(attributes_of(sampler).get("align_corners", 0)) if sampler else True,
        border=_stated_border(flow, selection.output[0]) if selection else BORDER,
        candidates=chooser.input[0] if chooser else None,
        keypoint_threshold=flow.scalar_operand(comparison),
        max_keypoints=keypoint_limit(flow),
    )


def _stated_border(flow: DataFlow, positions: str) -> int:
    node = flow.after(positions, "Greater", "GreaterOrEqual")
    bound = flow.scalar_operand(node)
    return int(bound) + (node.op_type == "Greater") if node and bound and bound >= 1 else BORDER
