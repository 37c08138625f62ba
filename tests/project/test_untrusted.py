"""Names and files come from anywhere. A name stays a name, and a file stays data."""

import io
import os
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from google.protobuf import text_format
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import model_config_pb2 as triton

from matchserve_builder.build import build
from matchserve_builder.convert.convert import convert
from matchserve_builder.exports.build import build_exports
from matchserve_builder.families import PRESETS
from matchserve_builder.triton import layout
from matchserve_builder.weights.files import read_tensors
from matchserve_builder.weights.pth import LEGACY_MAGIC
from matchserve_runtime.errors import BadInput
from support import graphs

NEGATE = "negate (float[2] x) => (float[2] y) { y = Neg(x) }"
INJECTION = 'a" }\nbackend: "other"\ninput { name: "b'


@pytest.mark.parametrize(
    "name", ["", "..", "../up", "/up", "a/b", "a b", "$(a)", "a@next", INJECTION, ".hidden", "mine_features", "sift\n"]
)
def test_a_name_that_triton_could_misread_is_refused_by_every_command(tmp_path, name):
    file, repository = graphs.saved(tmp_path / "negate.onnx", NEGATE), tmp_path / "deep/repository"
    for command in partial(build, "sift"), partial(convert, file), partial(build_exports, matcher=file):
        with pytest.raises(BadInput, match=r"cannot name a model|choose another --name"):
            command(repository, name=name)
    assert list(tmp_path.iterdir()) == [file]


@given(st.lists(st.sampled_from([*'a1._- "\n\\$é', "..", "_pad", "_cached", "x" * 98]), max_size=6).map("".join))
def test_any_files_name_gives_a_usable_one(stem):
    layout.require_usable_name(layout.name_from(Path(f"{stem}.onnx")))


def test_names_of_files_and_tensors_cannot_change_a_configs_structure(tmp_path):
    model = graphs.model_of(NEGATE)
    model.graph.input[0].name = model.graph.node[0].input[0] = INJECTION
    onnx.save(model, file := tmp_path / f"{INJECTION}.onnx")
    convert(file, tmp_path / "models", engine="onnxruntime")
    (folder,) = (tmp_path / "models").iterdir()
    config = text_format.Parse((folder / layout.CONFIG).read_text(), triton.ModelConfig())
    assert (config.name, config.backend) == (folder.name, "python")
    assert [tensor.name for tensor in config.input] == [INJECTION]


@pytest.fixture
def trap(tmp_path):
    """Unpickling it makes a folder."""

    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    pickle.loads(pickle.dumps(MakesAFolder()))
    (tmp_path / "ran").rmdir()
    yield MakesAFolder()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("place", range(5))
def test_no_pickle_of_an_old_pth_file_runs_code(tmp_path, trap, place):
    parts = [LEGACY_MAGIC, 1001, {}, {}, []]
    parts[place] = trap
    (tmp_path / "state.pth").write_bytes(b"".join(map(pickle.dumps, parts)))
    with pytest.raises(BadInput, match="only plain tensors"):
        read_tensors(tmp_path / "state.pth")


@pytest.mark.parametrize("preset", [name for name, preset in PRESETS.items() if preset.load_weights])
def test_no_preset_runs_its_weights(tmp_path, trap, preset):
    torch.save({"weight": trap}, content := io.BytesIO())
    stems = "superpoint_v1 superglue_outdoor superglue_indoor superpoint_lightglue disk_lightglue disk-depth-save"
    names = [f"{stem}.pth" for stem in (*stems.split(), "aliked-n16", "aliked_lightglue")]
    for name in *names, "xfeat.pt", "xfeat-lighterglue.pt":
        (tmp_path / name).write_bytes(content.getvalue())
    with pytest.raises(BadInput, match="only plain tensors"):
        build(preset, tmp_path / "models", weights=tmp_path, engine="onnxruntime")


def test_nor_does_convert_run_its_model_or_its_samples(tmp_path, trap):
    (tmp_path / "pickle.onnx").write_bytes(pickle.dumps(trap))
    with pytest.raises(BadInput, match="is a Python pickle"):
        convert(tmp_path / "pickle.onnx", tmp_path / "models", engine="onnxruntime")
    np.savez(tmp_path / "sample.npz", x=np.array([trap, trap]))
    file = graphs.saved(tmp_path / "negate.onnx", NEGATE)
    with pytest.raises(BadInput, match=r"sample\.npz"):
        convert(file, tmp_path / "models", engine="onnxruntime", inputs=[tmp_path / "sample.npz"])
