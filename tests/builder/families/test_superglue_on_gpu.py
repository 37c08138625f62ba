"""TensorRT plans, built and served on a real GPU. `make test-gpu` runs these, and they fail where there is none."""

import dataclasses
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cv2
import numpy as np
import pytest

from matchserve import InputError
from matchserve_builder.plans.networks import BUCKETS, CANVASES
from matchserve_runtime.checks.agreement import FILE_NAME, Reference
from matchserve_runtime.errors import Failure
from matchserve_runtime.store.manifest import Manifest
from matchserve_runtime.store.repository import Role, model_names, version_folder
from matchserve_server.launch.server import running_server
from support import authors
from support.compare import agreement, best, ends, scannet_totals, stored_ends, within_homography
from support.jpegs import assert_jpegs_are_read_as_libjpeg_does
from support.running import all_at_once, batches_above_one, wait_for_batches

pytestmark = pytest.mark.gpu

MODEL = "superglue-outdoor"


@pytest.fixture(scope="module")
def building(tmp_path_factory, builds):
    """The builds run in the background, while the oracles do."""
    folder = tmp_path_factory.mktemp("plans")
    requests = [
        "sift",
        MODEL,
        "superglue-indoor",
        "superglue-indoor --no-kernels --name=indoor-plans",
        "superglue-indoor --precision=fp32 --name=indoor-fp32",
        f"{MODEL} --precision=fp32 --name=outdoor-fp32",
    ]
    blind = {"engine": "tensorrt-rtx", "CUDA_VISIBLE_DEVICES": ""}
    with ThreadPoolExecutor() as pool:
        yield [
            pool.submit(builds.gather, folder, *requests, engine="auto"),
            pool.submit(builds.gather, folder, "sift --name=built-blind", **blind),
        ]


@pytest.fixture(scope="module")
def repository(building, bucket_cases):
    (folder,) = {builds.result() for builds in building}
    return folder


@pytest.fixture(scope="module")
def url(repository):
    wait_for_batches(repository, f"{MODEL}_matcher")
    # Each further step would be another process that holds a network on the GPU.
    more = [f"{model}_{role}" for model in (MODEL, "outdoor-fp32") for role in ("features", "cached")]
    only = [*model_names(repository), *more]
    with running_server(repository, only=only, extra_options=["--model-load-thread-count=12"]) as server:
        yield server.url


def test_auto_builds_checked_fp16_plans(repository):
    manifest = Manifest.read(version_folder(repository, MODEL))
    assert manifest.engine.startswith("tensorrt")
    assert (manifest.precision, len(manifest.check), manifest.is_fused) == ("fp16", 4, True)


@pytest.mark.parametrize("model", ["superglue-indoor", "indoor-plans"])
def test_scannet_meets_the_fp16_bar(client, data, model):
    total, returned, extra, correct = scannet_totals(client, model, data, pixels=1.5)
    print(f"ScanNet, {model}: {returned} of {total} within 1.5 px, {extra} extra, {correct} correct")
    assert returned >= 0.94 * total
    assert extra <= 0.06 * total
    assert correct >= 1120


def test_scannet_in_fp32_gives_the_authors_matches(client, data):
    total, returned, extra, correct = scannet_totals(client, "indoor-fp32", data, pixels=0.5)
    print(f"ScanNet, fp32: {returned} of {total} within 0.5 px, {extra} extra, {correct} correct")
    assert returned >= 0.995 * total
    assert extra <= 0.005 * total


def test_graffiti(client, data):
    pair = data / "graffiti/graf1.png", data / "graffiti/graf3.png"
    matches, expected = client.match(*pair, MODEL), stored_ends(data / "graffiti/superglue_outdoor.npz")
    returned, extra = agreement(ends(matches), expected, pixels=1.5)
    correct = within_homography(client.match(*pair, "sift"), data, pixels=3)
    print(f"graffiti: {returned} of {len(expected)} returned, {extra} extra; sift has {correct} within 3 px")
    assert matches.computed_by.startswith("tensorrt")
    assert returned >= 0.94 * len(expected)
    assert extra <= 0.06 * len(expected)
    assert correct >= 300


@pytest.fixture(scope="module")
def bucket_cases(many_features):
    """Features at the edges of each bucket but the largest, with the unpadded oracle's partners."""
    edges = [count for bucket in BUCKETS for count in (bucket - 1, bucket, bucket + 1) if count <= 4096]
    counts = [(0, 9), (9, 0), (1, 1), (2, 2), *((count, count - 50)[:: (-1) ** count] for count in edges)]
    pairs = [tuple(map(best, many_features, pair)) for pair in counts]
    with ThreadPoolExecutor(4) as pool:
        return list(zip(pairs, pool.map(lambda pair: authors.superglue(*pair)["matches0"], pairs), strict=True))


@pytest.mark.parametrize(("model", "required"), [("outdoor-fp32", 1.0), (MODEL, 0.97)])
def test_every_bucket_alone_and_batched(client, public_client, url, bucket_cases, model, required):
    calls, public = (
        [partial(x.match_features, *pair, model) for pair, _ in bucket_cases] for x in (client, public_client)
    )
    before = batches_above_one(url, f"{model}_matcher")
    results = [call() for call in calls] + all_at_once((calls + public) * 2)
    share, count = min(
        (np.mean(found.matches0 == expected), len(expected))
        for found, (_, expected) in zip(results, bucket_cases * 5, strict=True)
        if len(expected)
    )
    print(f"{model}: at worst {share:.2%} of {count} keypoints have the oracle's partner")
    assert share >= required
    assert batches_above_one(url, f"{model}_matcher") > before


def test_the_largest_bucket(client, greys):
    """Among so many keypoints, rounding in fp32 changes a partner or two."""
    first, second = (client.extract(x, MODEL, resize=1600, max_keypoints=8192, keypoint_threshold=0) for x in greys)
    assert len(first) == BUCKETS[-1]
    expected = authors.superglue(first, second := best(second, 2000))["matches0"]
    for model, required in ("outdoor-fp32", 0.995), (MODEL, 0.94):
        found = client.match_features(first, second, model).matches0
        shared = np.count_nonzero((found == expected) & (expected >= 0))
        print(f"{model}: {shared} of {np.count_nonzero(expected >= 0)} matches")
        assert shared >= required * max(np.count_nonzero(found >= 0), np.count_nonzero(expected >= 0)) > 500


@pytest.mark.parametrize(
    "size", [*((w - 3, h - 5) for w, h, _ in CANVASES), (2211, 1703), (7410, 50), (97, 61)], ids=str
)
def test_every_canvas_gives_the_authors_keypoints(client, greys, size):
    # Stretched to a strip, the photo would keep only a dozen keypoints.
    image = np.hstack(np.vsplit(greys[0], 10)) if size == (7410, 50) else cv2.resize(greys[0], size)
    limit = (1024, 2048, 8192)[size[0] % 3]
    found, expected = client.extract(image, MODEL, resize=-1, max_keypoints=limit), authors.superpoint(image, limit)
    near = np.linalg.norm(expected.keypoints[:, None] - found.keypoints[None], axis=2) <= 1.5
    alike = expected.descriptors.T @ found.descriptors > 0.98
    assert (near & alike).any(axis=1).sum() >= 0.97 * max(len(found), len(expected)) > 0


def test_concurrent_image_requests_get_their_own_answers(client, photos):
    calls = [
        partial(client.match, *photos, MODEL, resize=resize, max_keypoints=limit)
        for resize in (320, (640, 480), (470, 630), -1, 1600)
        for limit in (200, 1024, 4096)
    ]
    alone = [call() for call in calls]
    for found, expected in zip(all_at_once(calls * 3), alone * 3, strict=True):
        assert agreement(ends(found), ends(expected), pixels=0.5)[0] >= 0.97 * len(expected) > 50


def test_a_jpeg_gives_the_same_bits_as_its_pixels_and_a_damaged_one_its_error(client, photos):
    assert_jpegs_are_read_as_libjpeg_does(client, MODEL, photos, cv2.IMREAD_GRAYSCALE)


def test_images_features_and_cached_features_give_the_same_bits(client, greys):
    images = [cv2.resize(grey, (640, 480)) for grey in greys]
    sides = [client.extract(image, MODEL) for image in images]
    pairs = [sides, (best(sides[0], 100), best(sides[1], 700)), (best(sides[0], 0), sides[1])]
    alone = [client.match_features(*pair, MODEL) for pair in pairs]
    assert np.array_equal(client.match(*images, MODEL).matching_scores0, alone[0].matching_scores0)
    for found, expected in zip(client.match_many(pairs * 40, MODEL), alone * 40, strict=True):
        assert np.array_equal(found.matches1, expected.matches1)
        assert np.array_equal(found.matching_scores0, expected.matching_scores0)


def test_an_overflow_in_fp16_is_an_error_for_that_request_alone(client, many_features):
    good = best(many_features[0], 200)
    huge = dataclasses.replace(good, scores=good.scores * 1e12)
    results = all_at_once([partial(client.match_features, good, other, MODEL) for other in (good, huge) * 8])
    assert all(len(result) >= 195 for result in results[::2])
    assert all(isinstance(result, InputError) for result in results[1::2])


def test_a_plan_built_without_a_gpu_is_checked_at_load(client, repository, photos, tmp_path):
    folder = version_folder(repository, "built-blind", Role.DIRECT)
    manifest = Manifest.read(folder)
    assert manifest.check is None
    assert len(client.match(*photos, "built-blind")) > 300

    subprocess.run(["cp", "-r", folder.parent, tmp_path], check=True)
    reference = Reference.read(manifest, folder)
    wrong = dataclasses.replace(reference, matches=[np.roll(matches, 1) for matches in reference.matches])
    (version_folder(tmp_path, "built-blind", Role.DIRECT) / FILE_NAME).write_bytes(wrong.to_bytes())
    with pytest.raises(Failure, match=r"^built-blind failed its check"), running_server(tmp_path):
        pass
