"""Finds a perf_analyzer that starts on this system, or says how to install one."""

import contextlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from matchserve_runtime.errors import BadInput, Failure
from matchserve_runtime.files import cache_folder, digest
from matchserve_server.launch.search_paths import search_paths

NAME = "perf_analyzer"
NEW_WHEEL, NEW_WHEEL_GLIBC = "perf-analyzer==2.60.0", (2, 38)
# This holds a binary for older systems. It goes into a folder of its own, or it would replace the client's package.
OLD_WHEEL = "tritonclient==2.51.0"
# That binary needs these, which nvidia-pytriton holds under other names.
LIBRARIES = {"libb64.so.0d": "libb64-*.so.0d", "libcudart.so.12": "libcudart-*.so.12*"}
START_SECONDS = 30


@dataclass(frozen=True)
class Executable:
    path: Path
    version: str
    # Only the variables that change.
    environment: dict[str, str]


class DoesNotRun(Exception):
    pass


def find_perf_analyzer(given: Path | None) -> Executable:
    refusals = []
    for path in [given] if given else dict.fromkeys(filter(Path.is_file, _usual_places())):
        try:
            return _started(path.absolute())
        except DoesNotRun as error:
            refusals.append(f"{path} does not run as {NAME} ({error})")
    if given:
        raise BadInput(f"{refusals[0]}; correct --perf-analyzer, or leave it out")
    raise Failure(f"{'; '.join(refusals) or f'{NAME} is not installed'}; to get one, run {_installation()}")


def _usual_places() -> Iterator[Path]:
    # Before PATH, where this wheel puts a script that hides the binary's exit status.
    if folder := _package_folder(NAME):
        yield folder / "bin" / NAME
    if on_path := shutil.which(NAME):
        yield Path(on_path)
    yield Path(sys.executable).parent / NAME
    yield cache_folder(NAME) / "bin" / NAME


def _installation() -> str:
    pip = [sys.executable, "-m", "pip", "install"]
    if tuple(map(int, re.findall(r"\d+", platform.libc_ver()[1]))) >= NEW_WHEEL_GLIBC:
        return f"`{shlex.join([*pip, NEW_WHEEL])}`"
    command = shlex.join([*pip, "--no-deps", "--upgrade", "--target", str(cache_folder(NAME)), OLD_WHEEL])
    return f"`{command}`" + ("" if _bundled_libraries() else ", and `pip install '.[cpu]'` in the matchserve checkout")


def _started(path: Path) -> Executable:
    try:
        return Executable(path, _version(path, {}), {})
    except DoesNotRun:
        if not (libraries := _bundled_libraries()):
            raise
    environment = search_paths({"LD_LIBRARY_PATH": [_linked(libraries)]})
    return Executable(path, _version(path, environment), environment)


def _version(path: Path, environment: dict[str, str]) -> str:
    try:
        said = subprocess.run(
            [path, "--version"],
            cwd=path.parent,
            env=os.environ | search_paths({}) | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=START_SECONDS,
        ).stdout.decode(errors="replace")
    except OSError as error:
        raise DoesNotRun(error.strerror) from error
    except subprocess.TimeoutExpired as error:
        raise DoesNotRun("it did not answer --version") from error
    # With the commit, since the wheel's binary calls itself 0.0.0.
    if not (found := re.search(r"Perf Analyzer Version (.+)", said)):
        raise DoesNotRun(said.strip().partition("\n")[0].removeprefix(f"{path}: ") or "it printed no version")
    return found[1]


def _package_folder(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def _bundled_libraries() -> dict[str, Path]:
    if not (package := _package_folder("pytriton")):
        return {}
    folder = package.parent / "nvidia_pytriton.libs"
    return {name: file for name, pattern in LIBRARIES.items() for file in folder.glob(pattern)}


def _linked(libraries: dict[str, Path]) -> Path:
    """A folder that outlasts this run, so that a printed command works later."""
    folder = cache_folder("libraries") / digest(b"\0".join(map(os.fsencode, libraries.values())))[:16]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        # Containers often have no home to write to.
        folder = Path(tempfile.mkdtemp(prefix="matchserve-libraries-"))
    for name, file in libraries.items():
        with contextlib.suppress(FileExistsError):
            (folder / name).symlink_to(file)
    return folder
