"""Follows one axis through a graph, and proves that each node treats the items along it apart from one another.

A batch is such an axis, and so is the one that counts what a NonZero found. A node that no rule covers ends the proof.
"""

import onnx_ir as ir

from matchserve_builder.convert.axes import lengths, operators
from matchserve_builder.convert.axes.state import Followed
from matchserve_builder.convert.rewriting import Declined, label

__all__ = ["Followed", "follow"]


def follow(followed: Followed, node: ir.Node) -> None:
    """Record where the axis lies in the node's outputs. Raises `Declined` if the node may mix its items."""
    if not followed.reaches(node):
        lengths.follow_others(followed, node)
        return
    try:
        if node.graph is not followed.graph:
            raise Declined("is inside an If, a Loop or a Scan")
        if not lengths.follow(followed, node):
            operators.follow(followed, node)
    except Declined as problem:
        raise Declined(f"{label(node)} {problem}") from None
