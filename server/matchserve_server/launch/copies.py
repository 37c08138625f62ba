"""Copies of a repository's builds, which a server can keep while the next build replaces the originals."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from matchserve_runtime.errors import Failure
from matchserve_runtime.store.manifest import StoredModel
from matchserve_runtime.store.repository import build_name
from matchserve_server.launch.servable import servable

BYTECODE = "__pycache__"

# By the Triton model's name.
Folders = dict[str, Path]
Stamp = frozenset[tuple[Path, int, int, int]]


def by_build(folders: Folders) -> dict[str, Folders]:
    builds: dict[str, Folders] = {}
    for name, folder in folders.items():
        builds.setdefault(build_name(name), {})[name] = folder
    return builds


def stamp(folders: Folders) -> Stamp:
    """Changes when any of the files does."""
    paths = (path for folder in folders.values() for path in folder.rglob("*") if BYTECODE not in path.parts)
    files = {path: path.stat() for path in paths if path.is_file()}
    return frozenset((path, file.st_ino, file.st_size, file.st_mtime_ns) for path, file in files.items())


@dataclass(frozen=True)
class Copy:
    root: Path
    folders: Folders
    built: Mapping[str, StoredModel]

    @classmethod
    def of(cls, folders: Folders, scratch: Path) -> "Copy":
        """Not hard links: deleting the original would change their time, and Triton would reload them."""
        built, root = servable(folders), Path(tempfile.mkdtemp(prefix="copy-", dir=scratch))
        copy = cls(root, {name: root / name for name in folders}, built)
        copied: dict[tuple[int, int], str] = {}

        def copy_once(source: str, target: str) -> None:
            status = Path(source).stat()
            first = copied.setdefault((status.st_dev, status.st_ino), target)
            if first == target:
                shutil.copy(source, target)
            else:
                os.link(first, target)
            if target.endswith(".py"):
                # A file of this name keeps Python from writing bytecode, which Triton would take for a change.
                Path(target).with_name(BYTECODE).touch()

        try:
            for name, folder in folders.items():
                shutil.copytree(folder, root / name, ignore=shutil.ignore_patterns(BYTECODE), copy_function=copy_once)
        except OSError as error:
            copy.discard()
            raise Failure(
                f"cannot copy {name} to {scratch.parent} ({error!s:.200}); make room there, or set TMPDIR"
            ) from error
        return copy

    def discard(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)
