"""What presets and users' exports share: from an extractor's and a matcher's graphs to checked plans."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os.path import realpath
from pathlib import Path

from matchserve_builder.flow import Build
from matchserve_builder.graphs.fused import Fused
from matchserve_builder.plans import fusing
from matchserve_builder.plans.compiler import build_plan
from matchserve_builder.plans.networks import BUCKETS
from matchserve_builder.triton import layout, stock_backend
from matchserve_builder.triton.configs import configs_digest
from matchserve_runtime.checks import agreement
from matchserve_runtime.files import digest
from matchserve_runtime.model import ROLES, model_from
from matchserve_runtime.pipeline import Pipeline
from matchserve_runtime.settings import Settings
from matchserve_runtime.store.manifest import ONNX_RUNTIME, Manifest, StoredNetwork
from matchserve_runtime.store.stored import Description


@dataclass(frozen=True)
class Design:
    """A matching model before any plan is built. The fields that a manifest has too mean the same here."""

    licence: str
    detector: str | None
    descriptor_width: int
    defaults: Settings
    canvases: list[list[int]]
    networks: dict[str, StoredNetwork]
    # ONNX graphs by role, and the finished files of users' programs by name.
    contents: dict[str, bytes]
    fused: Mapping[str, Callable[[], Fused]]
    reference: Callable[[], agreement.Reference]
    fixed_counts: Sequence[int] = ()


class MatchingBuild(Build[Manifest]):
    # What the model is made from, as its manifest will say.
    sources: dict[str, str]
    preset: str = ""
    weights: str | None = None
    arguments: Sequence[str] = ()

    @abstractmethod
    def design(self) -> Design:
        """Make the graphs. This is called at most once."""

    @cached_property
    def precision(self) -> str:
        return self.request.precision or ("fp16" if self.engine.builds_plans else "fp32")

    def has_same_source(self, stored: Description, folder: Path) -> bool:
        """A file is the same source if it has only moved, or only been trained or exported again."""
        if not isinstance(stored, Manifest) or stored.preset != self.preset:
            return False
        return all(
            stored.sources[role] == self.sources.get(role) or _source_path(stored, role) == _source_path(self, role)
            for role in stored.sources.keys() & ROLES
        )

    def fingerprint(self) -> str:
        return self._described[0].fingerprint

    def make(self) -> tuple[Manifest, layout.Files]:
        manifest, design = self._described
        reference, files, networks = design.reference(), dict(design.contents), dict(manifest.networks)
        for role, network in manifest.networks.items():
            if network.parts:
                continue
            content = files.pop(role)
            if self.engine.builds_plans:
                self.report(f"Building the {role}'s plan")
                network = replace(network, file=stock_backend.plan_file(manifest, role))
                content = build_plan(self.engine.name, content, network, self.precision)
            files[network.file], networks[role] = content, replace(network, sha256=digest(content))
        manifest = replace(manifest, networks=networks)
        if self.engine.runs_here:
            manifest = replace(manifest, check=self._check(manifest, files, reference))
        return manifest, layout.matching_files(manifest, files | {agreement.FILE_NAME: reference.to_bytes()})

    @cached_property
    def _described(self) -> tuple[Manifest, Design]:
        """The manifest of the graphs. Plans differ from one build to the next, so the fingerprint is taken here."""
        design = self.design()
        manifest = Manifest(
            name=self.name,
            preset=self.preset,
            licence=design.licence,
            detector=design.detector,
            descriptor_width=design.descriptor_width,
            defaults=design.defaults,
            buckets=BUCKETS,
            canvases=design.canvases if self.engine.builds_plans else [],
            engine=self.engine.name,
            engine_version=self.engine.version,
            precision=self.precision,
            gpu=self.engine.gpu,
            networks=design.networks,
            sources=self.sources,
            check=None,
            fingerprint="",
            fixed_counts=list(design.fixed_counts),
            arguments=list(self.arguments),
            backend=self.request.backend,
            no_kernels=self.request.no_kernels,
            tf32_override=self.engine.tf32_override,
        )
        manifest, fused_contents = fusing.with_kernels(manifest, design.fused, self.report)
        manifest = replace(manifest, backend=stock_backend.backend_for_matcher(manifest, self.report))
        # The same weights give the same results, whatever their folder and version, and however Triton is tuned.
        manifest = replace(manifest, fingerprint=digest(manifest.to_json().encode()), weights=self.weights)
        manifest = replace(manifest, name=self.installer.stored_name)
        manifest = replace(manifest, configs=configs_digest(manifest))
        return manifest, replace(design, contents=design.contents | fused_contents)

    def _check(self, manifest: Manifest, files: dict[str, bytes], reference: agreement.Reference) -> dict[str, float]:
        compiling = f", after compiling for the {manifest.gpu}" if manifest.gpu else ""
        self.report(f"Checking against ONNX Runtime fp32{compiling}")
        model = model_from(manifest, lambda file, _: files[file], lazy=self.request.lazy_shapes)
        cases = agreement.cases_of(model)
        telling = [case for case in cases if not _is_reference(manifest, case)]
        checked = agreement.check_networks(Pipeline(model), reference, telling)
        said = [f"{case} {checked[case]:.1%}" if case in checked else f"{case} not checked" for case in cases]
        self.report("Agreement: " + "; ".join(said))
        return checked


def _source_path(model: Manifest | MatchingBuild, role: str) -> str | None:
    flags = dict(argument.partition("=")[::2] for argument in model.arguments)
    path = flags.get(f"--{role}", model.weights)
    return path and realpath(path)


def _is_reference(manifest: Manifest, case: str) -> bool:
    """Whether a case compares one of our graphs with itself. On a CPU only a matcher is ever padded."""
    role = case.partition(",")[0]
    same_graph = (manifest.engine, manifest.precision) == (ONNX_RUNTIME, "fp32") and not manifest.networks[role].parts
    return same_graph and case != "matcher, padded"
