"""Mutual nearest neighbours among descriptors of length 1."""

import numpy as np
import onnx

from matchserve_builder.graphs.graph import Graph
from matchserve_builder.graphs.matching import NEVER, PaddedPair


def nearest_graph(descriptor_width: int) -> onnx.ModelProto:
    """A match scores the cosine of its two descriptors. It is fp32 at any precision, since many are nearly equal."""
    graph = Graph("nearest_neighbours")
    pair = PaddedPair(graph, descriptor_width)
    # One more channel on each side hides the padding within the product, which saves a pass over the matrix.
    penalties = graph.constant(0, np.float32).where(pair.present, NEVER).unsqueeze(2)
    queries = pair.descriptors.append([0, 0, 1, 0], 1).transpose(0, 1, 3, 2)
    keys = pair.descriptors.concat(2, penalties)
    # A product for each direction is quicker than a search down the columns of one.
    cosines, partners = (queries @ keys.take(1, [1, 0])).top(1)
    best = partners.squeeze(3)
    pair.keep_mutual(best.take(1, 0), best.take(1, 1), cosines.squeeze(3).take(1, 0).op("Clip", 0, 1))
    return graph.model()
