"""The choice of the best keypoints, which runs in rounds and turns for TensorRT's sake, beside NumPy's sort."""

from functools import cache

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from matchserve_builder.graphs import peaks
from matchserve_builder.graphs.graph import Graph
from matchserve_runtime.engines.onnx_runtime import Session
from matchserve_runtime.settings import MAX_KEYPOINTS


@cache
def session():
    graph = Graph("peaks")
    heat, slots = graph.input("heat", np.float32, ["n", 1, "h", "w"]), graph.input("slots", np.int32, ["count"])
    points, scores = peaks.best_peaks(heat, 0, slots.size(0))
    graph.output("points", points, ["n", "count", 2])
    graph.output("scores", scores, ["n", "count"])
    return Session(graph.model().SerializeToString())


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, MAX_KEYPOINTS), st.sampled_from([2, 50, 2**20]))
@example(300, 299, MAX_KEYPOINTS, 2**20)
@example(300, 299, peaks.MOST_AT_ONCE + 1, 50)
@example(1, 1, MAX_KEYPOINTS, 2)
@settings(derandomize=True, deadline=None, max_examples=40)
def test_the_best_come_once_each_in_order_wherever_they_lie(height, width, count, levels):
    heat = np.random.default_rng(count).integers(0, levels, (2, height * width)).astype(np.float32)
    # The second image has all of its best in one corner, and so in one row of the first round.
    heat[1].sort()
    found = session().run({"heat": heat.reshape(2, 1, height, width), "slots": np.zeros(count, np.int32)})
    for own, points, scores in zip(heat, found["points"], found["scores"], strict=True):
        expected = np.argsort(-own, kind="stable")[: min(count, np.count_nonzero(own))]
        assert np.array_equal(points[: len(expected)] @ (1, width), expected)
        assert np.array_equal(scores[: len(expected)], own[expected])
        assert (scores[len(expected) :] <= 0).all()
