"""Features that one instance of a model has cached, for the others to find.

Triton gives a request to whichever instance is free, and each has a cache of its own. So where there are several, each
also writes what it is sent to a file in the server's private scratch folder, and looks there for a key that it lacks.
"""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

FOLDER_VARIABLE = "MATCHSERVE_SHARED_CACHE"
# A key comes from a caller, and becomes a file's name.
KEY = re.compile(rb"[0-9a-f]{64}")
# The folder is trimmed each time that an instance has written this share of its size.
TRIM_SHARE = 1 / 8


class SharedCache:
    def __init__(self, folder: Path, limit_bytes: int) -> None:
        folder.mkdir(0o700, exist_ok=True)
        self._folder, self._limit_bytes, self._written_bytes = folder, limit_bytes, 0

    @classmethod
    def open(cls, limit_bytes: int) -> "SharedCache | None":
        """None for a lone instance, and without the launcher."""
        folder = os.environ.get(FOLDER_VARIABLE)
        return cls(Path(folder), limit_bytes) if folder and limit_bytes else None

    def read(self, key: bytes) -> bytes | None:
        if KEY.fullmatch(key):
            with contextlib.suppress(OSError):
                os.utime(path := self._folder / key.decode())
                return path.read_bytes()
        return None

    def write(self, key: bytes, parts: Iterable[bytes | memoryview]) -> None:
        """A full disk only makes callers send their features again."""
        path, unfinished = self._folder / key.decode(), self._folder / f"writing-{os.getpid()}"
        with contextlib.suppress(OSError):
            if path.exists():
                os.utime(path)
                return
            with unfinished.open("wb") as file:
                self._written_bytes += sum(map(file.write, parts))
            unfinished.replace(path)
            if self._written_bytes > TRIM_SHARE * self._limit_bytes:
                self._trim()
                self._written_bytes = 0

    def _trim(self) -> None:
        files, kept_bytes = {}, 0
        for path in self._folder.iterdir():
            # Another instance may be trimming too.
            with contextlib.suppress(FileNotFoundError):
                files[path] = path.stat()
        for path in sorted(files, key=lambda path: -files[path].st_mtime_ns):
            kept_bytes += files[path].st_size
            if kept_bytes > self._limit_bytes:
                path.unlink(missing_ok=True)
