"""Writes the Scan of opset 8, which has a batch axis, as a Loop over the steps within a Loop over the batch.

ONNX's own upgrade of that operator crashes the process, or drops the batch axis.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from matchserve_builder.convert.rewriting import Writer, label, nodes_of, rewrite
from matchserve_runtime.errors import BadInput

OPSET = 8


def repair(model: ir.Model) -> str | None:
    if model.opset_imports.get("") != OPSET:
        return None
    count = rewrite(nodes_of(model, "Scan")[::-1], _as_loops)
    return f"Scan: wrote {count} of opset {OPSET} as loops" if count else None


def _as_loops(op: Writer, node: ir.Node) -> Sequence[ir.Value]:
    lengths, *operands = node.inputs
    if lengths is not None:
        raise BadInput(
            f"{label(node)} takes a length for each sequence, which no opset after {OPSET} has; "
            "export the model at a later opset, with a Loop for those lengths"
        )
    steps, scanned = node.attributes["body"].as_graph(), node.attributes.get_int("num_scan_inputs", 1)
    backwards, states = node.attributes.get_ints("directions") or [0] * scanned, len(operands) - scanned
    assert operands[-1] is not None
    results = [
        ir.val(f"{one.name}/of an item", inner.dtype) for one, inner in zip(node.outputs, steps.outputs, strict=True)
    ]

    items = ir.Graph([], [], nodes=[], name=f"{steps.name}/items")
    per_item, item = _make_loop_body(items, f"{node.outputs[0].name}/item")
    own = [per_item.Gather(operand, item) for operand in operands]
    count = per_item.length(own[-1], 0)

    slices = list(steps.inputs[states:])
    for _ in slices:
        steps.inputs.pop()
    per_step, step = _make_loop_body(steps, f"{node.outputs[0].name}/step")
    for old, sequence, is_backwards in zip(slices, own[states:], backwards, strict=True):
        new = per_step.Gather(sequence, per_step.Sub(-1, step) if is_backwards else step)
        ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)

    always = op.constant(np.True_)
    items.append(ir.node("Loop", [count, always, *own[:states]], {"body": steps}, outputs=results))
    items.outputs.extend(results)
    outer = ir.node("Loop", [op.length(operands[-1], 0), always], {"body": items}, num_outputs=len(results))
    node.prepend(outer)
    del node.attributes["body"]
    return outer.outputs


def _make_loop_body(body: ir.Graph, name: str) -> tuple[Writer, ir.Value]:
    """Adds a Loop's counter and condition. Returns what writes at the start of the body, and the counter."""
    counter, going = ir.val(name, ir.DataType.INT64, []), ir.val(f"{name}/going", ir.DataType.BOOL, [])
    first = ir.node("Identity", [going], outputs=[ir.val(f"{name}/still going", ir.DataType.BOOL, [])])
    if len(body):
        body.insert_before(body[0], first)
    else:
        body.append(first)
    body.inputs.insert(0, going)
    body.inputs.insert(0, counter)
    body.outputs.insert(0, first.outputs[0])
    return Writer(first), counter
