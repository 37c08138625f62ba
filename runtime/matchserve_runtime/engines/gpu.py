"""Asks the NVIDIA driver which GPU there is. Needs no package, so it also answers where TensorRT is not installed."""

import ctypes

# That of Ampere, which brought the instructions that the fused kernels are written in.
LOWEST_FUSED_CAPABILITY = (8, 0)


def _device(index: int) -> tuple[ctypes.CDLL, ctypes.c_int] | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device = ctypes.c_int()
    return None if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), index) else (driver, device)


def gpu_name(index: int = 0) -> str | None:
    found, name = _device(index), ctypes.create_string_buffer(256)
    return None if not found or found[0].cuDeviceGetName(name, len(name), found[1]) else name.value.decode()


def compute_capability(index: int = 0) -> tuple[int, int] | None:
    found, major, minor = _device(index), ctypes.c_int(), ctypes.c_int()
    if not found or found[0].cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), found[1]):
        return None
    return major.value, minor.value


def cuda_version() -> str | None:
    """The newest CUDA that the driver supports."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else f"{version.value // 1000}.{version.value % 1000 // 10}"


def driver_release() -> str | None:
    release = ctypes.create_string_buffer(80)
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    failed = library.nvmlInit_v2() or library.nvmlSystemGetDriverVersion(release, len(release))
    return None if failed else release.value.decode()
