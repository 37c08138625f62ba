"""What is installed on this machine, and what works."""

import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from matchserve_plugins.operators import OPERATORS
from matchserve_runtime.engines import gpu, tensorrt_library
from matchserve_runtime.store.manifest import ONNX_RUNTIME, TENSORRT, TENSORRT_RTX
from matchserve_runtime.store.stored import stored_folders
from matchserve_server.launch.search_paths import search_paths
from matchserve_server.launch.tritonserver import INSTALL_CPU

PROBES = "matchserve_server.doctor.probes"
# Loading a plan can compile it.
PROBE_SECONDS = 300


@dataclass(frozen=True)
class Finding:
    ok: bool
    # A version, or what is wrong.
    detail: str
    remedy: str | None = None


def examine(repository: Path) -> dict[str, dict[str, Finding]]:
    """The findings about this machine and the models of `repository`, by section and name."""
    models = stored_folders(repository)
    software = {
        "matchserve": _package("matchserve"),
        "python": Finding(True, platform.python_version()),
        "numpy": _package("numpy"),
        "tritonclient": _package("tritonclient"),
        "triton": _probe("triton"),
        "onnx": _package("onnx"),
        ONNX_RUNTIME: _probe(ONNX_RUNTIME),
        "nvrtc": _probe("nvrtc", remedy="run `pip install cuda-bindings nvidia-cuda-nvrtc`"),
    }
    plugins: dict[str, Finding] = {}
    for engine in TENSORRT, TENSORRT_RTX:
        software[engine] = _probe("tensorrt", engine, remedy=f"run {tensorrt_library.install_command(engine)}")
        if software[engine].ok:
            plugins |= dict.fromkeys((f"{name} in {engine}" for name in OPERATORS), _probe("plugins", engine))
    return {
        "hardware": _hardware(),
        "software": software,
        "plugins": plugins or dict.fromkeys(OPERATORS, Finding(False, "there is no TensorRT to register in")),
        "models": {name: _probe("model", str(folder.absolute())) for name, folder in models.items()},
    }


def _hardware() -> dict[str, Finding]:
    remedy = "install NVIDIA's driver, 580 or later; in a container, pass `--gpus all`"
    found = {"gpu": gpu.gpu_name(), "driver": gpu.driver_release(), "cuda": gpu.cuda_version()}
    return {name: Finding(True, text) if text else Finding(False, "none found", remedy) for name, text in found.items()}


def _package(name: str) -> Finding:
    try:
        return Finding(True, importlib.metadata.version(name))
    except importlib.metadata.PackageNotFoundError:
        return Finding(False, "not installed", INSTALL_CPU)


def _probe(*arguments: str, remedy: str = INSTALL_CPU) -> Finding:
    """Run one probe in a process of its own. `remedy` is for a package that is not installed."""
    try:
        # `python -m` imports from the working folder first.
        with tempfile.TemporaryDirectory(prefix="matchserve-") as empty:
            command, environment = [sys.executable, "-m", PROBES, *arguments], os.environ | search_paths({})
            ended = subprocess.run(command, cwd=empty, env=environment, capture_output=True, timeout=PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return Finding(False, f"no answer in {PROBE_SECONDS} s", remedy)
    if ended.returncode != 0:
        said = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return Finding(False, f"crashed with status {ended.returncode} ({said})", remedy)
    return Finding(**{"remedy": remedy} | json.loads(ended.stdout.splitlines()[-1]))
