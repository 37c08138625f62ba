"""Asks the NVIDIA driver which GPU there is. Needs no package, so it also answers where TensorRT is not installed."""

import ctypes

# This is Ampere's, which brought the instructions that the fused kernels are written in.
LOWEST_FUSED_CAPABILITY = (8, 0)
# This is the oldest that TensorRT 10 and CUDA 13 support.
TURING = (7, 5)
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


def too_old(index: int = 0) -> str | None:
    """Why TensorRT cannot use this GPU, if its age is the reason."""
    major, minor = compute_capability(index) or TURING
    return f"it has compute capability {major}.{minor}, and TensorRT needs 7.5" if (major, minor) < TURING else None


def outdated_driver() -> str | None:
    """Why the packages of our extras, which are built for CUDA 13, cannot use this driver, if they cannot."""
    version = cuda_version()
    is_old = version is not None and float(version) < 13
    return f"its driver stops at CUDA {version}; install NVIDIA's driver 580 or later" if is_old else None


def driver_release() -> str | None:
    release = ctypes.create_string_buffer(80)
    found = _call(MANAGEMENT, "nvmlInit_v2") and _call(MANAGEMENT, "nvmlSystemGetDriverVersion", release, len(release))
    return release.value.decode() if found else None
