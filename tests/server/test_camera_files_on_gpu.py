"""Files as cameras write them, served on a GPU."""

import dataclasses
import time
from functools import partial

import cv2
import numpy as np
import pytest

from matchserve_runtime.imaging.photos import open_photo
from matchserve_runtime.model import open_model
from matchserve_runtime.pipeline import Pipeline, succeeded
from matchserve_runtime.store.manifest import Manifest
from matchserve_runtime.store.repository import Role, version_folder
from matchserve_server.launch.endpoints import LOOPBACK, Endpoints, free_port
from matchserve_server.launch.server import running_server
from support.counting import metrics_of
from support.running import all_at_once

pytestmark = pytest.mark.gpu

MODELS = "superglue-outdoor", "lightglue-disk"
METRICS_PORT = free_port()


@pytest.fixture(scope="module")
def url(tmp_path_factory, builds):
    repository = builds.gather(tmp_path_factory.mktemp("camera"), *MODELS, engine="auto")
    with running_server(repository, Endpoints(LOOPBACK, free_port(), None, METRICS_PORT), only=MODELS) as server:
        yield server.url


@pytest.fixture(params=MODELS)
def model(request):
    return request.param


def decoders_of(model, call):
    """What the call gives, and how many of its photos each decoder took."""
    before, result = metrics_of(METRICS_PORT, f"{model}~direct"), call()
    added = metrics_of(METRICS_PORT, f"{model}~direct") - before
    return result, {name: added[name] for name in ("gpu", "host", "host_after_gpu") if added[name]}


def test_every_camera_file_takes_the_gpus_decoder(client, data, model):
    files = sorted((data / "camera").iterdir())
    found, decoders = decoders_of(model, lambda: [client.extract(file, model) for file in files])
    assert decoders == {"gpu": 5}
    assert min(map(len, found)) > 200


def test_the_drone_pair_keeps_the_cpus_verified_matches(client, data, model, builds):
    files = [data / f"camera/drone-{name}.jpg" for name in "ab"]
    manifest = Manifest.read(folder := version_folder(builds.of(model).repository, model, Role.DIRECT))
    photos = [open_photo(file.read_bytes(), manifest.defaults, file.name) for file in files]
    on_cpu = Pipeline(open_model(manifest, folder))
    first, second = succeeded(on_cpu.match([(*photos, manifest.defaults)]).result()[0])
    ours = client.match(*files, model, rotation="none")
    theirs = dataclasses.replace(
        ours,
        keypoints0=photos[0].view.in_image(first.keypoints),
        keypoints1=photos[1].view.in_image(second.keypoints),
        matches0=first.matches,
    )
    found, expected = (int(matches.verify("fundamental").inliers.sum()) for matches in (ours, theirs))
    print(f"{model}: {found} verified matches, and {expected} on the CPU")
    assert found >= 0.95 * expected > 50


def test_a_huge_photo_and_a_truncated_one_leave_the_rest_alone(client, data, photos, model):
    drone = (data / "camera/drone-a.jpg").read_bytes()
    huge = cv2.imencode(".jpg", cv2.resize(cv2.imdecode(np.frombuffer(drone, np.uint8), 1), (13334, 7500)))[1].tobytes()
    small = [cv2.imencode(".jpg", cv2.imread(str(photo)))[1].tobytes() for photo in photos]
    pairs = [small] * 6 + [(drone, huge), (small[0], drone[:2_000_000])] + [small] * 6
    alone, calls = client.match(*small, model), [partial(client.match, *pair, model) for pair in pairs]

    def timed():
        start = time.perf_counter()
        results = all_at_once(calls)
        print(f"{model}: all 14 pairs took {1000 * (time.perf_counter() - start):.0f} ms")
        return results

    results, decoders = decoders_of(model, timed)
    assert decoders == {"gpu": 27, "host_after_gpu": 1}
    assert np.median(abs(results[6].points1 / 3.3335 - results[6].points0)) < 2 < 300 < len(results[6])
    assert str(results[7]).startswith("image1 is truncated")
    assert all(abs(len(found) - len(alone)) < 0.03 * len(alone) for found in results[:6] + results[8:])
