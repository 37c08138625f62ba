"""`convert --out`, and what passes between matchserve and Polygraphy, which is the oracle here."""

import re
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf import text_format
from PIL import Image
from tritonclient.grpc import model_config_pb2 as triton

from matchserve_builder.convert import other_tools
from matchserve_builder.convert.convert import convert
from matchserve_builder.convert.export import export
from matchserve_builder.convert.sample_files import read_samples
from matchserve_builder.plans.engine_choice import Engine
from matchserve_cli.main import main
from matchserve_plugins.library import PluginLibrary
from matchserve_runtime.errors import BadInput, Failure
from support import graphs
from support.outside import clean_environment, printed_line, shell, succeeds
from support.running import matchserve

# A gather and three kinds of scatter whose indices are an input, with both more and fewer updates than rows.
MIXED = """mixed (float[n, 8] data, int64[k, 1] at, float[k, 8] updates)
    => (float[n, 8] summed, float[n, 8] last, float[n, 8] most, float[400, 8] wide, float[k, 8] picked) {
    product = MatMul(updates, w)
    summed = ScatterND <reduction = "add"> (data, at, product)
    last = ScatterND(data, at, updates)
    shape = Shape(updates)
    spread = Expand(at, shape)
    most = ScatterElements <reduction = "max"> (data, spread, updates)
    wide = ScatterND <reduction = "add"> (table, at, updates)
    picked = GatherND(data, at)
}"""
WEIGHTS = {"w": np.eye(8, dtype=np.float32)[::-1] / 2, "table": np.ones((400, 8), np.float32)}
FLAGS = ["--minShapes=data:8x8,at:1x1", "--optShapes=data:16x8,'at':40x1", "--maxShapes=data:64x8,at:300x1"]
NEGATE = "negate (float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }"


def mixed_sample(folder):
    """Polygraphy compares with ONNX Runtime's results for these. They are too few for its threads to race."""
    random = np.random.default_rng(0)
    data, updates = (random.integers(-9, 9, (rows, 8)).astype(np.float32) for rows in (11, 30))
    sample = {"data": data, "at": random.integers(-11, 11, (30, 1)), "updates": updates}
    (folder / "in.json").write_bytes(other_tools.polygraphy_json([sample]))
    graphs.saved(folder / "m.onnx", MIXED, **WEIGHTS)
    succeeds("polygraphy run m.onnx --onnxrt --load-inputs in.json --save-outputs out.json", folder)
    return "--load-inputs in.json --load-outputs out.json"


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return tmp_path


def test_a_repaired_graph_agrees_with_the_original_and_builds_by_the_printed_line(here, capsys):
    compared = mixed_sample(here)
    assert main(["convert", "m.onnx", "--out", "it's.onnx", "--engine=tensorrt-rtx", *FLAGS]) == 0
    output, before, after = capsys.readouterr().out, onnx.load("m.onnx").graph, onnx.load("it's.onnx").graph
    assert [one.name for one in (*after.input, *after.output)] == [one.name for one in (*before.input, *before.output)]
    assert not Path("model_repository").exists()
    assert "--maxShapes=data:64x8,at:300x1,updates:300x8" in printed_line(output, "trtexec")
    assert "Pass Rate: 100.00%" in succeeds(f"""polygraphy run "it's.onnx" --onnxrt {compared}""", here)
    assert main(["convert", "it's.onnx", "--out=twice.onnx", "--inputs=in.json"]) == 0
    succeeds(printed_line(output, "Polygraphy"), here)
    assert Path("it's.plan").stat().st_size > 1000


def test_a_plan_is_built_without_our_variable_and_says_that_it_allows_tf32(here):
    graphs.saved(here / "m.onnx", MIXED, **WEIGHTS)
    result = matchserve("convert", "m.onnx", "--out=m.plan", "--engine=tensorrt-rtx", *FLAGS, env=clean_environment())
    assert "TF32: allowed" in result.stdout, result.stderr
    assert "NVIDIA_TF32_OVERRIDE" not in result.stdout
    assert sorted(path.name for path in here.iterdir()) == ["m.onnx", "m.plan"]
    assert b"matchserve_guard" not in Path("m.plan").read_bytes()


@pytest.mark.gpu
def test_a_plan_runs_under_plain_polygraphy_and_agrees_with_onnx_runtime(here):
    compared = mixed_sample(here)
    result = matchserve("convert", "m.onnx", "--out=m.plan", "--engine=tensorrt-rtx", *FLAGS, env=clean_environment())
    assert "Error against ONNX Runtime" in result.stdout, result.stderr
    line = printed_line(result.stdout, "Polygraphy")
    assert "PASSED" in succeeds(line, here)
    assert "Pass Rate: 100.00%" in succeeds(f"{line.partition(' --input-shapes')[0]} {compared}", here)


@pytest.mark.gpu
def test_a_plan_drops_and_clamps_bad_indices_under_plain_polygraphy(here):
    graphs.saved(here / "m.onnx", MIXED, **WEIGHTS)
    for out in "safe.onnx", "m.plan":
        assert not matchserve("convert", "m.onnx", f"--out={out}", *FLAGS, env=clean_environment()).returncode
    ramp = np.arange(64, dtype=np.float32).reshape(8, 8)
    sample = {"data": ramp, "at": np.array([1, 8, -9, 1, 2**40, -1, 2**32 + 2, 0])[:, None], "updates": ramp + 1}
    Path("in.json").write_bytes(other_tools.polygraphy_json([sample]))
    succeeds("polygraphy run safe.onnx --onnxrt --load-inputs in.json --save-outputs out.json", here)
    run = "POLYGRAPHY_USE_TENSORRT_RTX=1 polygraphy run m.plan --model-type=engine --trt"
    assert "Pass Rate: 100.00%" in succeeds(f"{run} --load-inputs in.json --load-outputs out.json", here)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--out=old.onnx"], "old.onnx exists; choose another --out, or replace it with --overwrite"),
        (["--out=old.onnx", "--force"], "old.onnx exists"),
        (["--out=m.onnx", "--overwrite"], "would overwrite an input"),
        (["--out=m.bin"], "end it in .onnx or .plan"),
        (["--out=m.plan", "--engine=onnxruntime"], "makes no plans"),
        (["--out=m.plan", "--name=other"], "describe a Triton model"),
        (["--out=m.plan", "--embed-plugins"], "give --plugins"),
        (["--out=m.plan", "--plugins=."], "holds no plugin library"),
        (["--plugins=."], "is for --out and --backend tensorrt"),
        (["--minShapes=x:2x3"], "x lacks one of --minShapes"),
        (["--shapes=2x3"], "cannot read 2x3 in --shapes"),
    ],
)
def test_a_request_that_cannot_be_met_changes_no_file(here, capsys, flags, message):
    graphs.saved(here / "m.onnx", NEGATE)
    Path("old.onnx").write_text("kept")
    before = {path: path.read_bytes() for path in here.iterdir()}
    assert main(["convert", "m.onnx", *flags]) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in here.iterdir()} == before


def test_the_lines_for_mainline_tensorrt(here):
    Path("old.onnx").write_text("replaced")
    file = graphs.saved(here / "m.onnx", 'g (float[n, 3] "x:0") => (float[n, 3] y) { y = Neg("x:0") }')
    built = export(file, here / "old.onnx", shapes=["x:0:1x3:2x3:4x3"], overwrite=True)
    assert onnx.load("old.onnx").graph.node[0].op_type == "Neg"
    engine, plugins = Engine("tensorrt", "", tf32_override=None), PluginLibrary(Path("/p"))
    lines = other_tools.lines_for_plan(Path("m.plan"), built, engine, plugins)
    words = subprocess.check_output(f"printf '%s\\n' {lines['trtexec']}", shell=True, text=True).split()
    assert words == [
        "trtexec",
        "--loadEngine=m.plan",
        "--shapes='x:0':2x3",
        f"--staticPlugins={plugins.self_registering}",
    ]
    assert lines["Triton"].endswith(f"--backend-config=tensorrt,plugins={plugins.self_registering}")
    Path("m.plan").write_text("plan")
    subprocess.run(lines["Triton"].rpartition(" && ")[0], shell=True, check=True)
    config = text_format.Parse(Path("models/m/config.pbtxt").read_text(), triton.ModelConfig())
    assert (config.platform, config.max_batch_size, config.input[0].dims) == ("tensorrt_plan", 0, [-1, 3])
    assert Path("models/m/1/model.plan").read_text() == "plan"


def test_the_printed_line_gives_the_values_of_an_input_that_decides_a_shape(here, capsys):
    graphs.saved(here / "m.onnx", graphs.TOP_K)
    assert main(["convert", "m.onnx", "--out=top.onnx", "--engine=tensorrt-rtx", *graphs.TOP_K_FLAGS]) == 0
    succeeds(printed_line(capsys.readouterr().out, "Polygraphy"), here)


def test_polygraphys_saved_inputs_are_samples(here):
    model = graphs.model_of(graphs.ROW_PICKER)
    script = """if True:
        import sys; sys.modules["torch"] = None
        import numpy as np; from polygraphy.json import save_json
        save_json([{"table": np.eye(n, 4), "index": np.array(1), "gain": np.array(2.0)} for n in (3, 9)], "in.json")
    """
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    first, second = read_samples([here / "in.json"], model)
    np.testing.assert_array_equal(second["table"], np.eye(9, 4, dtype=np.float32), strict=True)
    assert (first["table"].shape, first["index"].shape, first["gain"]) == ((3, 4), (), 2)


@pytest.mark.parametrize(
    "text", ["[]", "[1]", '[{"x": [1, 2]}]', '[{"x": {"array": "?"}}]', "{", "[" * 100_000], ids=len
)
def test_other_json_is_refused(here, text):
    Path("in.json").write_text(text)
    with pytest.raises(BadInput, match=r"cannot read arrays from .*in.json .*--save-inputs"):
        read_samples([here / "in.json"], graphs.model_of(NEGATE))


@pytest.mark.parametrize(
    ("declared", "shapes", "expected"),
    [
        ("float[b, 3, h, w]", [], (1, 3, 40, 60)),
        ("float[2, 1, 20, 30]", [], (2, 1, 20, 30)),
        ("uint8[1, h, w, 3]", [], (1, 40, 60, 3)),
        ("float[1, 3, h, w]", ["x:1x3x8x8:1x3x16x16:1x3x64x32"], (1, 3, 40, 32)),
    ],
)
def test_a_photo_is_a_sample(here, declared, shapes, expected):
    Image.new("RGB", (60, 40), (255, 102, 0)).save("a.png")
    model = graphs.model_of(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}")
    ((pixels,),) = (sample.values() for sample in read_samples([here / "a.png"], model, shapes))
    assert pixels.shape == expected
    if pixels.dtype == np.uint8:
        assert pixels[0, 0, 0].tolist() == [255, 102, 0]
    else:
        assert pixels[0, :, 0, 0] == pytest.approx([1, 0.4, 0] if expected[1] == 3 else [0.534], abs=0.005)


def test_a_photo_for_an_input_that_is_no_image_is_refused(here):
    Image.new("RGB", (60, 40)).save("a.png")
    with pytest.raises(BadInput, match="is a photo, and the input x is float32"):
        read_samples([here / "a.png"], graphs.model_of(NEGATE))


def test_a_failed_check_leaves_a_line_that_shows_the_fault_and_nothing_in_the_repository(here, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(here))
    text = "g (float[2, 64] x) => (float[2, 64] y) { y = MatMul(x, w) }"
    file = graphs.saved(here / "m.onnx", text, w=np.full((64, 64), 1e4, np.float32))
    np.save("private.npy", np.linspace(0.5, 1, 128).reshape(2, 64))
    with pytest.raises(Failure) as failure:
        convert(file, here / "models", engine="onnxruntime", precision="fp16", inputs=[here / "private.npy"])
    folder = Path(re.search(r"are in (\S+), which", str(failure.value))[1])
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert not Path("models").exists()
    result = shell(str(failure.value).splitlines()[-1], here)
    assert result.returncode == 1
    assert "Mismatched outputs: ['y']" in result.stdout + result.stderr
