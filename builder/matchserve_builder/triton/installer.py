"""Puts a model in a repository, whole or not at all. We replace only what we wrote and nobody has changed."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from matchserve_builder.request import Report
from matchserve_builder.triton import ownership
from matchserve_builder.triton import versions as versioning
from matchserve_builder.triton.configs import configs_digest
from matchserve_builder.triton.layout import Files, require_usable_name
from matchserve_builder.triton.ownership import Inventory
from matchserve_runtime.errors import BadInput, Failure, remedy_command
from matchserve_runtime.files import require_writable
from matchserve_runtime.store import replacement
from matchserve_runtime.store.manifest import Manifest
from matchserve_runtime.store.repository import (
    VERSION,
    Role,
    is_described,
    latest_version,
    require_folder,
    roles_of,
    stored_versions,
    versions,
    with_version,
)
from matchserve_runtime.store.stored import Description, read_description

OVERWRITE = "add --overwrite, which keeps a backup"


@dataclass(frozen=True)
class Installer:
    repository: Path
    name: str
    # Whether a stored model, given with its version's folder, was made from what this one is.
    has_same_source: Callable[[Description, Path], bool]
    overwrite: bool
    version: int | None = None

    def __post_init__(self) -> None:
        require_folder(self.repository)
        require_usable_name(self.name)
        replacement.recover(self.repository)
        if self.version is not None and not (type(self.version) is int and 0 < self.version < 2**31):
            raise BadInput(f"--version is {self.version!r}; give a whole number from 1 up")
        if self.version is None and (stored := stored_versions(self.repository, self.name)):
            raise BadInput(
                f"{self.name} in {self.repository} has versions, which `{remedy_command(f'versions {self.name}')}` "
                f"lists; add `--version {stored[-1] + 1}` to build another, or choose another --name"
            )

    @cached_property
    def stored_name(self) -> str:
        """A model that was built with no number is version 1 already."""
        is_in_place = self.version == 1 and versioning.is_unversioned(self.repository, self.name)
        return self.name if is_in_place else with_version(self.name, self.version)

    def installed(self) -> Description | None:
        """The model of this name and source, if its files are undamaged and this release would write its configs."""
        folders = [folder for folder in folders_of(self.repository, self.stored_name) if is_described(folder / VERSION)]
        if not folders:
            return None
        try:
            stored, *copies = [read_description(folder / VERSION) for folder in folders]
        except Failure:
            return None
        if any(copy != stored for copy in copies) or not self.has_same_source(stored, folders[0] / VERSION):
            return None
        if isinstance(stored, Manifest):
            folders = [self.repository / role.model_name(self.stored_name) for role in roles_of(stored)]
            if stored.configs != configs_digest(stored):
                return None
        return stored if all(map(ownership.is_complete, folders)) else None

    def require_allowed(self) -> None:
        """Refuse before the work starts. `install` looks again, since the repository may change meanwhile."""
        require_writable(self.repository, "--repository")
        replacement.require_lockable(self.repository)
        self._replaceable()
        if self.stored_name != self.name:
            versioning.require_ours(self.repository, self.name)

    def install(self, files: Files, report: Report) -> None:
        backups = []

        def write_and_keep(staging: Path) -> None:
            _write(files, staging)
            doubtful = [file for old in self._replaceable() for file in self._keep(old, staging / old.folder.name)]
            if self.version and self.stored_name != self.name:
                doubtful += versioning.stage_default(self.repository, self.name, self.version, staging)
            if doubtful:
                backups.append(ownership.back_up(self.repository, self.name, doubtful))

        folders = folders_of(self.repository, self.stored_name)
        replaced = [*versioning.parts_of(self.stored_name), *versioning.parts_of(self.name)]
        replacement.replace_folders(self.repository, replaced, write_and_keep)
        for backup in backups:
            report(f"Backup: {backup} holds the replaced files that were changed, or had no digest")
        if later := [found[-1] for found in map(versions, folders) if found and int(found[-1].name) > int(VERSION)]:
            report(f"Kept {_listed(later)}. Triton serves the highest version, and this build is version {VERSION}")

    def _replaceable(self) -> list[Inventory]:
        """What each of the model's folders holds now. It is an error if they may not be replaced."""
        folders = list(map(ownership.take_inventory, folders_of(self.repository, self.stored_name)))
        if self.overwrite:
            return folders
        if foreign := next((old.folder for old in folders if old.is_foreign), None):
            raise BadInput(f"{foreign} exists and matchserve did not build it; choose another --name, or {OVERWRITE}")
        self._require_same_source()
        if edited := [old.folder / file for old in folders for file in sorted(old.edited)]:
            raise BadInput(
                f"this would undo the changes made to {_listed(edited)}; choose another --name, or {OVERWRITE}"
            )
        return folders

    def _require_same_source(self) -> None:
        for model in folders_of(self.repository, self.stored_name):
            folder = model / VERSION if is_described(model / VERSION) else latest_version(model)
            try:
                stored = read_description(folder)
            except Failure:
                continue
            if self.has_same_source(stored, folder):
                return
            raise BadInput(
                f"{self.repository} has a {self.stored_name} from another source "
                f"(matchserve {' '.join(stored.command)}); choose another --name, or add --overwrite to replace it"
            )

    def _keep(self, old: Inventory, new: Path) -> list[Path]:
        """Move the user's files across, and return those that give way and so need a backup."""
        if old.is_foreign:
            return [old.folder / file for file in old.edited] if old.folder.is_dir() else [old.folder]
        in_the_way = {file for file in old.added if os.path.lexists(new / file)}
        if in_the_way and not self.overwrite:
            listed = _listed(old.folder / file for file in sorted(in_the_way))
            raise BadInput(f"this would replace {listed}, which matchserve did not write; move it, or {OVERWRITE}")
        old.added -= in_the_way
        ownership.carry_over(old, new)
        return [old.folder / file for file in old.edited | old.unproved | in_the_way]


def folders_of(repository: Path, name: str) -> list[Path]:
    return [repository / role.model_name(name) for role in Role]


def is_taken(repository: Path, name: str) -> bool:
    return any(map(os.path.lexists, folders_of(repository, name)))


def _write(files: Files, staging: Path) -> None:
    """Triton models that run the same network share its file. Those that users may edit are never shared."""
    written: dict[bytes, Path] = {}
    for path, content in files.items():
        (staging / path).parent.mkdir(parents=True, exist_ok=True)
        if content in written and Path(*path.parts[1:]).as_posix() not in ownership.EDITABLE:
            ownership.link_or_copy(written[content], staging / path)
        else:
            (staging / path).write_bytes(content)
            written[content] = staging / path
    for folder in staging.iterdir():
        ownership.write_record(folder)


def _listed(paths: Iterable[Path]) -> str:
    first, *others = paths
    return f"{first} and {len(others)} more" if others else str(first)
