"""Every model that matchserve has put in a repository, of either kind."""

from collections.abc import Mapping
from pathlib import Path

from matchserve_runtime.errors import BadInput
from matchserve_runtime.store import conversion, manifest
from matchserve_runtime.store.repository import (
    RESERVED_SUFFIXES,
    VERSION_MARK,
    Role,
    is_described,
    latest_version,
    require_folder,
    stored_versions,
    version_folder,
    with_version,
)

Description = manifest.Manifest | conversion.Conversion


def stored_folders(repository: Path) -> dict[str, Path]:
    """A folder that holds the description of each model, by the model's name."""
    require_folder(repository)
    features = Role.FEATURES.model_name("")
    folders: dict[str, Path] = {}
    for folder in map(latest_version, sorted(repository.glob("*"))):
        name = folder.parent.name.removesuffix(features)
        if is_described(folder) and not name.endswith(RESERVED_SUFFIXES):
            folders.setdefault(name, folder)
    return folders


def default_version(repository: Path, name: str) -> int | None:
    """The version that a model's plain names lead to, if it was ever built with --version."""
    folder = version_folder(repository, name, Role.CACHED)
    return int(folder.name) if is_described(folder) and stored_versions(repository, name) else None


def stored_name(repository: Path, asked: str, unknown: type[Exception] = BadInput) -> str:
    """The name of the Triton models that hold NAME~vN, or the default version of NAME."""
    name, _, version = asked.partition(VERSION_MARK)
    if not version:
        return with_version(name, default_version(repository, name))
    if not (numbers := stored_versions(repository, name)):
        folders = (version_folder(repository, name, role) for role in (Role.MATCH, Role.CACHED))
        numbers = [int(folder.name) for folder in folders if is_described(folder)][:1]
        if not numbers or version == str(numbers[0]):
            return name
    if version not in map(str, numbers):
        listed = ", ".join(map(str, numbers))
        raise unknown(f"{repository} has no version {version} of {name} (it offers {listed}); choose one of those")
    return asked


def descriptions(models: Mapping[str, Path]) -> dict[str, Description]:
    """The description of each of these Triton models that matchserve built."""
    folders = {name: latest_version(folder) for name, folder in models.items()}
    return {name: read_description(folder) for name, folder in folders.items() if is_described(folder)}


def read_description(folder: Path) -> Description:
    is_converted = (folder / conversion.FILE_NAME).exists()
    return conversion.Conversion.read(folder) if is_converted else manifest.Manifest.read(folder)
