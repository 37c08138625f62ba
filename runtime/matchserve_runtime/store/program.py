"""How a user's own ONNX model is stored: stages that run in order, each a graph, a plan or a scatter kernel."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from matchserve_runtime.errors import BadInput
from matchserve_runtime.store.manifest import TensorSpec

# `matchserve doctor` reads programs where NumPy is not installed.
if TYPE_CHECKING:
    from matchserve_runtime.arrays import Tensors

# The smallest, the usual and the largest of a shape, or of an integer tensor's values.
Range = list[list[int]]


@dataclass(frozen=True)
class Stage:
    inputs: list[str]
    outputs: list[str]
    # An ONNX graph or a plan. None for a scatter, whose inputs are data, indices and updates.
    file: str | None = None
    sha256: str = ""
    # A scatter's operator, reduction and axis.
    scatter: dict[str, Any] = field(default_factory=dict)
    # Whether the graph keeps a scatter on which ONNX Runtime's threads could race.
    serial: bool = False


@dataclass(frozen=True)
class Program:
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    shapes: dict[str, Range]
    # The ranges of the inputs whose values decide a shape in a plan.
    values: dict[str, Range]
    stages: list[Stage]
    # Tensors that count indices out of range, and the node whose indices each one watches.
    guards: dict[str, str]
    holds_plugins: bool

    @property
    def files(self) -> dict[str, str]:
        return {stage.file: stage.sha256 for stage in self.stages if stage.file}

    def require_in_profile(self, inputs: "Tensors") -> None:
        for name, limits in self.shapes.items():
            _require_within(name, "shape", list(inputs[name].shape), limits, "--shape")
        for name, limits in self.values.items():
            _require_within(name, "value", inputs[name].ravel().tolist(), limits, "--values")


def _require_within(name: str, what: str, found: list[int], limits: Range, flag: str) -> None:
    low, _, high = limits
    if len(found) != len(low) or not all(a <= b <= c for a, b, c in zip(low, found, high, strict=True)):
        allowed = f"{low}" if low == high else f"{low} to {high}"
        raise BadInput(f"{name} has {what} {found}, and the model takes {allowed}; convert it with a wider {flag}")
