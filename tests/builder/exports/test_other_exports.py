"""Extractors and matchers that are neither SuperPoint nor SuperGlue, in the many layouts that exports have."""

import json
import math
import re

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from matchserve_builder.exports import photos as sample
from matchserve_builder.exports.build import build_exports
from matchserve_builder.exports.matchers import UsersMatcher
from matchserve_builder.exports.source import Source
from matchserve_runtime.errors import BadInput
from matchserve_runtime.extractors.sift import RootSift
from matchserve_runtime.imaging.photos import Photo
from matchserve_runtime.model import open_model
from matchserve_runtime.pipeline import Pipeline, succeeded
from matchserve_runtime.settings import EXTRACTION, MATCHING, Settings
from matchserve_runtime.store.repository import Role, version_folder
from support import authors, exports
from support.running import matchserve, snapshot

SETTINGS = Settings(max_keypoints=300, keypoint_threshold=0, match_threshold=0)
SPARSE = ["keypoints", "scores", "descriptors"]
nothing = torch.nn.Identity()


@pytest.fixture(scope="module")
def sift(greys):
    return [RootSift().extract(grey[:300, :400], SETTINGS) for grey in greys]


def log_assignment(rows0, rows1):
    """Every keypoint, a dummy too, takes a share of each softmax."""
    similarity = rows0 @ rows1.transpose(1, 2) * 60
    return similarity.log_softmax(1) + similarity.log_softmax(2)


def partners(scores):
    best0, best1 = scores.argmax(2), scores.argmax(1)
    mutual = best1.gather(1, best0) == torch.arange(scores.shape[1])
    return torch.where(mutual, best0, -1), scores.amax(2).exp() * mutual


def as_pairs(rows0, rows1):
    matches, confidence = (tensor[0] for tensor in partners(log_assignment(rows0, rows1)))
    first = torch.nonzero(matches >= 0)[:, 0]
    return torch.stack([first, matches[first]], 1), confidence[first]


def masked(rows0, rows1, mask0, mask1):
    similarity = torch.where(mask0[:, :, None] & mask1[:, None], rows0 @ rows1.transpose(1, 2) * 60, -1e4)
    return partners(similarity.log_softmax(1) + similarity.log_softmax(2))


def export_matcher(path, call, names, outputs, count=None, columns=False):
    inputs = {}
    for index, name in enumerate(names):
        n = count or 20 + index % 2
        rows = torch.rand(1, n, 128)
        inputs[name] = torch.ones(1, n, dtype=bool) if index > 1 else rows.transpose(1, 2) if columns else rows
    dynamic = None if count else {name: {2 if columns else 1: "n"} for name in names}
    return exports.export(path, nothing, lambda _, *tensors: call(*tensors), inputs, outputs, 17, dynamic)


def by_rows(*rows):
    return partners(log_assignment(*rows))


def by_columns(*columns):
    return log_assignment(*(one.transpose(1, 2) for one in columns))


def opened(folder, file, **options):
    manifest = build_exports(folder, matcher=file, engine="onnxruntime", **options)
    return Pipeline(open_model(manifest, version_folder(folder, manifest.name, Role.MATCHER), ["matcher"]))


def matched(pipeline, first, second, threshold=0):
    return succeeded(pipeline.match([(first, second, Settings(1, 0, threshold))]).result()[0])


def assert_unpadded(matcher, features, counts, threshold=0):
    first, second = (side[:count] for side, count in zip(features, counts, strict=True))
    expected, confidence = (
        x[0].numpy() for x in by_rows(*(torch.tensor(s.descriptors.T)[None] for s in (first, second)))
    )
    found, other = matched(matcher, first, second, threshold)
    np.testing.assert_array_equal(found.matches, np.where(confidence > threshold, expected, -1))
    np.testing.assert_allclose(found.matching_scores, confidence, atol=1e-4)
    (linked,) = np.nonzero(found.matches >= 0)
    assert other.matches[found.matches[linked]].tolist() == linked.tolist()
    assert len(linked) > 20


@pytest.mark.parametrize(
    ("call", "names", "outputs", "columns"),
    [
        (by_rows, ["desc1", "desc2"], ["indices", "confidence"], False),
        (by_rows, ["left", "right"], ["a", "b"], False),
        (as_pairs, ["desc0", "desc1"], ["matches0", "mscores0"], False),
        (by_columns, ["descriptors_0", "descriptors_1"], ["scores"], True),
    ],
)
def test_layouts_are_worked_out_and_run_at_true_counts(tmp_path, sift, call, names, outputs, columns):
    matcher = opened(tmp_path, export_matcher(tmp_path / "m.onnx", call, names, outputs, columns=columns))
    assert_unpadded(matcher, sift, (300, 170))
    assert_unpadded(matcher, sift, (150, 257), threshold=0.4)


def test_a_fixed_count_without_masks_refuses_others_and_says_why(tmp_path, sift):
    matcher = opened(tmp_path, export_matcher(tmp_path / "m.onnx", by_rows, ["desc0", "desc1"], ["m0", "s0"], 200))
    with pytest.raises(BadInput, match=r"exactly 200\. It has no masks"):
        matched(matcher, sift[0][:200], sift[1][:199])
    assert_unpadded(matcher, sift, (200, 200))


def test_a_fixed_count_with_masks_is_padded(tmp_path, sift):
    names = ["desc0", "desc1", "mask0", "mask1"]
    matcher = opened(tmp_path, export_matcher(tmp_path / "m.onnx", masked, names, ["matches0", "scores0"], 280))
    assert_unpadded(matcher, sift, (280, 131))
    with pytest.raises(BadInput, match="this matcher holds 280"):
        matched(matcher, sift[0][:281], sift[1][:5])


def test_what_is_ambiguous_is_asked_for(tmp_path, sift):
    file = export_matcher(tmp_path / "m.onnx", by_rows, ["desc0", "desc1"], ["m0", "s0"], 128)
    with pytest.raises(BadInput, match=r"which axis of desc0 counts keypoints.* `--tensor desc0=ROLE`"):
        opened(tmp_path / "models", file)
    with pytest.raises(BadInput, match=r"cannot take --tensor desc0=rows.* descriptor_rows0"):
        opened(tmp_path / "models", file, tensors=["desc0=rows"])
    assert not (tmp_path / "models").exists()
    told = ["desc0=descriptor_rows0", "desc1 = descriptor_rows1"]
    assert_unpadded(opened(tmp_path / "models", file, tensors=told), sift, (128, 128))


def test_distances_and_similarities_are_not_taken_for_confidences(tmp_path, sift):
    def with_distances(rows0, rows1):
        return by_rows(rows0, rows1)[0], (1 - rows0 @ rows1.transpose(1, 2)).amin(2).clamp(0, 1)

    names = ["desc0", "desc1"]
    matcher = opened(tmp_path, export_matcher(tmp_path / "m.onnx", with_distances, names, ["matches0", "distances0"]))
    assert matched(matcher, sift[0], sift[0], 0.5)[0].matches.tolist() == list(range(300))
    cosines = export_matcher(tmp_path / "m.onnx", lambda a, b: a @ b.transpose(1, 2), names, ["scores"])
    with pytest.raises(BadInput, match="no log assignment"):
        opened(tmp_path, cosines)


def test_superglues_own_graph_settles_the_order_of_a_size(tmp_path):
    model = authors.module("superglue").SuperGlue({"weights": "outdoor", "sinkhorn_iterations": 5})
    model.gnn.layers = model.gnn.layers[:2]
    shapes = {"image_size": (2,), "keypoints": (1, 300, 2), "scores": (1, 300), "descriptors": (1, 256, 300)}
    inputs = {f"{name}{side}": torch.rand(shape) for side in (0, 1) for name, shape in shapes.items()}

    def call(model, *tensors):
        data = dict(zip(inputs, tensors, strict=True))
        data |= {f"image{side}": exports.Shaped([1, 1, *data[f"image_size{side}"]]) for side in (0, 1)}
        return model(data)["matches0"]

    source = Source(exports.export(tmp_path / "m.onnx", model, call, inputs, ["matches0"], 12), "matcher", ())
    lines, features = [], sample.stand_in_features([view[:, :, 1] for view in sample.views()], 256, 300)
    with pytest.raises(BadInput, match="leave out --keypoint-frame"):
        UsersMatcher(source, "superglue")
    UsersMatcher(source, None).study(features, lines.append)
    assert "image_size0=height_width0" in lines[0]


def the_authors_border(model, image):
    found = model({"image": image})
    return tuple(found[name][0] for name in SPARSE)


def border_by_slices(model, image):
    """As LightGlue's SuperPoint clears it, in the score map."""
    module, width, usual = (
        authors.module("superpoint"),
        model.config["remove_borders"],
        authors.module("superpoint").simple_nms,
    )

    def cleared(*arguments):
        scores = usual(*arguments)
        scores[:, :width] = scores[:, -width:] = -1
        scores[:, :, :width] = scores[:, :, -width:] = -1
        return scores

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "simple_nms", cleared)
        patch.setattr(module, "remove_borders", lambda keypoints, scores, *_: (keypoints, scores))
        return the_authors_border(model, image)


@pytest.mark.parametrize(("scale", "border", "form"), [(255, 42, the_authors_border), (1, 7, border_by_slices)])
def test_a_whole_superpoint_keeps_its_pixel_range_and_its_border(tmp_path, greys, scale, border, form):
    model = authors.module("superpoint").SuperPoint({"device": "cpu", "remove_borders": border})
    image = torch.tensor(greys[0][:240, :320] / 255 * scale).float()[None, None]

    def call(model, image):
        return form(model, image / 255 if scale == 255 else image)

    file = exports.export(tmp_path / "e.onnx", model, call, {"image": image}, SPARSE, 16, {"image": {2: "h", 3: "w"}})
    lines = []
    manifest = build_exports(tmp_path, extractor=file, engine="onnxruntime", report=lines.append)
    assert f"from 0 to {scale}" in "".join(lines)
    assert f"SuperPoint, lifted into our graph (border {border}," in "".join(lines)

    # Wide enough for two tiles, and no multiple of a cell.
    wide = np.hstack(greys)[100:263, :1003]
    with torch.inference_mode():
        expected, _, _ = the_authors_border(model, torch.tensor(wide / np.float32(255))[None, None])
    pipeline = Pipeline(open_model(manifest, version_folder(tmp_path, "e", Role.DIRECT)))
    (found,) = pipeline.extract([(Photo.of_pixels(wide), manifest.defaults)]).result()
    assert sorted(found.keypoints.tolist()) == sorted(expected.tolist())
    assert len(found) > 200


def test_a_matcher_with_the_indoor_weights_builds_without_its_extractor(tmp_path):
    lines = []
    file = exports.superglue(tmp_path / "indoor.onnx", weights="indoor")
    build_exports(tmp_path, matcher=file, engine="onnxruntime", report=lines.append)
    agreed, total = re.search(r"lifted .* agree on (\d+) of (\d+) matches", "".join(lines)).groups()
    assert int(agreed) == int(total) > 150
    assert "matches1=unused" in "".join(lines)


@pytest.mark.parametrize("form", ["confidences", "logarithms", "no confidences"])
def test_the_threshold_within_a_matcher_is_the_default_and_the_lowest(tmp_path, sift, form):
    def call(rows0, rows1):
        matches, confidence = by_rows(rows0, rows1)
        passes = confidence.log() > math.log(0.3) if form == "logarithms" else confidence > 0.3
        # A comparison that is no threshold on confidences.
        passes = passes & (rows0.norm(dim=2) > 0.25)
        return (torch.where(passes, matches, -1), confidence)[: len(outputs)]

    outputs = ["matches0"] if form == "no confidences" else ["matches0", "scores0"]
    file = export_matcher(tmp_path / "m.onnx", call, ["desc0", "desc1"], outputs)
    defaults = build_exports(tmp_path, matcher=file, engine="onnxruntime").defaults
    assert defaults.match_threshold == 0.3
    assert defaults.overridden({"match_threshold": "0.3"}, MATCHING) == defaults
    with pytest.raises(BadInput, match=r"match_threshold is 0\.29, and this model's ONNX file applies 0\.3 itself"):
        defaults.overridden({"match_threshold": 0.29}, MATCHING)


def test_so_is_the_threshold_within_an_extractor(tmp_path):
    def call(_, image):
        points, scores, descriptors = corners(_, image)
        (strong,) = torch.nonzero(scores > 0.03, as_tuple=True)
        return points[strong], scores[strong], descriptors[strong], scores.mean()

    file = exports.export(
        tmp_path / "e.onnx", nothing, call, {"image": torch.rand(1, 3, 240, 320)}, [*SPARSE, "mean"], 17
    )
    lines = []
    defaults = build_exports(tmp_path, extractor=file, engine="onnxruntime", report=lines.append).defaults
    assert "mean=unused" in "".join(lines)
    with pytest.raises(BadInput, match=r"keypoint_threshold is 0\.01, and this model's ONNX file applies 0\.03"):
        defaults.overridden({"keypoint_threshold": 0.01}, EXTRACTION)


@pytest.fixture(scope="module")
def xfeat():
    return authors.xfeat_module()


def export_xfeat(path, xfeat, call, outputs):
    image = {"image": torch.rand(1, 3, 64, 96)}
    return exports.export(path, xfeat, call, image, outputs, 17, {"image": {2: "height", 3: "width"}})


def test_xfeats_reliability_map_is_used(tmp_path, xfeat, data):
    file = export_xfeat(tmp_path / "e.onnx", xfeat, lambda net, image: net(image), ["feats", "keypoints", "heatmap"])
    manifest = build_exports(tmp_path, extractor=file, engine="onnxruntime")
    images = [np.asarray(Image.open(data / f"graffiti/graf{number}.png")) for number in (1, 3)]
    extractor = open_model(manifest, version_folder(tmp_path, "e", Role.DIRECT)).host_detector
    first, second = [extractor.extract(image, manifest.defaults) for image in images]
    similarity = first.descriptors.T @ second.descriptors
    nearest = similarity.argmax(1)
    mutual = similarity.argmax(0)[nearest] == np.arange(len(first))
    moved = cv2.perspectiveTransform(first.keypoints[None], np.loadtxt(data / "graffiti/H1to3p.txt"))[0]
    # The authors' code finds 148, and without the map it is 81.
    assert np.count_nonzero(mutual & (np.linalg.norm(moved - second.keypoints[nearest], axis=1) < 3)) >= 145


def test_a_map_of_unknown_meaning_is_asked_about(tmp_path, xfeat):
    def call(net, image):
        descriptors, cells, reliability = net(image)
        return descriptors, cells, reliability.log()

    file = export_xfeat(tmp_path / "e.onnx", xfeat, call, ["feats", "keypoints", "other"])
    with pytest.raises(BadInput, match=r"gives a map, other, .* `--tensor other=ROLE`.* reliability_map.* unused"):
        build_exports(tmp_path, extractor=file, engine="onnxruntime")


def test_a_whole_pipeline_is_not_taken_for_its_extractor(tmp_path):
    """Its outputs' names do not say what it is."""

    def call(net, images):
        cells, descriptors = exports.superpoint_maps(net, images)
        best = cells.softmax(1)[:, :64].amax(1).flatten(1).topk(8).indices
        rows = (
            descriptors.flatten(2).gather(2, best[:, None].expand(-1, 256, -1)).transpose(1, 2).reshape(-1, 2, 8, 256)
        )
        return torch.stack([best, best], 2), *by_rows(rows[:, 0], rows[:, 1])

    model, images = authors.module("superpoint").SuperPoint({"device": "cpu"}), {"images": torch.rand(2, 1, 32, 32)}
    file = exports.export(
        tmp_path / "p.onnx", model, call, images, list("abc"), 17, {"images": {0: "n", 2: "h", 3: "w"}}
    )
    with pytest.raises(BadInput, match=r"holds a matcher too, which would be left out; .*`matchserve convert`"):
        build_exports(tmp_path / "models", extractor=file, engine="onnxruntime")
    assert not (tmp_path / "models").exists()


def test_keypoints_without_an_image_size_need_their_frame(tmp_path, sift):
    def call(_, points0, points1, rows0, rows1):
        # Only normalised keypoints get through.
        return by_rows(rows0 * (points0.abs().amax(2, keepdim=True) <= 1), rows1 + 0 * points1[..., :1])

    inputs = {
        f"{name}{side}": torch.rand(1, 20, width) for name, width in (("kpts", 2), ("desc", 128)) for side in (0, 1)
    }
    dynamic = {name: {1: f"n{name[-1]}"} for name in inputs}
    file = exports.export(tmp_path / "m.onnx", nothing, call, inputs, ["matches0", "mscores0"], 17, dynamic)
    with pytest.raises(BadInput, match="--keypoint-frame pixels"):
        opened(tmp_path, file)
    with pytest.raises(BadInput, match=r"find only \d+ matches"):
        opened(tmp_path, file, keypoint_frame="pixels")
    assert_unpadded(opened(tmp_path, file, keypoint_frame="lightglue"), sift, (300, 200))


def corners(_, image, traced_size=None):
    """A detector of bright spots in RGB, whose descriptor is the patch around each, as (y, x) points."""
    pool = torch.nn.functional
    heat = pool.avg_pool2d(image[:, :1], 3, 1, 1) - pool.avg_pool2d(image[:, :1], 9, 1, 4)
    heat = heat * (heat == pool.max_pool2d(heat, 7, 1, 3))
    scores, at = heat.flatten().topk(400)
    height, width = image.shape[2:]
    points = torch.stack([at % width, at // width], 1).float()
    size = torch.tensor(traced_size) if traced_size else torch.stack([width, height])
    offsets = torch.cartesian_prod(*[torch.arange(-8.0, 9, 2)] * 2)
    grid = (points[:, None] + offsets + 0.5) / size * 2 - 1
    patches = pool.grid_sample(image, grid[None], align_corners=False)[0].permute(1, 0, 2).flatten(1)
    return points.flip(1), scores, pool.normalize(patches - patches.mean(1, keepdim=True), dim=1)


def export_corners(path, dynamic=True, traced_size=None):
    axes = {"image": {2: "height", 3: "width"}} if dynamic else None
    image = {"image": torch.rand(1, 3, 240, 320)}
    return exports.export(path, nothing, lambda *x: corners(*x, traced_size), image, ["points", "s", "d"], 17, axes)


def test_a_baked_in_size_is_found_by_running_at_two(tmp_path):
    with pytest.raises(BadInput, match=r"size that it was traced at baked in.* because it is not SuperPoint"):
        build_exports(tmp_path / "models", extractor=export_corners(tmp_path / "e.onnx", traced_size=(320, 240)))
    assert not (tmp_path / "models").exists()


def test_an_extractor_of_one_size_gets_resized_images(tmp_path):
    lines = []
    manifest = build_exports(
        tmp_path, extractor=export_corners(tmp_path / "e.onnx", False), engine="onnxruntime", report=lines.append
    )
    assert "it takes only 320x240, so images are resized" in "".join(lines)
    image = np.zeros((480, 960, 3), np.uint8)
    image[100:106, 600:609, 0] = 255
    found = open_model(manifest, version_folder(tmp_path, "e", Role.DIRECT)).host_detector.extract(image, SETTINGS)
    assert found.keypoints[0].tolist() == [604, 102.5]


def test_match_takes_both_files_in_one_step(tmp_path, photos):
    export_corners(tmp_path / "corners.onnx")
    inputs = {f"desc{side}": torch.rand(1, 20 + side, 243) for side in (0, 1)}
    dynamic = {name: {1: name} for name in inputs}
    exports.export(tmp_path / "nearest.onnx", nothing, lambda _, *x: by_rows(*x), inputs, ["m", "s"], 17, dynamic)
    words = "match", *photos, "--extractor", "corners.onnx", "--matcher", "nearest.onnx", "--json"
    result = matchserve(*words, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    keypoints0, keypoints1, matches = (np.array(found[name]) for name in ("keypoints0", "keypoints1", "matches0"))
    # The photos are a rectified pair, so true matches lie on the same row.
    assert np.count_nonzero(abs(keypoints0[:, 1] - keypoints1[matches, 1])[matches >= 0] <= 1) > 100

    before, lines = snapshot(repository := tmp_path / "model_repository"), []
    build_exports(
        repository, extractor=tmp_path / "corners.onnx", matcher=tmp_path / "nearest.onnx", report=lines.append
    )
    assert "nearest in" in lines[-1]
    # As `match` asks for it: the model stays, whatever options it was built with and whatever has become of its files.
    files = {"extractor": tmp_path / "corners.onnx", "matcher": tmp_path / "nearest.onnx", "replace": False}
    assert build_exports(repository, precision="fp16", **files).precision == "fp32"
    export_corners(tmp_path / "corners.onnx", dynamic=False)
    with pytest.raises(BadInput, match=r"matching replaces no model; .* `matchserve build --extractor=.* --overwrite`"):
        build_exports(repository, **files)
    assert snapshot(repository) == before
    with pytest.raises(BadInput, match="given as the extractor, does not take one image"):
        build_exports(repository, extractor=tmp_path / "nearest.onnx")
    with pytest.raises(BadInput, match=r"gives descriptors of width 243, and .* takes 128"):
        other = export_matcher(tmp_path / "m.onnx", by_rows, ["desc0", "desc1"], ["m0", "s0"])
        build_exports(repository, extractor=tmp_path / "corners.onnx", matcher=other)
