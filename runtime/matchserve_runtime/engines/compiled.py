"""Compiled GPU code, kept on disk for the next start. A home that cannot be written costs only that time."""

import contextlib
import hashlib
import os

from matchserve_runtime.files import cache_folder

DIGEST_BYTES = hashlib.sha256().digest_size


def read(key: str) -> bytes | None:
    """Nothing, if the file is damaged."""
    try:
        stored = (cache_folder("kernels") / key).read_bytes()
    except OSError:
        return None
    code = stored[DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == stored[:DIGEST_BYTES] else None


def write(key: str, code: bytes) -> None:
    path = cache_folder("kernels") / key
    unfinished = path.with_suffix(f".{os.getpid()}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_bytes(hashlib.sha256(code).digest() + code)
        unfinished.replace(path)
