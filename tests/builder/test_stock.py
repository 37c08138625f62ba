"""The layout for NVIDIA's stock backend.

That backend and the `tensorrt` package need a GPU. Here TensorRT for RTX builds the plans, its parser says what
tensors they have, and a real Triton runs the configs with the Python runner in each plan's place.
"""

import shutil
from dataclasses import dataclass

import numpy as np
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as triton
from tritonclient.utils import np_to_triton_dtype

from matchserve import Client
from matchserve_builder.build import build
from matchserve_builder.convert.convert import convert
from matchserve_builder.exports.build import build_exports
from matchserve_builder.plans import compiler, engine_choice
from matchserve_cli.main import main
from matchserve_runtime.engines import tensorrt_library
from matchserve_runtime.settings import MAX_QUEUE_LENGTH
from matchserve_server.launch import servable
from matchserve_server.launch.server import running_server
from support import graphs
from support.compare import best
from support.running import all_at_once, snapshot

TILE = "tile (float[n, 4] rows, int64[2] size) => (float[a, b] tiled) { tiled = Expand(rows, size) }"
TILE_OPTIONS = {"shapes": ["rows:1x4"], "values": ["size:1x4:8x4:64x4"]}
NEGATE = "negate (float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }"


@dataclass
class Plan:
    """Type, shape and whether it is a shape tensor, by name; and the profile."""

    inputs: dict
    outputs: dict
    shapes: dict


@pytest.fixture(scope="module")
def built_plans():
    """Puts TensorRT for RTX in the place of `tensorrt`, and describes each plan that it builds."""
    seen, real_build = [], compiler.ParsedGraph.build

    def recording(parsed, file, shapes, *rest):
        network, api = parsed._network, parsed._library.api
        sides = (
            map(network.get_input, range(network.num_inputs)),
            map(network.get_output, range(network.num_outputs)),
        )
        described = (
            {one.name: (np.dtype(api.nptype(one.dtype)), [*one.shape], one.is_shape_tensor) for one in side}
            for side in sides
        )
        seen.append(Plan(*described, shapes))
        return real_build(parsed, file, shapes, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine_choice, "gpu_name", lambda: None)
        patch.setattr(engine_choice, "_stock_engine", lambda _: engine_choice.choose_engine("tensorrt-rtx"))
        patch.setattr(compiler.ParsedGraph, "build", recording)
        yield seen


@pytest.mark.parametrize(
    ("flags", "installed", "status", "message"),
    [
        (["--engine=tensorrt-rtx"], True, 2, "cannot load what --engine tensorrt-rtx makes"),
        (["--engine=onnxruntime"], True, 2, "cannot load what --engine onnxruntime makes"),
        ([], False, 1, "needs the tensorrt package, which is not installed"),
        ([], True, 1, "needs a GPU to build on"),
    ],
)
@pytest.mark.parametrize("command", [["build"], ["build", "--matcher=m.onnx"], ["convert", "m.onnx"]], ids=" ".join)
def test_a_machine_that_cannot_build_for_it_says_why(
    command, flags, installed, status, message, monkeypatch, tmp_path, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(engine_choice, "gpu_name", lambda: None)
    monkeypatch.setattr(tensorrt_library, "is_installed", lambda _: installed)
    graphs.saved(tmp_path / "m.onnx", NEGATE)
    assert main([*command, "--backend=tensorrt", *flags]) == status
    assert message in capsys.readouterr().err
    assert not (tmp_path / "model_repository").exists()


def config_of(folder):
    return text_format.Parse((folder / "config.pbtxt").read_text("utf-8"), triton.ModelConfig())


def install(folder, **options):
    """The ensembles of sift, and two converted models."""
    lines = []
    build("sift", folder, report=lines.append, **options)
    for name, text, own in ("tile", TILE, TILE_OPTIONS), ("negate", NEGATE, {}):
        convert(graphs.saved(folder.parent / f"{name}.onnx", text), folder, report=lines.append, **own, **options)
    return lines


@pytest.fixture(scope="module")
def layout(built_plans, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock") / "models"
    lines = install(folder, backend="tensorrt")
    return folder, dict(zip(("sift_matcher", "tile", "negate"), built_plans[-3:], strict=True)), lines


@pytest.mark.parametrize("model", ["sift_matcher", "tile", "negate"])
def test_a_config_agrees_with_its_plan(layout, model):
    """These are the rules by which the backend refuses a model, or fails to capture its CUDA graphs."""
    folder, plan = layout[0] / model, layout[1][model]
    config = config_of(folder)
    assert (config.platform, config.backend) == ("tensorrt_plan", "")
    assert (folder / "1/model.plan").read_bytes().startswith(b"vtrt")
    assert not (folder / "1/model.py").exists()
    (group,) = config.instance_group
    assert (group.kind, group.gpus, group.profile) == (group.KIND_GPU, [], ["0"])
    assert config.dynamic_batching.default_queue_policy.max_queue_size == MAX_QUEUE_LENGTH

    batches = config.max_batch_size > 0
    for tensors, wanted in (config.input, plan.inputs), (config.output, plan.outputs):
        assert {tensor.name for tensor in tensors} == set(wanted)
        for tensor in tensors:
            dtype, shape, is_shape_tensor = wanted[tensor.name]
            assert (triton.DataType.Name(tensor.data_type), tensor.is_shape_tensor) == (
                f"TYPE_{np_to_triton_dtype(dtype)}",
                is_shape_tensor,
            )
            assert all(
                -1 in pair or pair[0] == pair[1] for pair in zip([-1] * batches + [*tensor.dims], shape, strict=True)
            )
    assert not any(tensor.allow_ragged_batch or tensor.optional for tensor in config.input)

    requests = [{name: one.dims for name, one in request.inputs.items()} for request in config.model_warmup]
    assert requests
    requests += [{name: one.dim for name, one in spec.input.items()} for spec in config.optimization.cuda.graph_spec]
    for request in requests:
        for name, (low, _, high) in plan.shapes.items():
            for batch in 1, config.max_batch_size:
                shape = [batch] * batches + [*request[name]]
                assert all(a <= b <= c for a, b, c in zip(low, shape, high, strict=True))
    assert config.optimization.cuda.graphs == batches


def test_every_bucket_is_captured_and_warmed_up(layout):
    config = config_of(layout[0] / "sift_matcher")
    captured = [spec.input["scores"].dim[-1] for spec in config.optimization.cuda.graph_spec]
    warmed = [request.inputs["scores"].dims[-1] for request in config.model_warmup]
    assert captured == warmed == [256, 512, 1024, 2048, 4096, 8192]


@pytest.mark.parametrize("model", ["sift", "sift_extract", "sift_features", "sift_cached"])
def test_the_public_models_keep_their_tensors(layout, repository, model):
    ours, usual = (config_of(folder / model) for folder in (layout[0], repository))
    assert (ours.input, ours.output, ours.backend) == (usual.input, usual.output, usual.backend)


def test_the_build_says_what_runs_where_and_does_nothing_twice(layout):
    folder, _, lines = layout
    assert any(line.startswith("Backend: python for sift and sift_extract, because") for line in lines)
    before = snapshot(folder)
    assert sum("up to date" in line for line in install(folder, backend="tensorrt")) == 3
    assert snapshot(folder) == before


def test_another_backend_is_another_build(layout, tmp_path):
    folder = shutil.copytree(layout[0], tmp_path / "models")
    convert(layout[0].parent / "negate.onnx", folder, engine="tensorrt-rtx")
    assert config_of(folder / "negate").backend == "python"
    assert not (folder / "negate/warmup").exists()


@pytest.fixture(scope="module")
def swapped(layout, tmp_path_factory):
    """Triton still batches and warms up as the stock configs say."""
    folder, on_cpu = (tmp_path_factory.mktemp(name) / "models" for name in ("swapped", "cpu"))
    shutil.copytree(layout[0], folder)
    install(on_cpu, engine="onnxruntime")
    for model in layout[1]:
        config = config_of(folder / model)
        config.platform, config.backend = "", "python"
        config.ClearField("optimization")
        for tensor in config.input:
            tensor.is_shape_tensor = False
        config.instance_group[0].CopyFrom(config_of(on_cpu / model).instance_group[0])
        (folder / model / "config.pbtxt").write_text(text_format.MessageToString(config), "utf-8")
        shutil.rmtree(folder / model / "1")
        shutil.copytree(on_cpu / model / "1", folder / model / "1")
    only = ["sift_features", "sift_cached", "sift_pad", "sift_unpad", *layout[1]]
    with pytest.MonkeyPatch.context() as patch:
        # The steps around the matcher keep their manifests, which ask for a GPU that they never use.
        patch.setattr(servable, "require_machine", lambda _: None)
        with running_server(folder, only=only) as server, Client(server.url) as connected:
            patch.undo()
            yield connected


def test_the_same_ensembles_give_the_same_matches(swapped, client, greys):
    whole = [client.extract(grey, "sift") for grey in greys]

    # Sent together, so that equal buckets share a batch and the others must not.
    pairs = [(best(whole[0], count), best(whole[1], count - 50)) for count in (200, 250, 256, 300, 500, 900) * 2]
    results = all_at_once([lambda pair=pair: swapped.match_features(*pair, "sift") for pair in pairs])
    for pair, found in zip(pairs, results, strict=True):
        assert len(found) > 30
        np.testing.assert_array_equal(found.matches0, client.match_features(*pair, "sift").matches0)


def test_converted_models_answer_behind_their_stock_configs(swapped):
    rows, x = np.arange(4.0)[None], np.arange(6.0).reshape(2, 3)
    np.testing.assert_array_equal(swapped.infer("tile", {"rows": rows, "size": [5, 4]})["tiled"], rows.repeat(5, 0))
    np.testing.assert_array_equal(swapped.infer("negate", {"x": x})["y"], -x)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (
            's (float[4] x, int64[2, 1] i, float[2] u) => (float[4] y) { y = ScatterND <reduction = "add"> (x, i, u) }',
            "need our plugin, which is Python",
        ),
        ("pick (float[4] x, int64[2] at) => (float[2] y) { y = Gather(x, at) }", "could not refuse an index"),
        ("all (float[4] x) => (float y) { y = ReduceSum <keepdims = 0> (x) }", "y is a scalar"),
        ("wide (double[4] x) => (double[4] y) { y = Neg(x) }", "x is float64"),
        ("idle (float[4] x, float[4] spare) => (float[4] y) { y = Neg(x) }", "spare is not a tensor of the plan"),
    ],
    ids=["plugin", "guard", "scalar", "type", "unused"],
)
def test_a_graph_that_needs_python_stays_there_and_says_why(built_plans, tmp_path, text, reason):
    lines = []
    converted = convert(graphs.saved(tmp_path / "m.onnx", text), tmp_path, backend="tensorrt", report=lines.append)
    assert any(line.startswith("Backend: python, not tensorrt") and reason in line for line in lines)
    assert converted.backend == config_of(tmp_path / "m").backend == "python"
    assert (tmp_path / "m/1/model.py").exists()


def test_a_matcher_that_runs_as_exported_stays_there_too(built_plans, tmp_path):
    text = """nearest (float[1, n, 128] descriptors0, float[1, m, 128] descriptors1) => (int64[1, n] matches0) {
        turned = Transpose <perm = [0, 2, 1]> (descriptors1)
        products = MatMul(descriptors0, turned)
        matches0 = ArgMax <axis = 2, keepdims = 0> (products)
    }"""
    lines = []
    built = build_exports(
        tmp_path, matcher=graphs.saved(tmp_path / "m.onnx", text), backend="tensorrt", report=lines.append
    )
    assert any(line.startswith("Backend: python, not tensorrt") and "true counts" in line for line in lines)
    assert built.backend == config_of(tmp_path / "m_matcher").backend == "python"
