"""Replaces folders in copies of a repository, with a fault at the first file operation, at the second, and so on.

    python faults.py REPOSITORY OUT kill|full|recovery

`OUT/N` is the copy with the fault at operation N. The last met none.
"""

import errno
import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

from matchserve_runtime.store import replacement

OLD, NEW = ("kept", "replaced", "removed"), ("replaced", "added")
OPERATIONS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")


def write(folder, models, text):
    for model in models:
        (folder / model / "1").mkdir(parents=True)
        for file in "config.pbtxt", "1/network":
            (folder / model / file).write_text(text)


def replace(repository):
    replacement.replace_folders(repository, [*NEW, "removed"], lambda staging: write(staging, NEW, "new"))


def kill(_event, _arguments):
    os.kill(os.getpid(), signal.SIGKILL)


def fill_disk(event, arguments):
    """It stays full, and refuses one renaming too, as a folder that must grow would."""
    if event == "os.mkdir" or (event == "open" and arguments[2] & os.O_CREAT) or next(fill_disk.calls) == 0:
        raise OSError(errno.ENOSPC, "No space left on device")


def meets_fault(action, repository, fault, at):
    """In a child process."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] != 0
    count, fill_disk.calls = itertools.count(1), itertools.count()
    sys.addaudithook(lambda event, arguments: event in OPERATIONS and next(count) > at and fault(event, arguments))
    try:
        action(repository)
    finally:
        os._exit(next(count) > at + 1)


if __name__ == "__main__":
    source, out, kind = sys.argv[1:]
    action, fault = {"kill": (replace, kill), "full": (replace, fill_disk), "recovery": (replacement.recover, kill)}[
        kind
    ]
    for at in itertools.count():
        if not meets_fault(action, shutil.copytree(source, Path(out, str(at))), fault, at):
            break
