"""Compiles CUDA source with NVRTC and launches it, in whichever context is current."""

import ctypes
import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from cuda.bindings import driver, nvrtc

from matchserve_plugins.errors import PluginError

BLOCK_THREADS = 256
OLDEST_ARCHITECTURE = 75
HOPPER = 9, 0


class CodeCache(Protocol):
    """Where machine code is kept from one process to the next."""

    def read(self, key: str) -> bytes | None: ...

    def write(self, key: str, code: bytes) -> None: ...


code_cache: CodeCache | None = None


def checked(result: tuple[Any, ...], error: type[Exception] = PluginError) -> Any:
    """The value that a call of CUDA's driver or of NVRTC returned after its status. A bad status raises `error`."""
    status, *values = result
    if int(status) != 0:
        if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
            raise error("the GPU is out of memory; stop other work on it, or serve fewer models")
        raise error(f"CUDA failed with {status.name}; check the driver with nvidia-smi")
    return values[0] if values else None


@functools.cache
def compile_source(source: str, definitions: tuple[str, ...], architecture: str) -> bytes:
    """Machine code for an architecture such as sm_90. This needs no GPU."""
    try:
        program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    except RuntimeError as error:
        raise PluginError(f"NVRTC cannot be loaded ({error}); run `pip install nvidia-cuda-nvrtc`") from error
    try:
        options = [f"--gpu-architecture={architecture}", "--std=c++17", "-default-device"]
        options += [f"-D{one}" for one in definitions]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if int(status) != 0:
            log = b" " * checked(nvrtc.nvrtcGetProgramLogSize(program))
            nvrtc.nvrtcGetProgramLog(program, log)
            remedy = "for a GPU newer than it knows, run `pip install --upgrade nvidia-cuda-nvrtc`"
            if int(architecture.removeprefix("sm_").rstrip("af")) < OLDEST_ARCHITECTURE:
                remedy = "CUDA 13 has dropped that GPU, so use the CPU, with --engine onnxruntime"
            raise PluginError(
                f"NVRTC cannot compile for {architecture} ({log.decode(errors='replace').strip(chr(0)).strip()}); "
                f"{remedy}"
            )
        code = b" " * checked(nvrtc.nvrtcGetCUBINSize(program))
        checked(nvrtc.nvrtcGetCUBIN(program, code))
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _device_attribute(name: str) -> int:
    attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(checked(driver.cuDeviceGetAttribute(attribute, checked(driver.cuCtxGetDevice()))))


def compute_capability() -> tuple[int, int]:
    return _device_attribute("COMPUTE_CAPABILITY_MAJOR"), _device_attribute("COMPUTE_CAPABILITY_MINOR")


def multiprocessor_count() -> int:
    return _device_attribute("MULTIPROCESSOR_COUNT")


@functools.cache
def _module(source: str, definitions: tuple[str, ...], _context: int) -> Any:
    major, minor = compute_capability()
    # The suffix allows the instructions that only Hopper has.
    recipe = source, definitions, f"sm_{major}{minor}{'a' * ((major, minor) == HOPPER)}"
    key = hashlib.sha256(repr(recipe).encode()).hexdigest()
    if not (code := code_cache and code_cache.read(key)):
        code = compile_source(*recipe)
        if code_cache:
            code_cache.write(key, code)
    return checked(driver.cuModuleLoadData(code))


@dataclass(frozen=True)
class Kernel:
    """Its first launch in a context compiles it."""

    source: str = field(repr=False)
    definitions: tuple[str, ...]
    name: str
    threads: int = BLOCK_THREADS
    shared_bytes: int = 0

    def launch(self, grid: Sequence[int], stream: int, *arguments: Any, early: bool = False) -> None:
        """An argument is an address or an int, a float, or a ctypes value.

        With `early`, a GPU that can will start the kernel while the one before it drains, so it must wait for that.
        """
        function = _function(self, int(checked(driver.cuCtxGetCurrent())))
        values = list(map(as_ctypes, arguments))
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = self.threads, 1, 1
        config.sharedMemBytes, config.hStream = self.shared_bytes, stream
        if early and compute_capability() >= HOPPER:
            overlap = driver.CUlaunchAttribute()
            overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1
        checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(addresses), 0))


@functools.cache
def _function(kernel: Kernel, context: int) -> Any:
    module = _module(kernel.source, kernel.definitions, context)
    function = checked(driver.cuModuleGetFunction(module, kernel.name.encode()))
    if kernel.shared_bytes:
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(function, limit, kernel.shared_bytes))
    return function


def as_ctypes(argument: Any) -> Any:
    # A 32-bit parameter reads the low half of a 64-bit value.
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    return ctypes.c_float(argument) if isinstance(argument, float) else argument


def clear(address: int, size: int, stream: int) -> None:
    """`size` is a multiple of 4 bytes."""
    checked(driver.cuMemsetD32Async(address, 0, size // 4, stream))


def launch(
    source: str, definitions: tuple[str, ...], name: str, threads: int, arguments: Sequence[Any], stream: int
) -> None:
    """At least `threads` threads, along one axis."""
    Kernel(source, definitions, name).launch([-(-threads // BLOCK_THREADS)], stream, *arguments)
