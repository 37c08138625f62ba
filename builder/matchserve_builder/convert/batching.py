"""Decides whether Triton may join requests along their first axis. A wrong yes would mix callers' data.

So the graph must prove, node by node, that rows stay apart, and a trial must agree.
"""

import numpy as np
import onnx_ir as ir

from matchserve_builder.convert import axes, repairs
from matchserve_builder.convert.original import SMALLEST, USUAL, Original
from matchserve_builder.convert.profiles import Profile
from matchserve_builder.convert.rewriting import Declined
from matchserve_runtime.arrays import Tensors
from matchserve_runtime.checks.samples import error_of
from matchserve_runtime.errors import BadInput

# ONNX Runtime may sum in another order at another batch size.
ROUNDING = {"float16": 1e-2, "float32": 1e-4, "float64": 1e-4}


def obstacle(original: Original, profile: Profile, samples: list[Tensors]) -> str | None:
    """Why the model's requests cannot be batched, if they cannot."""
    try:
        _require_shared_first_axis(original, profile)
        _require_proof(original)
        _require_agreement(original, profile, samples)
    except Declined as reason:
        return str(reason)
    return None


def _require_shared_first_axis(original: Original, profile: Profile) -> None:
    """Triton's own conditions, and those without which it would refuse a request that the model takes."""
    first = original.inputs[0]
    for spec in original.inputs:
        low, _, high = profile.shapes[spec.name]
        if len(low) < 2:
            raise Declined(f"{spec.name} has fewer than two axes, and Triton needs one beside the batch's")
        if not 0 < 2 * low[0] <= high[0]:
            reach = f"is always {low[0]}" if low[0] == high[0] else f"goes from {low[0]} to {high[0]}"
            raise Declined(f"the first axis of {spec.name} {reach}, and it must start above 0 and hold two requests")
        # Otherwise one of them may have a single row, which is broadcast.
        is_same = spec is first or (spec.shape[:1] == first.shape[:1] and spec.shape[:1] not in ([], ["?"]))
        if not is_same or [low[0], high[0]] != [end[0] for end in profile.shapes[first.name][::2]]:
            raise Declined(f"the first axes of {first.name} and {spec.name} differ in their name or their range")


def _require_proof(original: Original) -> None:
    graph = ir.from_proto(repairs.apply(repairs.FOR_ANY_ENGINE, original.model)[0]).graph
    followed = axes.Followed(graph, dict.fromkeys(graph.inputs, 0))
    try:
        for node in graph.all_nodes():
            axes.follow(followed, node)
    except Declined as reason:
        raise Declined(f"rows must be independent along the first axis, and {reason}") from None
    for output in graph.outputs:
        if followed.axis(output) != 0:
            raise Declined(f"the first axis of {output.name} is not that of the inputs")


def _require_agreement(original: Original, profile: Profile, samples: list[Tensors]) -> None:
    shapes = {name: [[limits[SMALLEST][0], *limits[USUAL][1:]]] * 3 for name, limits in profile.shapes.items()}
    try:
        first = original.random_sample(Profile(shapes, {}), USUAL, samples)
        other = {name: np.ascontiguousarray(np.flip(array)) for name, array in first.inputs.items()}
        parts = first.outputs, original.run(other)
        joined = original.run({name: np.concatenate([first.inputs[name], other[name]]) for name in other})
    except BadInput:
        raise Declined("the model does not run on two made-up requests, each alone and both joined") from None
    rows = len(next(iter(other.values())))
    for name, found in joined.items():
        if any(part[name].shape[:1] != (rows,) for part in parts):
            raise Declined(f"{name} does not have one row for each row of the inputs")
        apart = np.concatenate([part[name] for part in parts])
        if not error_of(found, apart) <= ROUNDING.get(found.dtype.name, 0):
            raise Declined(f"{name} changes when two requests are joined")
