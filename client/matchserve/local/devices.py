"""From `load`'s `device` to an engine and a GPU."""

import re
import warnings
from typing import NamedTuple

from matchserve.errors import InputError, MatchserveError
from matchserve_runtime.engines import tensorrt_library
from matchserve_runtime.engines.gpu import gpu_name
from matchserve_runtime.store.manifest import ONNX_RUNTIME, TENSORRT, TENSORRT_RTX

AUTO, CPU = "auto", "cpu"
INSTALL = "install matchserve's local-rtx extra"
NO_GPU = "check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES"


class Target(NamedTuple):
    """What a preset is built for. `gpu` is None on the CPU."""

    engine: str
    gpu: int | None = None


def device_named(device: object) -> int | str:
    """`AUTO`, `CPU`, or the number of a GPU that is there. A torch.device is read as it prints."""
    if (name := str(device).strip().lower()) in (AUTO, CPU):
        return name
    if not (found := re.fullmatch(r"cuda(?::(\d{1,4}))?", name)):
        raise InputError(f"device is {device!r}; give 'auto', 'cpu', 'cuda' or 'cuda:N'")
    if gpu_name(index := int(found[1] or 0)) is None:
        raise MatchserveError(f"no NVIDIA GPU is visible as cuda:{index}; {NO_GPU}, or give device='cpu'")
    return index


def choose_device(device: object) -> Target:
    if (named := device_named(device)) == CPU:
        return Target(ONNX_RUNTIME)
    engine = next(filter(tensorrt_library.is_installed, (TENSORRT, TENSORRT_RTX)), None)
    if isinstance(named, int):
        if engine is None:
            raise MatchserveError(f"device={device!r} needs TensorRT, which is not installed; {INSTALL}")
        return Target(engine, named)
    gpu = gpu_name()
    if gpu and engine:
        return Target(engine, 0)
    if gpu or engine:
        cause = f"TensorRT is not installed; to use the {gpu}, {INSTALL}" if gpu else f"no GPU is visible; {NO_GPU}"
        warnings.warn(f"matchserve runs on the CPU, because {cause}. device='cpu' silences this", stacklevel=3)
    return Target(ONNX_RUNTIME)
