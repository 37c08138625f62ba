"""Several versions of one model: each is a set of Triton models of its own, and the plain names lead to the default.

The functions that take `staging` write there, within one `replace_folders`, and return the files that need a backup.
"""

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as triton

from matchserve_builder.triton import ownership
from matchserve_runtime.errors import BadInput, Failure, remedy_command
from matchserve_runtime.files import digest
from matchserve_runtime.store import manifest
from matchserve_runtime.store.replacement import replace_folders
from matchserve_runtime.store.repository import (
    CONFIG,
    PUBLIC_ROLES,
    RECORD,
    Role,
    latest_version,
    stored_versions,
    versions,
    with_version,
)
from matchserve_runtime.store.stored import default_version


def parts_of(name: str) -> list[str]:
    return [role.model_name(name) for role in Role]


def is_unversioned(repository: Path, name: str) -> bool:
    """Whether the plain names hold a build themselves, which counts as version 1."""
    return (latest_version(repository / Role.PAD.model_name(name)) / manifest.FILE_NAME).exists()


def require_ours(repository: Path, name: str) -> None:
    for folder in (repository / part for part in parts_of(name)):
        if os.path.lexists(folder) and not (latest_version(folder) / manifest.FILE_NAME).exists():
            raise BadInput(f"{folder} is not a part of a model that `matchserve build` made; choose another --name")


def set_default(repository: Path, name: str, version: int) -> Path | None:
    """Lead the plain names to a stored version. Returns the backup of any changes that were made to their folders."""
    backups = []

    def write(staging: Path) -> None:
        _require_stored(repository, name, version)
        if doubtful := point_at(repository, name, version, staging):
            backups.append(ownership.back_up(repository, name, doubtful))

    replace_folders(repository, parts_of(name), write)
    return next(iter(backups), None)


def remove(repository: Path, name: str, version: int) -> Path | None:
    """Delete a version. Returns the backup of any files in it that we did not write."""
    parts, backups = parts_of(with_version(name, version)), []

    def write(_: Path) -> None:
        _require_stored(repository, name, version)
        if version == default_version(repository, name):
            command = remedy_command(f"versions {name} --default N")
            raise BadInput(f"version {version} is the default of {name}; first choose another with `{command}`")
        if doubtful := _users_files(repository, parts):
            backups.append(ownership.back_up(repository, name, doubtful))

    replace_folders(repository, parts, write)
    return next(iter(backups), None)


def stage_default(repository: Path, name: str, built: int, staging: Path) -> list[Path]:
    """Once version `built` is in `staging`. It becomes the default if it is higher than every other."""
    require_ours(repository, name)
    stored, default = stored_versions(repository, name), default_version(repository, name)
    if is_unversioned(repository, name):
        _move_to_version_1(repository, name, staging)
        point_at(repository, name, built, staging)
        return []
    is_newest = all(built > other for other in stored)
    return point_at(repository, name, default if default in stored and not is_newest else built, staging)


def point_at(repository: Path, name: str, version: int | None, staging: Path) -> list[Path]:
    """Give each public model's plain name to an ensemble with the steps of that version, and with its number."""
    stored = with_version(name, version)
    root = staging if (staging / Role.CACHED.model_name(stored)).exists() else repository
    for role in PUBLIC_ROLES:
        if not (target := root / role.model_name(stored)).is_dir():
            continue
        folder = staging / role.model_name(name)
        (folder / str(version)).mkdir(parents=True)
        shutil.copy(latest_version(target) / manifest.FILE_NAME, folder / str(version))
        config = _as_ensemble(target)
        config.name = folder.name
        text = text_format.MessageToString(config, use_short_repeated_primitives=True)
        heading = f"# Generated from {target.name}, the default version. `matchserve versions` replaces it.\n"
        (folder / CONFIG).write_text(heading + text, encoding="utf-8")
        ownership.write_record(folder)
    return _users_files(repository, parts_of(name))


def _as_ensemble(model: Path) -> Any:
    try:
        own = text_format.Parse((model / CONFIG).read_bytes(), triton.ModelConfig())
    except (OSError, ValueError, text_format.ParseError) as error:
        raise Failure(f"cannot read {model / CONFIG} ({error}); mend it, or build that version again") from error
    if own.platform == "ensemble":
        own.ClearField("version_policy")
        return own
    fields = {field: getattr(own, field) for field in ("max_batch_size", "input", "output", "parameters")}
    config = triton.ModelConfig(platform="ensemble", **fields)
    step = config.ensemble_scheduling.step.add(model_name=model.name, model_version=-1)
    for tensor in config.input:
        tensor.allow_ragged_batch = False
        step.input_map[tensor.name] = tensor.name
    step.output_map.update({tensor.name: tensor.name for tensor in config.output})
    return config


def _move_to_version_1(repository: Path, name: str, staging: Path) -> None:
    """Only names change. What the user has added or edited goes along, and still counts as theirs."""
    names = dict(zip(parts_of(name), parts_of(with_version(name, 1)), strict=True))
    mentions = re.compile(rf"""(\b(?:model_)?name\s*:\s*["'])({"|".join(map(re.escape, names))})(?=["'])""".encode())
    for old, new in names.items():
        if not (repository / old).is_dir():
            continue
        if (staging / new).exists() or os.path.lexists(repository / new):
            raise BadInput(f"{repository} has both {old} and {new} as version 1; move one of them away")
        ignored, folder = shutil.ignore_patterns("__pycache__"), staging / new
        shutil.copytree(repository / old, folder, symlinks=True, ignore=ignored, copy_function=ownership.link_or_copy)
        text = (folder / CONFIG).read_bytes()
        # Our configs indent the names of tensors, one of which a model may be named after.
        renamed = mentions.sub(lambda found: _renamed(found, names), text)
        _rewrite(folder, folder / CONFIG, renamed)
        for path in (version / manifest.FILE_NAME for version in versions(folder)):
            if path.exists():
                fields = json.loads(path.read_bytes()) | {"name": with_version(name, 1)}
                _rewrite(folder, path, (json.dumps(fields, indent=1) + "\n").encode())


def _renamed(found: "re.Match[bytes]", names: dict[str, str]) -> bytes:
    is_tensor = found[1].startswith(b"name") and found.string[: found.start()].endswith(b" ")
    return found[0] if is_tensor else found[1] + names[found[2].decode()].encode()


def _rewrite(folder: Path, file: Path, content: bytes) -> None:
    """The files are links to the old ones, so they are replaced and not written to."""
    record, listed = folder / RECORD, f"  {file.relative_to(folder).as_posix()}\n"
    contents = {file: content}
    if record.exists():
        before, after = ((digest(one) + listed).encode() for one in (file.read_bytes(), content))
        contents[record] = record.read_bytes().replace(before, after)
    for path, new in contents.items():
        path.unlink()
        path.write_bytes(new)


def _users_files(repository: Path, parts: list[str]) -> list[Path]:
    found = (ownership.take_inventory(repository / part) for part in parts)
    return [old.folder / file for old in found for file in old.edited | old.added]


def _require_stored(repository: Path, name: str, version: int) -> None:
    if version not in (stored := stored_versions(repository, name)):
        listed = f"it has {', '.join(map(str, stored))}" if stored else "it was never built with --version"
        raise BadInput(f"{repository} has no version {version} of {name} ({listed}); choose one that it has")
    require_ours(repository, name)
