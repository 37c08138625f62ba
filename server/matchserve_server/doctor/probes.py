"""Tries one thing that could crash, and prints how it went as JSON: `python -m ...probes WHAT [ARGUMENT]`."""

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from matchserve_plugins import PluginError, register, takes_plugins
from matchserve_plugins.library import PluginLibrary
from matchserve_plugins.registry import register_library
from matchserve_runtime.engines import tensorrt_library, tf32
from matchserve_runtime.engines.requirements import require_engine
from matchserve_runtime.errors import Failure, SetupFailure
from matchserve_runtime.store.conversion import Conversion
from matchserve_runtime.store.repository import Role, version_folder
from matchserve_runtime.store.stored import read_description
from matchserve_server.launch.tritonserver import find_tritonserver


def triton() -> str:
    """The binary has no option that prints its version, so it is started with no models and asked."""
    path = find_tritonserver().path
    from tritonclient.grpc import InferenceServerClient

    from matchserve_server.launch.server import running_server

    with (
        tempfile.TemporaryDirectory() as empty,
        running_server(Path(empty)) as server,
        InferenceServerClient(server.url, channel_args=[("grpc.enable_http_proxy", 0)]) as client,
    ):
        return f"{client.get_server_metadata(client_timeout=30).version}, {path}"


def onnxruntime() -> str:
    from matchserve_runtime.engines.onnx_runtime import load_library

    return str(load_library().__version__)


def nvrtc() -> str:
    from cuda.bindings import nvrtc

    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise ModuleNotFoundError(name="nvidia-cuda-nvrtc") from error
    return f"{major}.{minor}"


def tensorrt(engine: str) -> str:
    if not tensorrt_library.is_installed(engine):
        raise ModuleNotFoundError(name=engine)
    return tensorrt_library.load(engine).version


def plugins(engine: str) -> str:
    library = tensorrt_library.load(engine)
    if not takes_plugins(library.api):
        raise SetupFailure(f"{library.version} takes no plugins", "`matchserve convert` runs the kernel between plans")
    register(library.api)
    return "registered"


def model(path: str) -> str:
    """Loads it as the server would, without Triton."""
    folder = Path(path)
    built = read_description(folder)
    require_engine(built)
    if isinstance(built, Conversion):
        from matchserve_server.steps.converted import ConvertedStep

        if built.plugin_library:
            register_library(tensorrt_library.load(built.engine).api, PluginLibrary(folder))
        ConvertedStep(folder, 0)
        return f"loads, {built.computed_by}"

    from matchserve_server.steps.base import MatchingStep

    repository = folder.parent.parent
    whole = version_folder(repository, built.name, Role.DIRECT if built.configs else Role.MATCH)
    MatchingStep(version_folder(repository, built.name, Role.MATCHER), 0).open_pipeline("matcher")
    if built.detector:
        MatchingStep(whole, 0).open_pipeline("extractor")
    return f"loads, {built.computed_by}"


def main(name: str, *arguments: str) -> None:
    probes: dict[str, Callable[..., str]] = {
        probe.__name__: probe for probe in (triton, onnxruntime, nvrtc, tensorrt, plugins, model)
    }
    tf32.claim_process()
    try:
        answer = {"ok": True, "detail": probes[name](*arguments), "remedy": None}
    except ModuleNotFoundError as error:
        # The caller knows what to install.
        answer = {"ok": False, "detail": f"{error.name} is not installed"}
    except SetupFailure as error:
        answer = {"ok": False, "detail": error.cause, "remedy": error.remedy}
    except (Failure, PluginError) as error:
        answer = {"ok": False, "detail": str(error), "remedy": None}
    print(json.dumps(answer))


if __name__ == "__main__":
    main(*sys.argv[1:])
