"""Mutual nearest neighbours that pass Lowe's ratio test from image 0 to image 1."""

import numpy as np
import onnx

from matchserve_builder.graphs.graph import Graph
from matchserve_builder.graphs.matching import PaddedPair
from matchserve_builder.graphs.neighbours import nearest_neighbours


def ratio_test_graph(descriptor_width: int) -> onnx.ModelProto:
    """A match scores 1 - nearest / second nearest distance, so a threshold of 0.2 is the usual ratio of 0.8."""
    graph = Graph("ratio_test")
    pair = PaddedPair(graph, descriptor_width)
    found = nearest_neighbours(pair)
    nearest, second = (squared.op("Max", np.finfo(np.float32).tiny) for squared in (found.nearest0, found.second0))
    confidence = (nearest / second).op("Sqrt").op("Neg") + 1
    # With one candidate there is no ratio, and so no evidence for the match.
    confidence = confidence.where(pair.counts.slice(1, 1, 2) > 1, 0)
    pair.keep_mutual(found.best0, found.best1, confidence)
    return graph.model()
