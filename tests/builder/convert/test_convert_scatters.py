"""Scatters that an exporter has got wrong, that sit in a branch or a loop, or whose indices only seem distinct."""

import numpy as np
import onnx
import pytest
import torch

from matchserve_builder.convert.convert import convert
from matchserve_runtime.errors import BadInput
from matchserve_runtime.model import open_program
from support import exports, graphs

X, UPDATES = np.random.default_rng(0).random((5, 2), "f"), np.random.default_rng(1).random((3, 2), "f")
REPEATED = {"x": X, "at": np.array([1, 1, 3]), "u": UPDATES}


@pytest.fixture
def converted(tmp_path):
    """A function that runs the converted file, and the report."""

    def call(file, engine="onnxruntime", **options):
        lines = []
        result = convert(file, tmp_path / "models", name="m", engine=engine, report=lines.append, **options)
        runner = engine == "onnxruntime" and open_program(result, result.program, tmp_path / "models/m/1")
        return lambda inputs: runner.run(
            {spec.name: np.asarray(inputs[spec.name], spec.dtype) for spec in result.program.inputs}
        )["y"], "\n".join(lines)

    return call


def traced(path, call, opset=17):
    inputs = {"x": torch.tensor(X), "at": torch.tensor([0, 1, 3]), "u": torch.tensor(UPDATES)}
    return exports.export(path, torch.nn.Identity(), lambda _, *tensors: call(*tensors), inputs, ["y"], opset)


def in_torch(call):
    return call(*map(torch.tensor, REPEATED.values())).numpy()


@pytest.mark.parametrize(
    ("call", "opset"),
    [
        (lambda x, at, u: x.index_put((at,), u, accumulate=True), 17),
        (lambda x, at, u: x.index_add(0, at, u), 17),
        (lambda x, at, u: torch.zeros_like(x).index_add(0, at, u) * x, 11),
        (lambda x, at, u: x.scatter_add(0, at[:, None].expand(-1, 2), u), 9),
        (lambda x, at, u: x.index_put((torch.tensor([2, 0, 2]),), u, accumulate=True), 13),
    ],
)
def test_a_sum_that_the_exporter_dropped_is_restored(converted, tmp_path, call, opset):
    np.savez(sample := tmp_path / "sample.npz", **REPEATED)
    run, report = converted(traced(tmp_path / "m.onnx", call, opset), inputs=[sample])
    assert "restored the reduction add" in report
    np.testing.assert_allclose(run(REPEATED), in_torch(call), rtol=1e-6)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, at, u: x.index_put((at,), torch.ones(3, 2), accumulate=True),
        lambda x, at, u: x + torch.zeros_like(x).index_put((at,), x[at]),
        lambda x, at, u: x.index_put((torch.tensor([2, 0, 2]),), torch.ones(3, 2), accumulate=True),
    ],
)
def test_what_could_be_a_count_or_a_mask_is_refused(converted, tmp_path, call):
    with pytest.raises(BadInput, match=r"may have lost the reduction add.* dynamo=True"):
        converted(traced(tmp_path / "m.onnx", call))


def one_hot(x, *_):
    return x + torch.zeros_like(x).scatter(1, x.argmax(1, keepdim=True), 1.0)


def sliced(x, *_):
    mask = torch.zeros_like(x)
    mask[1:4, 1] = 1
    return x + mask


@pytest.mark.parametrize("call", [one_hot, sliced])
def test_masks_whose_indices_cannot_repeat_are_left_alone(converted, tmp_path, call):
    run, report = converted(traced(tmp_path / "m.onnx", call))
    assert "our own" not in report
    np.testing.assert_array_equal(run(REPEATED), in_torch(call))


def test_a_mean_that_dynamo_dropped_is_refused(converted, tmp_path):
    class Reductions(torch.nn.Module):
        def forward(self, x, at, u):
            at = at[:, None].expand(-1, 2)
            return x.scatter_reduce(0, at, u, "amax", include_self=False), x.scatter_reduce(0, at, u, "mean")

    inputs, names = (
        tuple(map(torch.tensor, REPEATED.values())),
        {"input_names": list(REPEATED), "output_names": ["y", "mean"]},
    )
    model = torch.onnx.export(Reductions().eval(), inputs, dynamo=True, verbose=False, **names).model_proto
    onnx.save(model, file := tmp_path / "m.onnx")
    with pytest.raises(BadInput, match="was scatter_reduce with mean in PyTorch, and the exporter dropped that"):
        converted(file)
    onnx.save(onnx.utils.Extractor(model).extract_model(list(REPEATED), ["y"]), file)
    np.testing.assert_array_equal(converted(file)[0](REPEATED), Reductions()(*inputs)[0].numpy())


SIGNATURE = "g (float[4, 1] x, int64[k, 1] at, float[k, 1] u, bool go) => (float[4, 1] y)"
BODIES = {
    "If": """y = If(go) <then_branch = a () => (float[4, 1] p) { p = %s (x, at, u) },
        else_branch = b () => (float[4, 1] q) { q = Identity(x) }>""",
    "Loop": """y = Loop(one, go, x) <body = a (int64 i, bool on, float[4, 1] s) => (bool still, float[4, 1] p) {
        still = Identity(on)  p = %s (s, at, u) }>""",
    "Scan": """y = Scan(x, row) <num_scan_inputs = 1, body = a (float[4, 1] s, int64 i) => (float[4, 1] p) {
        p = %s (s, at, u) }>""",
}


def nested(path, kind, operator):
    return graphs.saved(path, f"{SIGNATURE} {{ {BODIES[kind] % operator} }}", one=1, row=[0])


@pytest.mark.parametrize("kind", BODIES)
def test_a_scatter_within_a_body_is_exact_and_guarded(converted, tmp_path, kind):
    file = nested(tmp_path / "m.onnx", kind, 'ScatterND <reduction = "add">')
    run, _ = converted(file, shapes=["at:1x1:9x1:200000x1"])
    inputs = {"x": np.zeros((4, 1)), "at": np.full((200_000, 1), 2), "u": np.ones((200_000, 1)), "go": True}
    assert [run(inputs).ravel().tolist() for _ in range(20)] == [[0, 0, 200_000, 0]] * 20
    bad = inputs | {"at": [[4]], "u": [[1]]}
    with pytest.raises(BadInput, match="an index is out of range in ScatterND node"):
        run(bad)
    if kind != "Scan":
        assert not run(bad | {"go": False}).any()


@pytest.mark.parametrize("kind", ["If", "Loop"])
def test_tensorrt_gets_no_scatter_within_a_body_that_may_repeat(converted, tmp_path, kind):
    file, options = nested(tmp_path / "m.onnx", kind, "ScatterND"), {"shapes": ["at:1x1"], "engine": "tensorrt-rtx"}
    with pytest.raises(BadInput, match=r"its indices may repeat, and that cannot run inside an If.* onnxruntime"):
        converted(file, **options)
    assert "is now an error, in 1 of the nodes" in converted(file, scatternd="native", **options)[1]


@pytest.mark.parametrize(
    ("indices", "weights"),
    [
        # In the first two, the indices meet only where n is 12.
        ("at = Identity(fixed)", {"fixed": [6, -6]}),
        ("n = Shape(x)  last = Mod(n, six)  at = Concat <axis = 0> (zero, last)", {"six": [6], "zero": [0]}),
        ("whole = Cast <to = 7> (x)  at, ranks = TopK <axis = 0> (whole, two)", {"two": [2]}),
    ],
)
def test_indices_that_repeat_on_no_sample_are_not_taken_for_distinct(converted, tmp_path, indices, weights):
    text = f"g (float[n] x, float[2] u) => (float[n] y) {{ {indices}  y = ScatterElements(x, at, u) }}"
    assert (
        "our own, because its indices may repeat"
        in converted(graphs.saved(tmp_path / "m.onnx", text, **weights), shapes=["x:7:8:16"])[1]
    )
