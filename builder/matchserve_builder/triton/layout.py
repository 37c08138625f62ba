"""Writes a model's Triton folders, and moves them into a repository all together or not at all."""

import re
from collections.abc import Callable
from pathlib import Path

from matchserve_builder.triton import ownership
from matchserve_builder.triton.configs import config_text, networks_of, runs_python
from matchserve_builder.triton.installer import claim_for
from matchserve_runtime.checks import agreement
from matchserve_runtime.errors import BadInput, Failure
from matchserve_runtime.store import replacement
from matchserve_runtime.store.manifest import FILE_NAME, ONNX_RUNTIME, Manifest, read_intact
from matchserve_runtime.store.repository import CONFIG, RESERVED_SUFFIXES, VERSION, Role, roles_of

MODEL_PY = 'from matchserve_server.triton_model import TritonPythonModel\n\n__all__ = ["TritonPythonModel"]\n'


def name_from(file: Path) -> str:
    """A usable name for the model in a file."""
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", file.stem).strip("._-")[:100] or "model"
    return "-".join(name.rsplit("_", 1)) if name.endswith(RESERVED_SUFFIXES) else name


def require_usable_name(repository: Path, name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", name):
        raise BadInput(f"{name!r} cannot name a model; use up to 100 letters, digits, dots, dashes and underscores")
    if name.endswith(RESERVED_SUFFIXES):
        raise BadInput(
            f"{name!r} ends like the parts of a model ({', '.join(RESERVED_SUFFIXES)}); choose another --name"
        )
    replacement.recover(repository)


def _written_folder(repository: Path, name: str, role: Role) -> Path:
    return repository / role.model_name(name) / VERSION


def _binary_files(manifest: Manifest, role: Role) -> list[str]:
    networks = [manifest.networks[network] for network in networks_of(manifest, role)]
    files = [file for network in networks for file in network.files]
    return [*files, agreement.FILE_NAME] if files and manifest.engine != ONNX_RUNTIME else files


def _text_files(manifest: Manifest, role: Role) -> dict[str, str]:
    return {FILE_NAME: manifest.to_json()} | ({"model.py": MODEL_PY} if runs_python(manifest, role) else {})


def installed_manifest(repository: Path, name: str) -> Manifest | None:
    """The manifest of a model whose files are all there and undamaged. Configs may have been edited."""
    try:
        manifest = Manifest.read(_written_folder(repository, name, Role.MATCHER))
        for role in roles_of(manifest):
            folder = _written_folder(repository, name, role)
            files = [folder.parent / CONFIG, folder.parent / ownership.RECORD]
            files += [folder / file for file in _text_files(manifest, role)]
            if not all(file.is_file() for file in files) or Manifest.read(folder) != manifest:
                return None
            for network in networks_of(manifest, role):
                for file, sha256 in manifest.networks[network].files.items():
                    read_intact(folder / file, sha256, manifest.rebuild_command)
            if agreement.FILE_NAME in _binary_files(manifest, role):
                agreement.Reference.read(manifest, folder)
    except Failure:
        return None
    return manifest


def install(
    manifest: Manifest,
    built: Path,
    repository: Path,
    *,
    overwrite: bool = False,
    report: Callable[[str], object] = lambda _: None,
) -> None:
    """Replace the model with one made of the networks in `built`. Each folder is complete in itself."""
    claim_for(manifest, repository, overwrite).replace(lambda staging: _write_folders(manifest, built, staging), report)


def _write_folders(manifest: Manifest, built: Path, repository: Path) -> None:
    written: dict[str, Path] = {}
    for role in roles_of(manifest):
        folder = _written_folder(repository, manifest.name, role)
        folder.mkdir(parents=True)
        (folder.parent / CONFIG).write_text(config_text(manifest, role), encoding="utf-8")
        for file, text in _text_files(manifest, role).items():
            (folder / file).write_text(text, encoding="utf-8")
        for file in _binary_files(manifest, role):
            ownership.link_or_copy(written.get(file, built / file), folder / file)
            written[file] = folder / file
