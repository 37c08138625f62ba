"""Writes a file whole or not at all."""

import contextlib
import errno
import os
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

from matchserve.errors import InputError, MatchserveError

PathLike: TypeAlias = str | os.PathLike[str]

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """`atomic_write` for a path that the user gave: missing folders are made, and errors name the remedy."""
    target = Path(path).expanduser()
    try:
        if target.exists() and not target.is_file():
            # A device or a pipe, such as /dev/stdout, must be written to and never replaced.
            with target.open("wb") as file:
                yield file
            return
        target = target.resolve()
        if target.exists() and not os.access(target, os.W_OK):
            raise OSError(errno.EACCES, "it is read-only")
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(target, target.parent, target.stat() if target.exists() else None) as file:
            yield file
    except OSError as error:
        if error.errno in DISK_FULL:
            raise MatchserveError(f"cannot write {path}: the disk is full; free some space") from error
        raise InputError(f"cannot write {path} ({error.strerror}); choose another path") from error


@contextlib.contextmanager
def atomic_write(target: Path, scratch: Path, old: os.stat_result | None) -> Iterator[BinaryIO]:
    """A new file in the folder `scratch`, which is renamed to `target` if the block ends well.

    It has the owner and the mode of `old` from the start, so it never lets in anyone whom the old file kept out.
    """
    unfinished = scratch / f".{uuid.uuid4().hex}.part"
    try:
        with open(unfinished, "xb", opener=lambda path, flags: os.open(path, flags, 0o600 if old else 0o666)) as file:
            if old:
                mode = stat.S_IMODE(old.st_mode)
                if hasattr(os, "fchown"):
                    try:
                        os.fchown(file.fileno(), -1 if os.geteuid() else old.st_uid, old.st_gid)
                    except OSError:
                        # The group's rights would go to another group.
                        mode &= ~stat.S_IRWXG
                # FAT and some network drives have no modes.
                with contextlib.suppress(OSError):
                    unfinished.chmod(mode)
            yield file
        unfinished.replace(target)
    finally:
        unfinished.unlink(missing_ok=True)
