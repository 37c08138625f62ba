"""Asks the NVIDIA driver which GPU there is. Needs no package, so it also answers where TensorRT is not installed."""

import ctypes

# This is Ampere's, which brought the instructions that the fused kernels are written in.
LOWEST_FUSED_CAPABILITY = (8, 0)
DRIVER, MANAGEMENT = "libcuda.so.1", "libnvidia-ml.so.1"


def _call(library: str, function: str, *arguments: object) -> bool:
    """Whether the library is there, and the call succeeded."""
    try:
        return not ctypes.CDLL(library)[function](*arguments)
    except OSError:
        return False


def _ask_device(index: int, function: str, *arguments: object) -> bool:
    device = ctypes.c_int()
    found = _call(DRIVER, "cuInit", 0) and _call(DRIVER, "cuDeviceGet", ctypes.byref(device), index)
    return found and _call(DRIVER, function, *arguments, device)


def gpu_name(index: int = 0) -> str | None:
    name = ctypes.create_string_buffer(256)
    return name.value.decode() if _ask_device(index, "cuDeviceGetName", name, len(name)) else None


def compute_capability(index: int = 0) -> tuple[int, int] | None:
    major, minor = ctypes.c_int(), ctypes.c_int()
    found = _ask_device(index, "cuDeviceComputeCapability", ctypes.byref(major), ctypes.byref(minor))
    return (major.value, minor.value) if found else None


def cuda_version() -> str | None:
    """The newest CUDA that the driver supports."""
    version = ctypes.c_int()
    found = _call(DRIVER, "cuDriverGetVersion", ctypes.byref(version))
    return f"{version.value // 1000}.{version.value % 1000 // 10}" if found else None


def driver_release() -> str | None:
    release = ctypes.create_string_buffer(80)
    found = _call(MANAGEMENT, "nvmlInit_v2") and _call(MANAGEMENT, "nvmlSystemGetDriverVersion", release, len(release))
    return release.value.decode() if found else None
