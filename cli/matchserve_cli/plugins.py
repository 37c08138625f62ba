"""Compile the scatter plugins into a shared library, for trtexec, Polygraphy and Triton's stock backend."""

import argparse
import importlib.util
import sys
from pathlib import Path

from matchserve_cli.common import DEFAULT_REPOSITORY, say, user_path
from matchserve_plugins import PluginError
from matchserve_plugins.library import ARCHITECTURES, compile_library
from matchserve_runtime.errors import BadInput, Failure
from matchserve_runtime.files import require_writable

LIBRARIES = ("libnvinfer.so.*", "libtensorrt_rtx.so.*")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--headers", type=user_path, required=True, metavar="DIR", help="the folder with TensorRT's NvInferRuntime.h"
    )
    parser.add_argument(
        "--tensorrt",
        type=user_path,
        metavar="F.so",
        help="TensorRT's library (default: the one beside the headers, or else that of the installed package)",
    )
    parser.add_argument(
        "--architecture",
        dest="architectures",
        type=int,
        action="append",
        metavar="N",
        help=f"a compute capability, such as 86; may be repeated (default: {', '.join(map(str, ARCHITECTURES))})",
    )
    parser.add_argument(
        "--out",
        type=user_path,
        default=Path("scatter_plugins"),
        metavar="DIR",
        help="the folder to write to (default: ./scatter_plugins)",
    )
    parser.set_defaults(repository=DEFAULT_REPOSITORY)


def run(options: argparse.Namespace) -> None:
    require_writable(options.out / "library", "--out")
    headers = options.headers / "include" if (options.headers / "include").is_dir() else options.headers
    tensorrt = options.tensorrt or _find_tensorrt(headers.absolute())
    say(f"Compiling for {tensorrt}")
    try:
        library = compile_library(options.out, headers, tensorrt, options.architectures or ARCHITECTURES)
    except PluginError as error:
        raise Failure(str(error)) from error
    print(f"Wrote {library.self_registering}, for Triton, Polygraphy and trtexec's --staticPlugins")
    print(f"Wrote {library.embeddable}, for trtexec's --dynamicPlugins and for storing in a plan")


def _find_tensorrt(headers: Path) -> Path:
    """NVIDIA's archives have lib beside include, Debian's packages add a folder to each, and wheels have no headers."""
    folders = [headers.parent / "lib", headers.parent / "lib64", headers.parent.parent / "lib" / headers.name]
    for package in "tensorrt_libs", "tensorrt_rtx_libs":
        folders += (
            map(Path, spec.submodule_search_locations or ()) if (spec := importlib.util.find_spec(package)) else ()
        )
    for file in (file for folder in folders for pattern in LIBRARIES for file in sorted(folder.glob(pattern))):
        return file
    raise BadInput(f"TensorRT's library is neither beside {headers} nor in {sys.prefix}; give its path as --tensorrt")
