"""`matchserve build`: from a preset to a checked model in a Triton repository."""

from functools import partial
from pathlib import Path

from matchserve_builder.assemble import DTYPES, Report, assemble, choose_precision
from matchserve_builder.families import PRESETS, find_preset
from matchserve_builder.families.preset import Preset, Weights
from matchserve_builder.plans import fusing, networks
from matchserve_builder.plans.engine_choice import Engine
from matchserve_builder.reference import compute_reference
from matchserve_builder.triton import layout, stock_backend
from matchserve_builder.weights.files import tensors_digest
from matchserve_runtime.errors import BadInput
from matchserve_runtime.store.manifest import PYTHON_BACKEND, Manifest
from matchserve_runtime.store.repository import require_folder


def build(
    preset: str,
    repository: Path,
    *,
    name: str | None = None,
    weights: Path | None = None,
    engine: str = "auto",
    precision: str | None = None,
    backend: str = PYTHON_BACKEND,
    no_kernels: bool = False,
    force: bool = False,
    overwrite: bool = False,
    report: Report = lambda _: None,
) -> Manifest:
    recipe, name = find_preset(preset), preset if name is None else name
    require_folder(repository)
    layout.require_usable_name(repository, name)
    chosen = stock_backend.engine_for(backend, engine)
    tensors = _load_weights(preset, weights)
    sources = {role: tensors_digest(own) for role, own in tensors.items()}
    _identify_weights(preset, sources, report)
    report(f"Licence: {recipe.licence}")
    report(f"Engine: {chosen.name}, {chosen.reason}")
    precision = _choose_precision(recipe, chosen, precision, report)

    graphs = recipe.graphs(tensors, DTYPES[precision], chosen.builds_plans)
    contents = {role: graph.SerializeToString() for role, graph in graphs.items()}
    manifest = Manifest(
        name=name,
        preset=preset,
        licence=recipe.licence,
        detector=recipe.detector,
        descriptor_width=recipe.descriptor_width,
        defaults=recipe.defaults,
        buckets=networks.BUCKETS,
        canvases=recipe.canvases if chosen.builds_plans and "extractor" in graphs else [],
        engine=chosen.name,
        engine_version=chosen.version,
        precision=precision,
        gpu=chosen.gpu,
        networks={role: networks.describe(role, graph, contents[role]) for role, graph in graphs.items()},
        sources=sources,
        check=None,
        fingerprint="",
        weights=None if weights is None else str(weights.absolute()),
        backend=backend,
        no_kernels=no_kernels,
    )
    forms = {role: partial(fused, tensors[role]) for role, fused in recipe.fused.items()}
    manifest, fused_contents = fusing.with_kernels(manifest, forms, report)
    return assemble(
        manifest,
        contents | fused_contents,
        lambda: compute_reference(manifest, recipe.graphs(tensors, DTYPES["fp32"], False)),
        repository,
        chosen,
        force=force,
        overwrite=overwrite,
        report=report,
    )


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


def _choose_precision(recipe: Preset, engine: Engine, requested: str | None, report: Report) -> str:
    precision = choose_precision(engine, requested)
    if precision == "fp16" and recipe.needs_fp32:
        report(f"Precision: fp32, because {recipe.needs_fp32}")
        return "fp32"
    return precision
