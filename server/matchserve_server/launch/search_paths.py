"""Where a child process looks for programs and libraries. It must never be the folder that the user is in."""

import contextlib
import importlib.util
import os
import shlex
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from matchserve_runtime.files import cache_folder, digest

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


def for_a_shell(command: Sequence[str], environment: Mapping[str, str]) -> str:
    variables = [f"{name}={value}" for name, value in environment.items()]
    return shlex.join(["env", *variables, *command] if variables else command)


def find_on_path(name: str) -> Path | None:
    """The first such program on PATH that is not one of our stand-ins, of this environment or another."""
    found = (shutil.which(name, path=folder) for folder in os.get_exec_path() if folder)
    return next((Path(path).absolute() for path in found if path and not is_stand_in(Path(path))), None)


def is_stand_in(program: Path) -> bool:
    with contextlib.suppress(OSError), program.open("rb") as file:
        start = file.read(4096)
        return start.startswith(b"#!") and b"from matchserve_" in start
    return False


def package_folder(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def link_farm(kind: str, links: Mapping[str, Path]) -> Path:
    """A folder with these links, by their paths in it. It outlasts this run, so that a printed command works later."""

    def filled(folder: Path) -> Path:
        for name, target in links.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                (folder / name).symlink_to(target)
        return folder

    try:
        return filled(cache_folder(kind) / digest(repr(sorted(links.items())).encode())[:16])
    except OSError:
        # Containers often have no home to write to.
        return filled(Path(tempfile.mkdtemp(prefix=f"matchserve-{kind}-")))


def forestall_empty_entry() -> None:
    """Protect the children that libraries start, too: OpenCV adds no empty entry to a variable that has a value."""
    os.environ[LIBRARIES] = os.environ.get(LIBRARIES) or os.devnull
