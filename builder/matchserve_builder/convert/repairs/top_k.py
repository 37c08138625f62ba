"""Splits a TopK above TensorRT's limit into rounds, each of which strikes out what it took."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import rewriter

LIMIT = 3840


def _constant(value: ir.Value) -> int | None:
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else int(tensor.numpy().item())


def _upper_bound(k: ir.Value) -> int | None:
    """A constant, or the constant in the `min(limit, candidates)` that exports use for small images."""
    node = k.producer()
    if node is None or node.op_type not in ("Min", "Reshape", "Unsqueeze", "Cast"):
        return _constant(k)
    operands = node.inputs if node.op_type == "Min" else node.inputs[:1]
    return min((bound for one in operands if one and (bound := _upper_bound(one)) is not None), default=None)


class _LargeTopK(rewriter.RewriteRuleClassBase):
    def pattern(self, op: Any, x: Any, k: Any) -> Any:
        return op.TopK(x, k, _outputs=["values", "indices"])

    def check(self, context: Any, x: Any, k: Any, **_: Any) -> Any:  # type: ignore[override]
        return x.dtype is not None and (_upper_bound(k) or 0) > LIMIT

    def rewrite(self, op: Any, x: Any, k: Any, values: Any, **_: Any) -> Any:
        def constant(value: object, dtype: Any = np.int64) -> Any:
            return op.Constant(value=ir.tensor(np.array(value, dtype)))

        attributes, dtype, bound = values.producer().attributes, x.dtype.numpy(), _upper_bound(k) or 0
        axis, largest = attributes.get_int("axis", -1), attributes.get_int("largest", 1)
        struck, worst = _worst_two(dtype, largest=bool(largest))
        # Nothing real may tie with what is struck out.
        ranked = (op.Max if largest else op.Min)(x, constant(worst, dtype))
        if _constant(k) is None:
            # The input may be shorter than the bound, so it is padded with values that always lose.
            shape = op.ScatterElements(op.Shape(x), constant([axis]), constant([bound]))
            ranked = op.Concat(ranked, op.Expand(constant(struck, dtype), shape), axis=axis)
        rounds = []
        for taken in range(0, bound, LIMIT):
            count = constant([min(LIMIT, bound - taken)])
            best, at = op.TopK(ranked, count, axis=axis, largest=largest, _outputs=2)
            ranked = op.ScatterElements(ranked, at, op.Expand(constant(struck, dtype), op.Shape(best)), axis=axis)
            rounds.append(at)
        indices = op.Slice(op.Concat(*rounds, axis=axis), constant([0]), k, constant([axis]))
        return op.GatherElements(x, indices, axis=axis), indices


def _worst_two(dtype: np.dtype[Any], *, largest: bool) -> tuple[float, float]:
    if dtype.kind == "f":
        # TensorRT computes float64 in float32.
        finite = float(min(np.finfo(dtype).max, np.finfo(np.float32).max))
        return (-np.inf, -finite) if largest else (np.inf, finite)
    limits = np.iinfo(dtype)
    return (limits.min, limits.min + 1) if largest else (limits.max, limits.max - 1)


def repair(model: ir.Model) -> str | None:
    rule = _LargeTopK.rule()  # type: ignore[no-untyped-call]
    count = rewriter.RewriteRuleSet([rule]).apply_to_model(model)
    return f"TopK: split {count} above TensorRT's limit of {LIMIT} into rounds" if count else None
