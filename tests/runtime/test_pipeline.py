"""The way that a GPU takes through the pipeline, on the queued lanes of support/lanes.py. In fp32 it must be exact."""

import contextlib
import math
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from matchserve_builder.families.superpoint.graph import superpoint_graph
from matchserve_builder.graphs.ratio_test import ratio_test_graph
from matchserve_builder.plans.networks import BUCKETS, CANVASES
from matchserve_builder.reference import InFp32
from matchserve_builder.weights.files import read_tensors
from matchserve_runtime import extraction
from matchserve_runtime.errors import BadInput
from matchserve_runtime.features import Features
from matchserve_runtime.imaging.photos import Photo, open_photo
from matchserve_runtime.ops import kernel_staging
from matchserve_runtime.pipeline import BATCH_JOBS, succeeded
from matchserve_runtime.plan import Canvas, ImageShapes, PairShapes
from matchserve_runtime.settings import Settings
from matchserve_runtime.slots import SIZE_VARIABLE
from matchserve_runtime.store.manifest import Manifest
from matchserve_runtime.store.repository import Role, version_folder
from matchserve_runtime.tiles import BORDER, CELL, MARGIN, spans
from support import authors
from support.compare import assert_same_features, brute_force_ratio_test
from support.lanes import queued_pipeline
from support.running import installed_apart

FEW = Settings(60, 0.005, 0.2, (96,), "linear")


@pytest.fixture(scope="module")
def parts(repository, weights):
    """SuperPoint's manifest, its graph with padding and without, and a matcher that costs next to nothing."""
    tensors = read_tensors(weights / "superpoint_v1.pth")
    graphs = [superpoint_graph(tensors, "float32", padded=padded) for padded in (True, False)]
    return Manifest.read(version_folder(repository, "superglue-outdoor")), *graphs, ratio_test_graph(256)


@pytest.fixture(scope="module")
def queued(parts):
    manifest, padded, _, matcher = parts
    return lambda canvas=(96, 96, 4), **options: queued_pipeline(
        manifest, {"extractor": padded, "matcher": matcher}, [canvas], **options
    )


@pytest.fixture(scope="module")
def on_cpu(parts):
    manifest, _, unpadded, matcher = parts
    return InFp32(manifest.detector, manifest.descriptor_width, {"extractor": unpadded, "matcher": matcher}).pipeline


@pytest.fixture(scope="module")
def files(greys):
    """Each shows a part of the scene a little further along."""
    return [cv2.imencode(".jpg", greys[0][100:300, 12 * n : 12 * n + 280])[1].tobytes() for n in range(12)]


def pairs_of(files, settings=FEW):
    return [(*(open_photo(file, settings, f"image{n}") for n, file in enumerate(x)), settings) for x in pairwise(files)]


def assert_same_matches(results, expected):
    for found, theirs in zip(results, expected, strict=True):
        for side, other in zip(succeeded(found), theirs, strict=True):
            np.testing.assert_array_equal(side.keypoints, other.keypoints)
            np.testing.assert_array_equal(side.matches, other.matches)
        assert (found[0].matches >= 0).sum() > 5


@pytest.mark.parametrize(
    "sizes",
    [[(320, 240)], [(313, 233), (97, 239), (17, 16)], [(701, 455), (319, 241)], [(2000, 40), (40, 40)]],
    ids=["full", "padded", "tiled", "many tiles"],
)
def test_padding_to_a_canvas_changes_no_feature(queued, greys, sizes):
    images = [cv2.resize(greys[0], size) for size in sizes]
    results = queued((320, 240, 2)).extract([(Photo.of_pixels(x), Settings(4096, 0, 0)) for x in images]).result()
    for image, found in zip(images, results, strict=True):
        assert_same_features(succeeded(found), authors.superpoint(image, 4096, 0))


@pytest.mark.parametrize("eager_feeders", [False, True], ids=["feeders behind", "feeders ahead"])
def test_files_become_the_cpus_matches_with_one_wait_a_batch(queued, on_cpu, files, eager_feeders):
    pipeline, jobs = queued(eager_feeders=eager_feeders, fused=True), pairs_of(files)
    device = pipeline.model.device
    pending = pipeline.match(jobs)
    assert device.compute.waits == 0
    assert_same_matches(pending.result(), on_cpu.match(jobs).result())
    assert device.compute.waits == math.ceil(len(jobs) / BATCH_JOBS) == 2
    assert [run["batch"] for run in device.runs if "bucket" in run] == [8, 4]
    assert pipeline.timers.photos == {"gpu": 2 * len(jobs)}
    assert min(pipeline.timers.seconds[stage] for stage in ("decode", "extract", "match")) > 0


def test_calls_overlap_and_may_be_collected_in_any_order(queued, on_cpu, files):
    pipeline, jobs = queued(eager_feeders=True), pairs_of(files[:7])
    pending = [pipeline.match([job]) for job in jobs]
    assert pipeline.model.device.compute.waiting
    assert_same_matches([one.result()[0] for one in pending[::-1]][::-1], on_cpu.match(jobs).result())
    # By now there are spare slots, so the same work allocates nothing.
    allocations = len(pipeline.model.device.allocations)
    assert_same_matches([pipeline.match([job]).result()[0] for job in jobs], on_cpu.match(jobs).result())
    assert len(pipeline.model.device.allocations) == allocations


def test_a_file_that_the_kernels_fail_on_goes_to_the_host_alone_and_is_counted(queued, on_cpu, files, greys):
    crop = greys[0][100:300, :280]
    progressive = cv2.imencode(".jpg", crop, [cv2.IMWRITE_JPEG_PROGRESSIVE, 1])[1].tobytes()
    # libjpeg reads past a comment that follows the scan, and the kernels take any marker there for damage.
    odd, blank = files[2][:-2] + b"\xff\xfe\0\2\xff\xd9", cv2.imencode(".jpg", crop * 0)[1].tobytes()
    others = files[0], progressive, odd, files[3][:4000], blank, cv2.imencode(".png", crop)[1].tobytes()[:-900]
    pipeline, jobs = queued(), [pairs_of([files[1], other])[0] for other in others]
    *sound, truncated, empty, unreadable = pipeline.match(jobs).result()
    assert_same_matches(sound, on_cpu.match(jobs[:3]).result())
    for error in truncated, unreadable:
        assert isinstance(error, BadInput)
        assert str(error).startswith("image1 is truncated")
    assert (len(empty[0].keypoints), len(empty[1].keypoints), empty[0].matches.max()) == (len(sound[0][0][0]), 0, -1)
    assert pipeline.timers.photos == {"gpu": 8, "host": 2, "host_after_gpu": 2}


def test_decoding_memory_does_not_grow_with_the_batch_and_a_large_photos_is_given_back(queued, files, monkeypatch):
    monkeypatch.setattr(extraction, "GROUP_PIXELS", 2 * 280 * 200)
    monkeypatch.setattr(kernel_staging, "SCRATCH_STEP", 1 << 19)
    monkeypatch.setattr(kernel_staging, "LASTING_SCRATCH_BYTES", 1 << 20)
    pipeline = queued()
    large = cv2.imencode(".jpg", cv2.resize(cv2.imdecode(np.frombuffer(files[0], np.uint8), 0), (1400, 1000)))[1]
    sizes = []
    for batch in files[:3], files, [files[1], large.tobytes(), files[2], files[3], files[4]]:
        assert all(len(succeeded(pair)[0].keypoints) > 20 for pair in pipeline.match(pairs_of(batch)).result())
        sizes.append(pipeline.model.staging.scratch_bytes)
    assert sizes[0] == sizes[1] >= sizes[2]


def test_features_that_are_evicted_in_flight_are_still_matched(queued, monkeypatch):
    monkeypatch.setenv(SIZE_VARIABLE, "1")
    pipeline, random = queued(fused=True), np.random.default_rng(0)
    scene, lane = random.normal(size=(256, 300)).astype("f4"), pipeline.model.device.compute
    sides = [
        Features(random.random((250, 2), "f"), np.ones(250, "f"), scene[:, random.permutation(300)[:250]], (9, 9))
        for _ in range(9)
    ]
    pending, keys = [], []
    for first, second in pairwise(sides):
        with contextlib.closing(pipeline.lease()) as lease:
            (key, kept), (_, other) = lease.keep(first, lane), lease.keep(second, lane)
            pending.append(pipeline.match([(kept, other, FEW), (second, kept, FEW)]))
            keys.append(key)
    for one, (first, second) in zip(pending, pairwise(sides), strict=True):
        forwards, backwards = one.result()
        np.testing.assert_array_equal(forwards[0].matches, brute_force_ratio_test(first, second)["matches0"])
        np.testing.assert_array_equal(backwards[0].matches, brute_force_ratio_test(second, first)["matches0"])
    assert [bool(pipeline.lease().find(key)) for key in keys] == [False] * 6 + [True] * 2


def test_a_tensor_on_a_device_cannot_be_read_by_accident(queued):
    slot = queued().lease().take(8, 256, "float16", (9, 9))
    with pytest.raises(TypeError):
        slot.tensors["descriptors"][0]
    with pytest.raises(TypeError):
        np.asarray(slot.tensors["scores"], np.float32)


@given(st.integers(16, 30000), st.sampled_from([240, 480, 640, 960, 1200, 1600]))
def test_spans_report_each_pixel_once_and_read_enough_around_it(length, longest):
    parts = spans(length, longest)
    assert (parts[0].keep_start, parts[-1].keep_stop) == (BORDER, length // CELL * CELL - BORDER)
    assert all(left.keep_stop == right.keep_start for left, right in pairwise(parts))
    for part in parts:
        assert part.length <= longest
        assert part.start % CELL == 0
        assert part.start == 0 or part.keep_start - part.start >= MARGIN
        assert part.stop == length or part.stop - part.keep_stop >= MARGIN


SIDES = st.integers(16, 700) | st.integers(16, 5000)


@given(st.lists(st.tuples(st.tuples(SIDES, SIDES), st.integers(1, 8192)), max_size=12), st.booleans())
def test_tiles_run_at_prepared_shapes_and_each_photos_in_order(photos, fused):
    shapes = ImageShapes(
        (Canvas(640, 480, 8), *(Canvas(*canvas) for canvas in CANVASES[1:])), None, fused, tuple(BUCKETS)
    )
    ended, area = set(), Counter()
    for lengths, tiles in shapes.plan(photos):
        assert lengths in shapes.every()
        assert len({tile.photo for tile in tiles} - ended) == len(tiles) <= lengths["batch"]
        assert fused or len(tiles) == lengths["batch"]
        for index, x, y, is_last in tiles:
            assert x.length <= lengths["width"]
            assert y.length <= lengths["height"]
            assert photos[index][1] <= lengths["count"]
            area[index] += (x.keep_stop - x.keep_start) * (y.keep_stop - y.keep_start)
            ended |= {index} if is_last else set()
    assert ended == set(range(len(photos)))
    assert area == {n: math.prod(side // CELL * CELL - 2 * BORDER for side in x) for n, (x, _) in enumerate(photos)}


@given(st.lists(st.integers(0, 8192), max_size=40), st.booleans())
def test_pairs_run_once_each_at_prepared_shapes(counts, fused):
    shapes = PairShapes(tuple(BUCKETS), 8, exact=False, fused=fused)
    batches = shapes.plan(counts)
    assert sorted(index for _, pairs in batches for index in pairs) == list(range(len(counts)))
    for lengths, pairs in batches:
        assert lengths in shapes.every()
        assert lengths["batch"] // 2 < len(pairs) <= lengths["batch"]
        assert max(counts[index] for index in pairs) <= lengths["bucket"]
        assert fused or min(max(counts[index], 129) for index in pairs) > lengths["bucket"] // 2
    assert replace(shapes, exact=True, fused=False).plan([700]) == [({"batch": 1, "bucket": 700}, [0])]


def test_the_runtime_matches_under_numpy_2_and_loads_nothing_of_triton(repository, photos):
    script = """
import sys, numpy
from pathlib import Path
from matchserve_runtime.imaging.photos import open_photo
from matchserve_runtime.model import open_model
from matchserve_runtime.pipeline import Pipeline, succeeded
from matchserve_runtime.store.manifest import Manifest
folder, *files = map(Path, sys.argv[1:])
manifest = Manifest.read(folder)
photos = [open_photo(file.read_bytes(), manifest.defaults, "photo") for file in files]
first, _ = succeeded(Pipeline(open_model(manifest, folder)).match([(*photos, manifest.defaults)]).result()[0])
print(numpy.__version__, (first.matches >= 0).sum() > 300, [name for name in sys.modules if "triton" in name.lower()])
"""
    command = [sys.executable, "-c", script, version_folder(repository, "sift", Role.DIRECT), *photos]
    environment = os.environ | {"PYTHONPATH": str(installed_apart("numpy==2.2.6"))}
    assert subprocess.check_output(command, env=environment, text=True) == "2.2.6 True []\n"
