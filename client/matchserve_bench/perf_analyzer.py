"""Finds a perf_analyzer that starts on this system, or says how to install one."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from matchserve_runtime.errors import BadInput, Failure
from matchserve_runtime.files import cache_folder
from matchserve_server.launch.search_paths import LIBRARIES, link_farm, package_folder, search_paths

NAME = "perf_analyzer"
NEW_WHEEL, NEW_WHEEL_GLIBC = "perf-analyzer==2.60.0", (2, 38)
# This holds a binary for older systems. It goes into a folder of its own, or it would replace the client's package.
OLD_WHEEL = "tritonclient==2.51.0"
# That binary needs these, which nvidia-pytriton holds under other names.
OLD_LIBRARIES = {"libb64.so.0d": "libb64-*.so.0d", "libcudart.so.12": "libcudart-*.so.12*"}


@dataclass(frozen=True)
class PerfAnalyzer:
    path: Path
    version: str
    # The variables that must change for it to start.
    environment: dict[str, str]


def find_perf_analyzer(given: Path | None = None) -> PerfAnalyzer:
    """The program at `given`, or else the first one in the usual places that starts."""
    # The package comes before PATH, where it puts a script that hides the binary's exit status.
    prefixes = package_folder(NAME), Path(sys.executable).parent.parent, cache_folder(NAME)
    packaged, *others = (prefix and prefix / "bin" / NAME for prefix in prefixes)
    usual = (Path(path) for path in (packaged, shutil.which(NAME), *others) if path and Path(path).is_file())
    refusals = []
    for path in map(Path.absolute, [given] if given else dict.fromkeys(usual)):
        environment: dict[str, str] = {}
        said = _ask_version(path, environment)
        if any(name in said for name in OLD_LIBRARIES) and (libraries := _old_libraries()):
            environment = search_paths({LIBRARIES: [link_farm("libraries", libraries)]})
            said = _ask_version(path, environment)
        # The commit is kept with the number, since the new wheel's binary calls itself 0.0.0.
        if found := re.search(r"Perf Analyzer Version (.+)", said):
            return PerfAnalyzer(path, found[1], environment)
        reason = said.strip().partition("\n")[0].removeprefix(f"{path}: ") or "it printed no version"
        refusals.append(f"{path} does not run as {NAME} ({reason})")
    if given:
        raise BadInput(f"{refusals[0]}; correct --perf-analyzer, or leave it out")
    raise Failure(f"{'; '.join(refusals) or f'{NAME} is not installed'}; to get one, run {_installation()}")


def _ask_version(path: Path, environment: dict[str, str]) -> str:
    """What the program prints, or why it does not run."""
    variables = os.environ | search_paths({}) | environment
    try:
        ended = subprocess.run([path, "--version"], cwd="/", env=variables, input=b"", capture_output=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return (ended.stdout + ended.stderr).decode(errors="replace")


def _old_libraries() -> dict[str, Path]:
    if not (package := package_folder("pytriton")):
        return {}
    folder = package.parent / "nvidia_pytriton.libs"
    return {name: file for name, pattern in OLD_LIBRARIES.items() for file in folder.glob(pattern)}


def _installation() -> str:
    pip = [sys.executable, "-m", "pip", "install"]
    if tuple(map(int, re.findall(r"\d+", platform.libc_ver()[1]))) >= NEW_WHEEL_GLIBC:
        return f"`{shlex.join([*pip, NEW_WHEEL])}`"
    command = shlex.join([*pip, "--no-deps", "--upgrade", "--target", str(cache_folder(NAME)), OLD_WHEEL])
    return f"`{command}`" + ("" if _old_libraries() else ", and `pip install '.[cpu]'` in the matchserve checkout")
