"""How a built model is spread over the folders of a Triton model repository."""

import re
from enum import Enum
from pathlib import Path

from matchserve_runtime.errors import BadInput
from matchserve_runtime.store import conversion, manifest

# The folder that a build writes in each Triton model. Any other is the user's.
VERSION = "1"
# Triton has one config for all of a model's versions, and an ensemble's steps are in it. So each version of a build
# is a set of Triton models of its own, such as sift~v2 and sift~v2_pad. The plain names then lead to the default one.
VERSION_MARK = manifest.VERSION_MARK
CONFIG = "config.pbtxt"
# This lists the files that a build wrote, in the format of `sha256sum`.
RECORD = "matchserve.sha256"
ROLE_PARAMETER = "matchserve_role"
FINGERPRINT_PARAMETER = "matchserve_fingerprint"
CACHE_PARAMETER = "matchserve_cache_mb"
# The role of what `matchserve convert` makes, which is a single Triton model.
CONVERTED = "converted"


class Role(Enum):
    """The Triton models that make up one built model. The first five are public."""

    MATCH = "match"
    EXTRACT = "extract"
    FEATURES = "features"
    CACHED = "cached"
    DIRECT = "direct"
    PAD = "pad"
    MATCHER = "matcher"
    UNPAD = "unpad"

    def model_name(self, name: str) -> str:
        # No build's own name holds a ~, so NAME~direct hides none that was stored before there was such a part.
        return name if self is Role.MATCH else f"{name}{'~' if self is Role.DIRECT else '_'}{self.value}"


# These are the models that callers name.
PUBLIC_ROLES = Role.MATCH, Role.EXTRACT, Role.FEATURES, Role.CACHED
RESERVED_SUFFIXES = tuple(role.model_name("") for role in Role if role is not Role.MATCH)


def build_name(model: str) -> str:
    """The name of the build that a Triton model is a part of."""
    return next((model.removesuffix(suffix) for suffix in RESERVED_SUFFIXES if model.endswith(suffix)), model)


def without_version(model: str) -> str:
    return re.sub(rf"{VERSION_MARK}\d+", "", model)


def with_version(name: str, version: int | None) -> str:
    return name if version is None else f"{name}{VERSION_MARK}{version}"


def stored_versions(repository: Path, name: str) -> list[int]:
    """The numbers that were given to `build --version`, lowest first. A model that never had one has none."""
    builds = {build_name(folder.name) for folder in repository.glob("*") if folder.is_dir()}
    numbers = (build.removeprefix(name + VERSION_MARK) for build in builds if build.startswith(name + VERSION_MARK))
    return sorted(int(number) for number in numbers if number.isdecimal())


def roles_of(built: manifest.Manifest) -> list[Role]:
    """A matcher alone has no models that take images. Builds before version 3 have no NAME~direct."""
    missing = set() if built.detector else {Role.MATCH, Role.EXTRACT}
    if not built.configs or (missing and built.backend == manifest.STOCK_BACKEND):
        missing.add(Role.DIRECT)
    return [role for role in Role if role not in missing]


def versions(model: Path) -> list[Path]:
    """The folders of a Triton model's versions, lowest first."""
    folders = [folder for folder in model.glob("[1-9]*") if folder.name.isdecimal() and folder.is_dir()]
    return sorted(folders, key=lambda folder: int(folder.name))


def is_described(folder: Path) -> bool:
    return (folder / manifest.FILE_NAME).exists() or (folder / conversion.FILE_NAME).exists()


def latest_version(model: Path) -> Path:
    """The highest of our versions, which is the one that Triton serves."""
    return next(filter(is_described, reversed(versions(model))), model / VERSION)


def version_folder(repository: Path, name: str, role: Role = Role.MATCH) -> Path:
    return latest_version(repository / role.model_name(name))


def require_folder(repository: Path) -> None:
    """Refuse a path that is a file or a single model. A repository that does not exist yet is fine."""
    if repository.exists() and not repository.is_dir():
        raise BadInput(f"{repository} is a file; --repository takes a folder")
    if (repository / CONFIG).exists():
        raise BadInput(f"{repository} is one model; --repository takes the folder above it, {repository.parent}")


def model_names(repository: Path) -> list[str]:
    """The models that match images."""
    require_folder(repository)
    folders = [model.name for model in repository.glob("*") if (latest_version(model) / manifest.FILE_NAME).exists()]
    return sorted(name for name in folders if not name.endswith(RESERVED_SUFFIXES) and VERSION_MARK not in name)
