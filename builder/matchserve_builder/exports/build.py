"""`matchserve build --extractor --matcher`: from a user's ONNX files to the same Triton models as a preset's."""

import dataclasses
import shlex
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from matchserve_builder.convert.programs import Target, build_program, repair_for
from matchserve_builder.convert.repairs import selections
from matchserve_builder.exports import extractor_roles, photos, pipelines
from matchserve_builder.exports.extractors import StudiedExtractor, study_extractor
from matchserve_builder.exports.matchers import USUAL_THRESHOLD, StudiedMatcher, UsersMatcher, in_fp32, run_pair
from matchserve_builder.exports.source import AsExported, Lifted, Source, assign_roles
from matchserve_builder.flow import VERSION
from matchserve_builder.graphs.ratio_test import ratio_test_graph
from matchserve_builder.matching_build import Design, MatchingBuild
from matchserve_builder.plans import networks
from matchserve_builder.reference import FEWEST_MATCHES
from matchserve_builder.request import DTYPES, Report, Request
from matchserve_builder.triton import installer, layout
from matchserve_runtime.arrays import Array
from matchserve_runtime.checks import agreement
from matchserve_runtime.checks.samples import Sample
from matchserve_runtime.errors import BadInput, remedy_command
from matchserve_runtime.exports import wiring
from matchserve_runtime.features import Features
from matchserve_runtime.files import digest
from matchserve_runtime.settings import Settings
from matchserve_runtime.store.manifest import Manifest, StoredNetwork
from matchserve_runtime.store.repository import model_names, version_folder

LICENCE = "That of your files, which also covers the plans made from them."
EXTRACTOR_ROLES = (*wiring.EXTRACTOR_INPUTS, *wiring.EXTRACTOR_OUTPUTS)
MATCHER_ROLES = (*(f"{kind}{side}" for kind in wiring.MATCHER_INPUTS for side in (0, 1)), *wiring.MATCHER_OUTPUTS)


def build_exports(repository: Path, *, replace: bool = True, **options: Any) -> Manifest:
    """Build a user's ONNX files unless the model is up to date, and return its manifest.

    Args:
        repository: The Triton model repository, which need not exist yet.
        replace: If false, a model that has the name is returned as it is, or refused if it is of other files.
        options: The fields of `ExportsRequest`, and those of `Request`.
    """
    build = ExportsBuild(repository, ExportsRequest(**options))
    if not replace and installer.is_taken(repository, build.name):
        return build.existing()
    if "extractor" in build.files and not build.whole_pipeline:
        # A file that is no extractor at all is a likelier slip than a name that is taken, so that is said first.
        extractor_roles.input_role(build.files["extractor"])
    return build.run()


@dataclasses.dataclass(frozen=True)
class ExportsRequest(Request):
    """The options that only `build_exports` has.

    Attributes:
        extractor: From an image to keypoints or dense maps. Alone, it gets the ratio test as its matcher.
        matcher: From two sets of features to matches. Alone, it gives only NAME_features. Either of the two may
            instead be a whole pipeline, from two images to their matches.
        tensors: What tensors hold, each as NAME=ROLE, where their names and shapes do not say.
        keypoint_frame: How keypoints are normalised for a matcher that takes no image size.
        pixel_range: The value of white for an extractor that takes floats.
    """

    extractor: Path | None = None
    matcher: Path | None = None
    tensors: Sequence[str] = ()
    keypoint_frame: str | None = None
    pixel_range: int | None = None


class ExportsBuild(MatchingBuild):
    request: ExportsRequest

    def __init__(self, repository: Path, request: ExportsRequest) -> None:
        paths = ("extractor", request.extractor, EXTRACTOR_ROLES), ("matcher", request.matcher, MATCHER_ROLES)
        self.files = files = {role: Source(path, role, roles) for role, path, roles in paths if path is not None}
        if not files:
            raise BadInput("there is nothing to build; give --extractor, --matcher or both")
        assign_roles(request.tensors, list(files.values()))
        super().__init__(repository, request, layout.name_from([*files.values()][-1].path))
        flags: list[tuple[str, object]] = [(role, file.path.absolute()) for role, file in files.items()]
        flags += [("tensor", one) for one in request.tensors]
        flags += [("keypoint-frame", request.keypoint_frame), ("pixel-range", request.pixel_range)]
        self.arguments = [f"--{flag}={value}" for flag, value in flags if value]
        self.sources = {role: file.sha256 for role, file in files.items()} | {"matchserve": VERSION}
        self.inputs = self.arguments, self.sources

    @cached_property
    def whole_pipeline(self) -> Source | None:
        """The one file that was given, under either option or both, if it goes from images to matches."""
        *_, last = self.files.values()
        return last if len({file.sha256 for file in self.files.values()}) == 1 and pipelines.is_pipeline(last) else None

    def existing(self) -> Manifest:
        """The stored model of this name, if it is of these files and options, whatever engine it was built for."""

        def meaning(model: Manifest | MatchingBuild) -> tuple[object, ...]:
            flags = [flag for flag in model.arguments if not flag.startswith(("--extractor=", "--matcher="))]
            return model.preset, model.sources.get("extractor"), model.sources.get("matcher"), sorted(flags)

        repository = self.installer.repository
        if self.name in model_names(repository):
            stored = Manifest.read(version_folder(repository, self.name))
            if meaning(stored) == meaning(self):
                return stored
        command = remedy_command(shlex.join(["build", *self.arguments, "--name", self.name, "--overwrite"]))
        raise BadInput(
            f"{repository} has a {self.name} from other files or options, and matching replaces no model; "
            f"name another with --model, or run `{command}`"
        )

    def design(self) -> Design:
        files, report, extractor, frame = self.files, self.report, None, self.request.keypoint_frame
        if self.whole_pipeline:
            halves = pipelines.halves_of(self.whole_pipeline, photos.views()[0], self.request.pixel_range, report)
            files, frame = {"extractor": halves.extractor, "matcher": halves.matcher}, frame or halves.keypoint_frame
        users_matcher = UsersMatcher(files["matcher"], frame) if "matcher" in files else None
        if "extractor" in files:
            extractor = study_extractor(files["extractor"], photos.views()[0], self.request.pixel_range, report)
        width = _descriptor_width(extractor, users_matcher, files)
        count = max(*agreement.COUNTS, *(fixed or 0 for fixed in (users_matcher.fixed_counts if users_matcher else [])))
        images, features = _real_features(extractor, width, count)
        matcher = users_matcher.study(features, report) if users_matcher else _ratio_test(width, report)
        reference = _reference(images, features, matcher, alone=extractor is None)

        forms = ({"extractor": extractor.form} if extractor else {}) | {"matcher": matcher.form}
        described, contents = {}, dict[str, bytes]()
        for role, form in forms.items():
            described[role], its_contents = _network(role, form, Target(self.engine, self.precision), width, report)
            contents |= its_contents
        return Design(
            LICENCE,
            extractor.detector if extractor else None,
            width,
            _defaults(extractor, matcher),
            canvases=list(extractor.form.canvases) if extractor and isinstance(extractor.form, Lifted) else [],
            networks=described,
            contents=contents,
            fused={role: form.fused for role, form in forms.items() if isinstance(form, Lifted) and form.fused},
            reference=lambda: reference,
            fixed_counts=matcher.fixed_counts,
        )


def _descriptor_width(
    extractor: StudiedExtractor | None, matcher: UsersMatcher | None, sources: dict[str, Source]
) -> int:
    made, taken = extractor.descriptor_width if extractor else None, matcher.descriptor_width if matcher else None
    if made and taken and made != taken:
        raise BadInput(
            f"{sources['extractor'].path} gives descriptors of width {made}, and {sources['matcher'].path} takes "
            f"{taken}; give the extractor that the matcher was trained with"
        )
    if not (width := made or taken):
        raise BadInput(f"{sources['matcher'].path} does not say how wide its descriptors are; give --extractor too")
    return width


def _real_features(extractor: StudiedExtractor | None, width: int, count: int) -> tuple[list[Array], list[Features]]:
    images = photos.views(keypoints=count)
    if not extractor or not extractor.takes_colour:
        images = [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in images]
    if extractor is None:
        return images, photos.stand_in_features(images, width, count)
    settings = dataclasses.replace(agreement.SETTINGS, max_keypoints=count)
    return images, [extractor.reference.extract(image, settings) for image in images]


def _ratio_test(width: int, report: Report) -> StudiedMatcher:
    report("Matcher: none was given, so mutual nearest neighbours that pass the ratio test")
    form = Lifted(lambda *_: ratio_test_graph(width))
    return StudiedMatcher(form, USUAL_THRESHOLD, in_fp32(form))


def _reference(
    images: list[Array], features: list[Features], matcher: StudiedMatcher, *, alone: bool
) -> agreement.Reference:
    pairs = [agreement.pair_of(features, count, matcher.fixed_counts) for count in agreement.COUNTS]
    matched = [run_pair(matcher.reference, pair) for pair in pairs]
    matches, confidences = ([result[name][0] for result in matched] for name in ("matches0", "matching_scores0"))
    fewest = min(np.count_nonzero(partners >= 0) for partners in matches)
    if fewest < min(FEWEST_MATCHES, matcher.capacity // 10):
        hint = "a matcher alone is tried on made-up features, so give its --extractor too"
        raise BadInput(
            f"these models find only {fewest} matches between two views of one scene; check the roles above, which "
            f"--tensor changes, and --keypoint-frame, and that masks are true for real keypoints; "
            + (hint if alone else "check --pixel-range")
        )
    return agreement.Reference(images, features, matches, confidences)


def _defaults(extractor: StudiedExtractor | None, matcher: StudiedMatcher) -> Settings:
    limit, threshold, lowest = agreement.SETTINGS.max_keypoints, 0.0, 0.0
    if extractor:
        limit, threshold = min(extractor.max_keypoints, matcher.capacity), extractor.keypoint_threshold
        lowest = extractor.lowest_threshold
    if extractor and not matcher.takes_fewer:
        limit, threshold = matcher.capacity, lowest
    return Settings(
        limit,
        threshold,
        matcher.match_threshold,
        lowest_keypoint_threshold=lowest,
        lowest_match_threshold=matcher.lowest_threshold,
    )


def _network(
    role: str, form: Lifted | AsExported, target: Target, width: int, report: Report
) -> tuple[StoredNetwork, dict[str, bytes]]:
    if isinstance(form, Lifted):
        graph = form.graph(DTYPES[target.precision], target.engine.builds_plans)
        content = graph.SerializeToString()
        return networks.describe(role, graph, content), {role: content}

    original = form.source.original
    # A list of pairs is a selection, to which TensorRT for RTX can give only a fixed length.
    padding = [partial(selections.repair, pad_outputs=True)] if "pairs" in form.wiring.roles.values() else []
    repaired, notes = repair_for(original, target, padding)
    samples = [Sample(inputs, original.run(inputs)) for inputs in form.samples]
    built = build_program(original, repaired, form.profile, samples, target, role)
    report(f"Changed in the {role}:" + ("".join(f"\n  {note}" for note in notes + built.notes) or " nothing"))
    content, program = wiring.to_json(built.program, form.wiring), built.program
    network = StoredNetwork(f"{role}.json", digest(content), [], [], {}, program.files)
    if role == "matcher":
        # Triton sees the tensors that every matcher has.
        usual = networks.describe(role, ratio_test_graph(width), b"")
        network = dataclasses.replace(network, inputs=usual.inputs, outputs=usual.outputs, ranges=usual.ranges)
    return network, built.files | {network.file: content}
