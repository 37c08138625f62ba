"""`matchserve build`: from a preset to a checked model in a Triton repository."""

from functools import partial
from pathlib import Path
from typing import Any

from matchserve_builder.families import PRESETS, find_preset
from matchserve_builder.families.preset import Weights
from matchserve_builder.matching_build import Design, MatchingBuild
from matchserve_builder.plans.networks import describe
from matchserve_builder.reference import InFp32, compute_reference
from matchserve_builder.request import DTYPES, Report, Request
from matchserve_builder.weights.files import tensors_digest
from matchserve_runtime.checks.agreement import Reference
from matchserve_runtime.errors import BadInput
from matchserve_runtime.store.manifest import Manifest


def build(preset: str, repository: Path, *, weights: Path | None = None, **options: Any) -> Manifest:
    """Build a preset unless it is up to date, and return its manifest.

    Args:
        preset: A name in `families.PRESETS`.
        repository: The Triton model repository, which need not exist yet.
        weights: A folder with the authors' files or a hub snapshot. By default they are downloaded.
        options: The fields of `Request`.
    """
    return PresetBuild(preset, repository, weights, Request(**options)).run()


class PresetBuild(MatchingBuild):
    def __init__(self, preset: str, repository: Path, weights: Path | None, request: Request) -> None:
        self._preset = find_preset(preset)
        super().__init__(repository, request, preset)
        self._tensors = _load_weights(preset, weights)
        self.preset, self.weights = preset, None if weights is None else str(weights.absolute())
        self.sources = {role: tensors_digest(tensors) for role, tensors in self._tensors.items()}
        self.inputs = preset, self.sources
        _identify_weights(preset, self.sources, self.report)
        self.report(f"Licence: {self._preset.licence}")

    def design(self) -> Design:
        preset, tensors = self._preset, self._tensors
        if self.precision == "fp16" and preset.needs_fp32:
            self.report(f"Precision: fp32, because {preset.needs_fp32}")
            self.precision = "fp32"
        graphs = preset.graphs(tensors, DTYPES[self.precision], self.engine.builds_plans)
        contents = {role: graph.SerializeToString() for role, graph in graphs.items()}
        return Design(
            preset.licence,
            preset.detector,
            preset.descriptor_width,
            preset.defaults,
            canvases=preset.canvases if "extractor" in graphs else [],
            networks={role: describe(role, graph, contents[role]) for role, graph in graphs.items()},
            contents=contents,
            fused={role: partial(fused, tensors[role]) for role, fused in preset.fused.items()},
            reference=self._reference,
        )

    def _reference(self) -> Reference:
        graphs = self._preset.graphs(self._tensors, DTYPES["fp32"], False)
        return compute_reference(InFp32(self._preset.detector, self._preset.descriptor_width, graphs))


def _load_weights(preset: str, folder: Path | None) -> Weights:
    load = PRESETS[preset].load_weights
    if load is None and folder is not None:
        learned = ", ".join(name for name, other in PRESETS.items() if other.load_weights)
        raise BadInput(f"{preset} has no weights; leave out --weights, or build one of {learned}")
    return load(folder) if load else {}


def _identify_weights(preset: str, sources: dict[str, str], report: Report) -> None:
    """A hub snapshot does not say which variant it is, and the wrong one would load without complaint."""
    if not sources:
        return
    known = next((name for name, other in PRESETS.items() if other.published == sources), None)
    if known not in (None, preset):
        raise BadInput(f"these are the weights of {known}, not {preset}; build {known}, or give other --weights")
    if known:
        report("Weights: as published")
    elif PRESETS[preset].published:
        report("Weights: not the published ones, so results will differ from theirs")
    else:
        report("Weights: not compared with the published ones")
