"""The builder makes real plans, installs only what passes its check, and does nothing twice."""

import dataclasses
import re
import shutil

import cv2
import numpy as np
import pytest

from matchserve import Client
from matchserve_builder import flow, reference
from matchserve_builder.build import build
from matchserve_builder.families import PRESETS
from matchserve_builder.families.lightglue import graph as lightglue
from matchserve_builder.families.preset import Preset
from matchserve_builder.families.superpoint import graph as superpoint
from matchserve_builder.graphs import matching, peaks
from matchserve_builder.graphs.graph import Graph
from matchserve_builder.graphs.ratio_test import ratio_test_graph
from matchserve_builder.plans import engine_choice
from matchserve_runtime.checks import agreement
from matchserve_runtime.engines import requirements, tensorrt_library
from matchserve_runtime.errors import BadInput, Failure
from matchserve_runtime.settings import Settings
from matchserve_runtime.store.manifest import Manifest
from matchserve_runtime.store.repository import Role, version_folder
from matchserve_server.launch.server import running_server
from support import authors
from support.in_process import matchserve_here
from support.running import committed_repository, matchserve, snapshot
from support.seeded import seeded_lightglue

MODEL = "superglue-outdoor"


@pytest.fixture
def no_gpu(monkeypatch):
    for module in engine_choice, requirements:
        monkeypatch.setattr(module, "gpu_name", lambda: None)


@pytest.fixture
def small_check(monkeypatch):
    """The build's own check, on a quarter of the pixels and half of the keypoints."""
    views = reference.views
    monkeypatch.setattr(reference, "views", lambda colour: [cv2.pyrDown(view) for view in views(colour)])
    monkeypatch.setattr(agreement, "COUNTS", (256, 300))
    monkeypatch.setattr(agreement, "SETTINGS", dataclasses.replace(agreement.SETTINGS, max_keypoints=300))


def keep_two_layers(patch, preset, folder):
    """lightglue-disk builds all nine, which are alike."""
    tensors = PRESETS[preset].load_weights(folder)
    last = f"log_assignment.{lightglue.STANDARD.layers - 1}."
    tensors["matcher"] |= {name.replace(last, "log_assignment.1."): x for name, x in tensors["matcher"].items()}
    tensors["matcher"] = {name: x for name, x in tensors["matcher"].items() if not re.search(r"attn\.[2-8]", name)}
    patch.setitem(PRESETS, preset, dataclasses.replace(PRESETS[preset], load_weights=lambda _: tensors))


# Presets that share their graphs differ only in the values of their weights.
@pytest.mark.parametrize("preset", {recipe.graphs: name for name, recipe in PRESETS.items()}.values())
def test_tensorrt_plans_build_without_a_gpu(no_gpu, small_check, preset, tmp_path_factory, monkeypatch):
    lines, built = [], tmp_path_factory.mktemp("plans")
    folder = authors.weights_of(preset)
    if preset == "lightglue-superpoint":
        folder = tmp_path_factory.mktemp("seeded")
        seeded_lightglue().save_pretrained(folder)
        keep_two_layers(monkeypatch, preset, folder)
    options = {"weights": folder, "engine": "tensorrt-rtx", "report": lines.append}
    manifest = build(preset, built, **options)
    assert (manifest.check, manifest.precision) == (None, "fp32" if preset == "sift" else "fp16")
    assert any(line.startswith("Unchecked") for line in lines)
    assert "KIND_GPU" in (built / f"{preset}_matcher/config.pbtxt").read_text()
    for role in manifest.networks:
        # A serialised engine starts with a mark, and then holds the version of the TensorRT that built it.
        header = manifest.read_network(version_folder(built, preset, Role.DIRECT), role)[:32]
        assert header.startswith(b"vtrt")
        assert bytes(map(int, manifest.engine_version.split("."))) in header
    with pytest.raises(Failure, match="no NVIDIA GPU is visible"):
        requirements.require_engine(manifest)

    before = snapshot(built)
    assert build(preset, built, **options) == manifest
    assert "up to date" in lines[-1]
    assert snapshot(built) == before


def test_the_committed_repository_is_what_the_builder_writes(sift_repository, tmp_path):
    """If this fails, run `matchserve build sift --engine onnxruntime --force` in the checkout, and commit."""
    committed = committed_repository(tmp_path / "clone")
    built, kept = (
        {p.relative_to(root): p.read_bytes() for p in snapshot(root)} for root in (sift_repository, committed)
    )
    assert built == kept


def test_a_repeated_build_does_nothing_and_keeps_an_edited_config(sift_repository):
    with (sift_repository / "sift/config.pbtxt").open("a") as config:
        config.write("# tuned\n")
    before = snapshot(sift_repository)
    result = matchserve_here("build", "sift", "--repository", sift_repository, "--engine", "onnxruntime")
    assert "up to date" in result.stdout
    assert snapshot(sift_repository) == before


def test_being_up_to_date_costs_no_graph_until_the_code_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    first, made = build("sift", models := tmp_path / "models", engine="onnxruntime"), []

    def upgrade(code_digest, note):
        def graphs(*_):
            made.append(graph := ratio_test_graph(128))
            if note:
                graph.doc_string = note
            return {"matcher": graph}

        monkeypatch.setitem(PRESETS, "sift", dataclasses.replace(PRESETS["sift"], graphs=graphs))
        monkeypatch.setattr(flow, "CODE_DIGEST", code_digest)
        return build("sift", models, engine="onnxruntime")

    before = snapshot(models)
    assert (upgrade(flow.CODE_DIGEST, ""), len(made)) == (first, 0)
    for _ in range(2):
        assert (upgrade("newer, with the same graphs", ""), len(made)) == (first, 1)
    assert snapshot(models) == before
    assert upgrade("newer, with other graphs", "changed").fingerprint != first.fingerprint


def test_the_help_lists_every_preset_and_its_terms():
    lines = matchserve("build", "--help").stdout.partition("presets:\n")[2].splitlines()
    assert [(line.split()[0], "non-commercial use only" not in line) for line in lines] == [
        (name, preset.commercial) for name, preset in PRESETS.items()
    ]


@pytest.mark.parametrize(
    "lost", ["sift_matcher/1/matcher.onnx", "sift/1/manifest.json", "sift_pad/1/model.py", "sift_features/config.pbtxt"]
)
def test_a_build_mends_a_model(sift_repository, lost):
    content = (sift_repository / lost).read_bytes()
    (sift_repository / lost).unlink()
    build("sift", sift_repository, engine="onnxruntime")
    assert (sift_repository / lost).read_bytes() == content


def test_other_weights_are_built_again(small_check, repository, weights, tmp_path):
    shutil.copytree(repository, tmp_path, dirs_exist_ok=True)
    options = {"name": MODEL, "weights": weights, "engine": "onnxruntime", "precision": "fp16"}
    with pytest.raises(BadInput, match=r"from another source .* --overwrite"):
        build("superglue-indoor", tmp_path, **options)
    manifest = build("superglue-indoor", tmp_path, overwrite=True, **options)
    assert Manifest.read(version_folder(tmp_path, MODEL)) == manifest
    assert (manifest.precision, manifest.sources) == ("fp16", PRESETS["superglue-indoor"].published)
    flags = f"--weights {weights} --name {MODEL} --engine onnxruntime --precision fp16"
    assert manifest.rebuild_command == f"matchserve build superglue-indoor {flags}"


def unmasked_padding(patch):
    """The fault that this project exists to prevent: dummies that the network takes for keypoints."""
    declare = matching.PaddedPair.__init__

    def without_masks(pair, *arguments):
        declare(pair, *arguments)
        pair.present = pair.present | ~pair.present

    patch.setattr(matching.PaddedPair, "__init__", without_masks)


def shifted_descriptors(patch):
    sample = superpoint._sample
    patch.setattr(superpoint, "_sample", lambda cells, keypoints, *rest: sample(cells, keypoints + 4, *rest))


@pytest.mark.parametrize(
    ("fault", "case"), [(unmasked_padding, "matcher, padded"), (shifted_descriptors, "extractor, unpadded")]
)
def test_a_network_that_fails_the_check_is_not_installed(
    small_check, sift_repository, weights, monkeypatch, fault, case
):
    sound = PRESETS[MODEL].graphs

    def faulty_in_fp16(tensors, dtype, padded):
        with monkeypatch.context() as patch:
            if dtype == "float16":
                fault(patch)
            return sound(tensors, dtype, padded)

    monkeypatch.setitem(PRESETS, MODEL, dataclasses.replace(PRESETS[MODEL], graphs=faulty_in_fp16))
    before = snapshot(sift_repository)
    with pytest.raises(Failure, match=rf"failed its check \({case}\)"):
        build(
            MODEL, sift_repository, name="sift", weights=weights, engine="onnxruntime", precision="fp16", overwrite=True
        )
    assert snapshot(sift_repository) == before


def test_a_graph_that_is_compared_with_itself_is_not_called_checked(small_check, weights, tmp_path, monkeypatch):
    best_points, lines = superpoint._best_points, []

    def moved(*arguments):
        points, scores = best_points(*arguments)
        return points + 7, scores

    monkeypatch.setattr(superpoint, "_best_points", moved)
    manifest = build(MODEL, tmp_path, weights=weights, engine="onnxruntime", report=lines.append)
    assert "extractor, unpadded not checked; extractor, padded not checked; matcher, unpadded not checked" in lines[-2]
    assert manifest.check == {"matcher, padded": 1}


def test_lightglue_has_its_authors_keypoint_threshold():
    assert PRESETS["lightglue-superpoint"].defaults.keypoint_threshold == 0.0005


@pytest.mark.parametrize("preset", [MODEL, "lightglue-superpoint"])
def test_a_snapshot_of_another_architecture_is_refused(tmp_path, preset):
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "config.json").write_text('{"num_attention_heads": 8}')
    with pytest.raises(BadInput, match="sets num_attention_heads to 8, and this preset has 4"):
        build(preset, tmp_path / "models", weights=tmp_path)


def test_a_new_family_needs_only_a_preset(monkeypatch, tmp_path, small):
    """Its detector is a graph that the server has never seen: bright grey peaks, described by their surroundings."""

    def graphs(_weights, _dtype, _padded):
        graph = Graph("blobs")
        canvas = graph.input("canvas", np.uint8, ["batch", "height", "width", 1])
        graph.input("extent", np.int32, ["batch", 2])
        slots = graph.input("slots", np.int32, ["count"])
        pixels = canvas.cast(np.float32).transpose(0, 3, 1, 2)
        bell = cv2.getGaussianKernel(9, 1.5) @ cv2.getGaussianKernel(9, 1.5).T
        heat = pixels.op("Conv", (bell - bell.mean())[None, None], pads=[4] * 4)
        heat = heat.where(heat.equals(heat.op("MaxPool", kernel_shape=[7, 7], pads=[3] * 4)), 0)
        points, scores = peaks.strongest(heat, peaks.block_maxima(heat, 4), 4, slots.size(0))
        patches = pixels.op("Conv", (np.eye(49) - 1 / 49).reshape(49, 1, 7, 7), pads=[6] * 4, dilations=[2, 2])
        at = (points.take(2, 1) * heat.size(3).cast(np.int32) + points.take(2, 0)).reshape(-1)
        graph.output("keypoints", points.cast(np.float32), ["batch", "count", 2])
        graph.output("scores", scores, ["batch", "count"])
        graph.output("descriptors", patches.reshape(0, 0, -1).take(2, at).unit(1), ["batch", 49, "count"])
        return {"extractor": graph.model(), "matcher": ratio_test_graph(49)}

    monkeypatch.setitem(
        PRESETS,
        "blobs",
        Preset("blobs", "Bright spots", "None.", True, "whole-image", 49, Settings(500, 0, 0.2), graphs),
    )
    build("blobs", tmp_path, engine="onnxruntime")
    with running_server(tmp_path) as server, Client(server.url) as client:
        matches = client.match(*small, "blobs")
    # The pair is rectified, so a right match stays on its row.
    assert np.count_nonzero(abs(matches.points0[:, 1] - matches.points1[:, 1]) <= 1) > 0.8 * len(matches) > 50


def test_a_folder_of_the_users_is_never_replaced(tmp_path):
    (tmp_path / "sift_pad").mkdir()
    with pytest.raises(BadInput, match="did not build it"):
        build("sift", tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["superglue"], "choose from sift, superglue-outdoor"), (["--weights", "."], "sift has no weights")],
)
def test_a_wrong_preset_lists_the_right_ones(tmp_path, arguments, message):
    result = matchserve_here("build", *arguments, cwd=tmp_path)
    assert result.returncode == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    ("gpu", "installed", "chosen", "reason"),
    [
        (None, ["tensorrt-rtx"], "onnxruntime", "no NVIDIA GPU"),
        ("NVIDIA L4", [], "onnxruntime", "to use the NVIDIA L4, run `pip install '.[rtx]'`"),
        ("NVIDIA L4", ["tensorrt-rtx"], "tensorrt-rtx", "NVIDIA L4"),
    ],
)
def test_auto_says_what_it_chose_and_why(monkeypatch, gpu, installed, chosen, reason):
    monkeypatch.setattr(engine_choice, "gpu_name", lambda: gpu)
    monkeypatch.setattr(tensorrt_library, "is_installed", installed.__contains__)
    engine = engine_choice.choose_engine("auto")
    assert engine.name == chosen
    assert reason in engine.reason


def test_a_plan_from_another_tensorrt_is_refused(sift_repository, monkeypatch):
    monkeypatch.setattr(requirements, "gpu_name", lambda: "NVIDIA L4")
    manifest = Manifest.read(version_folder(sift_repository, "sift"))
    with pytest.raises(Failure, match=r"built by tensorrt-rtx 1\.0, .* `matchserve build sift --engine tensorrt-rtx "):
        requirements.require_engine(dataclasses.replace(manifest, engine="tensorrt-rtx", engine_version="1.0"))


def test_fp16_is_written_into_the_graph(weights):
    tensors = PRESETS[MODEL].load_weights(weights)
    half, full = (PRESETS[MODEL].graphs(tensors, dtype, True) for dtype in ("float16", "float32"))
    np.testing.assert_allclose([half[role].ByteSize() / full[role].ByteSize() for role in full], 0.5, atol=0.03)
