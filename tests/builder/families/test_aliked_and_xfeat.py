"""The presets of ALIKED and XFeat give what their authors' code gives: alone, padded, and served by every engine."""

from dataclasses import replace
from functools import cache, partial

import cv2
import numpy as np
import pytest
from PIL import Image

from matchserve import Client
from matchserve_builder.families import PRESETS
from matchserve_builder.reference import InFp32, sample_photos
from matchserve_runtime.imaging.photos import Photo
from matchserve_server.launch.server import running_server
from support import authors
from support.compare import agreement, best, ends, ends_of
from support.lanes import queued_pipeline
from support.running import all_at_once

# The authors' extractor and matcher for each preset.
ORACLES = {
    "lightglue-aliked": (authors.aliked, partial(authors.lightglue, extractor="aliked")),
    "xfeat": (authors.xfeat, authors.xfeat_neighbours),
    "lightglue-xfeat": (authors.xfeat, partial(authors.lightglue, extractor="xfeat")),
}
EXTRACTORS = ["lightglue-aliked", "xfeat"]
# The share of the authors' results that is required, and within how many pixels.
BARS = {"fp32": (0.995, 0.05), "fp16": (0.94, 1.5)}


@cache
def image(side, size):
    return cv2.resize(np.asarray(Image.open(sample_photos()[side])), size, interpolation=cv2.INTER_AREA)


@cache
def expected_features(preset, side, size, count):
    return ORACLES[preset][0](image(side, size), count)


def graphs_of(preset, padded):
    return PRESETS[preset].graphs(PRESETS[preset].load_weights(authors.weights_of(preset)), "float32", padded)


@cache
def unpadded(preset):
    return InFp32(PRESETS[preset].detector, PRESETS[preset].descriptor_width, graphs_of(preset, padded=False))


def settings_of(preset, count):
    return replace(PRESETS[preset].defaults, max_keypoints=count)


def shared_keypoints(found, expected, pixels=0.05, cosine=0.999):
    near = abs(expected.keypoints[:, None] - found.keypoints[None]).max(axis=2) <= pixels
    alike = expected.descriptors.T @ found.descriptors > cosine
    return (near & alike).any(axis=1).sum() / max(len(found), len(expected))


@pytest.mark.parametrize("preset", EXTRACTORS)
@pytest.mark.parametrize(("size", "count"), [((320, 224), 8192), ((317, 211), 100), ((45, 700), 1024)], ids=str)
def test_features_at_any_size(preset, size, count):
    found = unpadded(preset).extract(image(0, size), settings_of(preset, count))
    assert shared_keypoints(found, expected_features(preset, 0, size, count)) >= 0.995
    assert len(found) > 50
    assert (np.diff(found.scores) <= 0).all()


@pytest.mark.parametrize("preset", EXTRACTORS)
@pytest.mark.parametrize("size", [(1, 2), (20, 9), (31, 200)], ids=str)
def test_an_image_smaller_than_a_cell_has_its_keypoints_inside(preset, size):
    found = unpadded(preset).extract(image(0, size), settings_of(preset, 100))
    assert ((found.keypoints > -0.5) & (found.keypoints < size)).all()
    assert np.isfinite(found.descriptors).all()


@pytest.mark.parametrize("preset", EXTRACTORS)
def test_padding_to_a_canvas_changes_no_feature(preset):
    """The graph that a GPU runs. The first two share a batch, and the last fills a canvas that is not whole cells."""
    manifest = unpadded(preset).pipeline.model.manifest
    pipeline = queued_pipeline(manifest, graphs_of(preset, padded=True), [[256, 192, 2], [272, 208, 1]])
    sizes = [(241, 177), (97, 192), (272, 208)]
    results = pipeline.extract([(Photo.of_pixels(image(0, size)), settings_of(preset, 1024)) for size in sizes])
    for size, found in zip(sizes, results.result(), strict=True):
        assert shared_keypoints(found, expected_features(preset, 0, size, 1024)) >= 0.995


@pytest.mark.parametrize("preset", ORACLES)
def test_padding_to_a_bucket_changes_no_match(preset):
    manifest = unpadded(preset).pipeline.model.manifest
    pipeline = queued_pipeline(manifest, graphs_of(preset, padded=True), [[64, 64, 1]], fused=True)
    settings = settings_of(preset, 256)
    features = [unpadded(preset).extract(image(side, (320, 224)), settings) for side in (0, 1)]
    pairs = [(features[0][:first], features[1][:second]) for first, second in [(256, 256), (201, 99), (1, 40), (0, 9)]]
    *results, empty = pipeline.match([(*pair, settings) for pair in pairs]).result()
    for pair, (found, _) in zip(pairs, results, strict=False):
        assert np.array_equal(found.matches, ORACLES[preset][1](*pair)["matches0"])
    assert (results[0][0].matches >= 0).sum() > 80
    assert (empty[1].matches == -1).all()


@pytest.fixture(scope="module")
def precisions(engine):
    """What each adds to a model's name. The engine's default adds nothing, so that other modules share its build."""
    return {"fp32": ""} if engine == "onnxruntime" else {"fp16": "", "fp32": "-fp32"}


@pytest.fixture(scope="module")
def client(engine, precisions, builds, tmp_path_factory):
    """Of a server with each preset at each precision."""
    requests = {
        preset + suffix: f"{preset} --precision={precision} --name={preset}{suffix}" if suffix else preset
        for preset in ORACLES
        for precision, suffix in precisions.items()
    }
    # Other modules ask a GPU for its default engine, and share their builds with this one.
    engine = engine if engine == "onnxruntime" else "auto"
    folder = builds.gather(tmp_path_factory.mktemp("presets"), *requests.values(), engine=engine)
    for request in requests.values():
        assert "Weights: as published" in builds.of(*request.split(), engine=engine).printed
    only = [name + role for name in requests for role in ("", "_cached")]
    options = {"only": only, "extra_options": ["--model-load-thread-count=12"]}
    with running_server(folder, **options) as server, Client(server.url) as served:
        yield served


@pytest.mark.parametrize("preset", ORACLES)
def test_served_matches_are_the_authors(client, engine, precisions, preset):
    sizes, count = ([(317, 211), (320, 224)], 512) if engine == "onnxruntime" else ([(741, 500), (640, 432)], 2048)
    features = [expected_features(preset, side, size, count) for side, size in enumerate(sizes)]
    expected = ends_of(features[0].keypoints, features[1].keypoints, ORACLES[preset][1](*features)["matches0"])
    for precision in precisions:
        (required, pixels), pair = BARS[precision], (image(side, size) for side, size in enumerate(sizes))
        returned, extra = agreement(
            ends(client.match(*pair, preset + precisions[precision], max_keypoints=count, rotation="none")),
            expected,
            pixels,
        )
        print(f"{preset} {precision}: {returned} of {len(expected)} within {pixels} px, {extra} extra")
        assert returned >= required * len(expected) > 150
        assert extra <= (1 - required) * len(expected)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["tensorrt-rtx"], indirect=True)
@pytest.mark.parametrize("preset", EXTRACTORS)
def test_each_kind_of_canvas_and_count_on_a_gpu(client, precisions, preset):
    counts = {(97, 61): 1024, (601, 467): 2048, (403, 1597): 4096, (1600, 900): 8192}
    for precision in precisions:
        extract = partial(client.extract, model=preset + precisions[precision])
        results = all_at_once([partial(extract, image(0, size), max_keypoints=n) for size, n in counts.items()])
        for (size, count), found in zip(counts.items(), results, strict=True):
            expected = expected_features(preset, 0, size, count)
            share = shared_keypoints(found, expected, BARS[precision][1], 0.98)
            print(f"{preset} {precision} at {size}: {share:.2%} of {len(expected)} keypoints")
            assert share >= BARS[precision][0]


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["tensorrt-rtx"], indirect=True)
@pytest.mark.parametrize("preset", ORACLES)
def test_the_largest_bucket_on_a_gpu(client, precisions, preset):
    extract = partial(client.extract, model=f"{preset}-fp32", max_keypoints=8192, keypoint_threshold=0)
    pair = extract(image(0, (1600, 1080))), best(extract(image(1, (1600, 1080))), 700)
    assert len(pair[0]) == 8192
    expected = ORACLES[preset][1](*pair)["matches0"]
    for precision in precisions:
        found = client.match_features(*pair, preset + precisions[precision]).matches0
        share = ((found == expected) & (expected >= 0)).sum() / max((expected >= 0).sum(), (found >= 0).sum())
        print(f"{preset} {precision}: {share:.2%} of {(expected >= 0).sum()} matches")
        assert share >= BARS[precision][0]
