"""`GpuDevice` on the simulated streams of support/streams.py, preparing each shape at its first use as `load` does."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest

from matchserve_builder.families.superpoint.graph import superpoint_graph
from matchserve_builder.graphs.ratio_test import ratio_test_graph
from matchserve_builder.plans import networks
from matchserve_builder.reference import InFp32
from matchserve_builder.weights.files import read_tensors
from matchserve_runtime.devices import Network, gpu
from matchserve_runtime.engines.onnx_runtime import Session
from matchserve_runtime.imaging.photos import Photo
from matchserve_runtime.model import GIVEN
from matchserve_runtime.ops.functions import Function
from matchserve_runtime.ops.kernel_staging import KernelStaging
from matchserve_runtime.pipeline import BATCH_JOBS, Pipeline, succeeded
from matchserve_runtime.settings import Settings
from matchserve_runtime.store.manifest import Manifest
from matchserve_runtime.store.repository import version_folder
from support.lanes import FusedModel
from support.streams import simulate_cuda

SIDE, SETTINGS = 64, Settings(60, 0, 0.2)


class Watched:
    """An op that notes how much work was still queued when it met each shape, which is when a plan sets one up."""

    def __init__(self, op):
        self._op, self.enqueue, self.queued_at_first = op, op.enqueue, {}

    def tensors(self, lengths):
        self.queued_at_first.setdefault(frozenset(lengths.items()), len(self._op.lane.waiting))
        return self._op.tensors(lengths)


@pytest.fixture(scope="module")
def parts(repository, weights):
    tensors = read_tensors(weights / "superpoint_v1.pth")
    graphs = {"extractor": superpoint_graph(tensors, "float32", padded=True), "matcher": ratio_test_graph(256)}
    described = {role: networks.describe(role, graph, b"") for role, graph in graphs.items()}
    manifest = Manifest.read(version_folder(repository, "superglue-outdoor"))
    return replace(manifest, networks=described, canvases=[(SIDE, SIDE, 2)]), graphs


@pytest.fixture(scope="module")
def cases(parts, weights, greys):
    """Pairs that all differ, each with its matches on the CPU."""
    manifest, graphs = parts
    unpadded = superpoint_graph(read_tensors(weights / "superpoint_v1.pth"), "float32", padded=False)
    on_cpu = InFp32(manifest.detector, manifest.descriptor_width, graphs | {"extractor": unpadded}).pipeline
    crops = [Photo.of_pixels(greys[0][180 : 180 + SIDE, x : x + SIDE].copy()) for x in range(200, 272, 8)]
    jobs = [(*crops[n : n + 2], SETTINGS) for n in range(BATCH_JOBS)]
    return list(zip(jobs, on_cpu.match(jobs).result(), strict=True))


def lazy_pipeline(manifest, graphs):
    device, opened = gpu.GpuDevice(0), {}
    for role, graph in graphs.items():
        stored, session = manifest.networks[role], Session(graph.SerializeToString(), flush_denormals=True)
        op = Function(device.compute.stream, session.run, stored.inputs, stored.outputs)
        opened[role] = Network([Watched(op)], GIVEN[role])
    staging = KernelStaging(device.compute, device.feeders, device.allocate)
    return Pipeline(FusedModel(manifest, device, staging, opened))


@pytest.mark.parametrize("pace", [0, 0.2, 0.9])
def test_overlapping_batches_are_exact_and_a_new_shape_finds_the_networks_idle(parts, cases, monkeypatch, pace):
    random = Random(pace)
    simulate_cuda(monkeypatch, random, pace)
    # A lane then changes its pinned buffer at every third photo.
    monkeypatch.setattr(gpu, "STAGING_BYTES", 3 * SIDE * SIDE)
    pipeline = lazy_pipeline(*parts)
    batches = [random.sample(cases, size) for size in (1, 2, 7, 3, 1)]
    pending = [pipeline.match([job for job, _ in batch]) for batch in batches]

    for batch, results in zip(batches, pending, strict=True):
        for (_, expected), found in zip(batch, results.result(), strict=True):
            for ours, theirs in zip(succeeded(found), expected, strict=True):
                np.testing.assert_array_equal(ours.keypoints, theirs.keypoints)
                np.testing.assert_array_equal(ours.matches, theirs.matches)
                assert (ours.matches >= 0).sum() > 5
    queued = {role: list(own.ops[0].queued_at_first.values()) for role, own in pipeline.model.networks.items()}
    assert queued == {"extractor": [0], "matcher": [0, 0, 0, 0]}
