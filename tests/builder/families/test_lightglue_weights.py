"""LightGlue's and DISK's weights load from each published layout and from the hub, strictly."""

import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch

from matchserve_builder.families import PRESETS
from matchserve_builder.weights.files import tensors_digest
from matchserve_runtime.errors import BadInput
from support import authors
from support.hub import environment_for, hub_of
from support.running import linked_copy, matchserve
from support.seeded import seeded_lightglue

load_with_disk, load_with_superpoint = (PRESETS[f"lightglue-{name}"].load_weights for name in ("disk", "superpoint"))


def digests(tensors):
    return {role: tensors_digest(own) for role, own in tensors.items()}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(authors.disk_weights(), tmp_path / "weights")


@pytest.fixture
def snapshot():
    return {name: tensor.numpy() for name, tensor in seeded_lightglue().state_dict().items()}


def saved(tensors, folder):
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    "name", ["disk_lightglue.pth", "disk_lightglue_v0-1_arxiv.pth", "disk_lightglue_v0-1_arxiv-pth"]
)
def test_the_files_load_under_their_published_and_cached_names(folder, name):
    (folder / "disk-depth-save.pth").rename(folder / "depth-save.pth")
    (folder / "disk_lightglue.pth").rename(folder / name)
    assert digests(load_with_disk(folder)) == PRESETS["lightglue-disk"].published


def test_what_the_authors_module_saves_loads_as_their_published_file(folder):
    torch.save(authors.lightglue_module().state_dict(), folder / "disk_lightglue.pth")
    assert digests(load_with_disk(folder)) == PRESETS["lightglue-disk"].published


def test_superpoint_loads_from_the_authors_layout_as_from_a_snapshot(snapshot, weights, tmp_path):
    from_snapshot = load_with_superpoint(saved(snapshot, tmp_path))
    shutil.copy(weights / "superpoint_v1.pth", tmp_path)
    matcher = torch.load(authors.disk_weights() / "disk_lightglue.pth")
    torch.save(matcher, tmp_path / "superpoint_lightglue.pth")
    with pytest.raises(BadInput, match=r"unexpected input_proj\.weight.* for 256-wide descriptors"):
        load_with_superpoint(tmp_path)

    del matcher["input_proj.weight"], matcher["input_proj.bias"]
    torch.save(matcher, tmp_path / "superpoint_lightglue.pth")
    from_files = load_with_superpoint(tmp_path)
    np.testing.assert_equal(from_files["extractor"], from_snapshot["extractor"])
    assert from_files["matcher"].keys() == from_snapshot["matcher"].keys()


def test_a_snapshot_whose_shared_projection_was_trained_apart_is_refused(snapshot, tmp_path):
    name = "transformer_layers.4.cross_attention.k_proj.weight"
    with pytest.raises(BadInput, match="shares one projection"):
        load_with_superpoint(saved(snapshot | {name: snapshot[name] + 1}, tmp_path))


def test_a_disk_snapshot_must_hold_disk_under_its_authors_names(snapshot, tmp_path):
    with pytest.raises(BadInput, match=r"lacks input_projection\.weight"):
        load_with_disk(saved(snapshot, tmp_path))
    snapshot |= {"input_projection.weight": np.ones((256, 128), "f4"), "input_projection.bias": np.ones(256, "f4")}
    with pytest.raises(BadInput, match=r"give a folder with their depth-save\.pth and disk_lightglue\.pth"):
        load_with_disk(saved(snapshot, tmp_path))

    disk = torch.load(authors.disk_weights() / "disk-depth-save.pth", map_location="cpu")["extractor"]
    snapshot = {name: tensor for name, tensor in snapshot.items() if not name.startswith("keypoint_detector.")}
    snapshot |= {f"keypoint_detector.any.wrapper.{name}": tensor.numpy() for name, tensor in disk.items()}
    found = digests(load_with_disk(saved(snapshot, tmp_path)))
    assert found["extractor"] == PRESETS["lightglue-disk"].published["extractor"]


def test_swapped_and_missing_files_are_refused(folder):
    shutil.copy(folder / "disk_lightglue.pth", folder / "depth-save.pth")
    with pytest.raises(BadInput, match=r"lacks unet\.path_down.* give the weights of DISK"):
        load_with_disk(folder)
    (folder / "disk_lightglue.pth").unlink()
    with pytest.raises(BadInput, match=r"must hold depth-save\.pth and disk_lightglue\.pth, or model\.safetensors"):
        load_with_disk(folder)


def test_the_hub_must_give_the_authors_own_files(tmp_path, disk_repository):
    linked_copy(disk_repository, tmp_path / "model_repository")
    served = {
        "/kornia/disk/resolve/main/depth-save.pth": (authors.disk_weights() / "disk-depth-save.pth").read_bytes(),
        "/kornia/lightglue/resolve/main/disk_lightglue.pth": b"replaced since",
    }

    def build():
        return matchserve("build", "lightglue-disk", "--engine", "onnxruntime", cwd=tmp_path, env=environment)

    with hub_of(served) as port:
        environment = environment_for(port, tmp_path / "hub")
        refused = build()
        served[list(served)[1]] = (authors.disk_weights() / "disk_lightglue.pth").read_bytes()
        built = build()
    assert refused.returncode == 1
    assert "is not the authors' file" in refused.stderr
    assert "--weights DIR" in refused.stderr
    assert "Weights: as published" in built.stdout, built.stderr
    # From the hub, and then from its cache, they make the very model that the local files made.
    assert "up to date" in built.stdout
    assert "up to date" in build().stdout
