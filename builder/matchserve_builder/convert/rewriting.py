"""What the repairs that replace a node share: writing the new nodes, and saying why one was left as it is."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

# Keys of a node's metadata. The first holds why a repair left it, for the refusal of an engine that cannot run it.
DECLINED = "matchserve.declined"
# This marks a node of ours whose indices are in range and, for a scatter, distinct.
SAFE_INDICES = "matchserve.safe_indices"


class Declined(Exception):
    """The message completes "It cannot be rewritten, because ..."."""


class Writer:
    """`op.Add(x, 1)` puts that node before `anchor`, and gives its output. Plain numbers become constants."""

    def __init__(self, anchor: ir.Node) -> None:
        self._anchor = anchor

    def __getattr__(self, kind: str) -> Callable[..., ir.Value]:
        def write(*operands: Any, **attributes: Any) -> ir.Value:
            inputs = [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in operands]
            # Each graph would number its tensors from 0, and a body may not repeat a name from outside.
            result = ir.val(f"{self._anchor.outputs[0].name}/{len(self._anchor.graph or ())}")
            self._anchor.prepend(ir.node(kind, inputs, attributes, outputs=[result]))
            return result

        return write

    def constant(self, value: Any, dtype: ir.DataType | None = None) -> ir.Value:
        return self.Constant(value=ir.tensor(np.array(value, dtype.numpy() if dtype else None)))

    def length(self, x: ir.Value | None, axis: int) -> ir.Value:
        return self.Gather(self.Shape(x), axis)

    def safe(self, result: ir.Value) -> ir.Value:
        """Vouch for the indices of the gather or scatter that made `result`."""
        node = result.producer()
        assert node
        node.metadata_props[SAFE_INDICES] = "true"
        return result


Rule = Callable[[Writer, ir.Node], Sequence[ir.Value]]


def nodes_of(model: ir.Model, *kinds: str) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if node.op_type in kinds and not node.domain]


def rewrite(nodes: Sequence[ir.Node], rule: Rule) -> int:
    """Replace each node with what `rule` writes for its outputs, unless that declines. Returns how many it took."""
    count = 0
    for node in nodes:
        try:
            replace(node, rule(Writer(node), node))
            count += 1
        except Declined as reason:
            node.metadata_props[DECLINED] = str(reason)
    return count


def replace(node: ir.Node, results: Sequence[ir.Value]) -> None:
    """The results take over the names and the readers of the node's outputs."""
    for old, new in zip(node.outputs, results, strict=True):
        new.name, new.type, new.shape, old.name = old.name, old.type, old.shape, f"{old.name}/replaced"
        ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)
    assert node.graph is not None
    node.graph.remove(node, safe=True)


def constant_of(value: ir.Value | None) -> np.ndarray[Any, Any] | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def made_by(value: ir.Value | None, *kinds: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node and node.op_type in kinds else None


def label(node: ir.Node) -> str:
    return f"{node.op_type} node {node.name or node.outputs[0].name!r}"


def metadata_of(node: onnx.NodeProto, key: str) -> str:
    return next((entry.value for entry in node.metadata_props if entry.key == key), "")
