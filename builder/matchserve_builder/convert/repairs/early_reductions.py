"""Removes `reduction="none"` from a scatter in an opset that has no such attribute.

Tools that lower a model's opset leave it there. It says nothing, and ONNX Runtime refuses the file for it.
"""

import onnx_ir as ir

from matchserve_builder.convert.rewriting import label, nodes_of
from matchserve_runtime.errors import BadInput

FIRST_OPSET = 16


def repair(model: ir.Model) -> str | None:
    version = model.opset_imports.get("", FIRST_OPSET)
    if version >= FIRST_OPSET:
        return None
    nodes = [node for node in nodes_of(model, "ScatterElements", "ScatterND") if "reduction" in node.attributes]
    for node in nodes:
        if (reduction := node.attributes.pop("reduction").value) != "none":
            raise BadInput(
                f"{label(node)} reduces with {reduction}, and a scatter in the file's opset, {version}, takes no "
                "reduction; export the model at opset 18 or later"
            )
    return f'scatters: removed reduction="none", which opset {version} lacks, from {len(nodes)}' if nodes else None
