"""A build replaces only what matchserve wrote and nobody has changed."""

import errno
import fcntl
import json
import shutil
import stat
import subprocess
import tarfile
from pathlib import Path

import pytest

from matchserve_builder.build import build
from matchserve_builder.convert.convert import convert
from matchserve_builder.exports.build import build_exports
from matchserve_runtime.errors import BadInput
from matchserve_runtime.store.replacement import recover, whole_models
from matchserve_runtime.store.stored import read_description, stored_folders
from support import graphs
from support.in_process import matchserve_here
from support.running import FIXTURES, snapshot

CPU = {"engine": "onnxruntime"}


@pytest.fixture(scope="module")
def sift(tmp_path_factory):
    build("sift", folder := tmp_path_factory.mktemp("sift"), **CPU)
    return folder


@pytest.fixture
def models(sift, tmp_path):
    return shutil.copytree(sift, tmp_path / "models")


def unary(path, operator):
    path.parent.mkdir(exist_ok=True)
    return graphs.saved(path, f"g (float[2] x) => (float[2] y) {{ y = {operator}(x) }}")


def backed_up(repository):
    (backup,) = repository.glob("*.tar")
    assert stat.S_IMODE(backup.stat().st_mode) == 0o600
    with tarfile.open(backup) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def test_other_versions_and_added_files_stay(models):
    for folder in models.iterdir():
        shutil.copytree(folder / "1", folder / "2")
    for file in "sift/NOTES.txt", "sift/1/NOTES.txt":
        (models / file).write_text("mine")
    (models / "sift/empty").mkdir(0o700)
    (models / "sift/link").symlink_to("nowhere")
    (models / ".building-notes").mkdir()
    theirs = {path: mark for path, mark in snapshot(models).items() if "2" in path.parts or path.name == "NOTES.txt"}
    lines = []
    build("sift", models, force=True, report=lines.append, **CPU)
    assert theirs.items() <= snapshot(models).items()
    assert stat.S_IMODE((models / "sift/empty").stat().st_mode) == 0o700
    assert (models / "sift/link").readlink() == Path("nowhere")
    assert (models / ".building-notes").is_dir()
    assert "Triton serves the highest version" in lines[-2]
    assert not list(models.glob("*.tar"))
    subprocess.run(["sha256sum", "--check", "--quiet", "matchserve.sha256"], cwd=models / "sift", check=True)


@pytest.mark.parametrize("file", ["sift_pad/config.pbtxt", "sift~direct/1/model.py", "sift_extract/1/manifest.json"])
def test_an_edit_is_refused_before_any_work_and_overwrite_keeps_a_backup(models, file):
    written = (models / file).read_bytes()
    (models / file).write_bytes(written + b"\n")
    before, words = snapshot(models), ("build", "sift", "--engine=onnxruntime", "--repository", models)
    refused = matchserve_here(*words, "--force")
    assert refused.returncode == 2
    assert f"undo the changes made to {models / file}; choose another --name, or add --overwrite" in refused.stderr
    assert "Checking" not in refused.stdout
    assert snapshot(models) == before
    assert matchserve_here(*words, "--overwrite").returncode == 0
    assert (models / file).read_bytes() == written
    assert backed_up(models) == {file: written + b"\n"}


def test_a_damaged_file_is_mended_after_a_backup(tmp_path):
    convert(file := unary(tmp_path / "m.onnx", "Neg"), tmp_path / "models", **CPU)
    written = (graph := tmp_path / "models/m/1/model.onnx").read_bytes()
    graph.write_bytes(b"another")
    convert(file, tmp_path / "models", **CPU)
    assert graph.read_bytes() == written
    assert backed_up(tmp_path / "models") == {"m/1/model.onnx": b"another"}


def test_an_added_file_with_a_name_that_a_build_needs_is_kept(tmp_path):
    convert(file := unary(tmp_path / "m.onnx", "Neg"), tmp_path / "models", **CPU)
    (tmp_path / "models/m/1/model.plan").write_text("mine")
    before = snapshot(tmp_path / "models")
    with pytest.raises(BadInput, match=r"model\.plan, which matchserve did not write; move it, or add --overwrite"):
        convert(file, tmp_path / "models", engine="tensorrt-rtx")
    assert snapshot(tmp_path / "models") == before


def test_match_uses_the_only_version_that_is_left(models, photos):
    for folder in models.iterdir():
        (folder / "1").rename(folder / "2")
    before = snapshot(models)
    result = matchserve_here("match", *photos, "--model=sift", "--repository", models, "--json")
    assert json.loads(result.stdout)["num_matches"] > 100
    assert snapshot(models) == before
    assert stored_folders(models) == {"sift": models / "sift/2"}


def test_match_never_replaces_a_model(models, photos, tmp_path):
    (models / "sift/1/manifest.json").unlink()
    before = snapshot(models)
    result = matchserve_here("match", *photos, "--repository", models)
    assert (result.returncode, "run `matchserve build sift " in result.stderr) == (2, True)
    own = "--extractor", unary(tmp_path / "sift.onnx", "Neg")
    result = matchserve_here("match", *photos, "--repository", models, *own)
    assert (result.returncode, "matching replaces no model" in result.stderr) == (2, True)
    assert snapshot(models) == before


def test_a_name_holds_one_source(tmp_path):
    models, first, second = tmp_path / "models", *(tmp_path / f"{folder}/model.onnx" for folder in "AB")
    convert(unary(first, "Neg"), models, **CPU)
    before = snapshot(models)
    with pytest.raises(
        BadInput, match=r"a model from another source \(matchserve convert .*A/model.onnx.* --overwrite"
    ):
        convert(unary(second, "Abs"), models, force=True, **CPU)
    assert snapshot(models) == before
    moved = convert(unary(second, "Neg"), models, **CPU)
    exported_again = convert(unary(second, "Abs"), models, **CPU)
    assert exported_again.source != moved.source
    assert convert(first, models, overwrite=True, **CPU) == read_description(models / "model/1")


def test_overwrite_takes_a_name_from_a_model_of_the_other_kind(models, tmp_path):
    (models / "sift_pad/NOTES.txt").write_text("mine")
    shutil.copytree(models / "sift_extract/1", models / "sift_extract/2")
    convert(unary(tmp_path / "sift.onnx", "Neg"), models, overwrite=True, **CPU)
    assert sorted(folder.name for folder in models.iterdir()) == ["sift", "sift_extract", "sift_pad"]
    assert (models / "sift_pad/NOTES.txt").read_text() == "mine"
    assert {path.name for path in (models / "sift_extract").iterdir()} == {"2", "config.pbtxt", "matchserve.sha256"}
    assert not (models / "sift/1/manifest.json").exists()


def test_overwrite_backs_up_a_folder_of_the_users(tmp_path):
    (tmp_path / "models/m/1").mkdir(parents=True)
    (tmp_path / "models/m/1/model.onnx").write_text("mine")
    convert(unary(tmp_path / "m.onnx", "Neg"), tmp_path / "models", overwrite=True, **CPU)
    assert backed_up(tmp_path / "models") == {"m/1/model.onnx": b"mine"}


@pytest.mark.parametrize("version", ["version-1", "version-2"])
@pytest.mark.parametrize("name", ["sift", "cosine", "histogram"])
def test_a_released_model_is_adopted_after_a_backup(tmp_path, version, name):
    shutil.unpack_archive(FIXTURES / f"{version}.tar.gz", tmp_path)
    models = tmp_path / "model_repository"
    old = {str(path.relative_to(models)): path.read_bytes() for path in snapshot(models)}
    (notes := stored_folders(models)[name] / "NOTES.txt").write_text("mine")
    with pytest.raises(BadInput, match="from another source"):
        convert(unary(tmp_path / "other.onnx", "Neg"), models, name=name, **CPU)
    if name == "sift":
        built = build("sift", models, **CPU)
    elif name == "cosine":
        built = build_exports(models, matcher=tmp_path / "cosine.onnx", **CPU)
    else:
        built = convert(tmp_path / "histogram.onnx", models, shapes=["data:8x16", "at:4x1"], **CPU)
    assert read_description(stored_folders(models)[name]) == built
    assert backed_up(models) == {file: content for file, content in old.items() if file.startswith(name)}
    assert notes.read_text() == "mine"


def test_models_of_version_3_are_replaced_without_a_backup(tmp_path):
    shutil.unpack_archive(FIXTURES / "version-3.tar.gz", tmp_path)
    models = tmp_path / "model_repository"
    built = {
        "sift": build("sift", models, force=True, **CPU),
        "cosine": build_exports(models, matcher=tmp_path / "cosine.onnx", **CPU),
        "histogram": convert(tmp_path / "histogram.onnx", models, shapes=["data:8x16", "at:4x1"], **CPU),
    }
    assert {name: read_description(folder) for name, folder in stored_folders(models).items()} == built
    assert not list(models.glob("*.tar"))


def test_without_locks_a_build_is_refused_and_a_reader_is_not(models, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    (running := models / f".building-{'0' * 32}/new").mkdir(parents=True)
    monkeypatch.setattr(fcntl, "flock", no_locks)
    lines = []
    for repository in models, models / "not/yet":
        with pytest.raises(BadInput, match=r"cannot lock .* \(No locks available\).* on a local disk"):
            build("sift", repository, force=True, report=lines.append, **CPU)
    assert not any(line.startswith("Checking") for line in lines)
    recover(models)
    assert running.is_dir()
    with whole_models(models) as found:
        assert "sift" in found
