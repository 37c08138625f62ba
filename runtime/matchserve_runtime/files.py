"""Digests, the user's cache folder, and writing files safely."""

import hashlib
import os
import tempfile
from pathlib import Path

from matchserve_runtime.errors import BadInput


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def cache_folder(name: str) -> Path:
    """Where things that can be made again are kept. The folder may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()).absolute() / "matchserve" / name


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file, and any folders above it, so that other processes see either all of it or what was there before."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".writing-", dir=path.parent) as folder:
        (unfinished := Path(folder, path.name)).write_bytes(content)
        unfinished.replace(path)


def require_writable(path: Path, flag: str) -> None:
    """Refuse a `path` that cannot be written, before slow work. It need not exist yet; `flag` is what named it."""
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if not os.access(nearest, os.W_OK) or (nearest != path and not nearest.is_dir()):
        raise BadInput(f"cannot write to {path}, because {nearest} does not allow it; change {flag}")
