"""Where a child process looks for programs and libraries. It must never be the folder that the user is in."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

LIBRARIES = "LD_LIBRARY_PATH"


def search_paths(first: Mapping[str, Sequence[Path]]) -> dict[str, str]:
    """The variables that must change for a child, with the folders of `first` at their front.

    An empty entry stands for the working folder, and importing OpenCV leaves one, after a folder that does not exist.
    """
    changed = {}
    for name in "PATH", LIBRARIES:
        inherited = os.environ.get(name, "")
        kept = [Path(entry).absolute() for entry in inherited.split(os.pathsep) if os.path.isdir(entry)]  # noqa: PTH112
        if (value := os.pathsep.join(map(str, [*first.get(name, ()), *kept]))) != inherited:
            changed[name] = value
    return changed


def forestall_empty_entry() -> None:
    """For children that a library starts, as Matplotlib does fc-list. OpenCV adds none to a variable with a value."""
    os.environ[LIBRARIES] = os.environ.get(LIBRARIES) or os.devnull
