"""One interface for running a network, with ONNX Runtime and TensorRT behind it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

# `matchserve doctor` uses this package where NumPy is not installed.
if TYPE_CHECKING:
    from matchserve_runtime.arrays import Tensors


class Runner(Protocol):
    """Not thread-safe: Triton gives each model instance one batch at a time."""

    def prepare(self, shapes: Sequence[Mapping[str, int]]) -> None:
        """Do now whatever would slow the first run at each of these values of the network's named dimensions."""

    def run(self, inputs: "Tensors") -> "Tensors": ...
