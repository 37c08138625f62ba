"""Finds a tritonserver, and works out the environment in which its Python backend runs this interpreter's packages."""

import ctypes.util
import importlib.metadata
import os
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from matchserve_plugins.library import PluginLibrary
from matchserve_runtime.errors import BadInput, SetupFailure
from matchserve_server.launch.search_paths import LIBRARIES, find_on_path, link_farm, package_folder, search_paths
from matchserve_server.launch.supervisor import forgo_preemption

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
INSTALL_CPU = "run `pip install '.[cpu]'` in the matchserve checkout"
STUB = "triton_python_backend_stub"
HTTP_LIMIT, PLUGINS = "http-max-input-size", "--backend-config=tensorrt,plugins="
# This holds two images of the largest size, in base64.
MAX_HTTP_BYTES = 1 << 30
# At 0, our models count nothing, and Triton keeps no quantiles.
METRICS_VARIABLE = "MATCHSERVE_METRICS"
QUANTILES, BUFFER_POOL = "--metrics-config=summary_latencies=true", "--grpc-infer-allocation-pool-size=0"
# gRPC receives in pieces of 64 kB. On the heap, they keep it as large as the longest queue ever was, so each gets a
# mapping of its own. Our models' processes inherit these, and set their own.
MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(60 << 10), "MALLOC_TRIM_THRESHOLD_": str(4 << 20)}


@dataclass(frozen=True)
class Tritonserver:
    path: Path
    # The folder of backends, or None where Triton knows its own.
    backends: Path | None
    # The variables that must change for it.
    environment: dict[str, str]

    def command(self, repository: Path, options: Sequence[str]) -> list[str]:
        for path in filter(None, (repository.absolute(), self.backends)):
            if not is_plain(path):
                raise BadInput(
                    f"Triton passes {path} to a shell unquoted; use a path of only letters, digits and . _ - /, "
                    "or let `matchserve serve` start Triton"
                )
        backends = [f"--backend-directory={self.backends}"] if self.backends else []
        # Releases that have this option stop at 64 MiB without it, and earlier ones would refuse it.
        limit = [f"--{HTTP_LIMIT}={MAX_HTTP_BYTES}"] * (
            not self.backends and HTTP_LIMIT.encode() in self.path.read_bytes()
        )
        models = f"--model-repository={repository.absolute()}"
        return [
            str(self.path),
            *backends,
            models,
            *limit,
            *_defaults(options),
            *_with_plugins(options, repository.absolute()),
        ]


def _defaults(given: Sequence[str]) -> list[str]:
    """Without the second, Triton keeps the buffers of its last few requests, however large."""
    wanted = {"summary_latencies": QUANTILES, "allocation-pool-size": BUFFER_POOL}
    if os.environ.get(METRICS_VARIABLE) == "0":
        del wanted["summary_latencies"]
    return [option for name, option in wanted.items() if not any(name in word for word in given)]


def _with_plugins(options: Sequence[str], repository: Path) -> list[str]:
    """The stock backend takes one list of libraries for all models. One copy of ours serves every plan."""
    ours = sorted(repository.glob(f"*/*/{PluginLibrary(repository).self_registering.name}"))[:1]
    theirs = [option for option in options if ours and option.startswith(PLUGINS)]
    paths = ";".join([*(option.removeprefix(PLUGINS) for option in theirs), *map(str, ours)])
    return [option for option in options if option not in theirs] + [PLUGINS + paths] * len(ours)


def is_plain(path: Path) -> bool:
    """Whether a shell reads the path as it is. The Python backend starts its processes through one."""
    return shlex.quote(str(path)) == str(path)


def find_tritonserver() -> Tritonserver:
    """The one on PATH, else the one in NVIDIA's `nvidia-pytriton` wheel."""
    # The backend takes its packages from the first python3 on PATH, and ignores PYTHONPATH.
    programs = {"PATH": [Path(sys.executable).parent]}
    wheel, on_path = package_folder("pytriton"), find_on_path("tritonserver")
    # Faulting each request's pages in afresh is nothing beside a CPU's work on it, but it is beside a GPU's.
    malloc = {} if shutil.which("nvidia-smi") else {name: x for name, x in MALLOC.items() if name not in os.environ}
    if on_path and not (wheel and on_path.resolve().is_relative_to(wheel.resolve())):
        return Tritonserver(on_path, None, search_paths(programs) | malloc)
    if wheel is None:
        raise SetupFailure("there is no tritonserver on PATH and nvidia-pytriton is not installed", INSTALL_CPU)
    require_numpy_1()
    bundled, libraries = wheel / "tritonserver", [*_libpython_folder(), wheel.parent / "nvidia_pytriton.libs"]
    environment = search_paths(programs | {LIBRARIES: libraries}) | malloc
    return Tritonserver(bundled / "bin" / "tritonserver", _backend_folder(bundled), environment)


def main() -> None:
    """The `tritonserver` command. It becomes a real installation's, or else the wheel's with what that needs."""
    arguments = sys.argv[1:]
    try:
        found = find_tritonserver()
    except SetupFailure as error:
        sys.exit(f"tritonserver: {error}")
    if not found.backends:
        os.execv(found.path, [str(found.path), *arguments])
    # Of an option that is given twice, Triton takes the last.
    command = [str(found.path), f"--backend-directory={found.backends}", *_defaults(arguments), *arguments]
    forgo_preemption()
    os.execve(found.path, command, os.environ | found.environment)


def require_numpy_1() -> None:
    version = importlib.metadata.version("numpy")
    if not version.startswith("1."):
        raise SetupFailure(
            f"the tritonserver in nvidia-pytriton corrupts tensors under NumPy {version}", "run `pip install 'numpy<2'`"
        )


def _libpython_folder() -> list[Path]:
    name = f"libpython{PYTHON}.so.1.0"
    for folder in Path(sys.base_prefix, "lib"), Path(sysconfig.get_config_var("LIBDIR") or "/"):
        if (folder / name).exists():
            return [folder]
    if ctypes.util.find_library(f"python{PYTHON}"):
        return []
    raise SetupFailure(
        f"Triton's Python backend needs {name}, which this Python lacks",
        f"run `apt-get install libpython{PYTHON}`, or use a Python built with --enable-shared",
    )


def _backend_folder(bundled: Path) -> Path:
    """The wheel keeps one stub for each Python version apart from the backend, and Triton wants them together."""
    stub = bundled / "python_backend_stubs" / PYTHON / STUB
    if not stub.exists():
        raise SetupFailure(f"nvidia-pytriton has no backend for Python {PYTHON}", "use Python 3.10, 3.11 or 3.12")
    files = [stub, *(path for path in (bundled / "backends" / "python").iterdir() if path.is_file())]
    return link_farm("backends", {f"python/{file.name}": file for file in files})
