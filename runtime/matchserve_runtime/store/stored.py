"""Every model that matchserve has put in a repository, of either kind."""

from collections.abc import Mapping
from pathlib import Path

from matchserve_runtime.store import conversion, manifest
from matchserve_runtime.store.repository import RESERVED_SUFFIXES, Role, is_described, latest_version, require_folder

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


def descriptions(models: Mapping[str, Path]) -> dict[str, Description]:
    """The description of each of these Triton models that matchserve built."""
    folders = {name: latest_version(folder) for name, folder in models.items()}
    return {name: read_description(folder) for name, folder in folders.items() if is_described(folder)}


def read_description(folder: Path) -> Description:
    is_converted = (folder / conversion.FILE_NAME).exists()
    return conversion.Conversion.read(folder) if is_converted else manifest.Manifest.read(folder)
