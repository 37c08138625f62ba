"""Our own networks take tiny numbers as zero. Users' converted models and the calling thread do not."""

import numpy as np

from matchserve_runtime.engines.onnx_runtime import Session
from support import graphs

TINY = np.float32([1e-40])


def test_they_are_flushed_only_where_asked_for():
    graph = graphs.model_of("twice (float[1] x) => (float[1] y) { y = Add(x, x) }").SerializeToString()
    flushed, kept = (Session(graph, flush_denormals=flush).run({"x": TINY})["y"] for flush in (True, False))
    assert flushed.view(np.int32) == 0
    assert kept.view(np.int32) == (TINY + TINY).view(np.int32) == 2 * TINY.view(np.int32) > 0
