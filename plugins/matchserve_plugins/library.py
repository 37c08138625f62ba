"""The plugins as shared libraries, for programs that run no Python."""

import itertools
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from matchserve_plugins.errors import PluginError
from matchserve_plugins.operators import INDEX_TYPES, REDUCTIONS, VALUE_TYPES

SOURCES = Path(__file__).parent
KERNELS = ("find_winners", "apply_updates", "finish_means")
DATA_TYPES = {"float32": "kFLOAT", "float16": "kHALF", "int32": "kINT32", "int64": "kINT64", "bool": "kBOOL"}
# The PTX of the last lets a newer GPU compile its own code.
ARCHITECTURES = (75, 80, 90)
RTX_LIBRARY = "libtensorrt_rtx.so"
# TensorRT for RTX 1.7 has the plugin registry of this mainline release.
RTX_LIKE_MAJOR = 11


@dataclass(frozen=True)
class PluginLibrary:
    """A folder that `compile_library` filled. TensorRT has two ways to load a library, and no file can serve both.

    Attributes:
        folder: The folder.
        is_embedded: Whether plans are to hold a copy of `embeddable`.
    """

    folder: Path
    is_embedded: bool = False

    @property
    def self_registering(self) -> Path:
        """The file for programs that just open it: Triton, Polygraphy, and trtexec's --staticPlugins."""
        return self.folder / "libmatchserve_scatter.so"

    @property
    def embeddable(self) -> Path:
        """The file for TensorRT's own `loadLibrary`, as with trtexec's --dynamicPlugins, and for storing in a plan."""
        return self.folder / "libmatchserve_scatter_embeddable.so"


def compile_library(
    folder: Path, headers: Path, tensorrt: Path, architectures: Sequence[int] = ARCHITECTURES
) -> PluginLibrary:
    """Compile both forms of the library with nvcc. This needs no GPU.

    Args:
        folder: Where they go. Earlier ones are replaced.
        headers: The folder with TensorRT's NvInferRuntime.h.
        tensorrt: The shared library that the plugins register with, such as libnvinfer.so.10.
        architectures: The compute capabilities to compile for, such as 86.
    """
    _require_matching(headers, tensorrt)
    if not shutil.which("nvcc"):
        raise PluginError("nvcc is not on PATH; install the CUDA toolkit, or add its bin folder to PATH")
    codes = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in architectures]
    codes.append(f"-gencode=arch=compute_{max(architectures)},code=compute_{max(architectures)}")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="matchserve-") as scratch:
        built = PluginLibrary(Path(scratch))
        # nvcc splits its arguments at commas and passes them to a shell, so it gets only links with plain names.
        for name, target in ("include", headers), ("sources", SOURCES), (tensorrt.name, tensorrt):
            (built.folder / name).symlink_to(target.absolute())
        (built.folder / "variants.h").write_text(_variants())
        # A linker reads these words as they are, whatever the path holds.
        quoted = re.sub(r"(\W)", r"\\\1", str(tensorrt.parent.absolute()))
        (built.folder / "linking").write_text(f"-rpath {quoted} -l:{tensorrt.name}")

        nvcc = ["nvcc", "-std=c++17", "-O2", "-Xcompiler=-fPIC,-fvisibility=hidden", "-I.", "-isystem=include"]
        _run([*nvcc, *codes, "--threads=0", "-c", "sources/scatter_plugin.cu", "-o", "plugin.o"], scratch)
        linked = [*nvcc, "-shared", "-Xlinker=--exclude-libs=ALL", "plugin.o", "sources/scatter_entry.cpp"]
        _run([*linked, "-DEMBEDDABLE", "-o", built.embeddable.name], scratch)
        _run([*linked, "-L.", "-Xlinker=@linking", "-o", built.self_registering.name], scratch)
        for file in built.self_registering, built.embeddable:
            # A server may have the earlier file mapped, so it is never written into.
            (folder / file.name).unlink(missing_ok=True)
            shutil.copy(file, folder)
    if tensorrt.name.startswith(RTX_LIBRARY) and tensorrt.parent.resolve() != folder.resolve():
        # The parser of RTX opens this name, which its wheel lacks.
        if (folder / RTX_LIBRARY).is_symlink():
            (folder / RTX_LIBRARY).unlink()
        (folder / RTX_LIBRARY).symlink_to(tensorrt.absolute())
    return PluginLibrary(folder.absolute())


def _require_matching(headers: Path, tensorrt: Path) -> None:
    """The registry's methods moved between major versions, so a library built on other headers would crash."""
    if not (headers / "NvInferVersion.h").is_file():
        raise PluginError(
            f"{headers} has no NvInferVersion.h; give the include folder of TensorRT's package, or of the same "
            "release of github.com/NVIDIA/TensorRT"
        )
    named = re.fullmatch(r"lib(nvinfer|tensorrt_rtx)\.so\.(\d+)[.\d]*", tensorrt.resolve().name)
    if not (named and tensorrt.is_file()):
        raise PluginError(f"{tensorrt} is not TensorRT's library; give the path of libnvinfer.so.N or {RTX_LIBRARY}.1")
    text = (headers / "NvInferVersion.h").read_text("utf-8")
    found = re.search(r"#define (?:TRT_MAJOR_\w+|NV_TENSORRT_MAJOR) (\d+)", text)
    major, is_rtx = int(found[1]) if found else 0, named[1] != "nvinfer"
    fitting = [int(named[2]), RTX_LIKE_MAJOR] if is_rtx else [int(named[2])]
    if not is_rtx and fitting[0] < 10:
        raise PluginError(f"{tensorrt} is older than TensorRT 10, which brought these plugins' interface; upgrade it")
    if major not in fitting:
        raise PluginError(
            f"{headers} is from TensorRT {major}, and a plugin built on it would crash {tensorrt.name}; give the "
            f"headers of {'TensorRT for RTX, or of ' * is_rtx}TensorRT {fitting[-1]}"
        )


def _variants() -> str:
    """C++ that includes scatter.cu once for each type and reduction, as NVRTC compiles it, and lists the kernels."""
    lines, rows = [], []
    for value, index, reduction in itertools.product(VALUE_TYPES, INDEX_TYPES, REDUCTIONS):
        if (value, reduction) == ("bool", "mean"):
            continue
        name = f"{reduction}_{value}_{index}"
        # One kernel serves both operators, since a ScatterND is given a negative axis.
        macros = {"Value": VALUE_TYPES[value], "Index": VALUE_TYPES[index], "REDUCTION": reduction.upper()}
        macros |= {"ELEMENTS": "(g.axis >= 0)"} | {kernel: f"{kernel}_{name}" for kernel in KERNELS}
        lines += [f"#define {macro} {meaning}" for macro, meaning in macros.items()]
        lines += [f"namespace {name} {{", '#include "sources/scatter.cu"', "}", *(f"#undef {one}" for one in macros)]
        kernels = ", ".join(f"(const void*){name}::{kernel}_{name}" for kernel in KERNELS)
        rows.append(f'{{DataType::{DATA_TYPES[value]}, DataType::{DATA_TYPES[index]}, "{reduction}", {kernels}}},')
    return "\n".join([*lines, "const Variant VARIANTS[] = {", *rows, "};", ""])


def _run(command: list[str], folder: str) -> None:
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if ended.returncode:
        said = "\n".join((ended.stdout + ended.stderr).splitlines()[:12])
        raise PluginError(f"nvcc failed; check that it has a g++, and knows every --architecture. It said:\n{said}")
