"""Writes a model's Triton folders, and moves them into a repository all together or not at all."""

import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from matchserve_builder.configs import config_text, networks_of, runs_python
from matchserve_runtime import check
from matchserve_runtime.errors import BadInput, Failure
from matchserve_runtime.store import conversion, replacement
from matchserve_runtime.store.manifest import FILE_NAME, ONNX_RUNTIME, Manifest, read_intact
from matchserve_runtime.store.repository import RESERVED_SUFFIXES, ROLE_PARAMETER, Role, roles_of, version_folder
from matchserve_runtime.store.stored import stored_folders

CONFIG = "config.pbtxt"
MODEL_PY = 'from matchserve_server.triton_model import TritonPythonModel\n\n__all__ = ["TritonPythonModel"]\n'


def name_from(file: Path) -> str:
    """A usable name for the model in a file."""
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", file.stem).strip("._-")[:100] or "model"
    return "-".join(name.rsplit("_", 1)) if name.endswith(RESERVED_SUFFIXES) else name


def require_usable_name(repository: Path, name: str, *, converted: bool = False) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", name):
        raise BadInput(f"{name!r} cannot name a model; use up to 100 letters, digits, dots, dashes and underscores")
    if name.endswith(RESERVED_SUFFIXES):
        raise BadInput(
            f"{name!r} ends like the parts of a model ({', '.join(RESERVED_SUFFIXES)}); choose another --name"
        )
    replacement.recover(repository)
    _require_free(repository, name, converted)


def _require_free(repository: Path, name: str, converted: bool) -> None:
    for role in Role:
        folder = repository / role.model_name(name)
        if folder.exists() and not _is_ours(folder):
            raise BadInput(f"{folder} exists and matchserve did not build it; move it, or choose another --name")
    taken = stored_folders(repository).get(name)
    if taken and (taken / conversion.FILE_NAME).exists() != converted:
        command = "build" if converted else "convert"
        raise BadInput(f"{repository} has a {name} from `matchserve {command}`; choose another --name")


def _is_ours(folder: Path) -> bool:
    config = folder / CONFIG
    return any(folder.glob(f"*/{FILE_NAME}")) or (config.is_file() and ROLE_PARAMETER.encode() in config.read_bytes())


def _binary_files(manifest: Manifest, role: Role) -> list[str]:
    networks = [manifest.networks[network] for network in networks_of(manifest, role)]
    files = [file for network in networks for file in network.files]
    return [*files, check.FILE_NAME] if files and manifest.engine != ONNX_RUNTIME else files


def _text_files(manifest: Manifest, role: Role) -> dict[str, str]:
    return {FILE_NAME: manifest.to_json()} | ({"model.py": MODEL_PY} if runs_python(manifest, role) else {})


def installed_manifest(repository: Path, name: str) -> Manifest | None:
    """The manifest of a model whose files are all there and undamaged. Configs may have been edited."""
    try:
        manifest = Manifest.read(version_folder(repository, name, Role.MATCHER))
        for role in roles_of(manifest):
            folder = version_folder(repository, name, role)
            files = [folder.parent / CONFIG, *(folder / file for file in _text_files(manifest, role))]
            if not all(file.is_file() for file in files) or Manifest.read(folder) != manifest:
                return None
            for network in networks_of(manifest, role):
                for file, sha256 in manifest.networks[network].files.items():
                    read_intact(folder / file, sha256, manifest.rebuild_command)
            if check.FILE_NAME in _binary_files(manifest, role):
                check.Reference.read(manifest, folder)
    except Failure:
        return None
    return manifest


def install(manifest: Manifest, built: Path, repository: Path) -> None:
    """Replace the model with one made of the networks in `built`. Each folder is complete in itself."""
    models = [role.model_name(manifest.name) for role in Role]
    replace_folders(repository, models, lambda staging: _write_folders(manifest, built, staging))


def replace_folders(repository: Path, models: Sequence[str], write: Callable[[Path], None]) -> None:
    """`write` makes the new folders under the path that it is given. The first of `models` is the build's name."""

    def write_if_still_free(staging: Path) -> None:
        write(staging)
        # Another build may have taken the name since this one began.
        _require_free(repository, models[0], any(staging.glob(f"*/*/{conversion.FILE_NAME}")))

    replacement.replace_folders(repository, models, write_if_still_free)


def _write_folders(manifest: Manifest, built: Path, repository: Path) -> None:
    written: dict[str, Path] = {}
    for role in roles_of(manifest):
        folder = version_folder(repository, manifest.name, role)
        folder.mkdir(parents=True)
        (folder.parent / CONFIG).write_text(config_text(manifest, role), encoding="utf-8")
        for file, text in _text_files(manifest, role).items():
            (folder / file).write_text(text, encoding="utf-8")
        for file in _binary_files(manifest, role):
            try:
                (folder / file).hardlink_to(written.get(file, built / file))
            except OSError:
                shutil.copyfile(built / file, folder / file)
            written[file] = folder / file
