"""The folder that a run writes to. A file appears in it whole or not at all, and only our own are ever destroyed."""

import contextlib
import hashlib
import json
import os
import shutil
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import BinaryIO

from matchserve.errors import InputError, MatchserveError
from matchserve.files import DISK_FULL, atomic_write
from matchserve.photo_sets.output.store import STORE, ResultStore, open_store

BACKUPS = ".matchserve-backups"
# A file's digest goes here before the file appears. The store commits too seldom for a killed run to know its files.
JOURNAL = "journal"
# HDF5 and SQLite do not always pass on the system's error, so a failure with less left is put down to the disk.
LEAST_FREE_BYTES = 2**20
SQLITE_FILES = ("", "-wal", "-shm", "-journal")


class OutputFolder:
    """Files are named by their path from `folder`, and `scratch` holds those that are not complete yet."""

    def __init__(self, folder: Path, store: ResultStore, scratch: Path, journal: BinaryIO) -> None:
        self.folder, self.store, self.scratch = folder, store, scratch
        # This is set once the run has had to move a file that it may not destroy.
        self.backup: Path | None = None
        self._journal, self._backing_up = journal, threading.Lock()
        self._written = store.outputs()
        # A file that this run has taken away passes its permissions on to the next of that name.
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
        """Note that a run wrote this file. One that is only ever appended to needs no digest."""
        line = json.dumps([name, digest]).encode() + b"\n"
        while line:
            line = line[self._journal.write(line) :]
        self._written.add((name, digest))

    def write(self, name: str, content: bytes) -> None:
        """Write a whole file, from any thread. One that is right already is left alone."""
        target, digest = self.folder / name, hashlib.sha256(content).hexdigest()
        if (name, digest) not in self._written:
            self.record(name, digest)
        if not (target.is_file() and file_digest(target) == digest):
            with atomic_write(target, self.scratch, self._status(name)) as file:
                file.write(content)
                if self.exists(name) and not self.is_ours(name):
                    self.back_up([name])

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            if self.is_ours(name):
                self._gone[name] = self._status(name)
                (self.folder / name).unlink()
            else:
                self.back_up([name])

    def back_up(self, names: Iterable[str], *, copy: bool = False) -> None:
        """Move or copy files. A database's journals go too, or SQLite would apply them to the next of that name."""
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
    def writing(self, name: str) -> Iterator[BinaryIO]:
        """A file to write bit by bit, which appears once the block has ended well."""
        with atomic_write(self.folder / name, self.scratch, self._status(name)) as file:
            yield file
            file.flush()
            self.record(name, file_digest(Path(file.name)))
            self.remove([name])

    @contextlib.contextmanager
    def appending(self, name: str) -> Iterator[Path]:
        """A copy of a file, or an empty one, which takes its place once the block has ended well."""
        copied = self._version(name)
        with atomic_write(self.folder / name, self.scratch, self._status(name)) as file:
            if copied:
                shutil.copyfile(self.folder / name, file.name)
            yield Path(file.name)
            self.record(name)
            # Another program may have written to it meanwhile, or left a journal without its database.
            if copied is None or self._version(name) != copied:
                self.back_up([name])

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
def open_output(folder: Path) -> Iterator[OutputFolder]:
    work = (folder / STORE).parent
    try:
        work.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write to {folder} ({error.strerror}); give --out a folder") from error
    scratch, journal = work / "unfinished", work / JOURNAL
    with _naming_a_full_disk(folder), open_store(folder / STORE) as store:
        shutil.rmtree(scratch, ignore_errors=True)
        _replay_journal(journal, store)
        scratch.mkdir()
        try:
            # The disk is looked at before the scratch folder is cleared, which frees space.
            with _naming_a_full_disk(folder), journal.open("ab", buffering=0) as file:
                yield OutputFolder(folder, store, scratch, file)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            _replay_journal(journal, store)


def _replay_journal(journal: Path, store: ResultStore) -> None:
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
        # SQLite says so in words, and before Python 3.11 it gives no code.
        is_full = isinstance(error.__cause__, sqlite3.Error) and "disk is full" in str(error.__cause__)
        is_full |= any(getattr(cause, "errno", None) in DISK_FULL for cause in (error, error.__cause__))
        if not is_full and shutil.disk_usage(folder).free >= LEAST_FREE_BYTES:
            raise
        raise MatchserveError(
            f"cannot write to {folder}: the disk is full; free some space, and the same command goes on from there"
        ) from error
