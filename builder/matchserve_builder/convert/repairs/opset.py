"""Upgrades an old opset to the one that our own graphs, and the other repairs, are written in."""

import onnx_ir as ir
from onnxscript import version_converter

from matchserve_builder.graphs.graph import IR_VERSION, OPSET
from matchserve_runtime.errors import BadInput


def repair(model: ir.Model) -> str | None:
    before = model.opset_imports.get("", OPSET)
    if before >= OPSET:
        return None
    version_converter.convert_version(model, OPSET, fallback=True)
    if model.opset_imports[""] != OPSET:
        raise BadInput(f"ONNX cannot upgrade this model from opset {before}; export it at opset {OPSET} or later")
    model.ir_version = max(model.ir_version, IR_VERSION)
    return f"opset: upgraded from {before} to {OPSET}"
