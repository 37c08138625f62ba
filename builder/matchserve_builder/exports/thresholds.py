"""Finds the threshold that an export applies to its own scores, below which no request can reach."""

from collections.abc import Iterator

import numpy as np

from matchserve_builder.convert.dataflow import DataFlow
from matchserve_builder.exports.source import Source
from matchserve_runtime.arrays import Array, Tensors

COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")


def applied_threshold(source: Source, inputs: Tensors, output: str, kept: Array) -> float:
    """The threshold behind `output` for these inputs, or 0 if there is none.

    A graph compares many things with constants, so `kept` tells which is meant. It holds the scores of what passed,
    or for a model that gives no scores, whether each keypoint did.
    """
    compared = list(_comparisons(source.flow, output))
    if not compared or not kept.any():
        return 0
    found, limits = source.original.run(inputs, dict(compared)), [0.0]
    for tensor, limit in compared:
        values = found[tensor].ravel()
        if kept.dtype == bool:
            is_score = 0 < limit < 1 and len(values) == len(kept) and (values[kept] >= limit).all()
            limits += [limit] if is_score else []
            continue
        with np.errstate(over="ignore"):
            # It may be their logarithms that are compared.
            for scores, bound in (values, limit), (np.exp(values), float(np.exp(limit))):
                limits += [bound] if bound <= kept.min() and _are_among(kept, scores) else []
    return float(f"{max(limits):.6g}")


def _comparisons(flow: DataFlow, output: str) -> Iterator[tuple[str, float]]:
    for node in flow.needed_for([output]):
        if node.op_type in COMPARISONS:
            for tensor, other in node.input, node.input[::-1]:
                limit = flow.constant(other)
                if tensor in flow.from_values and limit is not None and limit.size == 1 and limit.dtype.kind == "f":
                    yield tensor, float(limit.item())


def _are_among(wanted: Array, values: Array) -> bool:
    ordered = np.append(np.sort(values, axis=None), np.inf)
    nearest = ordered[np.searchsorted(ordered, wanted * (1 - 1e-6))]
    return bool(np.allclose(nearest, wanted, rtol=2e-6, atol=0))
