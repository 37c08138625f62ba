"""Compiled GPU code, kept on disk for the next start. A home that cannot be written costs only that time."""

import contextlib
import hashlib

from matchserve_runtime.files import cache_folder, write_atomically

DIGEST_BYTES = hashlib.sha256().digest_size


def read(key: str) -> bytes | None:
    """The code that was stored under `key`, or None if it is missing or damaged."""
    try:
        stored = (cache_folder("kernels") / key).read_bytes()
    except OSError:
        return None
    code = stored[DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == stored[:DIGEST_BYTES] else None


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError):
        write_atomically(cache_folder("kernels") / key, hashlib.sha256(code).digest() + code)
