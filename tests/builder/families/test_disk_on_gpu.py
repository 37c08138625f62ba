"""lightglue-disk as TensorRT plans, built and served on a real GPU."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cv2
import numpy as np
import pytest
from PIL import Image

from matchserve import InputError
from matchserve_builder.plans.networks import BUCKETS
from matchserve_runtime.store.repository import model_names
from matchserve_server.launch.server import running_server
from support import authors
from support.compare import agreement, best, ends, stored_ends
from support.jpegs import assert_jpegs_are_read_as_libjpeg_does
from support.running import all_at_once, batches_above_one, wait_for_batches

pytestmark = pytest.mark.gpu

FP16, FP32 = "lightglue-disk", "disk-fp32"
# A canvas that is filled, then each canvas with padding, at each number of slots.
LIMITS = {(640, 480): 1024, (97, 61): 1024, (601, 467): 2048, (1001, 675): 4096, (1597, 403): 4096}


@pytest.fixture(scope="module")
def building(tmp_path_factory, builds):
    """The builds run in the background, while the oracles do."""
    gather = partial(builds.gather, folder := tmp_path_factory.mktemp("lightglue"), engine="auto")
    with ThreadPoolExecutor() as pool:
        yield folder, [pool.submit(gather, request) for request in (FP16, f"{FP16} --precision=fp32 --name={FP32}")]


@pytest.fixture(scope="module")
def canvas_cases(building, photos):
    """Each image, with the authors' features."""
    images = {size: cv2.resize(np.asarray(Image.open(photos[0])), size) for size in LIMITS}
    return {size: (image, authors.disk(image, LIMITS[size])) for size, image in images.items()}


@pytest.fixture(scope="module")
def bucket_cases(canvas_cases, photos):
    """Features at the edges of each bucket, with the unpadded oracle's partners. ALIKED's tests have the largest."""
    second = cv2.resize(np.asarray(Image.open(photos[1])), (1001, 675))
    features = canvas_cases[1001, 675][1], authors.disk(second, 4096)
    assert [len(side) for side in features] == [4096] * 2
    edges = [count for bucket in BUCKETS for count in (bucket - 1, bucket, bucket + 1) if count <= 4096]
    counts = [(0, 9), (9, 0), (1, 1), (2, 2), *((count, min(count - 50, 600))[:: (-1) ** count] for count in edges)]
    pairs = [tuple(map(best, features, pair)) for pair in counts]
    return [(pair, authors.lightglue(*pair)["matches0"]) for pair in pairs]


@pytest.fixture(scope="module")
def url(building, bucket_cases):
    """A build that fails is left out, and fails only the tests that need it."""
    folder, running = building
    print(*filter(None, (build.exception() for build in running)), sep="\n")
    if FP16 in model_names(folder):
        wait_for_batches(folder, f"{FP16}_matcher")
    with running_server(folder, extra_options=["--model-load-thread-count=12"]) as server:
        yield server.url


@pytest.mark.parametrize(("model", "pixels", "required"), [(FP16, 1.5, 0.92), (FP32, 0.5, 0.995)])
def test_graffiti(client, data, model, pixels, required):
    matches = client.match(data / "graffiti/graf1.png", data / "graffiti/graf3.png", model)
    expected = stored_ends(data / "graffiti/lightglue_disk.npz")
    returned, extra = agreement(ends(matches), expected, pixels)
    print(f"graffiti, {matches.computed_by}: {returned} of {len(expected)} within {pixels} px, {extra} extra")
    assert returned >= required * len(expected)
    assert extra <= (1 - required) * len(expected)
    assert matches.computed_by.startswith("tensorrt")
    assert matches.computed_by.endswith("fp16" if model == FP16 else "fp32")


@pytest.mark.parametrize(("model", "required"), [(FP16, 0.97), (FP32, 1.0)])
def test_every_bucket_alone_and_batched(client, public_client, url, bucket_cases, model, required):
    calls, public = (
        [partial(x.match_features, *pair, model) for pair, _ in bucket_cases] for x in (client, public_client)
    )
    before = batches_above_one(url, f"{model}_matcher")
    results = [call() for call in calls] + all_at_once(calls + public)
    share, count = min(
        (np.mean(found.matches0 == expected), len(expected))
        for found, (_, expected) in zip(results, bucket_cases * 3, strict=True)
        if len(expected)
    )
    print(f"{model}: at worst {share:.2%} of {count} keypoints have the oracle's partner")
    assert share >= required
    assert batches_above_one(url, f"{model}_matcher") > before


@pytest.mark.parametrize(("model", "required"), [(FP16, 0.97), (FP32, 0.995)])
def test_every_canvas_gives_the_authors_keypoints(client, canvas_cases, model, required):
    shares = {}
    for size, (image, expected) in canvas_cases.items():
        found = client.extract(image, model, max_keypoints=LIMITS[size])
        near = np.linalg.norm(expected.keypoints[:, None] - found.keypoints[None], axis=2) <= 1.5
        alike = expected.descriptors.T @ found.descriptors > 0.98
        shares[size] = (near & alike).any(axis=1).sum() / max(len(found), len(expected))
    print(f"{model}, keypoints shared:", "; ".join(f"{w}x{h} {share:.2%}" for (w, h), share in shares.items()))
    assert min(shares.values()) >= required


def test_two_images_of_different_sizes_share_a_batch_and_not_their_statistics(client, canvas_cases):
    images = [canvas_cases[size][0] for size in ((97, 61), (640, 480))]
    together = client.match(*images, FP16)
    for image, keypoints in zip(images, (together.keypoints0, together.keypoints1), strict=True):
        alone = client.extract(image, FP16).keypoints
        assert agreement(keypoints[:, None], alone[:, None], pixels=0)[0] >= 0.97 * len(alone) > 30


def test_a_jpeg_gives_the_same_bits_as_its_pixels_and_a_damaged_one_its_error(client, photos):
    assert_jpegs_are_read_as_libjpeg_does(client, FP16, photos, cv2.IMREAD_COLOR_RGB)


def test_descriptors_that_would_overflow_are_an_error_for_that_request_alone(client, canvas_cases):
    good = best(canvas_cases[640, 480][1], 200)
    huge = dataclasses.replace(good, descriptors=good.descriptors * 1e6)
    results = all_at_once([partial(client.match_features, good, other, FP16) for other in (good, huge) * 4])
    assert all(len(result) >= 190 for result in results[::2])
    assert all(isinstance(result, InputError) for result in results[1::2])
