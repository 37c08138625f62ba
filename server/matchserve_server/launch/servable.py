"""What can be found wrong with our models before Triton starts."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path

from matchserve_runtime.engines.requirements import require_machine
from matchserve_runtime.errors import Failure
from matchserve_runtime.store.conversion import Conversion
from matchserve_runtime.store.manifest import PYTHON_BACKEND, Manifest, StoredModel, read_intact
from matchserve_runtime.store.repository import is_described, latest_version, versions
from matchserve_runtime.store.stored import descriptions
from matchserve_server.launch.triton_configs import read_config
from matchserve_server.launch.tritonserver import find_tritonserver


def servable(models: Mapping[str, Path]) -> Mapping[str, StoredModel]:
    """The descriptions of those Triton models that are ours. It fails if one of them cannot run here."""
    built = descriptions(models)
    for name, description in built.items():
        config = models[name] / "config.pbtxt"
        if config.is_file() and re.search(rb'^platform: *"tensorrt_plan"', config.read_bytes(), re.MULTILINE):
            _require_stock_plan(description, latest_version(models[name]))
    _require_one_version(models, built)
    for description in built.values():
        require_machine(description)
    return built


def _require_one_version(models: Mapping[str, Path], built: Mapping[str, StoredModel]) -> None:
    """An ensemble runs the highest version of each step, so folders that were copied by hand could mix two builds."""
    for name, own in built.items():
        if not isinstance(own, Manifest):
            continue
        config = read_config(models[name])
        policy = config.version_policy
        offered = [folder for folder in versions(models[name]) if is_described(folder)]
        if policy.HasField("specific"):
            offered = [folder for folder in offered if int(folder.name) in policy.specific.versions]
        elif not policy.HasField("all"):
            offered = offered[-(policy.latest.num_versions or 1) :]
        for step in (step.model_name for step in config.ensemble_scheduling.step if step.model_name in built):
            theirs = latest_version(models[step])
            for folder in offered if len(versions(models[step])) > 1 else ():
                if Manifest.read(folder).fingerprint != Manifest.read(theirs).fingerprint:
                    raise Failure(
                        f"version {folder.name} of {name} would run version {theirs.name} of {step}, which is of "
                        "another build; take out the folders that were added by hand, and add a version with "
                        "`matchserve build --version N`"
                    )


def _require_stock_plan(built: Manifest | Conversion, folder: Path) -> None:
    """The plan is checked here, since no code of ours runs in the stock backend."""
    if find_tritonserver().backends:
        in_python = dataclasses.replace(built, backend=PYTHON_BACKEND)
        raise Failure(
            f"{built.name} needs Triton's tensorrt backend, which the tritonserver that pip installs lacks; serve it "
            f"in NVIDIA's Triton image with `docker compose up`, or rebuild it with `{in_python.rebuild_command}`"
        )
    if isinstance(built, Manifest):
        built.read_network(folder, "matcher")
    else:
        for file, sha256 in built.program.files.items():
            read_intact(folder / file, sha256, built.rebuild_command)
