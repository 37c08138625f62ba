"""Digests, the user's cache folder, and whether a place can be written to."""

import hashlib
import os
from pathlib import Path

from matchserve_runtime.errors import BadInput


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def cache_folder(name: str) -> Path:
    """Where things that can be made again are kept. The folder may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()).absolute() / "matchserve" / name


def require_writable(path: Path, flag: str) -> None:
    """Before slow work whose result goes to `path`, which need not exist yet."""
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if not os.access(nearest, os.W_OK) or (nearest != path and not nearest.is_dir()):
        raise BadInput(f"cannot write to {path}, because {nearest} does not allow it; change {flag}")
