"""What NVIDIA's own software requires. The driver's answers are made up, since such cards are not at hand."""

import dataclasses
import re
import runpy
import sys
import types

import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as triton

from matchserve_builder.convert.convert import convert
from matchserve_builder.plans import compiler, engine_choice
from matchserve_builder.triton.configs import converted_config
from matchserve_plugins import PluginError
from matchserve_plugins.fused import operands
from matchserve_plugins.kernels import compile_source
from matchserve_runtime.engines import gpu, tensorrt_library
from matchserve_runtime.errors import BadInput, Failure
from matchserve_server.launch.tritonserver import Tritonserver
from support import graphs
from support.running import ROOT

NEGATE = "negate (float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }"


@pytest.mark.parametrize(
    ("capability", "cuda", "reason"),
    [((7, 0), "13.0", "compute capability 7.0, and TensorRT needs 7.5"), ((8, 6), "12.8", "driver 580 or later")],
)
def test_auto_keeps_an_old_card_or_driver_on_the_cpu(monkeypatch, capability, cuda, reason):
    monkeypatch.setattr(engine_choice, "gpu_name", lambda: "card")
    monkeypatch.setattr(gpu, "compute_capability", lambda _: capability)
    monkeypatch.setattr(gpu, "cuda_version", lambda: cuda)
    engine = engine_choice.choose_engine("auto")
    assert (engine.name, reason in engine.reason) == ("onnxruntime", True)
    if capability < (7, 5):
        with pytest.raises(Failure, match="use --engine onnxruntime"):
            engine_choice.choose_engine("tensorrt-rtx")


def test_an_old_card_is_not_told_to_upgrade_nvrtc():
    with pytest.raises(PluginError, match=r"has dropped that GPU, so use the CPU"):
        compile_source("", (), "sm_61")


@pytest.mark.parametrize(("capability", "named"), [((7, 5), ["SM75"]), ((8, 6), []), (None, [])])
def test_turing_is_named_to_tensorrt_for_rtx(monkeypatch, capability, named):
    api, seen = tensorrt_library.load("tensorrt-rtx").api, []
    real = api.Builder.build_serialized_network

    def recording(builder, network, config):
        seen.extend(config.get_compute_capability(at).name for at in range(config.num_compute_capabilities))
        return real(builder, network, config)

    monkeypatch.setattr(api.Builder, "build_serialized_network", recording)
    monkeypatch.setattr(compiler, "compute_capability", lambda: capability)
    assert compiler.ParsedGraph("tensorrt-rtx", graphs.model_of(NEGATE).SerializeToString()).build("g", {}, {}, "fp32")
    assert seen == named


def test_nvidias_own_plugins_are_registered(monkeypatch):
    api, calls = tensorrt_library.load("tensorrt-rtx").api, []
    monkeypatch.setattr(api, "init_libnvinfer_plugins", lambda _, namespace: calls.append(namespace))
    tensorrt_library.Library("tensorrt-rtx")
    assert calls == [""]


def test_the_gpu_extra_has_the_images_tensorrt():
    pinned = re.findall(r'"tensorrt(?:-cu13-bindings)?==([^"]+)"', (ROOT / "pyproject.toml").read_text())
    assert len(pinned) == 2
    assert pinned[0] == pinned[1]


def test_the_images_check_opens_the_library_of_the_bindings_version(monkeypatch):
    libraries = {"libnvinfer.so.11": types.SimpleNamespace(getInferLibVersion=lambda: 110200)}
    monkeypatch.setitem(sys.modules, "tensorrt", types.SimpleNamespace(__version__="11.1.0.106"))
    monkeypatch.setattr("ctypes.CDLL", libraries.__getitem__)
    with pytest.raises(SystemExit, match=r"the image has TensorRT 11\.2\.0, and the bindings are for 11\.1"):
        runpy.run_path(str(ROOT / "deploy/check_tensorrt.py"))


SHAPED = "g (float[n, 3] x) => (int64[2] size, float[n, 3] y) { size = Shape(x) y = Neg(x) }"


def test_a_shape_output_is_marked_for_the_stock_backend(tmp_path):
    built = convert(graphs.saved(tmp_path / "m.onnx", SHAPED), tmp_path, shapes=["x:1x3:2x3:4x3"], engine="onnxruntime")
    stock = dataclasses.replace(built, backend="tensorrt", shape_outputs=["size"])
    config = text_format.Parse(converted_config(stock, None)["config.pbtxt"], triton.ModelConfig())
    assert [tensor.is_shape_tensor for tensor in config.output] == [True, False]


@pytest.mark.gpu
def test_the_loaded_plan_is_asked_which_outputs_are_shapes(tmp_path, monkeypatch):
    monkeypatch.setattr(engine_choice, "_stock_engine", lambda _: engine_choice.choose_engine("tensorrt-rtx"))
    built = convert(graphs.saved(tmp_path / "m.onnx", SHAPED), tmp_path, shapes=["x:1x3:2x3:4x3"], backend="tensorrt")
    library = tensorrt_library.load("tensorrt-rtx")
    runtime = library.api.Runtime(library.logger)
    plan = runtime.deserialize_cuda_engine((tmp_path / "m/1/model.plan").read_bytes())
    config = text_format.Parse((tmp_path / "m/config.pbtxt").read_text(), triton.ModelConfig())
    assert built.backend == "tensorrt"
    assert [one.is_shape_tensor for one in config.output] == [plan.is_shape_inference_io(x) for x in ("size", "y")]


@pytest.mark.parametrize("knows_the_option", [True, False])
def test_a_triton_that_caps_http_bodies_is_told_our_limit(tmp_path, knows_the_option):
    (tmp_path / "tritonserver").write_bytes(b"\0http-port\0" + b"http-max-input-size\0" * knows_the_option)
    command = Tritonserver(tmp_path / "tritonserver", None, {}).command(tmp_path, [])
    limits = [int(word.partition("=")[2]) for word in command if word.startswith("--http-max-input-size=")]
    assert [limit > 2 * 320e6 * 4 / 3 for limit in limits] == [True] * knows_the_option


def test_triton_is_given_a_stored_plugin_library_beside_the_users_own(tmp_path):
    for file in "tritonserver", "a/1/libmatchserve_scatter.so", "b/1/libmatchserve_scatter.so":
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    option = "--backend-config=tensorrt,plugins=/theirs.so"
    command = Tritonserver(tmp_path / "tritonserver", None, {}).command(tmp_path, [option])
    given = [word for word in command if word.startswith("--backend-config=tensorrt")]
    assert given == [f"{option};{tmp_path}/a/1/libmatchserve_scatter.so"]


@pytest.mark.parametrize(("architecture", "blocks"), [("sm_86", 1), ("sm_90", 2), ("sm_120", 1)])
def test_attention_asks_for_as_many_blocks_as_fit(architecture, blocks):
    kernel = operands.kernel("attention.cu", "")
    assert compile_source(f"{kernel.source}static_assert(PER_SM == {blocks});", kernel.definitions, architecture)


@pytest.mark.parametrize(
    "text",
    [
        "g (float[1, 1, 8, 8] x) => (float[1, 1, 7, 7] y) { [it] y = LpPool <p = 3, kernel_shape = [2, 2]> (x) }",
        "g (uint8[4] x) => (bool[4] y) { [it] y = Less(x, x) }",
        "g (uint8[4] x) => (bool[4] y) { [it] y = GreaterOrEqual(x, x) }",
    ],
    ids=["assertion", "error code", "a later error"],
)
def test_a_refusal_by_the_parser_is_in_words(tmp_path, text):
    with pytest.raises(BadInput, match=r": it\nExport .* or try --engine onnxruntime") as refusal:
        convert(graphs.saved(tmp_path / "m.onnx", text), tmp_path, engine="tensorrt-rtx")
    assert not re.search(r"==|::|Assertion|Error Code|\.cpp|-1", str(refusal.value))


def test_a_refusal_by_the_builder_names_the_node_and_keeps_tensorrts_words(tmp_path):
    text = """g (float[8] x, int8 zero) => (float[8] y) {
        scale = Constant <value_float = 0.1> ()
        a = Neg(x)
        b = Exp(a)
        [rounding] c = QuantizeLinear(b, scale, zero)
        d = DequantizeLinear(c, scale, zero)
        y = Neg(d)
    }"""
    message = r"QuantizeLinear node 'rounding': .* on float32\[8\], .*onnxruntime.\nTensorRT said: .*zero_point"
    with pytest.raises(BadInput, match=message):
        convert(graphs.saved(tmp_path / "m.onnx", text), tmp_path, engine="tensorrt-rtx")
