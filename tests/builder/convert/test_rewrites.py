"""The repairs that replace an operator which TensorRT lacks: before against after, and why each one declines."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

from matchserve_builder.convert import repairs
from matchserve_builder.convert.convert import convert
from matchserve_builder.convert.dataflow import all_nodes
from matchserve_builder.convert.original import CannotLoad, open_session
from matchserve_builder.convert.repairs.index_guards import add_guards
from matchserve_builder.convert.rewriting import DECLINED, metadata_of
from matchserve_runtime.checks.samples import error_of
from matchserve_runtime.errors import BadInput
from matchserve_runtime.model import open_program
from support.graphs import model_of, outputs_of

RANDOM = np.random.default_rng(0)
EVERY_REPAIR = repairs.FOR_VALIDITY + repairs.FOR_ANY_ENGINE + repairs.FOR_TENSORRT


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def model_with(inputs, body, outputs="y", opset=18, **weights):
    """Its outputs state no type."""
    model = model_of(f"g ({inputs}) => (float y) {{ {body} }}", opset, **weights)
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())
    model.ir_version = 10
    return model


def without(kind, model):
    after, _ = repairs.apply(EVERY_REPAIR, model)
    assert [metadata_of(node, DECLINED) for node in all_nodes(after.graph) if node.op_type == kind] == []
    return after


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert (found[name].shape, found[name].dtype) == (array.shape, array.dtype)
        np.testing.assert_allclose(found[name], array, rtol=1e-4, atol=1e-5, equal_nan=False)


SELECT = "found = NonZero(mask)  at = Transpose(found)"
MASKED = "float[n, 3] x, bool[n] mask, int64[n] ids"
SELECTIONS = {
    "assigned": "rows = GatherND(x, at)  v = Exp(rows)  y = ScatterND(x, at, v)",
    "one row for all": "count = Shape <end = 1> (at)  to = Concat <axis = 0> (count, three)  v = Expand(row, to)  "
    "y = ScatterND(x, at, v)",
    "summed": "rows = GatherND(x, at)  wide = MatMul(rows, square)  y = ReduceSum(wide, first)",
    "largest": "rows = GatherND(x, at)  most = ReduceMax(rows, first)  y = Max(most, row)",
    "looked up": "own = GatherND(ids, at)  rows = Gather(square, own)  y = ReduceSum(rows, first)",
    "added": "own = GatherND(ids, at)  to = Unsqueeze(own, second)  rows = GatherND(x, at)  "
    'y = ScatterND <reduction = "add"> (square, to, rows)',
    "by elements": "own = GatherND(ids, at)  rows = GatherND(x, at)  v = ReduceSum <keepdims = 0> (rows, second)  "
    "y = ScatterElements(row, own, v)",
}
WEIGHTS = {"first": [0], "second": [1], "three": [3], "square": floats(3, 3), "row": floats(3)}


@pytest.fixture(scope="module", params=SELECTIONS)
def selection(request):
    before = model_with(MASKED, f"{SELECT}  {SELECTIONS[request.param]}", **WEIGHTS)
    return open_session(before), open_session(without("NonZero", before))


@settings(max_examples=20)
@given(mask=st.lists(st.booleans(), min_size=1, max_size=9))
def test_a_selection_gives_the_same_at_a_fixed_shape(selection, mask):
    # What the mask leaves out is neither a valid index nor a number.
    mask, random = np.array(mask), np.random.default_rng(len(mask))
    x = np.where(mask[:, None], random.standard_normal((len(mask), 3), np.float32), np.float32(1e30))
    inputs = {"x": x, "mask": mask, "ids": np.where(mask, random.integers(-3, 3, len(mask)), -100)}
    before, after = selection
    assert_close(after.run(inputs), before.run(inputs))


def test_the_mean_of_what_a_mask_of_two_axes_selects():
    before = model_with("float[n, m] x", f"mask = Greater(x, zero)  {SELECT}  v = GatherND(x, at)  y = ReduceMean(v)")
    before.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros((), np.float32), "zero"))
    x = floats(5, 7)
    assert outputs_of(without("NonZero", before), x=x)["y"] == pytest.approx(x[x > 0].mean())


def counts_bad_indices(model, **inputs):
    guarded, guards = add_guards(without("NonZero", model))
    found = outputs_of(guarded, **inputs)
    return any(found[guard].any() for guard in guards)


@pytest.mark.parametrize("count", [0, 1, 2, 3])
def test_the_wrong_number_of_values_stays_an_error(count):
    model = model_with("float[n] x, bool[n] mask, float[k] v", f"{SELECT}  y = ScatterND(x, at, v)")
    assert counts_bad_indices(model, x=floats(3), mask=np.array([True, False, True]), v=floats(count)) == (count != 2)


@pytest.mark.parametrize("index", [-5, -4, -3, 2, 3])
def test_a_selected_index_out_of_range_stays_an_error(index):
    model = model_with(MASKED, f"{SELECT}  {SELECTIONS['added']}", **WEIGHTS)
    inputs = {"x": floats(2, 3), "mask": np.array([False, True]), "ids": np.array([99, index])}
    assert counts_bad_indices(model, **inputs) == (not -3 <= index < 3)


def deformable(attributes, channels, offsets):
    shapes = {"x": (2, 4, 7, 6), "offsets": (2, 2 * offsets[0], *offsets[1:]), "mask": (2, *offsets)}
    declared = ", ".join(f"float[n, {shape[1]}, {name}_h, {name}_w] {name}" for name, shape in shapes.items())
    body = f"y = DeformConv {attributes} (x, kernel, offsets, bias, mask)"
    model = model_with(declared, body, opset=19, kernel=floats(6, channels, 3, 2), bias=floats(6))
    return "DeformConv", model, {name: floats(*shape) * 2 for name, shape in shapes.items()}


def pooled(attributes, *shape):
    axes = ", ".join("ncdhw"[: len(shape)])
    model = model_with(f"float[{axes}] x", f"y, at = MaxPool <{attributes}> (x)", "y at")
    # Few values, so that many tie.
    return None, model, {"x": RANDOM.integers(-3, 0, shape).astype(np.float32)}


def attending(attributes, operands, outputs="y", **inputs):
    declared = ", ".join(
        f"{'bool' if array.dtype == bool else 'float'}{list(array.shape)} {name}" for name, array in inputs.items()
    )
    body = f"{outputs.replace(' ', ', ')} = Attention {attributes} ({operands})"
    return "Attention", model_with(declared, body, outputs, opset=23), inputs


HEADS = {"q": floats(2, 4, 3, 8), "k": floats(2, 2, 5, 8), "v": floats(2, 2, 5, 6)}
FLAT = {"q": floats(2, 3, 16), "k": floats(2, 3, 8), "v": floats(2, 3, 8)}
PAST = {"past_k": floats(2, 1, 4, 8), "past_v": floats(2, 1, 4, 8)}
OPERATORS = {
    "deformable": deformable("", 4, (6, 5, 5)),
    "deformable in groups": deformable(
        "<group = 2, offset_group = 2, strides = [2, 1], dilations = [1, 2], pads = [1, 1, 1, 1]>", 2, (12, 4, 6)
    ),
    "pool": pooled("kernel_shape = [3, 3], pads = [1, 1, 1, 1]", 2, 3, 6, 7),
    "pool with strides": pooled(
        "kernel_shape = [2, 3], strides = [2, 2], dilations = [2, 1], ceil_mode = 1", 1, 2, 8, 8
    ),
    "pool of one axis": pooled("kernel_shape = [4], strides = [3]", 2, 2, 11),
    "attention": attending("<scale = 0.5, softcap = 2.0>", "q, k, v", **HEADS),
    "causal attention": attending("<is_causal = 1>", "q, k, v", **HEADS),
    "masked attention": attending("", "q, k, v, mask", **HEADS, mask=np.tri(3, 5, 1, bool)),
    "cached attention": attending(
        "<q_num_heads = 2, kv_num_heads = 1, is_causal = 1>",
        "q, k, v, mask, past_k, past_v",
        "y keys values",
        **FLAT,
        mask=floats(3, 7),
        **PAST,
    ),
}


@pytest.mark.parametrize("case", OPERATORS)
def test_an_operator_that_tensorrt_lacks(case):
    kind, before, inputs = OPERATORS[case]
    after = without(kind, before)
    assert all(len(node.output) == 1 for node in after.graph.node)
    assert_close(outputs_of(after, **inputs), outputs_of(before, **inputs))


def test_a_query_that_may_see_nothing_gives_zeros():
    _, before, inputs = attending("", "q, k, v, mask", **HEADS, mask=np.tri(3, 5, -1, bool))
    (expected,) = ReferenceEvaluator(before).run(None, inputs)
    assert not expected[:, :, 0].any()
    assert_close(outputs_of(without("Attention", before), **inputs), {"y": expected})


SCAN = """total, steps = Scan <num_scan_inputs = 1, directions = [%d], body = step (float[2] sum, float[2] next)
    => (float[2] after, float[2] seen) { after = Add(sum, next)  seen = Neg(after) }> ("", start, x)"""


def scanning(backwards):
    model = model_with("float[3, 2] start, float[3, 4, 2] x", SCAN % backwards, "total steps", opset=8)
    return "Scan", model, {"start": floats(3, 2), "x": floats(3, 4, 2)}


@pytest.mark.parametrize("backwards", [0, 1])
def test_the_scan_of_opset_8(backwards):
    _, before, inputs = scanning(backwards)
    assert_close(outputs_of(without("Scan", before), **inputs), outputs_of(before, **inputs))


def test_a_reduction_in_an_opset_that_has_none():
    def scatter(reduction):
        return model_with("float[3] x", f'y = ScatterND <reduction = "{reduction}"> (x, at, v)', opset=13, **weights)

    weights, x = {"at": [[1]], "v": np.float32([9])}, floats(3)
    with pytest.raises(CannotLoad):
        outputs_of(scatter("none"), x=x)
    assert outputs_of(repairs.apply(repairs.FOR_VALIDITY, scatter("none"))[0], x=x)["y"].tolist() == [x[0], 9, x[2]]
    with pytest.raises(BadInput, match=r"ScatterND node .* reduces with add, .* export the model at opset 18"):
        repairs.apply(repairs.FOR_VALIDITY, scatter("add"))


def converted(folder, model, inputs):
    onnx.save(repairs.apply(repairs.FOR_VALIDITY, model)[0], folder / "m.onnx")
    np.savez(folder / "m.npz", **inputs)
    return convert(folder / "m.onnx", folder / "models", inputs=[folder / "m.npz"], engine="tensorrt-rtx")


PLANS = {name: OPERATORS[name] for name in ("deformable in groups", "pool", "cached attention")}
PLANS["scan"] = scanning(1)


@pytest.mark.parametrize("runs", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["builds", "runs"])
@pytest.mark.parametrize("case", PLANS)
def test_tensorrt_takes_what_they_write(tmp_path, case, runs):
    _, model, inputs = PLANS[case]
    result = converted(tmp_path, model, inputs)
    assert list(result.program.files) == ["model.plan"]
    if runs:
        found = open_program(result, result.program, tmp_path / "models/m/1").run(inputs)
        assert all(error_of(found[name], expected) < 1e-4 for name, expected in outputs_of(model, **inputs).items())


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (attending("", "q, k, v", "y keys values logits", **HEADS)[1], "it gives its logits too"),
        (pooled('kernel_shape = [3], auto_pad = "SAME_UPPER"', 1, 1, 9)[1], "its padding is automatic"),
        (
            model_with("float[1, 1, 9] x, float[1, 3, 7] o", "y = DeformConv(x, w, o)", opset=19, w=floats(1, 1, 3)),
            "it is not two-dimensional",
        ),
    ],
)
def test_a_node_that_is_left_says_why(model, reason):
    (node,) = repairs.apply(EVERY_REPAIR, model)[0].graph.node
    assert metadata_of(node, DECLINED) == reason


def test_a_scan_with_sequence_lengths_is_refused():
    model = model_with(
        "float[3, 2] start, float[3, 4, 2] x, int64[3] n", (SCAN % 0).replace('""', "n"), "total", opset=8
    )
    with pytest.raises(
        BadInput, match=r"Scan node .* takes a length for each sequence, .* export the model at a later"
    ):
        repairs.apply(EVERY_REPAIR, model)


@pytest.mark.parametrize(
    ("inputs", "body", "outputs", "reason"),
    [
        (MASKED, f"{SELECT}  y = GatherND(x, at)", "y", "the number of its results decides the shape"),
        (
            MASKED,
            f"{SELECT}  rows = GatherND(x, at)  [shares] v = Softmax <axis = 0> (rows)  y = ScatterND(x, at, v)",
            "y",
            "Softmax node 'shares' combines the items along that axis",
        ),
        ("float[1, 1, 4, 4] x", "y, at = MaxPool <kernel_shape = [2, 2], storage_order = 1> (x)", "y at", "columns"),
    ],
)
def test_a_refusal_says_why_the_repair_declined(tmp_path, inputs, body, outputs, reason):
    model = model_with(inputs, body, outputs)
    sample = {"x": floats(2, 3), "mask": np.ones(2, bool), "ids": np.arange(2)} if inputs == MASKED else {}
    with pytest.raises(BadInput, match=f"(?s)cannot be rewritten, because .*{reason}.*--engine"):
        converted(tmp_path, model, sample or {"x": floats(1, 1, 4, 4)})


@pytest.mark.parametrize(("source", "is_padded"), [("x", True), ("z", False)])
def test_values_are_padded_only_if_the_assignments_own_mask_selects_them(source, is_padded):
    """Another mask may select too few, and the assignment would then read their padding."""
    model = model_of(f"""assign (float[4] x, float[4] z) => (float[4] y) {{
        zero = Constant <value_float = 0.0> ()
        written = Greater(x, zero)
        read = Greater({source}, zero)
        written_at = NonZero(written)
        read_at = NonZero(read)
        targets = Transpose(written_at)
        sources = Transpose(read_at)
        values = GatherND(z, sources)
        y = ScatterND(x, targets, values)
    }}""")
    after, _ = repairs.apply(repairs.FOR_VALIDITY + repairs.FOR_ANY_ENGINE + repairs.FOR_TENSORRT, model)
    assert all(node.op_type != "NonZero" for node in after.graph.node) == is_padded
