"""Mutual nearest neighbours among descriptors of length 1."""

import onnx

from matchserve_builder.graphs.graph import Graph
from matchserve_builder.graphs.matching import PaddedPair
from matchserve_builder.graphs.neighbours import nearest_neighbours


def nearest_graph(descriptor_width: int) -> onnx.ModelProto:
    """A match scores the cosine of its two descriptors. It is fp32 at any precision, since many are nearly equal."""
    graph = Graph("nearest_neighbours")
    pair = PaddedPair(graph, descriptor_width)
    found = nearest_neighbours(pair)
    pair.keep_mutual(found.best0, found.best1, (found.nearest0 * -0.5 + 1).op("Clip", 0, 1))
    return graph.model()
