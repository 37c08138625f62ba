"""Small changes to a graph, one kind to a file. Each takes an `ir.Model`, and says what it changed, if anything."""

import logging
from collections.abc import Callable, Iterable

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from matchserve_builder.convert.repairs import (
    attention,
    batched_scan,
    constants,
    deform_conv,
    early_reductions,
    half_precision,
    masked_assignment,
    max_pool,
    opset,
    pool_indices,
    selections,
    shapes,
    top_k,
)

Repair = Callable[[ir.Model], str | None]

# A model may need these before it runs at all, so the reference has them too.
FOR_VALIDITY: list[Repair] = [early_reductions.repair, shapes.repair, max_pool.repair]
FOR_ANY_ENGINE: list[Repair] = [batched_scan.repair, opset.repair, constants.repair]
FOR_TENSORRT: list[Repair] = [
    masked_assignment.repair,
    selections.repair,
    attention.repair,
    deform_conv.repair,
    pool_indices.repair,
    top_k.repair,
]
FOR_FP16: list[Repair] = [half_precision.repair]

# They log what they decline to do, with tracebacks. The check shows whether it mattered.
for library in "onnx_ir", "onnxscript":
    logging.getLogger(library).setLevel(logging.CRITICAL)


def apply(repairs: Iterable[Repair], proto: onnx.ModelProto) -> tuple[onnx.ModelProto, list[str]]:
    """A repaired copy, and what changed."""
    model = ir.from_proto(proto)
    ir.passes.Sequential(common.InlinePass(), common.TopologicalSortPass(), common.NameFixPass())(model)
    notes = [note for repair in repairs if (note := repair(model))]
    ir.passes.Sequential(common.RemoveUnusedNodesPass(), common.OutputFixPass(), common.NameFixPass())(model)
    return ir.to_proto(model), notes
