"""Weights load from both published layouts and from the hub, strictly, and never run code."""

import os
import pickle
import shutil
import socket

import numpy as np
import pytest
import torch

from hub_snapshot import transformers_superglue
from matchserve_builder.build import build
from matchserve_builder.families import PRESETS
from matchserve_builder.weights.files import read_tensors
from matchserve_runtime.errors import BadInput
from matchserve_server.launch.endpoints import free_port
from support import authors
from support.compare import agreement, ends_of
from support.hub import environment_for, hub_of
from support.running import linked_copy, matchserve

MODEL = "superglue-outdoor"


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory, weights, small):
    """Saved by `transformers`, once it has been shown to give the authors' matches with these tensors."""
    model = transformers_superglue(weights, "outdoor")
    with torch.inference_mode():
        output = model(torch.tensor(np.stack(small) / np.float32(255))[None, :, None].repeat(1, 1, 3, 1, 1))
    found = ends_of(*(output.keypoints[0].numpy() * (320, 216)), output.matches[0, 0].numpy())
    features = [authors.superpoint(image) for image in small]
    expected = ends_of(features[0].keypoints, features[1].keypoints, authors.superglue(*features)["matches0"])
    # Not all: `transformers` keeps keypoints at the right and bottom borders, which the authors remove.
    assert agreement(found, expected, pixels=0.5)[0] >= 0.9 * len(expected) > 100
    folder = tmp_path_factory.mktemp("snapshot")
    model.save_pretrained(folder)
    return folder


def test_a_hub_snapshot_gives_the_same_tensors_as_the_authors_files(snapshot, weights):
    load = PRESETS[MODEL].load_weights
    np.testing.assert_equal(load(snapshot), load(weights))


def test_the_other_variants_snapshot_is_refused(snapshot, tmp_path):
    with pytest.raises(BadInput, match="weights of superglue-outdoor, not superglue-indoor"):
        build("superglue-indoor", tmp_path / "repository", weights=snapshot)


def build_from_hub(tmp_path, port):
    environment = environment_for(port, tmp_path / "hub")
    return matchserve("build", MODEL, "--engine", "onnxruntime", cwd=tmp_path, env=environment)


def test_the_pinned_revision_is_downloaded_once(snapshot, builds, tmp_path):
    linked_copy(builds.of(MODEL).repository, tmp_path / "model_repository")
    revision = "f4041f88aa6789c46558efaafc98316c6b58a382"
    path = f"/magic-leap-community/superglue_outdoor/resolve/{revision}/model.safetensors"
    with hub_of({path: (snapshot / "model.safetensors").read_bytes()}, revision) as port:
        result = build_from_hub(tmp_path, port)
    assert result.returncode == 0, result.stderr
    assert "non-commercial" in result.stdout
    # From the hub, and then from its cache, the weights make the very model that the authors' files made.
    assert "up to date" in result.stdout
    assert "up to date" in build_from_hub(tmp_path, port).stdout


@pytest.mark.timeout(60)
@pytest.mark.parametrize("fault", ["refuses", "hangs"])
def test_an_unreachable_hub_names_the_way_out(tmp_path, fault):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        result = build_from_hub(tmp_path, silent.getsockname()[1] if fault == "hangs" else free_port())
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert "--weights DIR" in result.stderr
    assert not (tmp_path / "model_repository").exists()


@pytest.mark.parametrize("zipped", [False, True])
def test_pth_files_read_as_torch_reads_them(tmp_path, zipped):
    base = torch.arange(24.0).reshape(4, 6)
    state = {"view": base[1:, ::2].T, "scalar": torch.tensor(2.0), "half": base.half(), "p": torch.nn.Parameter(base)}
    torch.save(state, tmp_path / "state.pth", _use_new_zipfile_serialization=zipped)
    np.testing.assert_equal(read_tensors(tmp_path / "state.pth"), {k: x.detach().numpy() for k, x in state.items()})


@pytest.mark.parametrize("save", [torch.save, lambda value, path: path.write_bytes(pickle.dumps(value))])
def test_a_pickle_cannot_run_code(tmp_path, save):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save({"weight": MakesAFolder()}, tmp_path / "state.pth")
    with pytest.raises(BadInput, match="only plain tensors"):
        read_tensors(tmp_path / "state.pth")
    assert not (tmp_path / "ran").exists()


def edited(change):
    def edit(path):
        state = torch.load(path, map_location="cpu")
        change(state)
        torch.save(state, path)

    return edit


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (edited(lambda state: state.pop("conv2a.bias")), "lacks conv2a.bias"),
        (edited(lambda state: state.update(extra=torch.ones(1))), "has unexpected extra"),
        (edited(lambda state: state.update({"convPb.bias": torch.ones(64)})), r"convPb.bias \(\(64,\), not \(65,\)\)"),
        (edited(lambda state: state["conv1a.bias"].fill_(np.nan)), "NaN or infinity in conv1a.bias"),
        (edited(lambda state: state["convDb.weight"].zero_()), "find only"),
        (lambda path: path.write_bytes(path.read_bytes()[:99999]), "cannot read weights"),
        (lambda path: path.write_bytes(b""), "cannot read weights"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: path.unlink(), "must hold superpoint_v1.pth and superglue_outdoor.pth, or model.safetensors"),
        (lambda path: shutil.rmtree(path.parent), "does not exist"),
    ],
)
def test_wrong_weights_are_refused(weights, tmp_path, spoil, message):
    folder = shutil.copytree(weights, tmp_path / "weights")
    spoil(folder / "superpoint_v1.pth")
    with pytest.raises(BadInput, match=message):
        build(MODEL, tmp_path / "repository", weights=folder, engine="onnxruntime")
    assert not (tmp_path / "repository").exists()
