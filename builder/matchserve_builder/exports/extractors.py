"""Decides how a user's extractor will run: lifted into our SuperPoint or DISK, or as it was exported."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import cv2
import numpy as np
import onnx

from matchserve_builder.convert.original import CannotLoad
from matchserve_builder.convert.profiles import Profile
from matchserve_builder.exports import extractor_roles
from matchserve_builder.exports.keypoint_limit import keypoint_limit
from matchserve_builder.exports.lift_disk import find_disk
from matchserve_builder.exports.lift_superpoint import FoundSuperPoint, find_superpoint
from matchserve_builder.exports.source import MOST_AS_EXPORTED, AsExported, Lifted, NotLiftable, Source
from matchserve_builder.exports.thresholds import applied_threshold
from matchserve_builder.families.disk import graph as disk
from matchserve_builder.families.superpoint import graph as superpoint
from matchserve_builder.plans import networks
from matchserve_builder.reference import InFp32
from matchserve_builder.request import Report
from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.engines.onnx_runtime import reason_of
from matchserve_runtime.errors import BadInput
from matchserve_runtime.exports.dense import NMS_RADIUS, unit_columns
from matchserve_runtime.exports.extractor import LARGEST_SIDE, SMALLEST_SIDE, ExportedExtractor, image_axes
from matchserve_runtime.exports.wiring import EXPORTED_COLOUR_DETECTOR, EXPORTED_DETECTOR, Wiring
from matchserve_runtime.extractors import Extractor
from matchserve_runtime.features import Features
from matchserve_runtime.model import WHOLE_IMAGE
from matchserve_runtime.settings import MAX_KEYPOINTS, Settings
from matchserve_runtime.tiles import BORDER, CELL

# The second is a corner of the first, so a sound extractor finds the same things in both.
TRIAL_SIZES = ((768, 576), (640, 448))
# DISK is slow on a CPU, and our graph takes any size, so one small trial proves the lift.
DISK_TRIAL_SIZES = ((384, 288),)
SIDE_MULTIPLES = (1, 8, 16, 32, 64)
SUPERPOINT_THRESHOLD = 0.005
REQUIRED = 0.99
BEST = Settings(max_keypoints=1024, keypoint_threshold=0, match_threshold=0)


@dataclass(frozen=True)
class StudiedExtractor:
    form: Lifted | AsExported
    detector: str
    descriptor_width: int
    max_keypoints: int
    keypoint_threshold: float
    # This runs it in fp32 on the CPU.
    reference: Extractor
    # The threshold that it applies itself, if it runs as exported.
    lowest_threshold: float = 0

    @property
    def takes_colour(self) -> bool:
        return self.detector in (EXPORTED_COLOUR_DETECTOR, WHOLE_IMAGE)


@dataclass(frozen=True)
class _Trial:
    """What the export gave at each size at which it ran."""

    wiring: Wiring
    found: list[tuple[Array, Features]]
    # Why it is wrong at some sizes.
    fault: str | None


def study_extractor(source: Source, photo: Array, pixel_range: int | None, report: Report) -> StudiedExtractor:
    """Run the extractor on an RGB photo, and lift it if it is a SuperPoint or a DISK."""
    wiring = Wiring(extractor_roles.input_role(source), pixel_range=pixel_range or extractor_roles.pixel_range(source))
    channels, height, width = image_axes(source.original.inputs[0], wiring)

    def try_at(wanted: Sequence[tuple[int, int]]) -> tuple[_Trial, Array]:
        sizes = [(width if isinstance(width, int) else w, height if isinstance(height, int) else h) for w, h in wanted]
        whole = cv2.resize(photo if channels == 3 else cv2.cvtColor(photo, cv2.COLOR_RGB2GRAY), sizes[0])
        return _try(source, wiring, [whole[:h, :w] for w, h in dict.fromkeys(sizes)]), whole

    def report_roles(trial: _Trial) -> None:
        report(f"Extractor: {trial.wiring.summary}, with pixels from 0 to {wiring.pixel_range}")

    not_disk = None
    if weights := find_disk(source.flow, source.path):
        trial, _ = try_at(DISK_TRIAL_SIZES)
        try:
            studied, proof = _lifted_disk(source, weights, trial)
        except NotLiftable as reason:
            not_disk = reason
        else:
            report_roles(trial)
            report(proof)
            return studied
    trial, whole = try_at(TRIAL_SIZES)
    report_roles(trial)
    try:
        if not_disk:
            raise not_disk
        return _lifted(source, find_superpoint(source.flow), trial, whole, report)
    except NotLiftable as reason:
        if trial.fault:
            raise BadInput(
                f"{source.path} {trial.fault}, and it cannot be lifted into our graph because {reason}; "
                "export its dense score and descriptor maps, or export it at one fixed size"
            ) from reason
        is_fixed = isinstance(width, int) and isinstance(height, int)
        fixed = f"; it takes only {width}x{height}, so images are resized" if is_fixed else ""
        report(f"Extractor: runs as exported, because {reason}{fixed}")
        return _as_exported(source, trial)


def _adapter(source: Source, wiring: Wiring, tensors: list[str] | None = None) -> ExportedExtractor:
    return ExportedExtractor(partial(source.original.run, tensors=tensors), source.original.inputs, wiring, 0)


def _try(source: Source, wiring: Wiring, images: list[Array]) -> _Trial:
    found, fault = [], None
    for image in images:
        size = image.shape[1], image.shape[0]
        try:
            outputs = source.original.run(_adapter(source, wiring).model_inputs(image))
        except CannotLoad:
            raise
        except BadInput as refusal:
            reason = reason_of(refusal.__cause__ or refusal)
            fault = f"fails on a {size[0]}x{size[1]} photo ({reason}), so tracing may have baked in a size"
            continue
        if len(wiring.roles) == 1:
            wiring = replace(wiring, roles=wiring.roles | extractor_roles.output_roles(source, outputs, size))
        same_outputs = ExportedExtractor(lambda _, kept=outputs: kept, source.original.inputs, wiring, 0)  # type: ignore[misc]
        with source.blaming_roles():
            found.append((image, same_outputs.extract(image, BEST)))
    if len(found) == 2:
        (_, large), (_, small) = found
        same_place = np.nonzero(_distances(large, small) < 0.5)
        cosines = (unit_columns(large.descriptors).T @ unit_columns(small.descriptors))[same_place]
        if len(cosines) >= 10 and np.median(cosines) < 0.9:
            fault = "has the size that it was traced at baked in, and gives wrong descriptors at any other"
    return _Trial(wiring, found, fault)


def _lifted(source: Source, found: FoundSuperPoint, trial: _Trial, image: Array, report: Report) -> StudiedExtractor:
    if not trial.found and source.flow.after(found.descriptor_map, "Attention", "Einsum", "Gemm", "MatMul"):
        raise extractor_roles.whole_pipeline(source, "multiplies its descriptors further")
    if "reliability_map" in trial.wiring.roles.values():
        raise NotLiftable("SuperPoint has no reliability map")

    def graph(dtype: str, padded: bool, settings: FoundSuperPoint) -> onnx.ModelProto:
        return superpoint.superpoint_graph(
            found.weights,
            dtype,
            padded=padded,
            nms_radius=settings.nms_radius,
            align_corners=settings.align_corners,
            border=settings.border,
        )

    def in_fp32(settings: FoundSuperPoint) -> Extractor:
        return InFp32("superpoint", superpoint.DESCRIPTOR_WIDTH, {"extractor": graph("float32", False, settings)})

    usual = replace(found, nms_radius=NMS_RADIUS, align_corners=True, border=BORDER)
    heads = {found.score_cells: "score_cells", found.descriptor_map: "descriptor_map"}
    dense = _adapter(source, replace(trial.wiring, roles=extractor_roles.input_role(source) | heads), list(heads))
    share, _ = _compare(dense.extract(image, BEST), in_fp32(usual), image)
    found = replace(found, border=max(found.border, _cleared_border(source, found, trial)))
    ours = in_fp32(found)
    if trial.found and "descriptor_map" not in trial.wiring.roles.values():
        # Compare the keypoints that it chooses too, and its descriptors unless those are what is wrong with it.
        photo, theirs = trial.found[0]
        chosen_share, extra = _compare(theirs, ours, photo, is_baked=bool(trial.fault))
        if chosen_share >= REQUIRED:
            _require_same_border(found.border, theirs, extra)
        share = min(share, chosen_share)
    if share < REQUIRED:
        raise NotLiftable(f"SuperPoint with its weights gives only {share:.0%} of its keypoints")
    if found.border < BORDER:
        raise NotLiftable(f"its border is {found.border} pixels, and ours is at least {BORDER}")

    limit = min(found.max_keypoints or BEST.max_keypoints, MAX_KEYPOINTS)
    # An export that takes its best keypoints and has no threshold keeps them however weak they are.
    usual_threshold = 0 if found.max_keypoints else SUPERPOINT_THRESHOLD
    threshold = usual_threshold if found.keypoint_threshold is None else found.keypoint_threshold
    if trial.fault:
        report(f"Extractor: {source.path} {trial.fault}. Our graph takes any size")
    if not trial.found:
        report(f"Extractor: {', '.join(source.with_unused({}))} not checked, since only the file's dense maps ran")
    report(
        f"Extractor: SuperPoint, lifted into our graph (border {found.border}, NMS radius {found.nms_radius}, "
        f"threshold {threshold:g}, {limit} keypoints{'' if limit == found.max_keypoints else ' by our default'}); "
        f"it finds {share:.1%} of the file's keypoints in a photo"
    )
    is_usual = all(getattr(found, name) == getattr(usual, name) for name in ("nms_radius", "align_corners", "border"))
    fused = partial(superpoint.fused_superpoint, found.weights) if is_usual else None
    form = Lifted(partial(graph, settings=found), fused, networks.CANVASES)
    return StudiedExtractor(form, "superpoint", superpoint.DESCRIPTOR_WIDTH, limit, threshold, ours)


def _lifted_disk(source: Source, weights: Tensors, trial: _Trial) -> tuple[StudiedExtractor, str]:
    """The second result is what to report."""
    if not trial.found or "descriptor_map" in trial.wiring.roles.values():
        raise NotLiftable("it has DISK's layers, and gives no keypoints to compare ours with")
    form = Lifted(
        lambda dtype, padded: disk.disk_graph(weights, dtype, padded=padded), None, networks.WHOLE_IMAGE_CANVASES
    )
    ours = InFp32(WHOLE_IMAGE, disk.DESCRIPTOR_WIDTH, {"extractor": form.graph("float32", False)})
    photo, theirs = trial.found[0]
    share, extra = _compare(theirs, ours, photo)
    if share < REQUIRED or len(extra) > (1 - REQUIRED) * len(theirs):
        raise NotLiftable(f"DISK with its weights gives {share:.0%} of its keypoints, and {len(extra)} others")
    stated = keypoint_limit(source.flow)
    limit, threshold = min(stated or BEST.max_keypoints, MAX_KEYPOINTS), _own_threshold(source, trial)
    proof = (
        f"Extractor: DISK, lifted into our graph (threshold {threshold:g}, {limit} keypoints"
        f"{'' if limit == stated else ' by our default'}); it finds {share:.1%} of the file's keypoints in a photo"
    )
    return StudiedExtractor(form, WHOLE_IMAGE, disk.DESCRIPTOR_WIDTH, limit, threshold, ours), proof


def _own_threshold(source: Source, trial: _Trial) -> float:
    names, (image, features) = {role: name for name, role in trial.wiring.roles.items()}, trial.found[0]
    if "scores" not in names:
        return 0
    inputs = _adapter(source, trial.wiring).model_inputs(image)
    return applied_threshold(source, inputs, names.get("keypoints") or names["keypoints_yx"], features.scores)


def _compare(theirs: Features, ours: Extractor, image: Array, *, is_baked: bool = False) -> tuple[float, Features]:
    """The share of their keypoints that we find too, and the others that we find that are as strong."""
    found = ours.extract(image, replace(BEST, max_keypoints=MAX_KEYPOINTS))
    same = _distances(theirs, found) < 0.01
    shared = same.any(axis=0)
    is_extra = ~shared & (np.arange(len(found)) < np.flatnonzero(shared).max(initial=0))
    if is_baked:
        # The size that it was traced at may bound its keypoints too.
        is_extra &= (found.keypoints <= theirs.keypoints.max(axis=0, initial=0)).all(axis=1)
    else:
        same &= unit_columns(theirs.descriptors).T @ found.descriptors > 0.999
    return float(same.any(axis=1).sum() / max(len(theirs), 1)), found[is_extra]


def _cleared_border(source: Source, found: FoundSuperPoint, trial: _Trial) -> int:
    if not trial.found or found.candidates is None:
        return 0
    photo = trial.found[0][0]
    inputs = _adapter(source, trial.wiring).model_inputs(photo)
    scores = source.original.run(inputs, [found.candidates])[found.candidates]
    shape = np.array(photo.shape[:2]) // CELL * CELL
    if scores.size != shape.prod():
        return 0
    # An export clears its border with -1, or with 0 like the points that NMS took out.
    rows, columns = np.nonzero((scores >= 0 if scores.min() < 0 else scores > 0).reshape(shape))
    return int(min(rows.min(), columns.min())) if len(rows) else 0


def _require_same_border(border: int, theirs: Features, extra: Features) -> None:
    def margins(features: Features) -> Array:
        last = np.array(features.image_size) // CELL * CELL - 1
        return np.asarray(np.minimum(features.keypoints, last - features.keypoints).min(axis=1))

    nearest = margins(theirs).min()
    if nearest < border:
        raise NotLiftable(f"it keeps keypoints within {border} pixels of an edge")
    if (margins(extra) < nearest).any() or len(extra) > (1 - REQUIRED) * len(theirs):
        raise NotLiftable(f"it leaves out {len(extra)} keypoints of a photo that SuperPoint keeps")


def _distances(first: Features, second: Features) -> Array:
    return np.asarray(np.linalg.norm(first.keypoints[:, None] - second.keypoints[None], axis=2))


def _as_exported(source: Source, trial: _Trial) -> StudiedExtractor:
    image, features = trial.found[0]
    wiring = _with_side_multiple(source, trial.wiring, image)
    (spec,), width = source.original.inputs, len(features.descriptors)
    adapter = ExportedExtractor(source.original.run, [spec], wiring, width)
    ends = [np.zeros((side, side, *image.shape[2:]), np.uint8) for side in (SMALLEST_SIDE, LARGEST_SIDE)]
    shapes = [list(adapter.model_inputs(one)[spec.name].shape) for one in (ends[0], image, ends[1])]
    form = AsExported(source, wiring, Profile({spec.name: shapes}, {}), [adapter.model_inputs(image)])
    detector = EXPORTED_COLOUR_DETECTOR if adapter.takes_colour else EXPORTED_DETECTOR
    if "descriptor_map" in wiring.roles.values():
        threshold = 0 if "reliability_map" in wiring.roles.values() else SUPERPOINT_THRESHOLD
        return StudiedExtractor(form, detector, width, BEST.max_keypoints, threshold, adapter)
    # It has chosen its keypoints already.
    stated, lowest = keypoint_limit(source.flow) or 0, _own_threshold(source, trial)
    limit = min(stated, MAX_KEYPOINTS) if stated >= max(len(features), 1) else MOST_AS_EXPORTED
    return StudiedExtractor(form, detector, width, limit, lowest, adapter, lowest)


def _with_side_multiple(source: Source, wiring: Wiring, image: Array) -> Wiring:
    """A network with skip connections may need sides that its pooling divides."""
    odd = image[: TRIAL_SIZES[0][1] - 63, : TRIAL_SIZES[0][0] - 63]
    for multiple in SIDE_MULTIPLES[:-1]:
        with contextlib.suppress(BadInput):
            _adapter(source, replace(wiring, side_multiple=multiple)).extract(odd, BEST)
            return replace(wiring, side_multiple=multiple)
    return replace(wiring, side_multiple=SIDE_MULTIPLES[-1])
