"""Decides how a user's matcher will run: lifted into our SuperGlue or LightGlue, or as exported at true counts."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from matchserve_builder.convert.profiles import Profile
from matchserve_builder.exports import interleaved, matcher_roles
from matchserve_builder.exports.lift_lightglue import find_lightglue, lifted_lightglue
from matchserve_builder.exports.lift_superglue import FoundSuperGlue, find_superglue
from matchserve_builder.exports.source import MOST_AS_EXPORTED, AsExported, Lifted, NotLiftable, Source
from matchserve_builder.exports.thresholds import applied_threshold
from matchserve_builder.families.lightglue.graph import Architecture
from matchserve_builder.families.superglue.graph import fused_superglue, superglue_graph
from matchserve_builder.request import Report
from matchserve_runtime.arrays import Tensors
from matchserve_runtime.engines.onnx_runtime import Session
from matchserve_runtime.errors import BadInput
from matchserve_runtime.exports.matcher import ExportedMatcher, fixed_counts
from matchserve_runtime.exports.wiring import PER_AXIS, Wiring
from matchserve_runtime.features import Features
from matchserve_runtime.padding import Pair, pad, unpad
from matchserve_runtime.settings import MAX_KEYPOINTS

# The counts differ, so that the two sides' outputs can be stated apart.
TRIAL_COUNTS = (500, 450)
USUAL_THRESHOLD = 0.2
REQUIRED = 0.995
SCORE_TOLERANCE = 0.01
# Rounding can give a partner to either of two keypoints that tie for it.
ONE_TIE = 2
# Some matchers take whole images, only to read their shapes.
LARGEST_IMAGE_SIDE = 4096


@dataclass(frozen=True)
class StudiedMatcher:
    form: Lifted | AsExported
    match_threshold: float
    # This runs it in fp32 on the CPU.
    reference: ExportedMatcher | Session
    # The most keypoints that it takes, and whether it takes fewer.
    capacity: int = MAX_KEYPOINTS
    takes_fewer: bool = True
    # The counts to check at, if it was exported at a fixed size.
    fixed_counts: list[int] = field(default_factory=list)
    # The threshold that it applies itself, if it runs as exported.
    lowest_threshold: float = 0


def run_pair(runner: ExportedMatcher | Session, pair: Pair) -> Tensors:
    return unpad(runner.run(pad(pair, max(pair.longest, 2))), (len(pair.first), len(pair.second)))


def in_fp32(form: Lifted) -> Session:
    return Session(form.graph("float32", False).SerializeToString(), flush_denormals=True)


class UsersMatcher:
    """A user's matcher. Opening it reads what the file alone can tell, and `study` runs it."""

    def __init__(self, source: Source, keypoint_frame: str | None) -> None:
        self._is_interleaved = interleaved.is_interleaved(source)
        source = interleaved.with_sides_apart(source) if self._is_interleaved else source
        self._source, self._inputs = source, source.original.inputs
        self._lightglue: Tensors | None = None
        with contextlib.suppress(NotLiftable):
            self._lightglue = find_lightglue(source.flow)
        self._superglue: FoundSuperGlue | NotLiftable
        try:
            self._superglue = find_superglue(source.flow)
        except NotLiftable as reason:
            self._superglue = reason
        self._roles = matcher_roles.input_roles(source, columns_if_square=isinstance(self._superglue, FoundSuperGlue))
        self._names = {role: name for name, role in self._roles.items()}
        self._frame = self._find_frame(keypoint_frame)
        self.fixed_counts = fixed_counts(self._inputs, Wiring(self._roles))
        if max(count or 0 for count in self.fixed_counts) > MAX_KEYPOINTS:
            raise BadInput(f"{source.path} takes more than {MAX_KEYPOINTS} keypoints; export it with dynamic axes")

    @property
    def descriptor_width(self) -> int | None:
        spec = next(spec for spec in self._inputs if self._roles[spec.name].startswith("descriptor"))
        width = spec.shape[-1 if "rows" in self._roles[spec.name] else -2]
        return width if isinstance(width, int) else None

    def study(self, features: Sequence[Features], report: Report) -> StudiedMatcher:
        wanted = [min(TRIAL_COUNTS[0], *map(len, features))] * 2 if self._is_interleaved else TRIAL_COUNTS
        counts = [fixed or usual for fixed, usual in zip(self.fixed_counts, wanted, strict=True)]
        pair = Pair(features[0][: counts[0]], features[1][: counts[1]], 0)
        with self._source.blaming_roles():
            self._correct_size_order(pair)
            inputs = self._model_inputs(pair)
        counts = [fixed or len(side) for fixed, side in zip(self.fixed_counts, (pair.first, pair.second), strict=True)]
        returned = self._source.original.run(inputs)
        outputs = matcher_roles.output_roles(self._source, returned, counts)
        wiring = Wiring(self._roles | self._source.with_unused(outputs), self._frame, equal_counts=self._is_interleaved)
        theirs = ExportedMatcher(self._source.original.run, self._inputs, wiring)
        answered = ExportedMatcher(lambda _: returned, self._inputs, wiring)
        with self._source.blaming_roles():
            matched = run_pair(answered, pair)
        report(f"Matcher: {wiring.summary}")
        # A model that picks its matches has applied a threshold of its own.
        threshold = USUAL_THRESHOLD if "log_assignment" in outputs.values() else 0
        try:
            if self._lightglue:
                trial = replace(pair, match_threshold=self._applied_threshold(inputs, outputs, matched) or threshold)
                return self._lifted_lightglue(self._lightglue, answered, trial, report)
            if isinstance(self._superglue, NotLiftable):
                raise self._superglue
            return self._lifted(self._superglue, theirs, replace(pair, match_threshold=threshold), report)
        except NotLiftable as reason:
            is_fixed = any(self.fixed_counts)
            if not is_fixed:
                equal = ", which must be equal" * self._is_interleaved
                how = f"at each request's true counts{equal}, up to {MOST_AS_EXPORTED}"
            elif theirs.is_masked:
                how = f"padded to {counts[0]} and {counts[1]} keypoints behind its masks"
            else:
                how = f"and takes exactly {counts[0]} and {counts[1]} keypoints, since it has no masks"
            report(f"Matcher: runs as exported, {how}. It is not lifted, because {reason}")
        wiring = wiring if is_fixed else replace(wiring, most_keypoints=MOST_AS_EXPORTED)
        form = AsExported(self._source, wiring, self._profile(features, inputs), [inputs])
        if lowest := self._applied_threshold(inputs, outputs, matched):
            report(f"Matcher: its own threshold is {lowest:g}, which a request can raise")
        studied = StudiedMatcher(form, lowest or threshold, theirs, lowest_threshold=lowest)
        if not is_fixed:
            return replace(studied, capacity=MOST_AS_EXPORTED)
        # With masks, the check must leave room for padding.
        checked = [count * 3 // 4 if theirs.is_masked else count for count in counts]
        return replace(studied, capacity=min(counts), takes_fewer=theirs.is_masked, fixed_counts=checked)

    def _applied_threshold(self, inputs: Tensors, outputs: dict[str, str], matched: Tensors) -> float:
        names = {role: name for name, role in outputs.items()}
        if "log_assignment" in names:
            return 0
        kept = matched["matches0"][0] >= 0
        if names.keys() & {"matching_scores0", "pair_scores"}:
            kept = matched["matching_scores0"][0][kept]
        return applied_threshold(self._source, inputs, names.get("matches0") or names["pairs"], kept)

    def _model_inputs(self, pair: Pair) -> Tensors:
        adapter = ExportedMatcher(self._source.original.run, self._inputs, Wiring(self._roles, self._frame))
        return adapter.model_inputs({name: array[0] for name, array in pad(pair, pair.longest).items()})

    def _profile(self, features: Sequence[Features], usual: Tensors) -> Profile:
        ends = []
        for count, side in (1, 1), (MOST_AS_EXPORTED, LARGEST_IMAGE_SIDE):
            sides = [
                replace(one[np.arange(fixed or count) % len(one)], image_size=(side, side))
                for one, fixed in zip(features, self.fixed_counts, strict=True)
            ]
            ends.append(self._model_inputs(Pair(sides[0], sides[1], 0)))
        return Profile({name: [list(one[name].shape) for one in (ends[0], usual, ends[1])] for name in usual}, {})

    def _find_frame(self, stated: str | None) -> str:
        takes_size = any(role.startswith(("width", "height", "image")) for role in self._names)
        if takes_size and stated not in (None, "pixels"):
            raise BadInput(f"{self._source.path} takes the image's size, so it normalises; leave out --keypoint-frame")
        if stated or takes_size or "keypoints0" not in self._names:
            return stated or "pixels"
        if isinstance(self._superglue, FoundSuperGlue):
            return "pixels" if self._centring(0) else "superglue"
        if self._lightglue:
            return "lightglue"
        raise BadInput(
            f"{self._source.path} takes keypoints and no image size, so it may want them normalised; add "
            "`--keypoint-frame pixels`, `superglue` (centred, over 0.7 of the long side) or `lightglue` (over half), "
            f"or `{PER_AXIS}` (each axis from -1 to 1)"
        )

    def _centring(self, side: int) -> onnx.NodeProto | None:
        """Where SuperGlue takes the image's centre off the keypoints, if the export includes that."""
        node = self._source.flow.after(self._names.get(f"keypoints{side}", ""), "Sub", "Conv")
        return node if node and node.op_type == "Sub" else None

    def _sizes_used(self, pair: Pair) -> list[tuple[int, ...]]:
        """The width and height that a SuperGlue really normalises each side by, which may not be those it was given."""
        centres = [node.input[1] for node in map(self._centring, (0, 1)) if node]
        found = self._source.original.run(self._model_inputs(pair), centres) if len(centres) == 2 else {}
        sizes = [tuple(np.rint(found[centre].ravel() * 2).astype(int).tolist()) for centre in centres if found]
        is_found = bool(sizes) and all(len(size) == 2 for size in sizes)
        return sizes if is_found else [pair.first.image_size, pair.second.image_size]

    def _correct_size_order(self, pair: Pair) -> None:
        """A name only suggests whether a size starts with the width. SuperGlue's own graph settles it."""
        swapped = {"width_height": "height_width", "height_width": "width_height"}
        if isinstance(self._superglue, FoundSuperGlue) and self._sizes_used(pair)[0] == pair.first.image_size[::-1]:
            for name, role in self._roles.items():
                if role[:-1] in swapped and name not in self._source.user_roles:
                    self._roles[name] = swapped[role[:-1]] + role[-1]

    def _lifted(self, found: FoundSuperGlue, theirs: ExportedMatcher, pair: Pair, report: Report) -> StudiedMatcher:
        inner = self._source.original.run(self._model_inputs(pair), [found.couplings])
        weights = found.weights | {"bin_score": inner[found.couplings].ravel()[-1]}
        form = Lifted(
            lambda dtype, _: superglue_graph(weights, dtype, found.iterations),
            lambda: fused_superglue(weights, found.iterations),
        )
        ours, threshold = in_fp32(form), found.match_threshold or pair.match_threshold

        # An export may have its image size baked in. The proof then uses that size.
        sizes = self._sizes_used(pair)
        baked = sizes != [pair.first.image_size, pair.second.image_size]
        sides = [
            replace(side, image_size=(w, h)) for side, (w, h) in zip((pair.first, pair.second), sizes, strict=True)
        ]
        pair = Pair(sides[0], sides[1], threshold)
        agreed = _proof("SuperGlue", theirs, ours, pair)
        if baked:
            report(f"Matcher: {self._source.path} has an image size baked in. Our graph takes each image's own")
        report(
            f"Matcher: SuperGlue, lifted into our masked graph ({found.layers} layers, {found.iterations} Sinkhorn "
            f"iterations, threshold {threshold:g}); {agreed}"
        )
        return StudiedMatcher(form, threshold, ours)

    def _lifted_lightglue(
        self, weights: Tensors, theirs: ExportedMatcher, pair: Pair, report: Report
    ) -> StudiedMatcher:
        form = lifted_lightglue(weights, self._frame)
        agreed = _proof("LightGlue", theirs, ours := in_fp32(form), pair)
        report(
            f"Matcher: LightGlue, lifted into our masked graph ({Architecture.of(weights).layers} layers, keypoint "
            f"frame {self._frame}, threshold {pair.match_threshold:g}); {agreed}"
        )
        return StudiedMatcher(form, pair.match_threshold, ours)


def _proof(family: str, theirs: ExportedMatcher, ours: Session, pair: Pair) -> str:
    """How well our graph agrees with the file, if that is well enough to take its place."""
    expected, actual = run_pair(theirs, pair), run_pair(ours, pair)
    close = abs(expected["matching_scores0"] - actual["matching_scores0"]) <= SCORE_TOLERANCE
    matched = (expected["matches0"] >= 0) | (actual["matches0"] >= 0)
    has_scores = len(np.unique(expected["matching_scores0"])) > 2
    agreed = np.count_nonzero(matched & (expected["matches0"] == actual["matches0"]) & (close | (not has_scores)))
    if agreed <= ONE_TIE or matched.sum() - agreed > max(ONE_TIE, (1 - REQUIRED) * matched.sum()):
        raise NotLiftable(f"{family} with its weights gives only {agreed} of its {matched.sum()} matches")
    return f"the two agree on {agreed} of {matched.sum()} matches"
