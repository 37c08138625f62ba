"""For each operator that is known to keep items apart, where their axis lies in its result."""

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from matchserve_builder.convert.axes.state import COUNT, MULTIPLE, Entry, Followed, shape_of
from matchserve_builder.convert.rewriting import Declined, constant_of

ELEMENTWISE = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Celu Clip
    Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN
    LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow Reciprocal Relu Round Selu Shrink
    Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Tan Tanh ThresholdedRelu Where Xor
"""
ON_IMAGES = """
    AveragePool BatchNormalization Conv ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool GlobalMaxPool
    GroupNormalization InstanceNormalization LRN LpPool MaxPool SpaceToDepth
"""
REDUCTIONS = """
    ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare
"""
# The operands that have a batch axis first.
BATCHED_OPERANDS = dict.fromkeys(ON_IMAGES.split(), (0,)) | {"GridSample": (0, 1), "DeformConv": (0, 2, 4)}
# The axis that each of these works along, unless it names one.
DEFAULT_AXES = {"Hardmax": -1, "LogSoftmax": -1, "LpNormalization": -1, "Softmax": -1, "Split": 0, "TopK": -1}
MIXES = "combines the items along that axis"


def follow(followed: Followed, node: ir.Node) -> None:
    if node.domain or node.op_type not in RULES:
        raise Declined("is not known to keep the items along that axis apart")
    in_blocks = any(value in followed.in_blocks for value in node.inputs)
    axis = RULES[node.op_type](followed, node)
    if node.op_type in ("ConstantOfShape", "Expand", "Reshape"):
        entries = followed.entries(node.inputs[-1])
        in_blocks = COUNT not in entries and (in_blocks or MULTIPLE in entries or node.op_type == "Reshape")
    followed.axes |= dict.fromkeys(node.outputs, axis)
    if node.op_type in ("GRU", "LSTM", "RNN"):
        # The first output has an axis of steps in front.
        followed.axes[node.outputs[0]] += 1
    if in_blocks or node.op_type == "Flatten":
        followed.in_blocks.update(node.outputs)


def reduced_axes(node: ir.Node) -> list[int]:
    rank = len(shape_of(node.inputs[0]))
    if node.op_type.startswith("Arg"):
        return [node.attributes.get_int("axis", 0) % rank]
    every = [] if node.attributes.get_int("noop_with_empty_axes", 0) else range(rank)
    return [axis % rank for axis in node.attributes.get_ints("axes") or _numbers(node, 1) or every]


def _operand(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def _numbers(node: ir.Node, position: int) -> list[int]:
    """An operand that must be constant. It is empty if it is left out."""
    if (value := _operand(node, position)) is None:
        return []
    if (known := constant_of(value)) is None:
        raise Declined("takes axes or sizes that are not constant")
    return list(known.ravel().tolist())


def _common_axis(followed: Followed, node: ir.Node, positions: Sequence[int] = (0,)) -> int:
    """The axis, which these operands must all have in the same place, and no other may have."""
    found = {followed.axis(value) for at, value in enumerate(node.inputs) if value and at in positions}
    others = [value for at, value in enumerate(node.inputs) if at not in positions]
    if len(found) != 1 or (axis := found.pop()) is None or any(value in followed.axes for value in others):
        raise Declined(MIXES)
    return axis


def _clear_of(axis: int, node: ir.Node, worked: Sequence[int]) -> int:
    rank = len(shape_of(node.inputs[0]))
    if axis in [one % rank for one in worked]:
        raise Declined(MIXES)
    return axis


def _from_the_end(followed: Followed, operands: Sequence[ir.Value | None]) -> int:
    """The axis, as a negative one, of operands that are broadcast together."""
    places = {followed.axes[value] - len(shape_of(value)) for value in operands if value in followed.axes}
    if len(places) != 1:
        raise Declined(MIXES)
    (place,) = places
    for value in operands:
        if value and value not in followed.axes:
            _require_broadcast(value, place)
    return place


def _require_broadcast(value: ir.Value | None, place: int) -> None:
    if len(shape := shape_of(value)) >= -place and shape[place] != 1:
        raise Declined("pairs the items along that axis with those of another tensor")


def _elementwise(followed: Followed, node: ir.Node) -> int:
    return _from_the_end(followed, node.inputs) + max(len(shape_of(value)) for value in node.inputs if value)


def _on_images(followed: Followed, node: ir.Node) -> int:
    # A MaxPool's indices count through the batch, and so do the statistics of a norm in training.
    if _common_axis(followed, node, BATCHED_OPERANDS[node.op_type]) != 0 or len(node.outputs) > 1:
        raise Declined(MIXES)
    if node.attributes.get_int("training_mode", 0):
        raise Declined(MIXES)
    return 0


def _along_one_axis(followed: Followed, node: ir.Node) -> int:
    return _clear_of(_common_axis(followed, node), node, [node.attributes.get_int("axis", DEFAULT_AXES[node.op_type])])


def _all_along_one_axis(followed: Followed, node: ir.Node) -> int:
    axis = _common_axis(followed, node, range(len(node.inputs)))
    return _clear_of(axis, node, [node.attributes.get_int("axis", 0)])


def _cumulative(followed: Followed, node: ir.Node) -> int:
    return _clear_of(_common_axis(followed, node), node, _numbers(node, 1))


def _over_last_axes(followed: Followed, node: ir.Node) -> int:
    rank = len(shape_of(node.inputs[0]))
    first = node.attributes.get_int("axis", -2 if node.op_type == "Trilu" else -1) % rank
    _from_the_end(followed, node.inputs)
    return _clear_of(_common_axis(followed, node), node, range(first, rank))


def _removing(followed: Followed, node: ir.Node) -> int:
    removed = reduced_axes(node)
    axis = _clear_of(_common_axis(followed, node), node, removed)
    keeps = node.op_type != "Squeeze" and node.attributes.get_int("keepdims", 1) != 0
    return axis if keeps else axis - sum(one < axis for one in removed)


def _unsqueeze(followed: Followed, node: ir.Node) -> int:
    added = _numbers(node, 1)
    rank = len(shape_of(node.inputs[0])) + len(added)
    return [at for at in range(rank) if at not in added and at - rank not in added][_common_axis(followed, node)]


def _transpose(followed: Followed, node: ir.Node) -> int:
    order = node.attributes.get_ints("perm") or range(len(shape_of(node.inputs[0])))[::-1]
    return list(order).index(_common_axis(followed, node))


def _flatten(followed: Followed, node: ir.Node) -> int:
    if _common_axis(followed, node) != 0 or node.attributes.get_int("axis", 1) in (0, -len(shape_of(node.inputs[0]))):
        raise Declined(MIXES)
    return 0


def _reshape(followed: Followed, node: ir.Node) -> int:
    axis, data, after = _common_axis(followed, node), node.inputs[0], followed.entries(node.inputs[1])
    assert data
    before = followed.shape_entries(data)
    if not node.attributes.get_int("allowzero", 0):
        after = [before[at] if entry == 0 and at < len(before) else entry for at, entry in enumerate(after)]
    counted = [at for at, entry in enumerate(after) if entry in (COUNT, MULTIPLE)]
    # Each new row must lie within one item, whatever the lengths that vary are.
    if not counted and axis == 0 and after[:1] == [-1] and _divides(after[1:], before[1:]):
        return 0
    if (
        len(counted) == 1
        and _divides(after[: counted[0]], before[:axis])
        and _divides(before[:axis], after[: counted[0]])
    ):
        return counted[0]
    raise Declined("reshapes that axis in a way that may mix its items")


def _divides(lengths: list[Entry], others: list[Entry]) -> bool:
    """Whether the product of some lengths is sure to divide that of others."""
    varying = [length for length in lengths if not isinstance(length, int)]
    divisor, whole = (math.prod(n for n in side if isinstance(n, int)) for side in (lengths, others))
    are_shared = all(length and varying.count(length) <= others.count(length) for length in varying)
    return are_shared and divisor > 0 and whole % divisor == 0


def _filling(followed: Followed, node: ir.Node) -> int:
    """An Expand or a ConstantOfShape, which makes the axis if its shape holds the length."""
    *data, shape = node.inputs
    entries = followed.entries(shape)
    places = {at - len(entries) for at, entry in enumerate(entries) if entry in (COUNT, MULTIPLE)}
    if data and data[0] in followed.axes:
        place = _from_the_end(followed, data)
        if len(entries) >= -place and entries[place] not in (1, COUNT, MULTIPLE):
            raise Declined(MIXES)
        places.add(place)
    if len(places) != 1:
        raise Declined(MIXES)
    (place,) = places
    if data and data[0] not in followed.axes:
        _require_broadcast(data[0], place)
    return place + max([len(entries), *(len(shape_of(value)) for value in data)])


def _slice(followed: Followed, node: ir.Node) -> int:
    sliced = _numbers(node, 3) or range(len(followed.entries(node.inputs[1])))
    return _clear_of(_common_axis(followed, node), node, sliced)


def _pad(followed: Followed, node: ir.Node) -> int:
    pads = followed.entries(node.inputs[1])
    axes = _numbers(node, 3) or range(len(pads) // 2)
    padded = [axis for at, axis in enumerate(axes) if pads[at :: len(axes)] != [0, 0]]
    return _clear_of(_common_axis(followed, node), node, padded)


def _tile(followed: Followed, node: ir.Node) -> int:
    repeated = [axis for axis, times in enumerate(followed.entries(node.inputs[1])) if times != 1]
    return _clear_of(_common_axis(followed, node), node, repeated)


def _resize(followed: Followed, node: ir.Node) -> int:
    axis, sizes = _common_axis(followed, node), _operand(node, 3)
    entries = followed.entries(sizes or node.inputs[2])
    axes = node.attributes.get_ints("axes") or range(len(entries))
    resized = [at for at, entry in zip(axes, entries, strict=True) if entry != (COUNT if sizes else 1)]
    is_plain = node.attributes.get_string("keep_aspect_ratio_policy", "stretch") == "stretch"
    crops = node.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
    if crops or not is_plain or MULTIPLE in entries or entries.count(COUNT) > 1:
        raise Declined(MIXES)
    if COUNT in entries and axes[entries.index(COUNT)] % len(shape_of(node.inputs[0])) != axis:
        raise Declined(MIXES)
    return _clear_of(axis, node, resized)


def _gather(followed: Followed, node: ir.Node) -> int:
    data, indices = node.inputs
    along = node.attributes.get_int("axis", 0) % len(shape_of(data))
    if data not in followed.axes:
        return along + _common_axis(followed, node, [1])
    axis = _clear_of(_common_axis(followed, node), node, [along])
    return axis if axis < along else axis + len(shape_of(indices)) - 1


def _gather_tuples(followed: Followed, node: ir.Node) -> int:
    shared = node.attributes.get_int("batch_dims", 0)
    axis = _common_axis(followed, node, [0, 1] if shared else [1])
    if axis >= (shared or len(shape_of(node.inputs[1])) - 1):
        raise Declined(MIXES)
    return axis


def _matrix_product(followed: Followed, node: ir.Node) -> int:
    left, right = node.inputs
    ranks = len(shape_of(left)), len(shape_of(right))
    if min(ranks) < 2:
        raise Declined(MIXES)
    for side, (value, other) in enumerate([(left, right), (right, left)]):
        # The rows of the left factor stay apart, and so do the columns of the right one.
        if followed.axis(value) == ranks[side] - 2 + side and other not in followed.axes:
            return max(ranks) - 2 + side
    if (place := _from_the_end(followed, node.inputs)) >= -2:
        raise Declined(MIXES)
    return place + max(ranks)


def _gemm(followed: Followed, node: ir.Node) -> int:
    if _common_axis(followed, node) != node.attributes.get_int("transA", 0):
        raise Declined(MIXES)
    if bias := _operand(node, 2):
        _require_broadcast(bias, -2)
    return 0


def _einsum(followed: Followed, node: ir.Node) -> int:
    given, arrow, result = node.attributes["equation"].as_string().replace(" ", "").partition("->")
    if not arrow or "." in given:
        raise Declined("has an equation that does not name every axis")
    terms = list(zip(given.split(","), node.inputs, strict=True))
    letters = {term[followed.axes[value]] for term, value in terms if value in followed.axes}
    letter = letters.pop()
    if letters or letter not in result or any(term.count(letter) != (x in followed.axes) for term, x in terms):
        raise Declined(MIXES)
    return result.index(letter)


def _attention(followed: Followed, node: ir.Node) -> int:
    mask = _operand(node, 3)
    has_batch = mask in followed.axes
    if _common_axis(followed, node, [0, 1, 2, 4, 5, *[3] * has_batch]) != 0 or (has_batch and len(shape_of(mask)) != 4):
        raise Declined(MIXES)
    if mask and not has_batch:
        _require_broadcast(mask, -4)
    return 0


def _recurrent(followed: Followed, node: ir.Node) -> int:
    if _common_axis(followed, node, [0, 5, 6]) != 1 or node.attributes.get_int("layout", 0) != 0 or _operand(node, 4):
        raise Declined(MIXES)
    return 1


RULES: dict[str, Callable[[Followed, ir.Node], int]] = {
    **dict.fromkeys(ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(BATCHED_OPERANDS, _on_images),
    **dict.fromkeys(DEFAULT_AXES, _along_one_axis),
    **dict.fromkeys([*REDUCTIONS.split(), "Squeeze"], _removing),
    **dict.fromkeys(["Concat", "GatherElements", "ScatterElements"], _all_along_one_axis),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization", "Trilu"], _over_last_axes),
    **dict.fromkeys(["ConstantOfShape", "Expand"], _filling),
    **dict.fromkeys(["GRU", "LSTM", "RNN"], _recurrent),
    "Attention": _attention,
    "CumSum": _cumulative,
    "Einsum": _einsum,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherND": _gather_tuples,
    "Gemm": _gemm,
    "MatMul": _matrix_product,
    "Pad": _pad,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
