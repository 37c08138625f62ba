"""Proves that the indices of a scatter never repeat, whatever the inputs are."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from matchserve_builder.convert.dataflow import DataFlow, attributes_of
from matchserve_builder.convert.rewriting import SAFE_INDICES, metadata_of
from matchserve_runtime.arrays import Array

# These give each element of their first input at most once.
REARRANGING = ("Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
INDEX_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)

# The shape of a scatter's data, and its indices.
Operands = tuple[tuple[int, ...], Array]


@dataclass(frozen=True)
class Verdict:
    is_distinct: bool
    # Completes "because ...".
    reason: str


FROM_SHAPES = Verdict(True, "its indices follow from shapes and do not repeat")
UNPROVED, REPEATING = Verdict(False, "its indices may repeat"), Verdict(False, "its indices repeat")


def from_structure(flow: DataFlow, node: onnx.NodeProto) -> Verdict:
    indices = node.input[1]
    if metadata_of(node, SAFE_INDICES):
        return Verdict(True, "its indices are a permutation")
    if node.op_type == "ScatterND":
        source = flow.made_by(indices, "Transpose")
        if source and flow.made_by(source.input[0], "NonZero"):
            return Verdict(True, "its indices come from a NonZero")
        if _is_grid(flow, indices):
            return FROM_SHAPES
    else:
        axis, shape = attributes_of(node).get("axis", 0), flow.shape(indices)
        ranking = flow.made_by(indices, "TopK")
        if ranking and ranking.output[1] == indices:
            apart = attributes_of(ranking).get("axis", -1) - axis
            if apart == 0 or abs(apart) == len(shape):
                return Verdict(True, "its indices come from a TopK")
        if shape and shape[axis] == 1:
            return Verdict(True, "it has one index along its axis")
    return FROM_SHAPES if _all_differ(flow, indices) else UNPROVED


def from_trials(node: onnx.NodeProto, trials: Sequence[Operands], *, is_constant: bool) -> Verdict:
    """`trials` take in both ends of the profile. They prove something only of indices that never change."""
    if any(_repeats(node, *trial) for trial in trials):
        return REPEATING
    shapes, indices = np.array([shape for shape, _ in trials]), trials[0][1]
    if node.op_type == "ScatterND":
        axes = dict(enumerate(np.moveaxis(indices, -1, 0)))
    else:
        axes = {attributes_of(node).get("axis", 0): indices}
    # At a length that was not tried, an index from the end could meet one from the start.
    could_meet = any(
        np.ptp(shapes[:, axis]) and at.size and at.min() < 0 <= at.max() and np.ptp(at) >= shapes[:, axis].min()
        for axis, at in axes.items()
    )
    return FROM_SHAPES if is_constant and not could_meet else UNPROVED


def _all_differ(flow: DataFlow, name: str) -> bool:
    """Whether no two elements of a tensor can name the same position."""
    if (values := flow.constant(name)) is not None:
        one_sign = (values >= 0).all() or (values < 0).all()
        return bool(values.dtype.kind == "i" and one_sign and len(np.unique(values)) == values.size)
    if counting := flow.made_by(name, "Range"):
        start, step = (flow.constant(counting.input[position]) for position in (0, 2))
        return start is not None and step is not None and bool(start.dtype.kind == "i" and start >= 0 and step > 0)
    node = flow.made_by(name, "Cast", *REARRANGING)
    is_exact = node and (node.op_type != "Cast" or attributes_of(node)["to"] in INDEX_TYPES)
    return bool(node and is_exact and _all_differ(flow, node.input[0]))


def _is_grid(flow: DataFlow, name: str) -> bool:
    """PyTorch writes `x[:, a:b, c] = y` as coordinate vectors, each expanded to the shape of their sum."""
    joined = flow.made_by(name, "Concat")
    if joined is None or attributes_of(joined)["axis"] != -1:
        return False
    vectors, terms = set(), set()
    for column in joined.input:
        lifted = flow.made_by(column, "Unsqueeze")
        expanded = lifted and _is_last_axis(flow, lifted) and flow.made_by(lifted.input[0], "Expand")
        if not expanded or not (total := _shaped_like(flow, expanded.input[1])):
            return False
        vectors.add(expanded.input[0])
        terms |= _terms(flow, total)

    # Then each axis of the grid is spanned by a vector whose elements all differ.
    def is_single(term: str) -> bool:
        values = flow.constant(term)
        return values is not None and values.size == 1

    return all(is_single(term) or (term in vectors and _all_differ(flow, term)) for term in terms | vectors)


def _is_last_axis(flow: DataFlow, unsqueeze: onnx.NodeProto) -> bool:
    axes = flow.constant(unsqueeze.input[1]) if len(unsqueeze.input) > 1 else attributes_of(unsqueeze)["axes"]
    return axes is not None and np.ravel(axes).tolist() == [-1]


def _shaped_like(flow: DataFlow, shape: str) -> str | None:
    # The exporter turns each length of -1 into 1, and a real shape has none.
    if (choice := flow.made_by(shape, "Where")) and (test := flow.made_by(choice.input[0], "Equal")):
        product = flow.made_by(test.input[1], "Mul")
        marker = flow.constant(product.input[1] if product else test.input[1])
        if test.input[0] == choice.input[2] and marker is not None and (marker == -1).all():
            shape = choice.input[2]
    reader = flow.made_by(shape, "Shape")
    return reader.input[0] if reader and attributes_of(reader) in ({}, {"start": 0}) else None


def _terms(flow: DataFlow, name: str) -> set[str]:
    total = flow.made_by(name, "Add")
    return _terms(flow, total.input[0]) | _terms(flow, total.input[1]) if total else {name}


def _repeats(node: onnx.NodeProto, shape: tuple[int, ...], indices: Array) -> bool:
    if indices.size == 0:
        return False
    if node.op_type == "ScatterND":
        rows = np.ravel_multi_index(tuple(np.moveaxis(indices, -1, 0)), shape[: indices.shape[-1]], "wrap")
        ordered, axis = np.sort(rows, axis=None), 0
    else:
        axis = attributes_of(node).get("axis", 0)
        ordered = np.sort(indices % shape[axis], axis=axis)
    return not np.diff(ordered, axis=axis).all()
