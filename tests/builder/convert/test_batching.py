"""Which converted models Triton batches, and what callers then get."""

import json
import queue
import re
from functools import partial

import numpy as np
import onnx
import pytest
import torch
import tritonclient.grpc as triton

from matchserve import InputError
from matchserve_bench.perf_analyzer import OLD_WHEEL, find_perf_analyzer
from matchserve_builder.convert import batching
from matchserve_builder.convert.convert import convert
from matchserve_builder.convert.original import Original
from matchserve_builder.convert.profiles import find_profile
from matchserve_runtime.engines.joining import run_joined
from matchserve_runtime.errors import Failure
from matchserve_runtime.model import open_program
from matchserve_runtime.store.conversion import FILE_NAME, Conversion
from matchserve_server.launch.server import running_server
from support import graphs, torch_models
from support.counting import statistics
from support.running import all_at_once, installed_apart, matchserve, wait_for_batches

RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "w": RANDOM.standard_normal((4, 4), np.float32),
    "huge": np.float32(1e6),
    "zero": [0],
    "one": [1],
    "two": [2],
    "by_2": [-1, 2],
    "by_8": [-1, 8],
    "first": 0,
}


def obstacle(body, inputs="float[n, 4] x", shapes=("x:1x4:2x4:8x4",)):
    model = graphs.model_of(f"g ({inputs}) => (float[] y) {{ {body} }}", **WEIGHTS)
    return batching.obstacle(Original(model), find_profile(model, shapes, [], []), [])


@pytest.mark.parametrize(
    "body",
    [
        "p = MatMul(x, w)  y = Softmax(p)",
        "t = Transpose(x)  p = MatMul(w, t)  s = Softmax <axis = 0> (p)  y = Transpose(s)",
        "like = Shape(x)  pairs = Reshape(x, by_2)  s = Softmax(pairs)  y = Reshape(s, like)",
        "y = ReduceSum <keepdims = 0> (x, one)",
        "n = Shape <end = 1> (x)  to = Concat <axis = 0> (n, two)  z = Expand(huge, to)  y = Concat <axis = 1> (x, z)",
    ],
)
def test_independent_rows(body):
    assert obstacle(body) is None


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = Softmax <axis = 0> (x)", "Softmax node .* combines"),
        ("y = CumSum(x, first)", "CumSum node .* combines"),
        ("t = Transpose(x)  p = MatMul(t, x)  y = MatMul(x, p)", "MatMul node .* combines"),
        # No trial would show these two, since its values are small and its batch has two rows.
        ("most = ReduceMax(x)  limit = Max(most, huge)  y = Div(x, limit)", "ReduceMax node .* combines"),
        (
            "n = Shape <end = 1> (x)  many = Greater(n, two)  minus = Neg(x)  y = Where(many, minus, x)",
            "Greater node .* computes with the length",
        ),
        ("y = Reshape(x, by_8)", "Reshape node .* may mix"),
        ("y = Slice(x, zero, two)", "Slice node .* combines"),
        ("y = Transpose(x)", "the first axis of y is not that of the inputs"),
        ("y = Reshape(x, by_2)", "y does not have one row for each"),
    ],
)
def test_rows_that_are_not(body, reason):
    assert re.search(reason, obstacle(body))


@pytest.mark.parametrize(
    ("inputs", "shapes", "reason"),
    [
        ("float[n, 4] x, float[m, 4] b", ["x:1x4:2x4:8x4", "b:1x4:2x4:8x4"], "differ in their name"),
        ("float[n, 4] x, float b", ["x:1x4:2x4:8x4"], "b has fewer than two axes"),
        ("float[n, 4] x, float[n, 4] b", ["x:0x4:2x4:8x4"], "must start above 0"),
    ],
)
def test_nor_where_triton_would_refuse_a_request_that_works_alone(inputs, shapes, reason):
    assert reason in obstacle("y = Add(x, b)", inputs, shapes)


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.project = torch.nn.Conv2d(3, 8, 3), torch.nn.Linear(8, 24)
        self.norm = torch.nn.LayerNorm(8)

    def forward(self, image):
        tokens = torch.nn.functional.max_pool2d(self.conv(image).relu(), 2).flatten(2).transpose(1, 2)
        batch, count, _ = tokens.shape
        heads = self.project(tokens).reshape(batch, count, 3, 2, 4).permute(2, 0, 3, 1, 4)
        attended = torch.nn.functional.scaled_dot_product_attention(heads[0], heads[1], heads[2])
        return self.norm(tokens + attended.transpose(1, 2).reshape(batch, count, 8)).mean(1)


@pytest.mark.parametrize("exporter", torch_models.EXPORTERS)
def test_convolutions_and_attention_as_pytorch_exports_them(tmp_path, exporter):
    image, axes = {"image": np.zeros((2, 3, 10, 12), np.float32)}, {"image": {0: "n", 2: "h", 3: "w"}}
    model = onnx.load(torch_models.export(Classifier().eval(), image, axes, tmp_path / "m.onnx", exporter))
    profile = find_profile(model, ["image:1x3x8x8:1x3x16x16:4x3x32x32"], [], [])
    assert batching.obstacle(Original(model), profile, []) is None


LOOKUP = """lookup (int64[n, k] ids, float[n, 1] gain) => (float[n, k, 4] rows, float[n] total) {
    picked = Gather(w, ids)
    gains = Unsqueeze(gain, two)
    rows = Mul(picked, gains)
    total = ReduceSum <keepdims = 0> (rows, last)
}"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory, engine):
    folder = tmp_path_factory.mktemp("batched")
    file = graphs.saved(folder / "lookup.onnx", LOOKUP, w=WEIGHTS["w"], two=[2], last=[1, 2])
    assert convert(file, folder / "models", shapes=["ids:1x1:2x3:32x5"], engine=engine).batched
    # The model is so quick that it would answer each request before the next arrives.
    wait_for_batches(folder / "models", "lookup")
    return folder / "models"


@pytest.fixture(scope="module")
def url(repository):
    with running_server(repository) as server:
        yield server.url


def request(rows, length=3):
    return {"ids": RANDOM.integers(-4, 4, (rows, length)), "gain": RANDOM.random((rows, 1), np.float32)}


def assert_answered(inputs, outputs):
    expected = WEIGHTS["w"][inputs["ids"]] * inputs["gain"][:, None]
    np.testing.assert_array_equal(outputs["rows"], expected)
    np.testing.assert_allclose(outputs["total"], expected.sum((1, 2)), atol=1e-5)
    assert outputs["total"].shape == (len(expected),)


def test_eight_concurrent_requests_take_at_most_two_executions(url):
    requests, answers = [request(1 + number % 3) for number in range(8)], queue.Queue()
    with triton.InferenceServerClient(url) as client:
        before = statistics(url, "lookup").execution_count
        for inputs in requests:
            kinds = zip(inputs.items(), ("INT64", "FP32"), strict=True)
            given = [triton.InferInput(name, x.shape, kind).set_data_from_numpy(x) for (name, x), kind in kinds]
            client.async_infer("lookup", given, lambda result, error, own=inputs: answers.put((own, result or error)))
        for _ in requests:
            inputs, result = answers.get(timeout=60)
            assert_answered(inputs, {name: result.as_numpy(name) for name in ("rows", "total")})
        assert 1 <= statistics(url, "lookup").execution_count - before <= 2


@pytest.mark.parametrize("few_shapes", [False, True])
def test_requests_of_one_shape_run_as_one(repository, few_shapes):
    conversion = Conversion.read(folder := repository / "lookup/1")
    runner, ran = open_program(conversion, conversion.program, folder), []
    run, runner.run = runner.run, lambda inputs: ran.append(inputs["ids"].shape) or run(inputs)
    requests = [request(2), request(3, 5), request(1), request(2)]
    for inputs, outputs in zip(requests, run_joined(runner, requests, few_shapes=few_shapes), strict=True):
        assert_answered(inputs, outputs)
    assert ran == [(8 if few_shapes else 5, 3), (3, 5)]


def test_any_length_in_the_profile_works_and_a_bad_request_fails_alone(client):
    requests = [request(rows, length) for rows, length in [(1, 3), (2, 3), (32, 5), (31, 1), (3, 3), (1, 6), (7, 3)]]
    requests[1]["ids"][1, 2] = 4
    results = all_at_once([partial(client.infer, "lookup", inputs) for inputs in requests])
    assert [number for number, result in enumerate(results) if isinstance(result, InputError)] == [1, 5]
    for number in 0, 2, 3, 4, 6:
        assert_answered(requests[number], results[number])
    with pytest.raises(InputError, match="32"):
        client.infer("lookup", request(33))


def test_a_conversion_of_an_earlier_release_is_not_batched(repository, tmp_path):
    fields = json.loads((repository / "lookup/1" / FILE_NAME).read_text())
    del fields["batched"]
    (tmp_path / FILE_NAME).write_text(json.dumps(fields))
    assert not Conversion.read(tmp_path).batched


def test_bench_measures_it(url, tmp_path):
    try:
        analyzer = find_perf_analyzer().path
    except Failure:
        analyzer = installed_apart(OLD_WHEEL) / "bin" / "perf_analyzer"
    np.savez(tmp_path / "sample.npz", **request(16))
    words = "bench", "--url", url, "--perf-analyzer", analyzer
    result = matchserve(*words, "--sample=sample.npz", "--concurrency=2", "--seconds=3", "--json", cwd=tmp_path)
    assert "batched up to 32 rows): ids 16x3, gain 16x1" in result.stderr
    (row,) = json.loads(result.stdout)
    # Little's law holds only if the throughput counts requests, and not their rows.
    assert 0.5 < row["throughput"] * row["mean_ms"] / 1000 < 4
    assert "-m lookup" in matchserve(*words, "--print-command", cwd=tmp_path).stdout
    (step,) = json.loads((tmp_path / "lookup.input.json").read_text())["data"]
    assert step["ids"]["shape"] == [3]
