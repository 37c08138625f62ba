"""What `matchserve convert` does with `--inputs`, and how it measures an error."""

import io
import shlex
import zipfile

import numpy as np
import pytest

from matchserve_builder.convert.convert import convert
from matchserve_runtime.checks.samples import error_of, read_samples
from matchserve_runtime.errors import BadInput
from matchserve_server.steps.converted import ConvertedStep
from support import graphs
from support.in_process import matchserve_here
from support.running import snapshot

CPU = {"engine": "onnxruntime"}
SECRET = {"table": np.full((5, 4), 1234.5678, "f"), "index": np.array(3), "gain": np.array(8765.4321, "f")}
# Random integers name no year that it has.
BY_YEAR = "g (float[9] x, int64[1] year) => (float[1] y) { at = Sub(year, first)  y = Gather(x, at) }"


def stored_bytes(repository):
    return b"".join(path.read_bytes() for path in snapshot(repository))


def test_inputs_are_stored_only_on_request(tmp_path):
    file, models = graphs.saved(tmp_path / "row.onnx", graphs.ROW_PICKER), tmp_path / "models"
    np.savez(sample := tmp_path / "confidential.npz", **SECRET)
    traces = SECRET["table"][0, 0].tobytes(), SECRET["gain"].tobytes(), b"confidential"
    options = {"inputs": [sample], "shapes": ["table:4x4:5x4:9x4"], **CPU}
    convert(file, models, keep_inputs=True, **options)
    assert all(trace in stored_bytes(models) for trace in traces)
    result = convert(file, models, **options)
    assert not any(trace in stored_bytes(models) for trace in traces)
    assert [len(sample.inputs["table"]) for sample in read_samples(result, models / "row/1")] == [5, 4, 9]
    ConvertedStep(models / "row/1", 0)


def test_the_rebuild_command_needs_no_samples(tmp_path):
    file, models = graphs.saved(tmp_path / "row.onnx", graphs.ROW_PICKER), tmp_path / "model_repository"
    np.savez(sample := tmp_path / "sample.npz", **SECRET)
    result = convert(file, models, inputs=[sample], **CPU)
    sample.unlink()
    words = shlex.split(result.rebuild_command)[1:]
    assert "Takes: table 5x4;" in matchserve_here(*words, cwd=tmp_path).stdout


def test_a_model_that_takes_no_random_inputs_still_loads(tmp_path):
    np.savez(sample := tmp_path / "sample.npz", x=np.arange(9), year=[2024])
    result = convert(graphs.saved(tmp_path / "m.onnx", BY_YEAR, first=2020), tmp_path, inputs=[sample], **CPU)
    assert result.check == {"y": 0}
    assert read_samples(result, tmp_path / "m/1") == []
    ConvertedStep(tmp_path / "m/1", 0)


def test_a_plan_that_nothing_could_check_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("matchserve_builder.plans.engine_choice.gpu_name", lambda: None)
    file = graphs.saved(tmp_path / "m.onnx", "g (float[4] x) => (float[4] y) { z = Neg(x)  y = Log(z) }")
    np.save(sample := tmp_path / "sample.npy", -np.arange(1, 5))
    with pytest.raises(BadInput, match=r"could not check them either; .* --keep-inputs"):
        convert(file, tmp_path / "models", inputs=[sample], engine="tensorrt-rtx")
    assert not (tmp_path / "models").exists()


@pytest.mark.parametrize("suffix", ["npy", "npz"])
def test_a_sample_that_declares_too_much_is_refused_unread(tmp_path, suffix):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (100000, 100000)}
    )
    (tmp_path / "huge.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    file = graphs.saved(tmp_path / "m.onnx", "g (float[n, m] x) => (float[n, m] y) { y = Neg(x) }")
    result = matchserve_here("convert", file, "--inputs", f"huge.{suffix}", cwd=tmp_path)
    assert result.returncode == 2
    assert "declares x as 100000x100000, which takes the sample over the limit of 2 GiB" in result.stderr


@pytest.mark.parametrize(("kind", "value"), [("int64", 0.5), ("uint8", 256), ("float16", 70000)])
def test_a_sample_is_not_cast_to_other_values(tmp_path, kind, value):
    file = graphs.saved(tmp_path / "m.onnx", f"g ({kind}[1] x) => ({kind}[1] y) {{ y = Identity(x) }}")
    np.save(sample := tmp_path / "sample.npy", [value])
    with pytest.raises(BadInput, match=f"values of x that the model's {kind} cannot hold"):
        convert(file, tmp_path, inputs=[sample], **CPU)


def test_an_output_that_never_varies_is_not_called_checked(tmp_path):
    text = "g (float[8] x) => (float[8] y, float[8] dead) { y = Neg(x)  dead = Relu(y) }"
    lines = []
    result = convert(graphs.saved(tmp_path / "m.onnx", text), tmp_path, report=lines.append, **CPU)
    assert result.check == {"y": 0}
    assert "y 0; dead not checked" in "".join(lines)


@pytest.mark.parametrize(("rows", "lost"), [(25200, slice(4, None)), (25200, slice(17, 18)), (1, slice(4, None))])
def test_small_channels_count(rows, lost):
    random = np.random.default_rng(0)
    expected = np.hstack([random.uniform(0, 640, (rows, 4)), random.exponential(0.03, (rows, 81))]).astype("f")[None]
    found = expected.copy()
    found[..., lost] = 0
    assert error_of(found, expected, by_channel=False) < 1e-3
    assert error_of(found, expected) == pytest.approx(0.1, rel=0.2)
    assert error_of(expected.astype("f2").astype("f"), expected) < 1e-3


def test_rounding_in_channels_that_are_nearly_dead_does_not():
    random = np.random.default_rng(0)
    before = random.standard_normal((1, 256, 40, 40)) - np.linspace(0, 5, 256)[:, None, None]
    rounded = before + 1e-3 * random.standard_normal(before.shape)
    assert error_of(rounded.clip(0), before.clip(0)) < 2e-3
