"""Each repair, before against after."""

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from matchserve_builder.convert import repairs
from matchserve_builder.convert.dataflow import DataFlow
from matchserve_builder.convert.original import CannotLoad
from matchserve_builder.convert.reading import read_onnx, spec_of
from matchserve_builder.convert.repairs import constants, half_precision, max_pool, opset, shapes, top_k
from matchserve_builder.convert.repairs.index_guards import add_guards
from matchserve_builder.plans.compiler import ParsedGraph
from matchserve_runtime.checks.samples import error_of
from matchserve_runtime.errors import BadInput, Failure
from support.graphs import model_of, outputs_of

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def repaired(rule, model):
    after, notes = repairs.apply([shapes.repair, rule.repair], model)
    onnx.checker.check_model(after)
    return after, notes[-1]


def kinds(model):
    return [node.op_type for node in model.graph.node]


def assert_same(before, after, **inputs):
    expected, found = outputs_of(before, **inputs), outputs_of(after, **inputs)
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def test_stale_shapes_and_shared_names_are_replaced():
    before = model_of("g (float[n] a, float[n] b) => (float[5] y) { z = Concat <axis = 0> (a, b)  y = Neg(z) }")
    after, note = repaired(shapes, before)
    assert note == "shapes: inferred for 1 tensors that stated none"
    lengths = [spec_of(tensor).shape for tensor in (*after.graph.input, *after.graph.output)]
    assert len({length for (length,) in lengths if isinstance(length, str)}) == 3
    assert_same(before, after, a=floats(2), b=floats(7))


@pytest.mark.parametrize("version", [11, 16])
def test_max_pools_without_a_batch_axis(version):
    pool = "MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]>"
    before = model_of(
        f"g (float[1, h, w] x) => (float[1, h, w] y) {{ a = {pool} (x)  b = Neg(a)  y = {pool} (b) }}", version
    )
    with pytest.raises(CannotLoad):
        outputs_of(before, x=floats(1, 9, 11))
    after, note = repaired(max_pool, before)
    assert "to 2 that lacked one" in note
    x, expected = floats(1, 9, 11), torch.nn.MaxPool2d(3, 1, 1)
    np.testing.assert_array_equal(outputs_of(after, x=x)["y"], expected(-expected(torch.tensor(x))).numpy())


def test_an_old_opset_keeps_its_meaning():
    """Before opset 13, Softmax flattened everything from its axis on."""
    text = (
        "g (float[2, 3, 4] x) => (float[2, 3, 4, 1] y) { s = Softmax <axis = 1> (x)  y = Unsqueeze <axes = [3]> (s) }"
    )
    after, note = repaired(opset, before := model_of(text, 9))
    assert (note, after.opset_import[0].version) == ("opset: upgraded from 9 to 17", 17)
    assert_same(before, after, x=floats(2, 3, 4))


def test_folding_gives_tensorrt_the_constant_that_it_needs():
    text = """g (float[2, 3] x) => (float[2] y) {
        shape = Shape(x)  axes = Slice(shape, zero, one)  axis = Sub(axes, one)  y = ReduceMax <keepdims = 0> (x, axis)
    }"""
    before = model_of(text, zero=[0], one=[1])
    assert ParsedGraph("tensorrt-rtx", before.SerializeToString()).errors
    after, note = repaired(constants, before)
    assert (note, kinds(after)) == ("constants: folded 3 of 4 nodes", ["ReduceMax"])
    assert not ParsedGraph("tensorrt-rtx", after.SerializeToString()).errors
    assert_same(before, after, x=floats(2, 3))


@pytest.mark.parametrize(("kind", "axis", "largest"), [("float", -1, 1), ("float", 0, 0), ("int64", 0, 1)])
def test_top_k_above_the_limit(kind, axis, largest):
    shape = [2, 9000][:: 1 if axis else -1]
    text = f"""g ({kind}{shape} x) => ({kind}[a, b] best, int64[a, b] at) {{
        best, at = TopK <axis = {axis}, largest = {largest}> (x, k)
    }}"""
    before = model_of(text, k=[8000])
    with pytest.raises(Failure, match="3840"):
        ParsedGraph("tensorrt-rtx", before.SerializeToString()).build("g", {}, {}, "fp32")
    after, _ = repaired(top_k, before)
    assert kinds(after).count("TopK") == 3
    assert ParsedGraph("tensorrt-rtx", after.SerializeToString()).build("g", {}, {}, "fp32")
    x = RANDOM.integers(0, 5000, shape).astype(kind.replace("float", "float32"))
    if kind == "float":
        # Masked candidates must not be mistaken for ones that were struck out.
        x[RANDOM.random(shape) < 0.5] = -np.inf if largest else np.inf
    assert_same(before, after, x=x)


@pytest.mark.parametrize("count", [10, 4000, 5000])
def test_top_k_of_at_most_what_there_is(count):
    text = "g (float[n] x) => (float[m] best, int64[m] at) { n = Shape(x)  k = Min(n, limit)  best, at = TopK(x, k) }"
    after, _ = repaired(top_k, before := model_of(text, limit=[4096]))
    assert kinds(after).count("TopK") == 2
    assert_same(before, after, x=floats(count))


def test_fp16_takes_products_and_leaves_coordinates():
    text = """g (float[1, 4, 8, 8] x, float[5, 2] xy) => (float[1, 16, 6, 6] c, float[16, 9] p, float[5, 2] warped) {
        c = Conv(x, kernel)  flat = Flatten <axis = 2> (c)  p = MatMul(flat, matrix)  warped = MatMul(xy, turn)
    }"""
    before = model_of(text, kernel=floats(16, 4, 3, 3), matrix=floats(36, 9), turn=floats(2, 2))
    after, note = repaired(half_precision, before)
    assert note == "fp16: 2 products and convolutions"
    assert sorted(str(DataFlow(after.graph).constant(one.name).dtype) for one in after.graph.initializer) == [
        "float16", "float16", "float32",
    ]  # fmt: skip
    inputs = {"x": floats(1, 4, 8, 8), "xy": floats(5, 2) * 3000}
    expected, found = outputs_of(before, **inputs), outputs_of(after, **inputs)
    errors = {name: error_of(found[name], expected[name]) for name in expected}
    assert errors["warped"] == 0
    assert 1e-5 < errors["c"] < 2e-3
    assert 1e-5 < errors["p"] < 2e-3


GUARDED = {
    "y = Gather <axis = -1> (x, at)": ((), [5]),
    "y = GatherElements <axis = 1> (x, at)": ((3, 2), [5]),
    "y = GatherND(x, at)": ((4, 2), [3, 5]),
    "y = GatherND <batch_dims = 1> (x, at)": ((3, 1), [5]),
    "u = Cast <to = 1> (at)  y = ScatterElements(x, at, u)": ((1, 5), [3]),
}


@pytest.mark.parametrize("body", GUARDED)
@settings(max_examples=15)
@given(seed=st.integers(0, 2**32), reach=st.integers(0, 1))
def test_guards_count_bad_indices_and_change_nothing_else(body, seed, reach):
    shape, lengths = GUARDED[body]
    before = model_of(f"g (float[3, 5] x, int64{list(shape) or ''} at) => (float[] y) {{ {body} }}")
    before.graph.output[0].type.tensor_type.ClearField("shape")
    after, guards = add_guards(before)
    lengths = np.array(lengths).squeeze()
    x, at = floats(3, 5), np.asarray(np.random.default_rng(seed).integers(-lengths - reach, lengths + reach, shape))
    bad, (guard,) = np.count_nonzero((at < -lengths) | (at >= lengths)), guards
    assert outputs_of(after, x=x, at=at)[guard].tolist() == [bad]
    if not bad:
        assert_same(before, after, x=x, at=at)


def test_external_data_is_read_through_links_as_in_a_hub_snapshot(tmp_path):
    before = model_of("g (float[2, 64] x) => (float[2, 64] y) { y = MatMul(x, w) }", w=floats(64, 64))
    copy = onnx.ModelProto.FromString(before.SerializeToString())
    onnx.save(copy, tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin")
    (tmp_path / "weights.bin").rename(tmp_path / "blob")
    (tmp_path / "weights.bin").symlink_to("blob")
    after, notes = read_onnx(tmp_path / "model.onnx")
    assert notes == ["external data: read 1 tensors from weights.bin"]
    assert_same(before, after, x=floats(2, 64))

    stored = onnx.load(tmp_path / "model.onnx", load_external_data=False)
    stored.graph.initializer[0].external_data[0].value = f"../{tmp_path.name}/blob"
    (tmp_path / "model.onnx").write_bytes(stored.SerializeToString())
    with pytest.raises(BadInput, match="outside its folder"):
        read_onnx(tmp_path / "model.onnx")
