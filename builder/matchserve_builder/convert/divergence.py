"""Finds the first tensor at which a converted model parts from the original."""

from collections.abc import Callable

import onnx

from matchserve_builder.convert.dataflow import DataFlow, label, with_outputs
from matchserve_builder.convert.original import Original
from matchserve_runtime.arrays import Tensors
from matchserve_runtime.checks.samples import Sample, error_of

# Every tensor of a large model at once would not fit in memory, so the search narrows in rounds.
TENSORS_PER_ROUND = 48

Converter = Callable[[onnx.ModelProto, Sample], Tensors]


def first_divergence(
    original: Original, repaired: onnx.ModelProto, inputs: Tensors, tolerance: float, convert_and_run: Converter
) -> str | None:
    """Describe that tensor. There may be none, since making inner tensors outputs changes what TensorRT fuses."""
    flow, kept = DataFlow(original.model.graph), DataFlow(repaired.graph).producer
    names = [name for name in flow.producer if name in kept and name in flow.from_values]
    found = None
    while names:
        step = -(-len(names) // TENSORS_PER_ROUND)
        tried = names[::-step][::-1]
        expected = original.run(inputs, tried)
        actual = convert_and_run(with_outputs(repaired, tried), Sample(inputs, expected))
        errors = {name: error_of(actual[name], expected[name]) for name in tried}
        wrong = next((name for name in tried if not errors[name] <= tolerance), None)
        if wrong is None:
            break
        found = f"{wrong!r}, from {label(flow.producer[wrong])}, off by {errors[wrong]:.2g}"
        at = names.index(wrong)
        names = names[max(0, at - step + 1) : at]
    return found
