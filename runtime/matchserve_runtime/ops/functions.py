"""A network that is a function of arrays: an ONNX session, or a user's own matcher."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from matchserve_runtime.arrays import Tensors
from matchserve_runtime.devices import Lane, Lengths, OnDevice, Spec
from matchserve_runtime.store.manifest import TensorSpec


def specs_at(specs: Sequence[TensorSpec], lengths: Lengths) -> dict[str, Spec]:
    return {spec.name: Spec(spec.shape_at(lengths), spec.dtype) for spec in specs}


@dataclass(frozen=True)
class Function:
    lane: Lane
    function: Callable[[Tensors], Tensors]
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]

    def tensors(self, lengths: Lengths) -> dict[str, Spec]:
        return specs_at([*self.inputs, *self.outputs], lengths)

    def enqueue(self, lengths: Lengths, at: OnDevice) -> None:
        inputs, outputs = ({spec.name: at[spec.name] for spec in side} for side in (self.inputs, self.outputs))
        self.lane.call(self.function, inputs, outputs)
