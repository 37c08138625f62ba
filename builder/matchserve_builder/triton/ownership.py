"""Tells the files that we wrote in a Triton model's folder from those that somebody has added or changed."""

import contextlib
import os
import shutil
import tarfile
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from matchserve_runtime.checks import samples
from matchserve_runtime.errors import Failure
from matchserve_runtime.files import digest
from matchserve_runtime.store import conversion, manifest
from matchserve_runtime.store.repository import CONFIG, RECORD, ROLE_PARAMETER, VERSION, is_described, versions
from matchserve_runtime.store.stored import read_description

ADAPTER, WARM_UP = f"{VERSION}/model.py", "warmup"
BYTECODE = f"{VERSION}/__pycache__"
DESCRIPTIONS = (f"{VERSION}/{manifest.FILE_NAME}", f"{VERSION}/{conversion.FILE_NAME}")
EDITABLE = (CONFIG, ADAPTER, *DESCRIPTIONS)


@dataclass
class Inventory:
    """The files of one Triton model, by their paths within its folder."""

    folder: Path
    # Whether we never wrote to this folder.
    is_foreign: bool = False
    # These are as we wrote them.
    intact: set[str] = field(default_factory=set)
    # These were changed in a way that a server would honour.
    edited: set[str] = field(default_factory=set)
    # Only their names say that these are ours: they are damaged, or were written before there were digests.
    unproved: set[str] = field(default_factory=set)
    added: set[str] = field(default_factory=set)


def take_inventory(folder: Path) -> Inventory:
    found, recorded = Inventory(folder), _read_record(folder)
    files = _files(folder)
    if recorded is None and not _is_ours(folder):
        return Inventory(folder, is_foreign=os.path.lexists(folder), edited=files)
    if recorded is None:
        found.unproved = files & _named_files(folder)
    else:
        for file in files & recorded.keys():
            path = folder / file
            if not path.is_symlink() and digest(path.read_bytes()) == recorded[file]:
                found.intact.add(file)
            elif file in (CONFIG, ADAPTER) or (file in DESCRIPTIONS and _stored_files(folder) is not None):
                found.edited.add(file)
            else:
                # No server loads such a file, and the errors that say so offer a plain build as the remedy.
                found.unproved.add(file)
    found.added = files - found.intact - found.edited - found.unproved
    return found


def is_complete(folder: Path) -> bool:
    """Whether every file that a build wrote is still there, and undamaged unless it is one that users may edit."""
    recorded = _read_record(folder) or {}
    return bool(recorded) and all(
        (folder / file).is_file() and (file in EDITABLE or digest((folder / file).read_bytes()) == sha256)
        for file, sha256 in recorded.items()
    )


def write_record(folder: Path) -> None:
    lines = [f"{digest((folder / file).read_bytes())}  {file}\n" for file in sorted(_files(folder))]
    (folder / RECORD).write_text("".join(lines), encoding="utf-8")


def carry_over(old: Inventory, new: Path) -> None:
    """Put what was added to the old folder, empty folders too, into the one that replaces it."""
    if not (added := old.added | _added_folders(old.folder)) or old.is_foreign:
        return
    if not new.exists():
        new.mkdir()
        write_record(new)
        # We no longer build this Triton model, but its other versions need their config.
        if any(version.name != VERSION for version in versions(old.folder)) and (old.folder / CONFIG).is_file():
            shutil.copy(old.folder / CONFIG, new)
            write_record(new)
    wanted = {old.folder / place for file in added for place in (Path(file), *Path(file).parents)}

    def left_behind(folder: str, names: Sequence[str]) -> list[str]:
        return [name for name in names if Path(folder, name) not in wanted]

    shutil.copytree(old.folder, new, symlinks=True, ignore=left_behind, copy_function=link_or_copy, dirs_exist_ok=True)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def back_up(repository: Path, name: str, files: Iterable[Path]) -> Path:
    """Put the files in an archive that only its owner can read. Triton would take a folder for a model."""
    descriptor, path = tempfile.mkstemp(".tar", f"{name}.backup-{time.strftime('%Y%m%d')}-", repository)
    try:
        with os.fdopen(descriptor, "wb") as stream:
            with tarfile.open(fileobj=stream, mode="w") as archive:
                for file in sorted(files):
                    archive.add(file, file.relative_to(repository))
            stream.flush()
            os.fsync(descriptor)
    except BaseException:
        Path(path).unlink()
        raise
    return repository / Path(path).name


def _entries(folder: Path) -> dict[str, Path]:
    """Every file and folder by its path within `folder`, without following links."""
    paths = (Path(parent, name) for parent, folders, files in os.walk(folder) for name in (*folders, *files))
    entries = {path.relative_to(folder).as_posix(): path for path in paths}
    return {name: path for name, path in entries.items() if name != RECORD and not name.startswith(BYTECODE)}


def _files(folder: Path) -> set[str]:
    return {name for name, path in _entries(folder).items() if path.is_symlink() or not path.is_dir()}


def _added_folders(folder: Path) -> set[str]:
    return _entries(folder).keys() - _files(folder) - {VERSION, WARM_UP}


def _read_record(folder: Path) -> dict[str, str] | None:
    with contextlib.suppress(OSError, ValueError):
        lines = (line.split("  ", 1) for line in (folder / RECORD).read_text(encoding="utf-8").splitlines())
        return {file: sha256 for sha256, file in lines}
    return None


def _is_ours(folder: Path) -> bool:
    config = folder / CONFIG
    return any(map(is_described, versions(folder))) or (
        config.is_file() and ROLE_PARAMETER.encode() in config.read_bytes()
    )


def _stored_files(folder: Path) -> list[str] | None:
    """The graphs and plans that the description names, unless it cannot be read."""
    try:
        built = read_description(folder / VERSION)
    except Failure:
        return None
    if isinstance(built, conversion.Conversion):
        return list(built.program.files)
    return [file for network in built.networks.values() for file in network.files]


def _named_files(folder: Path) -> set[str]:
    stored = _stored_files(folder)
    if stored is None:
        # With the description gone, only our own naming is left to go by.
        suffixes = ".onnx", ".plan", ".safetensors", ".json"
        stems = "extractor", "matcher", "model"
        stored = [path.name for stem in stems for path in folder.glob(f"{VERSION}/{stem}.*") if path.suffix in suffixes]
    warm_up = (f"{WARM_UP}/{path.name}" for path in folder.glob(f"{WARM_UP}/input[0-9]*"))
    return {*EDITABLE, *warm_up, *(f"{VERSION}/{file}" for file in (*stored, samples.FILE_NAME))}
