"""`matchserve build --extractor --matcher`: from a user's ONNX files to the same Triton models as a preset's."""

import dataclasses
import importlib.metadata
import shlex
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from matchserve_builder.assemble import DTYPES, Report, assemble, choose_precision
from matchserve_builder.convert.programs import Target, build_program, repair_for
from matchserve_builder.exports import extractor_roles, photos
from matchserve_builder.exports.extractors import StudiedExtractor, study_extractor
from matchserve_builder.exports.matchers import USUAL_THRESHOLD, StudiedMatcher, UsersMatcher, in_fp32, run_pair
from matchserve_builder.exports.source import AsExported, Lifted, Source, assign_roles
from matchserve_builder.graphs.ratio_test import ratio_test_graph
from matchserve_builder.plans import fusing, networks
from matchserve_builder.reference import FEWEST_MATCHES
from matchserve_builder.triton import installer, layout, stock_backend
from matchserve_builder.triton.configs import configs_digest
from matchserve_runtime.arrays import Array
from matchserve_runtime.checks import agreement
from matchserve_runtime.checks.samples import Sample
from matchserve_runtime.errors import BadInput
from matchserve_runtime.exports import wiring
from matchserve_runtime.features import Features
from matchserve_runtime.files import digest
from matchserve_runtime.settings import Settings
from matchserve_runtime.store.manifest import PYTHON_BACKEND, Manifest, StoredNetwork
from matchserve_runtime.store.repository import model_names, require_folder, version_folder

LICENCE = "That of your files, which also covers the plans made from them."
EXTRACTOR_ROLES = (*wiring.EXTRACTOR_INPUTS, *wiring.EXTRACTOR_OUTPUTS)
MATCHER_ROLES = (*(f"{kind}{side}" for kind in wiring.MATCHER_INPUTS for side in (0, 1)), *wiring.MATCHER_OUTPUTS)


def build_own(
    repository: Path,
    *,
    extractor: Path | None = None,
    matcher: Path | None = None,
    name: str | None = None,
    engine: str = "auto",
    precision: str | None = None,
    backend: str = PYTHON_BACKEND,
    tensors: Sequence[str] = (),
    keypoint_frame: str | None = None,
    pixel_range: int | None = None,
    no_kernels: bool = False,
    force: bool = False,
    overwrite: bool = False,
    replace: bool = True,
    report: Report = lambda _: None,
) -> Manifest:
    """A matcher alone gives NAME_features. An extractor alone gets the ratio test as its matcher.

    Without `replace`, a model that has the name is returned as it is, or refused if it is of other files.
    """
    given = ("extractor", extractor, EXTRACTOR_ROLES), ("matcher", matcher, MATCHER_ROLES)
    sources = {role: Source(path, role, roles) for role, path, roles in given if path is not None}
    if not sources:
        raise BadInput("there is nothing to build; give --extractor, --matcher or both")
    assign_roles(tensors, list(sources.values()))
    name = layout.name_from([*sources.values()][-1].path) if name is None else name
    require_folder(repository)
    layout.require_usable_name(repository, name)
    chosen = stock_backend.engine_for(backend, engine)
    report(f"Engine: {chosen.name}, {chosen.reason}")
    target = Target(chosen, choose_precision(chosen, precision))

    arguments = [f"--{role}={source.path.absolute()}" for role, source in sources.items()]
    chosen_flags = [
        *(("tensor", flag) for flag in tensors),
        ("keypoint-frame", keypoint_frame),
        ("pixel-range", pixel_range),
    ]
    arguments += [f"--{flag}={value}" for flag, value in chosen_flags if value]
    digests = {role: source.sha256 for role, source in sources.items()}
    draft = _draft(name, target, backend, arguments, digests | {"matchserve": importlib.metadata.version("matchserve")})
    draft = dataclasses.replace(draft, no_kernels=no_kernels)
    if not replace and installer.is_taken(repository, name):
        return _existing(draft, repository)
    installed = None if force or overwrite else layout.installed_manifest(repository, name)
    if installed and _made_from(installed) == _made_from(draft) and installed.configs == configs_digest(installed):
        report(f"{name} in {repository} is up to date")
        return installed
    if extractor:
        # A file that is no extractor at all is the likelier slip, so that is said first.
        extractor_roles.input_role(sources["extractor"])
    installer.claim_for(draft, repository, overwrite).require_allowed()

    users_matcher = UsersMatcher(sources["matcher"], keypoint_frame) if matcher else None
    studied = (
        study_extractor(sources["extractor"], photos.views()[0], pixel_range, draft, report) if extractor else None
    )
    width = _descriptor_width(studied, users_matcher, sources)
    count = max(*agreement.COUNTS, *(fixed or 0 for fixed in (users_matcher.fixed_counts if users_matcher else [])))
    images, features = _real_features(studied, width, count)
    matching = users_matcher.study(features, report) if users_matcher else _ratio_test(width, report)
    reference = _reference(images, features, matching, alone=studied is None)

    described, files, fused = {}, dict[str, bytes](), {}
    for role, form in {"extractor": studied and studied.form, "matcher": matching.form}.items():
        if form:
            described[role], own_files = _network(role, form, target, width, report)
            files |= own_files
        if isinstance(form, Lifted) and form.fused:
            fused[role] = form.fused
    manifest = dataclasses.replace(
        draft,
        detector=studied.detector if studied else None,
        descriptor_width=width,
        defaults=_defaults(studied, matching),
        canvases=networks.CANVASES if chosen.builds_plans and studied and isinstance(studied.form, Lifted) else [],
        networks=described,
        fixed_counts=matching.fixed_counts,
    )
    manifest, fused_files = fusing.with_kernels(manifest, fused, report)
    files |= fused_files
    return assemble(
        manifest, files, lambda: reference, repository, chosen, force=True, overwrite=overwrite, report=report
    )


def _draft(name: str, target: Target, backend: str, arguments: list[str], sources: dict[str, str]) -> Manifest:
    """All that is known before the files have been run."""
    return Manifest(
        name=name,
        preset="",
        licence=LICENCE,
        detector=None,
        descriptor_width=0,
        defaults=agreement.SETTINGS,
        buckets=networks.BUCKETS,
        canvases=[],
        engine=target.engine.name,
        engine_version=target.engine.version,
        precision=target.precision,
        gpu=target.engine.gpu,
        networks={},
        sources=sources,
        check=None,
        fingerprint="",
        arguments=arguments,
        backend=backend,
    )


def _made_from(manifest: Manifest) -> tuple[object, ...]:
    return manifest.sources, manifest.rebuild_command, manifest.engine_version, manifest.gpu


def _existing(draft: Manifest, repository: Path) -> Manifest:
    def meaning(manifest: Manifest) -> tuple[object, ...]:
        flags = [flag for flag in manifest.arguments if not flag.startswith(("--extractor=", "--matcher="))]
        return manifest.preset, manifest.sources.get("extractor"), manifest.sources.get("matcher"), sorted(flags)

    if draft.name in model_names(repository):
        stored = Manifest.read(version_folder(repository, draft.name))
        if meaning(stored) == meaning(draft):
            return stored
    command = shlex.join(["matchserve", *draft.command, "--overwrite"])
    raise BadInput(
        f"{repository} has a {draft.name} from other files or options, and matching replaces no model; "
        f"name another with --model, or run `{command}`"
    )


def _descriptor_width(
    extractor: StudiedExtractor | None, matcher: UsersMatcher | None, sources: dict[str, Source]
) -> int:
    given, taken = extractor.descriptor_width if extractor else None, matcher.descriptor_width if matcher else None
    if given and taken and given != taken:
        raise BadInput(
            f"{sources['extractor'].path} gives descriptors of width {given}, and {sources['matcher'].path} takes "
            f"{taken}; give the extractor that the matcher was trained with"
        )
    if not (width := given or taken):
        raise BadInput(f"{sources['matcher'].path} does not say how wide its descriptors are; give --extractor too")
    return width


def _real_features(extractor: StudiedExtractor | None, width: int, count: int) -> tuple[list[Array], list[Features]]:
    images = photos.views(keypoints=count)
    if not extractor or extractor.detector != wiring.EXPORTED_COLOUR_DETECTOR:
        images = [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in images]
    if extractor is None:
        return images, photos.stand_in_features(images, width, count)
    settings = dataclasses.replace(agreement.SETTINGS, max_keypoints=count)
    return images, extractor.reference.extract([(image, settings) for image in images])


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
        other = (
            "a matcher alone is tried on made-up features, so give its --extractor too"
            if alone
            else "check --pixel-range"
        )
        raise BadInput(
            f"these models find only {fewest} matches between two views of one scene; check the roles above, which "
            f"--tensor changes, and --keypoint-frame, and that masks are true for real keypoints; {other}"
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
    repaired, notes = repair_for(original, target)
    samples = [Sample(inputs, original.run(inputs)) for inputs in form.samples]
    built = build_program(original, repaired, form.profile, samples, target, role)
    report(f"Changed in the {role}:" + ("".join(f"\n  {note}" for note in notes + built.notes) or " nothing"))
    content, program = wiring.to_json(built.program, form.wiring), built.program
    # Triton sees the tensors that every matcher has.
    outside = networks.describe(role, ratio_test_graph(width), b"") if role == "matcher" else None
    inputs, outputs, ranges = (outside.inputs, outside.outputs, outside.ranges) if outside else ([], [], {})
    network = StoredNetwork(f"{role}.json", digest(content), inputs, outputs, ranges, program.files)
    return network, built.files | {network.file: content}
