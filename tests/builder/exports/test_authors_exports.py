"""Real exports of the authors' modules, unedited, through a real Triton: exact on the CPU, and in fp16 on the GPU."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cv2
import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from matchserve import InputError
from matchserve_server.launch.server import running_server
from support import authors, exports, graphs
from support.compare import agreement, best, ends, ends_of
from support.running import all_at_once, batches_above_one, matchserve

FIXED = {"match_threshold": 0.3, "sinkhorn_iterations": 12}
BUILDS = {
    "dynamic": ["--extractor", "dense.onnx", "--matcher", "super_glue.onnx"],
    "fixed": ["--extractor", "whole.onnx", "--matcher", "fixed.onnx"],
    "lightglue": ["--matcher", "lightglue.onnx"],
    "leaky": ["--extractor", "leaky.onnx"],
}
leaky = partial(torch.nn.functional.leaky_relu, negative_slope=0.1)


@pytest.fixture(scope="module")
def required(engine):
    return 1.0 if engine == "onnxruntime" else 0.97


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("exports")


@pytest.fixture(scope="module")
def reports(folder, engine, greys):
    """What each build printed. One runs while the next one's files are exported."""
    makers = {
        "lightglue.onnx": partial(exports.lightglue, model=authors.lightglue_module()),
        "leaky.onnx": partial(exports.dense_superpoint, activation=leaky),
        "dense.onnx": exports.dense_superpoint,
        "super_glue.onnx": exports.superglue,
        "whole.onnx": partial(exports.whole_superpoint, grey=greys[0][:400, :560], max_keypoints=600, nms_radius=3),
        "fixed.onnx": partial(exports.superglue, count=512, size_type=torch.int64, **FIXED),
    }
    running = {}
    with ThreadPoolExecutor(1 if engine == "onnxruntime" else None) as pool:
        for name, words in sorted(BUILDS.items(), reverse=True):
            for file in words[1::2]:
                makers[file](folder / file)
            running[name] = pool.submit(matchserve, "build", *words, "--name", name, "--engine", engine, cwd=folder)
    printed = {name: future.result().stdout + future.result().stderr for name, future in running.items()}
    print(*printed.values(), sep="\n")
    return printed


@pytest.fixture(scope="module")
def url(folder, reports):
    only = [
        "dynamic",
        "dynamic_features",
        "fixed",
        "leaky",
        "lightglue_features",
        *(f"{name}~direct" for name in BUILDS),
    ]
    options = ["--model-load-thread-count=12"]
    with running_server(folder / "model_repository", only=only, extra_options=options) as server:
        yield server.url


@pytest.fixture(scope="module")
def features(greys):
    return [authors.superpoint(grey[:480, :640]) for grey in greys]


def the_file_gives(path, inputs):
    """matches0, from the export itself in ONNX Runtime."""
    model = onnx.load(path)
    types = {
        one.name: onnx.helper.tensor_dtype_to_np_dtype(one.type.tensor_type.elem_type) for one in model.graph.input
    }
    return graphs.outputs_of(model, **{name: np.asarray(inputs[name], kind) for name, kind in types.items()})[
        "matches0"
    ][0]


def inputs_of(pair):
    """Under the names of both kinds of export."""
    inputs = {}
    for side, one in enumerate(pair):
        inputs |= {f"{name}{side}": getattr(one, name)[None] for name in ("keypoints", "scores", "descriptors")}
        inputs |= {f"kpts{side}": one.keypoints[None], f"desc{side}": one.descriptors.T[None]}
        inputs |= {f"image{side}_shape": [1, 1, *one.image_size[::-1]], f"size{side}": [one.image_size]}
    return inputs


def assert_agree(found, expected, required, case):
    shared, total = np.count_nonzero((found == expected) & (expected >= 0)), np.count_nonzero(expected >= 0)
    extra = np.count_nonzero(found >= 0) - shared
    print(f"{case}: {shared} of {total} matches, {extra} extra")
    assert shared >= required * total > 30
    assert extra <= (1 - required) * total


def test_the_reports_say_what_was_found(reports):
    assert "SuperPoint, lifted" in reports["dynamic"]
    assert "baked in" not in reports["dynamic"]
    assert "whole.onnx has the size that it was traced at baked in" in reports["fixed"]
    assert "NMS radius 3, threshold 0.005, 600 keypoints" in reports["fixed"]
    assert "18 layers, 12 Sinkhorn iterations, threshold 0.3" in reports["fixed"]
    assert reports["lightglue"].count("native, because its indices follow from shapes") == 3
    assert "Installed lightglue_features in" in reports["lightglue"]
    assert "runs as exported, because SuperPoint with its weights gives only" in reports["leaky"]


@pytest.mark.parametrize(
    ("model", "file", "counts"),
    [
        ("dynamic", "super_glue.onnx", (1024, 700)),
        ("dynamic", "super_glue.onnx", (300, 513)),
        ("fixed", "fixed.onnx", (512, 512)),
    ],
)
def test_lifted_superglue_gives_the_exports_matches(client, folder, features, required, model, file, counts):
    pair = list(map(best, features, counts))
    expected = the_file_gives(folder / file, inputs_of(pair))
    assert_agree(client.match_features(*pair, model).matches0, expected, required, f"{file} at {counts}")


def test_a_fixed_count_export_now_takes_any_count_and_batches(client, url, features, required):
    pairs = [list(map(best, features, (count, 450 - count))) for count in (200, 210, 220, 230)]
    before = batches_above_one(url, "fixed~direct")
    results = all_at_once([partial(client.match_features, *pair, "fixed") for pair in pairs * 4])
    assert batches_above_one(url, "fixed~direct") > before
    module = authors.module("superglue").SuperGlue({"weights": "outdoor"} | FIXED).eval()
    images = {f"image{side}": torch.empty(1, 1, 480, 640) for side in (0, 1)}
    with torch.inference_mode():
        given = [{name: torch.tensor(x) for name, x in inputs_of(pair).items()} | images for pair in pairs]
        expected = [module(inputs)["matches0"][0].numpy() for inputs in given]
    found = np.concatenate([result.matches0 for result in results])
    assert_agree(found, np.concatenate(expected * 4), required, "fixed.onnx at other counts")


@pytest.mark.parametrize("size", [(640, 480), (333, 251)], ids=str)
def test_a_whole_superpoint_is_right_at_sizes_it_was_not_traced_at(client, greys, required, size):
    image = cv2.resize(greys[1], size)
    module = authors.module("superpoint").SuperPoint({"device": "cpu", "max_keypoints": 600, "nms_radius": 3})
    with torch.inference_mode():
        expected = module({"image": torch.tensor(image / np.float32(255))[None, None]})
    found = client.extract(image, "fixed")
    near = np.linalg.norm(expected["keypoints"][0].numpy()[:, None] - found.keypoints, axis=2) <= 1.5
    alike = expected["descriptors"][0].numpy().T @ found.descriptors > 0.98
    assert (near & alike).any(axis=1).sum() >= required * max(near.shape) > 300


def test_images_through_a_dense_superpoint_and_superglue(client, greys, features, engine):
    found = client.match(*(grey[:480, :640] for grey in greys), "dynamic", rotation="none")
    expected = ends_of(features[0].keypoints, features[1].keypoints, authors.superglue(*features)["matches0"])
    returned, extra = agreement(ends(found), expected, pixels=0 if engine == "onnxruntime" else 1.5)
    print(f"dense.onnx and super_glue.onnx: {returned} of {len(expected)} matches, {extra} extra")
    assert returned >= (1.0 if engine == "onnxruntime" else 0.97) * len(expected) > 300


def test_a_threshold_below_the_files_own_is_refused(client, photos, reports):
    assert "its own threshold is 0.1" in reports["lightglue"]
    pair = [authors.disk(np.asarray(Image.open(photo))[:96, :128]) for photo in photos]
    with pytest.raises(InputError, match=r"match_threshold is 0\.05, and this model's ONNX file applies 0\.1 itself"):
        client.match_features(*pair, "lightglue", match_threshold=0.05)


def test_lightglue_runs_at_true_counts(client, folder, photos, required):
    disk = [authors.disk(np.asarray(Image.open(photo))[:400, :560]) for photo in photos]
    for counts in (1024, 700), (300, 513):
        pair = list(map(best, disk, counts))
        expected = the_file_gives(folder / "lightglue.onnx", inputs_of(pair))
        assert_agree(
            client.match_features(*pair, "lightglue").matches0, expected, required, f"lightglue.onnx at {counts}"
        )
    for counts in (0, 5), (1, 1), (2, 1):
        found = client.match_features(*map(best, disk, counts), "lightglue")
        assert (len(found.matches0), len(found.matches1)) == counts
    with pytest.raises(InputError, match="has no model 'lightglue'"):
        client.match(*photos, "lightglue")


def test_another_dense_extractor_runs_as_exported(client, greys, required):
    image = greys[0][:403, :565]
    module = authors.module("superpoint").SuperPoint({"device": "cpu", "max_keypoints": 1024})
    module.relu = torch.nn.LeakyReLU(0.1)
    with torch.inference_mode():
        expected = module({"image": torch.tensor(image / np.float32(255))[None, None]})
    found = client.extract(image, "leaky")
    near = np.linalg.norm(expected["keypoints"][0].numpy()[:, None] - found.keypoints, axis=2) <= 1.5
    alike = expected["descriptors"][0].numpy().T @ found.descriptors > 0.98
    assert (near & alike).any(axis=1).sum() >= required * max(near.shape) > 100
    assert len(client.extract(image[:20, :9], "leaky")) < 20
