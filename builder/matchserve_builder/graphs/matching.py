"""The tensors that every matcher graph takes and gives. Axis 1 is the side: image 0, then image 1."""

import numpy as np

from matchserve_builder.graphs.graph import Graph, Value

# Stands for minus infinity in fp32, where the real one would turn differences into NaN.
NEVER = -1e30


class PaddedPair:
    """Declares a matcher's inputs on a graph, and turns each keypoint's best partner into its outputs."""

    def __init__(self, graph: Graph, descriptor_width: int, descriptor_type: str = "float32") -> None:
        self._graph = graph
        self.keypoints = graph.input("keypoints", np.float32, ["batch", 2, "bucket", 2])
        self.scores = graph.input("scores", np.float32, ["batch", 2, "bucket"])
        self.descriptors = graph.input("descriptors", descriptor_type, ["batch", 2, descriptor_width, "bucket"])
        self.image_sizes = graph.input("image_sizes", np.float32, ["batch", 2, 2])
        true_counts = graph.input("counts", np.int32, ["batch", 2])
        self._threshold = graph.input("match_threshold", np.float32, ["batch", 1])

        # An empty side computes with one dummy, since a fully masked softmax gives NaN. Its result is dropped.
        self.counts = true_counts.op("Max", 1)
        self._neither_empty = (true_counts.slice(1, 0, 1) > 0) & (true_counts.slice(1, 1, 2) > 0)
        self._index = self.scores.positions(2)
        self.present = self._index < self.counts.unsqueeze(2)

    def attention_masks(self, precision: str) -> tuple[Value, Value]:
        """What to add to logits of shape (batch * 2, heads, bucket, bucket): within an image, and towards the other."""
        hidden = max(NEVER, float(np.finfo(precision).min) / 2)
        mask, bucket = self._graph.constant(0, precision).where(self.present, hidden), self.scores.size(2)
        return mask.reshape(-1, 1, 1, bucket), mask.take(1, [1, 0]).reshape(-1, 1, 1, bucket)

    def keep_mutual(self, best0: Value, best1: Value, confidence0: Value) -> None:
        """Output the pairs that chose each other. Those at or under the threshold keep their score, but no match."""
        mutual0 = best1.take_along(1, best0).equals(self._index) & self.present.take(1, 0) & self._neither_empty
        mutual1 = best0.take_along(1, best1).equals(self._index) & self.present.take(1, 1) & self._neither_empty
        # A product, not a choice, so that an overflow reaches the caller as NaN instead of as no matches.
        scores0 = confidence0 * mutual0.cast(np.float32)
        scores1 = scores0.take_along(1, best1).where(mutual1, 0)
        matches0 = best0.where(mutual0 & (scores0 > self._threshold), -1)
        matches1 = best1.where(mutual1 & (scores1 > self._threshold), -1)
        for name, side0, side1 in (("matches", matches0, matches1), ("matching_scores", scores0, scores1)):
            self._graph.output(name, side0.unsqueeze(1).concat(1, side1.unsqueeze(1)), ["batch", 2, "bucket"])
