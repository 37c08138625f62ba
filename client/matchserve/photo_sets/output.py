"""The folder that a run writes to. A file appears in it whole or not at all, and only our own are ever destroyed."""

import contextlib
import hashlib
import json
import os
import shutil
import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import BinaryIO

from matchserve.errors import InputError, MatchserveError
from matchserve.files import DISK_FULL, successor_of
from matchserve.photo_sets.store import STORE, Store, open_store

BACKUPS = ".matchserve-backups"
# Takes each file's digest before the file appears. The store commits too seldom, and a killed run must know its files.
JOURNAL = "journal"
# HDF5 and SQLite do not always pass on the system's error, so a failure with less left is put down to the disk.
LEAST_FREE_BYTES = 2**20
SQLITE_FILES = ("", "-wal", "-shm", "-journal")


class Output:
    def __init__(self, folder: Path, store: Store, scratch: Path, journal: BinaryIO) -> None:
        self.folder, self.store = folder, store
        # For files that are not complete yet.
        self.scratch = scratch
        # Where this run has put files that it may not destroy, once there are any.
        self.backup: Path | None = None
        self._journal, self._backing_up = journal, threading.Lock()
        self._written = store.outputs()
        self._copied: dict[str, tuple[int, int] | None] = {}
        # Of the files that this run has taken away, whose successors get their permissions.
        self._gone: dict[str, os.stat_result | None] = {}

    def exists(self, name: str) -> bool:
        return os.path.lexists(self.folder / name)

    def recorded(self) -> list[str]:
        """The files that earlier runs wrote and that are still there, changed or not."""
        return sorted(name for name in {name for name, _ in self._written} if (self.folder / name).is_file())

    def is_ours(self, name: str) -> bool:
        """Whether a run wrote exactly these bytes under this name."""
        path = self.folder / name
        return path.is_file() and not path.is_symlink() and (name, file_digest(path)) in self._written

    def record(self, name: str, digest: str = "") -> None:
        """Without a digest, for what is added to and never replaced."""
        line = json.dumps([name, digest]).encode() + b"\n"
        while line:
            line = line[self._journal.write(line) :]
        self._written.add((name, digest))

    def write(self, name: str, content: bytes) -> None:
        """From any thread. A file that is right already is left alone."""
        target, unfinished = self.folder / name, self.scratch / f"thread-{threading.get_ident()}"
        digest, exists = hashlib.sha256(content).hexdigest(), os.path.lexists(target)
        if (name, digest) not in self._written:
            self.record(name, digest)
        if exists and target.is_file() and file_digest(target) == digest:
            return
        with successor_of(self._status(name) if exists else self._gone.get(name), unfinished) as file:
            file.write(content)
        if exists and not self.is_ours(name):
            self.set_aside([name])
        unfinished.replace(target)

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            if self.is_ours(name):
                self._gone[name] = self._status(name)
                (self.folder / name).unlink()
            else:
                self.set_aside([name])

    def set_aside(self, names: Iterable[str], *, copy: bool = False) -> None:
        """Into the backup. A database's journals go with it, or SQLite would apply them to the next of that name."""
        with_journals = (name + end for name in names for end in (SQLITE_FILES if name.endswith(".db") else [""]))
        for name in filter(self.exists, with_journals):
            with self._backing_up:
                if self.backup is None or (self.backup / name).exists():
                    numbered = (self.folder / BACKUPS / str(number) for number in count(1))
                    self.backup = next(path for path in numbered if not path.exists())
                target = self.backup / name
                target.parent.mkdir(parents=True, exist_ok=True)
            if copy:
                Path(shutil.copy2(self.folder / name, self.scratch / "backup")).replace(target)
            else:
                self._gone[name] = self._status(name)
                (self.folder / name).rename(target)

    @contextlib.contextmanager
    def rewriting(self, name: str) -> Iterator[BinaryIO]:
        """For a file that is written bit by bit. It appears once the block has ended well."""
        with successor_of(self._status(name), self.scratch / name) as file:
            yield file
        self.record(name, file_digest(self.scratch / name))
        self.remove([name])
        (self.scratch / name).replace(self.folder / name)

    def working_copy(self, name: str) -> Path:
        """Of a file to add to, and empty if there is none. `install` puts it back."""
        self._copied[name] = self._version(name)
        with successor_of(self._status(name), self.scratch / name):
            if self._copied[name]:
                shutil.copyfile(self.folder / name, self.scratch / name)
        return self.scratch / name

    def install(self, names: Sequence[str]) -> None:
        for name in names:
            self.record(name)
            # Another program may have written to it meanwhile, or left a journal without its database.
            version = self._version(name)
            if version is None or version != self._copied.get(name):
                self.set_aside([name])
            (self.scratch / name).replace(self.folder / name)

    def _status(self, name: str) -> os.stat_result | None:
        return (self.folder / name).stat() if (self.folder / name).is_file() else self._gone.get(name)

    def _version(self, name: str) -> tuple[int, int] | None:
        with contextlib.suppress(FileNotFoundError):
            status = (self.folder / name).stat()
            return status.st_mtime_ns, status.st_size
        return None


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for chunk in iter(partial(file.read, 2**18), b""):
            digest.update(chunk)
    return digest.hexdigest()


@contextlib.contextmanager
def open_output(folder: Path) -> Iterator[Output]:
    work = (folder / STORE).parent
    try:
        work.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write to {folder} ({error.strerror}); give --out a folder") from error
    scratch, journal = work / "unfinished", work / JOURNAL
    with _naming_a_full_disk(folder), open_store(folder / STORE) as store:
        shutil.rmtree(scratch, ignore_errors=True)
        _take_in(journal, store)
        scratch.mkdir()
        try:
            # Here too, since clearing up frees space.
            with _naming_a_full_disk(folder), journal.open("ab", buffering=0) as file:
                yield Output(folder, store, scratch, file)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            _take_in(journal, store)


def _take_in(journal: Path, store: Store) -> None:
    with contextlib.suppress(FileNotFoundError), journal.open("rb") as file:
        # A line that was cut off belongs to a file that never appeared.
        store.add_outputs(json.loads(line) for line in file if line.startswith(b"[") and line.endswith(b"]\n"))
    journal.unlink(missing_ok=True)


@contextlib.contextmanager
def _naming_a_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, ConnectionError, TimeoutError):
        raise
    except Exception as error:
        causes = error, error.__cause__
        if not (
            any(getattr(cause, "errno", None) in DISK_FULL or "disk is full" in str(cause) for cause in causes)
            or shutil.disk_usage(folder).free < LEAST_FREE_BYTES
        ):
            raise
        raise MatchserveError(
            f"cannot write to {folder}: the disk is full; free some space, and the same command goes on from there"
        ) from error
