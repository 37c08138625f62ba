"""Replaces a model's folders in a repository all together or not at all, however the process ends.

A build writes under `.building-*/new`, then moves each old folder to `previous` and the new one into its place. An
empty folder in `previous` says that there was none. The build counts only once `previous` is renamed. Until then,
whoever finds it puts those folders back, or reads them where they are.
"""

import contextlib
import errno
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from matchserve_runtime.errors import BadInput
from matchserve_runtime.files import cache_folder, digest
from matchserve_runtime.store.repository import CONFIG, versions

STAGING_PREFIX = ".building-"
STAGING = STAGING_PREFIX + "[0-9a-f]" * 32
NEW, PREVIOUS, REPLACED = "new", "previous", "replaced"


def replace_folders(repository: Path, models: Sequence[str], write: Callable[[Path], None]) -> None:
    """`write` makes the new folders under the path that it is given. Any of `models` that it leaves out is removed."""
    repository.mkdir(parents=True, exist_ok=True)
    with _locked(repository):
        _undo_unfinished(repository)
        staging = repository / f"{STAGING_PREFIX}{uuid.uuid4().hex}"
        new, previous = staging / NEW, staging / PREVIOUS
        try:
            new.mkdir(parents=True)
            previous.mkdir()
            write(new)
            # Some file systems report a full disk only now.
            _flush(*(path for path in staging.rglob("*") if _holds_data(path)), staging)
            for model in dict.fromkeys([*models, *sorted(folder.name for folder in new.iterdir())]):
                if os.path.lexists(repository / model):
                    (repository / model).rename(previous / model)
                else:
                    (previous / model).mkdir()
                if (new / model).exists():
                    (new / model).rename(repository / model)
            _flush(repository)
            previous.rename(staging / REPLACED)
            _flush(staging)
        finally:
            _undo_unfinished(repository)


def require_lockable(repository: Path) -> None:
    """Refuse a file system that has no locks, before slow work. The repository need not exist yet."""
    nearest = next(place for place in (repository, *repository.absolute().parents) if place.exists())
    # If another process holds the lock, then locks work here.
    with contextlib.suppress(BlockingIOError), _locked(nearest, wait=False):
        pass


def recover(repository: Path) -> None:
    """Undo what a killed build left half done, where the repository can be written to."""
    if any(repository.glob(STAGING)):
        with contextlib.suppress(OSError, BadInput), _locked(repository):
            _undo_unfinished(repository)


@contextlib.contextmanager
def whole_models(repository: Path) -> Iterator[dict[str, Path]]:
    """The folder of each Triton model, by name. No build replaces any of them until the block ends."""
    with _locked(repository, shared=True):
        folders = {folder.name: folder for folder in (*sorted(repository.iterdir()), *_set_aside(repository))}
        # Triton itself takes every folder for a model, even .git.
        yield {name: folder for name, folder in folders.items() if _is_model(folder)}


def _is_model(folder: Path) -> bool:
    return (folder / CONFIG).exists() or bool(versions(folder))


def _holds_data(path: Path) -> bool:
    return not path.is_symlink() and (path.is_file() or path.is_dir())


def _set_aside(repository: Path) -> list[Path]:
    return [kept for folder in repository.glob(f"{STAGING}/{PREVIOUS}") for kept in folder.iterdir()]


def _undo_unfinished(repository: Path) -> None:
    """Put back the folders that a killed build set aside. It is safe to kill this too, and to run it again."""
    for kept in _set_aside(repository):
        place = repository / kept.name
        if os.path.lexists(place):
            place.rename(kept.parent.with_name(NEW) / kept.name)
        if kept.is_symlink() or not kept.is_dir() or any(kept.iterdir()):
            kept.rename(place)
        else:
            kept.rmdir()
    for staging in list(repository.glob(STAGING)):
        shutil.rmtree(staging, ignore_errors=True)


@contextlib.contextmanager
def _opened(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _locked(repository: Path, *, shared: bool = False, wait: bool = True) -> Iterator[None]:
    if sys.platform == "win32":
        from filelock import FileLock

        # Windows cannot open a folder, so a file in the user's cache stands for it.
        (locks := cache_folder("locks")).mkdir(parents=True, exist_ok=True)
        with FileLock(locks / digest(bytes(repository.resolve()))) if wait else contextlib.nullcontext():
            yield
        return
    import fcntl

    with _opened(repository) as descriptor:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise
        except OSError as error:
            # Where nothing can be locked nothing is built either, so a reader is safe.
            if not shared:
                raise BadInput(
                    f"cannot lock {repository} ({error.strerror}), and two builds at once would damage it; "
                    "build with --repository on a local disk, and copy the result"
                ) from error
        yield


def _flush(*paths: Path) -> None:
    for path in paths:
        try:
            # Windows flushes only what is open for writing.
            with _opened(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY) as descriptor:
                os.fsync(descriptor)
        except OSError as error:
            # Some systems cannot flush a folder. A full or failing disk is another matter.
            if not path.is_dir() or error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
                raise
