"""Finds the most keypoints that an exported extractor keeps."""

from matchserve_builder.convert.dataflow import DataFlow


def keypoint_limit(flow: DataFlow) -> int | None:
    """The k of its TopK. For images with fewer, that is the minimum of a constant and a count, or is in a branch."""
    rankings = [(inner, node) for inner in flow.nested() for node in inner.graph.node if node.op_type == "TopK"]
    bounds = [_upper_bound(inner, node.input[1]) for inner, node in rankings if len(node.input) > 1]
    return max((bound for bound in bounds if bound), default=None)


def _upper_bound(flow: DataFlow, name: str) -> int | None:
    if (known := flow.constant(name)) is not None:
        return int(known.item()) if known.size == 1 else None
    node = flow.made_by(name, "Cast", "Identity", "Min", "Reshape", "Squeeze", "Unsqueeze")
    operands = [] if node is None else node.input if node.op_type == "Min" else node.input[:1]
    return min((bound for operand in operands if (bound := _upper_bound(flow, operand))), default=None)
