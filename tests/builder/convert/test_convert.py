"""`matchserve convert`: profiles, choices, reports and refusals."""

import pickle
import re
import shlex

import numpy as np
import onnx
import pytest

from matchserve_builder.convert.convert import convert
from matchserve_builder.convert.profiles import find_profile
from matchserve_runtime.errors import BadInput, Failure
from matchserve_runtime.model import open_program
from support import graphs
from support.graphs import model_of, saved
from support.running import matchserve, snapshot

CPU = {"engine": "onnxruntime"}
RTX = {"engine": "tensorrt-rtx"}
PRODUCT = "g (float[2, 64] x) => (float[2, 64] y) { y = MatMul(x, w) }"
WEIGHTS = np.random.default_rng(0).standard_normal((64, 64), np.float32)


@pytest.fixture
def converted(tmp_path):
    """Converts a model given as text, and returns its description and the report."""

    def call(text, weights=None, **options):
        lines = []
        file = saved(tmp_path / "my model.onnx", text, **(weights or {}))
        return convert(file, tmp_path / "models", report=lines.append, **options), "\n".join(lines)

    return call


def with_external_data(path):
    onnx.save(model_of(PRODUCT, w=WEIGHTS), path, save_as_external_data=True, location="w.bin")
    return path.with_name("w.bin")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "is truncated or damaged, at 5,000 bytes"),
        (lambda path: path.write_bytes(path.read_bytes()[:-6]), "is truncated or damaged"),
        (lambda path: path.write_text("name,value\n1,2\n"), "is not an ONNX model"),
        (lambda path: path.write_bytes(b"\xff\xd8\xff\xe0 a JPEG"), "is not an ONNX model"),
        (lambda path: path.write_bytes(pickle.dumps({})), "export the model with torch.onnx.export"),
        (lambda path: path.write_text("\n<!DOCTYPE html>"), "is a web page"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "run `git lfs pull`"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.unlink(), "does not exist"),
        (lambda path: with_external_data(path).unlink(), "w.bin is missing; copy it beside the model"),
        (lambda path: with_external_data(path).write_bytes(b"0" * 99), "w.bin is truncated"),
        (
            lambda path: saved(path, "g (string[1] x) => (string[1] y) { y = Identity(x) }"),
            "'x', which is not a tensor",
        ),
    ],
)
def test_a_bad_file_is_named_and_changes_nothing(tmp_path, spoil, message):
    file, repository = saved(tmp_path / "model.onnx", PRODUCT, w=WEIGHTS), tmp_path / "models"
    convert(file, repository, **CPU)
    before = snapshot(repository)
    spoil(file)
    with pytest.raises(BadInput, match=re.escape(message)):
        convert(file, repository, **CPU)
    assert snapshot(repository) == before


def test_the_flag_that_is_printed_works_as_pasted(tmp_path):
    text = 'g (float[batch, 3, h, w] "my image:0", float[batch] gain) => (float[] y) { y = Relu("my image:0") }'
    refused = matchserve("convert", saved(tmp_path / "m.onnx", text), cwd=tmp_path)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert not (tmp_path / "model_repository").exists()
    flags = shlex.split(re.search(r"no shape specified .* add `(.*)`", refused.stderr)[1])
    assert flags == ["--shape", "my image:0:1x3x64x64:1x3x256x256:4x3x512x512", "--shape", "gain:1:1:4"]
    assert "Installed m in" in matchserve("convert", "m.onnx", *flags, cwd=tmp_path).stdout


TWO_INPUTS = model_of("g (float[n, 4] x, float[n] w) => (float[n, 4] y) { y = Neg(x) }")


@pytest.mark.parametrize("text", ["x:1x4:8x4:64x4", " x:1X4:8X4:64X4", "x:[1,4]:[8, 4]:(64,4)", "x:1\u00d74:8 4:64x4"])
def test_shapes_as_people_type_them(text):
    assert find_profile(TWO_INPUTS, [text], [], []).shapes == {"x": [[1, 4], [8, 4], [64, 4]], "w": [[1], [8], [64]]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("z:1x4", "its inputs are x, w"),
        ("x:1x4:8x4", "write x:MIN:OPT:MAX"),
        ("x:-1x4", "write x:MIN:OPT:MAX"),
        ("x:8x4:1x4:64x4", "out of order"),
        ("x:1x5", "takes x as nx4"),
        ("x:1x4x1", "takes x as nx4"),
    ],
)
def test_bad_shapes(text, message):
    with pytest.raises(BadInput, match=message):
        find_profile(TWO_INPUTS, [text], [], [])


def test_samples_give_the_profile_and_an_input_its_rank(tmp_path):
    model = model_of("g (float[1] x) => (float[1] y) { y = Log(x) }")
    for tensor in (*model.graph.input, *model.graph.output):
        tensor.type.tensor_type.ClearField("shape")
    onnx.save(model, file := tmp_path / "m.onnx")
    with pytest.raises(BadInput, match="--shape x:MIN:OPT:MAX"):
        convert(file, tmp_path / "models", **RTX)
    np.savez(tmp_path / "a.npz", x=np.ones((3, 9)))
    np.save(tmp_path / "b.npy", np.ones((5, 2), int))
    result = convert(file, tmp_path / "models", inputs=[tmp_path / "a.npz", tmp_path / "b.npy"], **RTX)
    assert result.program.shapes == {"x": [[3, 2], [3, 9], [5, 9]]}
    np.save(tmp_path / "b.npy", -np.ones((5, 2)))
    with pytest.raises(BadInput, match="NaN or infinite on every sample"):
        convert(file, tmp_path / "models", inputs=[tmp_path / "b.npy"], **CPU)


def test_a_value_that_decides_a_shape_needs_a_range(converted):
    with pytest.raises(BadInput, match=r"add `--values k:1:8:64`"):
        converted(graphs.TOP_K, shapes=["scores:4096:5000:20000"], **RTX)


def test_unsupported_nodes_are_all_listed_at_once(converted):
    text = """g (float[4, 4] x, int64[2] kept) => (float y, int64[2, n] a, int64[2, m] b, float[4, 4] c) {
        [where_a] a = NonZero(x)
        [negate] minus = Neg(x)
        [where_b] b = NonZero(minus)
        [mystery] odd = Mystery(x)
        [determinant] y = Det(odd)
        [late_axes] c = ReduceMax(x, kept)
    }"""
    with pytest.raises(BadInput) as refusal:
        converted(text, **RTX)
    head, *lines, _ = str(refusal.value).splitlines()
    assert head == "tensorrt-rtx cannot run 5 of the model's nodes:"
    assert sorted(line.rpartition(": ")[2] for line in lines) == [
        "determinant",
        "late_axes",
        "mystery",
        "where_a, where_b",
    ]
    with pytest.raises(BadInput, match=r"1 of the model's nodes:\n  Mystery, not a standard operator: mystery\n"):
        converted(text, **CPU)


def test_a_failed_check_names_the_first_tensor_that_diverges(converted, tmp_path):
    steps = [f"t{index + 1} = Neg(t{index})" for index in range(120)]
    steps[70] = "t71 = MatMul(t70, w)"
    text = "g (float[2, 64] t0) => (float[2, 64] t120) { " + "\n".join(steps) + " }"
    with pytest.raises(Failure, match=r"t120 is off by inf.* diverges is 't71', from MatMul node.* --precision fp32"):
        converted(text, {"w": WEIGHTS * 1e5}, precision="fp16", **CPU)
    assert not (tmp_path / "models").exists()


SCATTERS = """g (float[n] x, int64[2, 1] at) => (float[n] y) {
    head = Slice(x, zero, two)
    [fixed] a = ScatterND(x, distinct, head)
    [repeats] b = ScatterND(a, twice, head)
    [given] y = ScatterND(b, at, head)
}"""
SCATTER_WEIGHTS = {"zero": [0], "two": [2], "distinct": [[0], [-1]], "twice": [[0], [-4]]}


@pytest.mark.parametrize(
    ("mode", "ours"), [("auto", ["repeats", "given"]), ("plugin", ["fixed", "repeats", "given"]), ("native", [])]
)
def test_which_scatters_go_to_our_kernels(converted, mode, ours):
    result, report = converted(SCATTERS, SCATTER_WEIGHTS, shapes=["x:4:8:16"], scatternd=mode, **RTX)
    assert re.findall(r"node '(\w+)': our kernel, between plans", report) == ours
    assert sum(not stage.file for stage in result.program.stages) == len(ours)
    assert report.count("the result is undefined") == (2 if mode == "native" else 0)


def test_both_ends_of_the_profile_are_tried_beside_the_samples(converted, tmp_path):
    text = """g (float[8] x, float[n] u) => (float[8] y) {
        n = Size(u)  every = Range(zero, n, one)  wrapped = Mod(every, eight)  y = ScatterElements(x, wrapped, u)
    }"""
    np.savez(sample := tmp_path / "sample.npz", x=np.zeros(8), u=np.ones(6))
    weights = {"zero": 0, "one": 1, "eight": 8}
    assert "do not repeat" in converted(text, weights, inputs=[sample], **CPU)[1]
    assert "because its indices repeat" in converted(text, weights, inputs=[sample], shapes=["u:1:6:9"], **CPU)[1]
    fixed_index = "g (float[8] x, float[n] u) => (float y) { y = Gather(u, five) }"
    with pytest.raises(BadInput, match=r"does not run on random inputs of shapes x \[8\], u \[1\]"):
        converted(fixed_index, {"five": 5}, inputs=[sample], shapes=["u:1:6:9"], **RTX)


@pytest.mark.parametrize("engine", [CPU, RTX], ids=["cpu", "rtx"])
def test_outputs_that_are_constants_inputs_or_repeated(converted, tmp_path, engine):
    text = "g (float[2] x) => (float[2] y, float[2] y, float[2] x, int64[2] w, int64[2] z) { y = Neg(x)  z = Neg(w) }"
    result, report = converted(text, {"w": [1, 2]}, **engine)
    assert "x is an input too, so it comes back as x_out" in report
    assert sorted(result.program.stages[0].outputs) == ["w", "x_out", "y", "z"]
    if engine is CPU:
        runner = open_program(result, result.program, tmp_path / "models/my-model/1")
        found = {name: array.tolist() for name, array in runner.run({"x": np.array([3, 4], "f4")}).items()}
        assert found == {"y": [-3, -4], "x_out": [3, 4], "w": [1, 2], "z": [-1, -2]}


@pytest.mark.parametrize(
    ("body", "shape", "message"),
    [
        ("y = RandomNormalLike(x)", "x:1x4", "its result is random"),
        ("y = Squeeze(x)", "x:1x4:2x4:8x4", "y has the shapes .* a plan needs one rank"),
        ("y = Neg(x)", "x:1x4:2x4:999999999999x4", "too many for a plan"),
    ],
)
def test_what_no_plan_can_hold(converted, body, shape, message):
    with pytest.raises(BadInput, match=message):
        converted(f"g (float[n, 4] x) => (float[] y) {{ {body} }}", shapes=[shape], **CPU)


def test_native_refuses_a_reduction(converted):
    shapes = [flag.removeprefix("--shape=") for flag in graphs.HISTOGRAM_FLAGS]
    with pytest.raises(BadInput, match="reduces with add, which needs the plugin"):
        converted(graphs.HISTOGRAM, graphs.HISTOGRAM_WEIGHTS, shapes=shapes, scatternd="native", **RTX)


def test_a_reduction_that_onnx_runtime_lacks_and_a_branch_that_reads_its_result(converted, tmp_path):
    text = """g (float16[3] x, int64[2, 1] at, float16[2] u, bool flip) => (float16[3] y) {
        added = ScatterND <reduction = "add"> (x, at, u)
        y = If(flip) <
            then_branch = a () => (float16[3] p) { p = Neg(added) },
            else_branch = b () => (float16[3] q) { q = Identity(added) }>
    }"""
    result, _ = converted(text, **CPU)
    runner = open_program(result, result.program, tmp_path / "models/my-model/1")
    inputs = {"x": np.zeros(3, "f2"), "at": np.array([[1], [1]]), "u": np.ones(2, "f2"), "flip": np.array(True)}
    assert runner.run(inputs)["y"].tolist() == [0, -2, 0]


def test_only_a_change_or_damage_converts_again(converted, tmp_path):
    converted(PRODUCT, {"w": WEIGHTS}, **CPU)
    before = snapshot(tmp_path / "models")
    assert "is up to date" in converted(PRODUCT, {"w": WEIGHTS}, **CPU)[1]
    assert snapshot(tmp_path / "models") == before
    (tmp_path / "models/my-model/1/model.onnx").write_bytes(b"")
    assert "Installed" in converted(PRODUCT, {"w": WEIGHTS}, **CPU)[1]
    assert "Installed" in converted(PRODUCT, {"w": WEIGHTS * 2}, **CPU)[1]


def test_a_conversion_never_replaces_a_matching_model(tmp_path, sift_repository):
    before = snapshot(sift_repository)
    with pytest.raises(BadInput, match=r"has a sift from another source \(matchserve build sift\); choose another"):
        convert(saved(tmp_path / "sift.onnx", PRODUCT, w=WEIGHTS), sift_repository, **CPU)
    assert snapshot(sift_repository) == before
    assert (
        convert(saved(tmp_path / "sift_matcher.onnx", PRODUCT, w=WEIGHTS), sift_repository, **CPU).name
        == "sift-matcher"
    )
