"""Whether a build may take a name in a repository. We replace only what we wrote and nobody has changed."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from matchserve_builder.triton import ownership
from matchserve_builder.triton.ownership import Survey
from matchserve_runtime.errors import BadInput, Failure
from matchserve_runtime.files import require_writable
from matchserve_runtime.store import replacement
from matchserve_runtime.store.conversion import Conversion
from matchserve_runtime.store.manifest import Manifest
from matchserve_runtime.store.repository import VERSION, Role, is_described, latest_version, versions
from matchserve_runtime.store.stored import read_description

OVERWRITE = "add --overwrite, which keeps a backup"


@dataclass(frozen=True)
class Claim:
    repository: Path
    name: str
    # Whether a stored model, given with its version's folder, was made from what this one is.
    has_same_source: Callable[[Manifest | Conversion, Path], bool]
    overwrite: bool

    def require_allowed(self) -> None:
        """For before the work starts. `replace` looks again, since the repository may change meanwhile."""
        require_writable(self.repository, "--repository")
        replacement.require_lockable(self.repository)
        self._surveys()

    def replace(self, write: Callable[[Path], None], report: Callable[[str], object]) -> None:
        """`write` makes the model's new folders under the path that it is given."""
        backups = []

        def write_and_keep(staging: Path) -> None:
            write(staging)
            for folder in staging.iterdir():
                ownership.write_record(folder)
            if doubtful := [file for old in self._surveys() for file in self._keep(old, staging / old.folder.name)]:
                backups.append(ownership.back_up(self.repository, self.name, doubtful))

        folders = folders_of(self.repository, self.name)
        replacement.replace_folders(self.repository, [folder.name for folder in folders], write_and_keep)
        for backup in backups:
            report(f"Backup: {backup} holds the replaced files that were changed, or had no digest")
        if later := [found[-1] for found in map(versions, folders) if found and int(found[-1].name) > int(VERSION)]:
            report(f"Kept {_listed(later)}. Triton serves the highest version, and this build is version {VERSION}")

    def _surveys(self) -> list[Survey]:
        surveys = list(map(ownership.survey, folders_of(self.repository, self.name)))
        if self.overwrite:
            return surveys
        if foreign := next((old.folder for old in surveys if old.is_foreign), None):
            raise BadInput(f"{foreign} exists and matchserve did not build it; choose another --name, or {OVERWRITE}")
        self._require_same_source()
        if edited := [old.folder / file for old in surveys for file in sorted(old.edited)]:
            raise BadInput(
                f"this would undo the changes made to {_listed(edited)}; choose another --name, or {OVERWRITE}"
            )
        return surveys

    def _require_same_source(self) -> None:
        for model in folders_of(self.repository, self.name):
            folder = model / VERSION if is_described(model / VERSION) else latest_version(model)
            try:
                stored = read_description(folder)
            except Failure:
                continue
            if self.has_same_source(stored, folder):
                return
            raise BadInput(
                f"{self.repository} has a {self.name} from another source (matchserve {' '.join(stored.command)}); "
                "choose another --name, or add --overwrite to replace it"
            )

    def _keep(self, old: Survey, new: Path) -> list[Path]:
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


def claim_for(manifest: Manifest, repository: Path, overwrite: bool) -> Claim:
    return Claim(repository, manifest.name, partial(_has_same_source, manifest), overwrite)


def _has_same_source(new: Manifest, old: Manifest | Conversion, _folder: Path) -> bool:
    """A file is the same source if it has only moved, or only been trained or exported again."""
    if not isinstance(old, Manifest) or old.preset != new.preset:
        return False
    return all(
        old.sources[role] == new.sources.get(role) or _place(old, role) == _place(new, role)
        for role in ("extractor", "matcher")
        if role in old.sources
    )


def _place(manifest: Manifest, role: str) -> str | None:
    flags = dict(argument.partition("=")[::2] for argument in manifest.arguments)
    place = flags.get(f"--{role}", manifest.weights)
    return place and os.path.realpath(place)


def _listed(paths: Iterable[Path]) -> str:
    first, *others = paths
    return f"{first} and {len(others)} more" if others else str(first)
