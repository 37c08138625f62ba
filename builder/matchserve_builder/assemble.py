"""The end of every build: graphs to plans, the check, and installation."""

import dataclasses
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from matchserve_builder.plans.compiler import build_plan
from matchserve_builder.plans.engine_choice import Engine
from matchserve_builder.triton import layout, stock_backend
from matchserve_builder.triton.configs import configs_digest
from matchserve_builder.triton.installer import claim_for
from matchserve_runtime.checks import agreement
from matchserve_runtime.errors import BadInput
from matchserve_runtime.files import digest
from matchserve_runtime.model import open_model
from matchserve_runtime.pipeline import Pipeline
from matchserve_runtime.store.manifest import ONNX_RUNTIME, Manifest

Report = Callable[[str], object]

DTYPES = {"fp16": "float16", "fp32": "float32"}
UNCHECKED = "Unchecked: there is no GPU to run the plans on. The server checks them when it loads them"


def choose_precision(engine: Engine, requested: str | None) -> str:
    if requested not in (None, *DTYPES):
        raise BadInput(f"there is no precision {requested!r}; choose from {', '.join(DTYPES)}")
    return requested or ("fp16" if engine.builds_plans else "fp32")


def assemble(
    manifest: Manifest,
    graphs: Mapping[str, bytes],
    compute_reference: Callable[[], agreement.Reference],
    repository: Path,
    engine: Engine,
    *,
    force: bool,
    overwrite: bool,
    report: Report,
) -> Manifest:
    """`graphs` holds ONNX graphs by role, and by name the finished files of kernels' weights and users' programs.

    The repository changes only once everything else has succeeded.
    """
    name, manifest = manifest.name, stock_backend.place(manifest, report)
    # The same weights give the same results, whatever folder they are in and however Triton is tuned.
    described = dataclasses.replace(manifest, weights=None, configs="").to_json()
    manifest = dataclasses.replace(manifest, fingerprint=digest(described.encode()))
    manifest = dataclasses.replace(manifest, configs=configs_digest(manifest))
    installed = None if force or overwrite else layout.installed_manifest(repository, name)
    if installed and (installed.fingerprint, installed.configs) == (manifest.fingerprint, manifest.configs):
        report(f"{name} in {repository} is up to date")
        return installed

    claim_for(manifest, repository, overwrite).require_allowed()
    reference = compute_reference()
    with tempfile.TemporaryDirectory(prefix="matchserve-build-") as temporary:
        built = Path(temporary)
        reference.save(built)
        manifest = _write_networks(manifest, graphs, built, engine, report)
        if engine.runs_here:
            manifest = _checked(manifest, built, reference, report)
        else:
            report(UNCHECKED)
        layout.install(manifest, built, repository, overwrite=overwrite, report=report)
    models = f"{name}, {name}_extract and {name}_features" if manifest.detector else f"{name}_features"
    report(f"Installed {models} in {repository} ({manifest.computed_by})")
    return manifest


def _write_networks(
    manifest: Manifest, graphs: Mapping[str, bytes], folder: Path, engine: Engine, report: Report
) -> Manifest:
    written = {}
    for role, network in manifest.networks.items():
        if network.parts:
            for file in network.file, *network.parts:
                (folder / file).write_bytes(graphs[file])
            written[role] = network
            continue
        if network.kernels:
            (folder / network.kernels.file).write_bytes(graphs[network.kernels.file])
        content = graphs[role]
        if engine.builds_plans:
            report(f"Building the {role}'s plan")
            network = dataclasses.replace(network, file=stock_backend.plan_file(manifest, role))
            content = build_plan(engine.name, content, network, manifest.precision)
        (folder / network.file).write_bytes(content)
        written[role] = dataclasses.replace(network, sha256=digest(content))
    return dataclasses.replace(manifest, networks=written)


def _checked(manifest: Manifest, folder: Path, reference: agreement.Reference, report: Report) -> Manifest:
    report("Checking against ONNX Runtime fp32" + (f", after compiling for the {manifest.gpu}" if manifest.gpu else ""))
    shares = agreement.check_networks(Pipeline(open_model(manifest, folder)), reference)
    said = {case: "not checked" if _is_reference(manifest, case) else f"{share:.1%}" for case, share in shares.items()}
    report("Agreement: " + "; ".join(f"{case} {words}" for case, words in said.items()))
    shares = {case: share for case, share in shares.items() if not _is_reference(manifest, case)}
    return dataclasses.replace(manifest, check=shares)


def _is_reference(manifest: Manifest, case: str) -> bool:
    """Whether a case compares one of our graphs with itself. On a CPU only a matcher is ever padded."""
    role = case.partition(",")[0]
    same_graph = (manifest.engine, manifest.precision) == (ONNX_RUNTIME, "fp32") and not manifest.networks[role].parts
    return same_graph and case != "matcher, padded"
