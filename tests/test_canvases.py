"""The graph and the tiling that run on a GPU, run here by ONNX Runtime in fp32, where they must be exact."""

import dataclasses
from itertools import pairwise

import cv2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from matchserve_builder import networks
from matchserve_builder.graphs.superpoint import superpoint_graph
from matchserve_builder.weights.files import read_tensors
from matchserve_runtime.engines.onnx_runtime import OnnxRunner
from matchserve_runtime.extractors.superpoint import SuperPoint
from matchserve_runtime.extractors.tiles import BORDER, CELL, MARGIN, spans
from matchserve_runtime.store.manifest import Manifest
from matchserve_runtime.store.repository import version_folder
from support import authors
from support.compare import assert_same_features


@pytest.mark.parametrize(
    "sizes",
    [[(320, 240)], [(313, 233), (97, 239), (17, 16)], [(701, 455), (319, 241)], [(2000, 40), (40, 40)]],
    ids=["full", "padded", "tiled", "many tiles"],
)
def test_padding_to_a_canvas_changes_no_feature(repository, weights, greys, sizes):
    manifest = Manifest.read(version_folder(repository, "superglue-outdoor"))
    graph = superpoint_graph(read_tensors(weights / "superpoint_v1.pth"), "float32", padded=True)
    content = graph.SerializeToString()
    runner = OnnxRunner(networks.describe("extractor", graph, content), content)
    extractor = SuperPoint(dataclasses.replace(manifest, canvases=[[320, 240, 2]]), runner)
    images = [cv2.resize(greys[0], size) for size in sizes]
    settings = dataclasses.replace(manifest.defaults, max_keypoints=4096, keypoint_threshold=0)
    for image, found in zip(images, extractor.extract([(image, settings) for image in images]), strict=True):
        assert_same_features(found, authors.superpoint(image, 4096, 0))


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
