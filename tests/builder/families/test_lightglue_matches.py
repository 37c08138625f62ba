"""Through Triton, in fp32, the LightGlue presets give what the authors' code and `transformers` give."""

import dataclasses
from functools import partial

import cv2
import numpy as np
import pytest
from PIL import Image

from matchserve import InputError
from matchserve_builder.families import PRESETS
from matchserve_builder.graphs.ratio_test import ratio_test_graph
from matchserve_builder.plans import networks
from matchserve_runtime.imaging.photos import Photo
from matchserve_runtime.store.manifest import Manifest
from matchserve_runtime.store.repository import version_folder
from matchserve_server.launch.server import running_server
from support import authors
from support.builds import SEEDED
from support.compare import agreement, assert_same_features, best, ends, ends_of, stored_ends
from support.lanes import queued_pipeline
from support.running import all_at_once, batches_above_one
from support.seeded import seeded_matches

MODEL = "lightglue-disk"
# DISK's scores reach about 150, where SuperPoint's stop at 1.
SCORE_SCALE = 100
# A CPU pads a pair only to its longer side. The GPU tests go to the edges of every bucket.
MOST = 1025
COUNTS = [(0, 0), (0, 40), (40, 0), (1, 1), (1, 40), (40, 1), (2, 2), (2, 300), (256, 256), (255, 200), (200, 257)]
COUNTS += [(512, 200), (200, 512), (200, MOST)]


@pytest.fixture(scope="module")
def repository(tmp_path_factory, builds):
    return builds.gather(tmp_path_factory.mktemp("both"), MODEL, SEEDED)


@pytest.fixture(scope="module")
def url(repository):
    with running_server(repository) as server:
        yield server.url


@pytest.fixture(scope="module")
def colours(photos):
    return [np.asarray(Image.open(path)) for path in photos]


@pytest.fixture(scope="module")
def cases(client, photos):
    """Each pair of features, with what the authors' unpadded module makes of it."""
    features = [client.extract(path, MODEL, max_keypoints=MOST) for path in photos]
    assert [len(side) for side in features] == [MOST] * 2
    pairs = {counts: tuple(map(best, features, counts)) for counts in COUNTS}
    return {counts: (pair, authors.lightglue(*pair)) for counts, pair in pairs.items()}


def assert_same_disk_features(found, expected):
    assert_same_features(*(dataclasses.replace(side, scores=side.scores / SCORE_SCALE) for side in (found, expected)))


def assert_same_matches(found, expected):
    for name, value in expected.items():
        np.testing.assert_allclose(getattr(found, name), value, rtol=0, atol=1e-3, equal_nan=False, err_msg=name)
        assert getattr(found, name).shape == value.shape


def test_graffiti(client, data):
    matches = client.match(data / "graffiti/graf1.png", data / "graffiti/graf3.png", MODEL)
    expected = stored_ends(data / "graffiti/lightglue_disk.npz")
    returned, extra = agreement(ends(matches), expected, pixels=0.5)
    print(f"graffiti, {MODEL}: {returned} of {len(expected)} returned, {extra} extra")
    assert returned >= 0.995 * len(expected)
    assert extra <= 0.005 * len(expected)


@pytest.mark.parametrize(
    ("size", "limit", "threshold"),
    [((32, 16), 1024, 0), ((23, 17), 1024, 0), ((317, 211), 1, 0), ((41, 1600), 333, 0), ((400, 304), 4096, 1)],
    ids=str,
)
def test_disk_at_any_size_and_setting(client, colours, size, limit, threshold):
    image = cv2.resize(colours[0], size)
    found = client.extract(image, MODEL, max_keypoints=limit, keypoint_threshold=threshold)
    assert_same_disk_features(found, authors.disk(image, limit, threshold))
    assert len(found) > 0
    assert (np.diff(found.scores) <= 0).all()


def test_a_grey_image_is_given_to_disk_as_three_equal_channels(client, small):
    assert_same_disk_features(client.extract(small[0], MODEL), authors.disk(np.dstack([small[0]] * 3)))


@pytest.mark.parametrize(
    "sizes",
    [[(256, 192)], [(256, 100), (100, 192)], [(241, 177), (97, 61), (17, 16)], [(257, 192)]],
    ids=["full", "full on one side", "padded", "next canvas"],
)
def test_padding_to_a_canvas_changes_no_feature(repository, colours, sizes):
    """The graph that a GPU runs, whose statistics must leave the padding out."""
    manifest = Manifest.read(version_folder(repository, MODEL))
    graph = PRESETS[MODEL].graphs(PRESETS[MODEL].load_weights(authors.disk_weights()), "float32", True)["extractor"]
    graphs = {"extractor": graph, "matcher": ratio_test_graph(128)}
    pipeline = queued_pipeline(manifest, graphs, [[320, 320, 1], [256, 192, 2]])
    images = [cv2.resize(colours[0], size) for size in sizes]
    settings = dataclasses.replace(manifest.defaults, max_keypoints=4096)
    for image, found in zip(
        images, pipeline.extract([(Photo.of_pixels(x), settings) for x in images]).result(), strict=True
    ):
        assert_same_disk_features(found, authors.disk(image, 4096))


def test_the_last_canvas_holds_whatever_the_network_takes():
    ranges = networks.RANGES["extractor"]
    assert PRESETS[MODEL].canvases[-1][:2] == [ranges["width"][-1], ranges["height"][-1]]


def test_an_image_too_large_to_see_whole_is_refused_alone(client, colours):
    wide = cv2.resize(colours[0], (1601, 48))
    refused, shrunk = all_at_once([partial(client.extract, wide, MODEL, resize=resize) for resize in (-1, None)])
    assert isinstance(refused, InputError)
    assert "1601x48; ask for a resize of 1600 or less" in str(refused)
    assert len(shrunk) > 100


@pytest.mark.parametrize("shape", [(120, 160, 3), (1, 1, 3)])
def test_a_blank_image_gives_no_matches(client, colours, shape):
    matches = client.match(colours[0][:96, :128], np.full(shape, (200, 30, 90), np.uint8), MODEL)
    assert (len(matches), len(matches.keypoints1)) == (0, 0)
    assert len(matches.keypoints0) > 50


def test_an_image_smaller_than_the_nms_window_has_no_keypoints(client, colours):
    assert len(client.extract(colours[0][200:204, 200:300], MODEL)) == 0


def test_two_images_of_different_odd_sizes(client, colours):
    images = cv2.resize(colours[0], (251, 171)), cv2.resize(colours[1][:, 100:500], (157, 195))
    features = [authors.disk(image, 300) for image in images]
    expected = ends_of(features[0].keypoints, features[1].keypoints, authors.lightglue(*features)["matches0"])
    found = client.match(*images, MODEL, max_keypoints=300, rotation="none")
    assert len(expected) > 50
    assert agreement(ends(found), expected, pixels=0) == (len(expected), 0)


@pytest.mark.parametrize("counts", COUNTS, ids=str)
def test_padding_changes_no_match(client, cases, counts):
    pair, expected = cases[counts]
    found = client.match_features(*pair, MODEL)
    assert_same_matches(found, expected)
    assert len(found) > 30 or min(counts) <= 2


def test_nor_does_a_batch_of_other_counts(client, url, cases):
    batched = [case for counts, case in cases.items() if max(counts) <= 512]
    before = batches_above_one(url, f"{MODEL}~direct")
    results = all_at_once([partial(client.match_features, *pair, MODEL) for pair, _ in batched])
    for found, (_, expected) in zip(results, batched, strict=True):
        assert_same_matches(found, expected)
    assert batches_above_one(url, f"{MODEL}~direct") > before


def test_features_that_overflow_are_an_error_not_an_empty_result(client, cases):
    (first, second), _ = cases[256, 256]
    with pytest.raises(InputError, match="overflow"):
        client.match_features(first, dataclasses.replace(second, descriptors=second.descriptors * 1e30), MODEL)


def test_superpoint_with_a_seeded_matcher_gives_what_transformers_gives(client, small):
    features = [best(client.extract(image, SEEDED), 300) for image in small]
    assert_same_features(features[0], authors.superpoint(small[0], 300))
    expected = seeded_matches(*features)
    assert np.count_nonzero(expected["matches0"] >= 0) > 100
    assert_same_matches(client.match_features(*features, SEEDED), expected)
    assert_same_matches(client.match(*small, SEEDED, max_keypoints=300, rotation="none"), expected)
