"""Other libraries' tensors on an NVIDIA GPU, which are known by DLPack. None of those libraries is imported."""

import sys
from typing import Any

DLPACK_CUDA = 2


def gpu_of(tensor: Any) -> int | None:
    """The number of the GPU that holds it, or None for anything else."""
    try:
        kind, index = tensor.__dlpack_device__()
    except (AttributeError, TypeError, ValueError, RuntimeError, BufferError):
        return None
    return int(index) if kind == DLPACK_CUDA else None


def cloned(tensor: Any) -> Any:
    """A copy on the GPU, in the order of the caller's stream. A kind of tensor with no such method cannot change."""
    if hasattr(tensor, "detach"):
        return tensor.detach().clone()
    return tensor.copy() if hasattr(tensor, "copy") else tensor


def exported(tensor: Any, stream: int) -> Any:
    """Its DLPack capsule. The library makes `stream` wait for the calling thread's current one."""
    if not _is_torch(tensor):
        return tensor.__dlpack__(stream=stream)
    # PyTorch exports only from its current GPU, and nothing that has a gradient.
    with sys.modules["torch"].cuda.device(tensor.device):
        return tensor.detach().__dlpack__(stream=stream)


def _is_torch(tensor: object) -> bool:
    return "torch" in sys.modules and isinstance(tensor, sys.modules["torch"].Tensor)


class Held:
    """A private copy of a tensor, which may be read later, in another thread or on another stream."""

    def __init__(self, tensor: Any) -> None:
        self.tensor, self._copied = cloned(tensor), None
        if _is_torch(tensor):
            self._copied = sys.modules["torch"].cuda.current_stream(tensor.device).record_event()
        elif "cupy" in sys.modules and isinstance(tensor, sys.modules["cupy"].ndarray):
            with tensor.device:
                self._copied = sys.modules["cupy"].cuda.get_current_stream().record()

    def ready(self) -> Any:
        """The copy, once it has been made."""
        if self._copied is not None:
            self._copied.synchronize()
        return self.tensor
