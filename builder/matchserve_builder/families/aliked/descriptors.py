"""ALIKED's descriptors. The pixels around a keypoint choose 16 places, whose features are sampled and combined."""

from dataclasses import dataclass

import numpy as np

from matchserve_builder.graphs import images
from matchserve_builder.graphs.graph import Value
from matchserve_runtime.arrays import Tensors

DESCRIPTOR_WIDTH = 128
# How many pixels of the frame a cell of each level spans.
STRIDES = (1, 2, 8, 32)
PATCH, PLACES = 3, 16
CORNERS = np.array([(0, 0), (1, 0), (0, 1), (1, 1)])


@dataclass(frozen=True)
class Pyramid:
    """The feature map, as the levels that it is made from. The sizes are float32 (batch, 1, 1, 2)."""

    # The first block's output, which has half the channels of the level that it becomes.
    finest: Value
    coarser: list[Value]
    extent: Value
    margin: Value
    frame: Value

    def features_at(self, pixels: Value, weights: Tensors) -> tuple[Value, Value]:
        """The channels at (batch, count, n, 2) whole pixels of the image, and what scales each pixel's to length 1."""
        in_frame = pixels + self.margin
        parts = [images.convolve(images.sample(self.finest, in_frame, "nearest"), weights["conv1.weight"]).op("Selu")]
        for level, stride in zip(self.coarser, STRIDES[1:], strict=True):
            parts.append(images.sample(level, in_frame * ((self.frame / stride - 1) / (self.frame - 1).op("Max", 1))))
        features = parts[0].concat(1, *parts[1:])
        return features, (features * features).sum(1, keep=True).op("Sqrt").op("Max", 1e-12).op("Reciprocal")


def describe(keypoints: Value, pyramid: Pyramid, weights: Tensors) -> Value:
    """(batch, 128, count) descriptors, from (batch, count, 1, 2) keypoints in the pixels of the image."""
    places = keypoints + _offsets(keypoints, pyramid, weights)
    # The published model interpolates features that it has already scaled to length 1, and sees zeros outside.
    pixels = places.op("Floor").unsqueeze(2) + CORNERS[:, None]
    extent = pyramid.extent.unsqueeze(1)
    nearness = ((places.unsqueeze(2) - pixels).op("Abs") * -1 + 1).where((pixels > -1) & (pixels < extent), 0)
    shares = (nearness.take(4, 0) * nearness.take(4, 1)).reshape(0, 0, -1).unsqueeze(1)
    features, scales = pyramid.features_at(pixels.reshape(0, 0, -1, 2), weights)
    sampled = (features * (scales * shares)).reshape(0, 0, 0, len(CORNERS), PLACES).sum(3)

    hidden = images.convolve(sampled, weights["desc_head.sf_conv.weight"]).op("Selu")
    return hidden.op("Conv", weights["desc_head.agg_weights"].transpose(2, 1, 0)[:, :, None]).squeeze(3).unit(1)


def _offsets(keypoints: Value, pyramid: Pyramid, weights: Tensors) -> Value:
    """From each keypoint to its places, as (batch, count, 16, 2)."""
    corner = (keypoints.op("Floor") - 1).op("Min", pyramid.extent - (PATCH + 1)).op("Max", 0)
    patch = corner + np.stack(np.divmod(np.arange(PATCH * PATCH), PATCH)[::-1], axis=1)
    features, scales = pyramid.features_at(patch, weights)
    first, last = ([weights[f"desc_head.offset_conv.{n}.{part}"] for part in ("weight", "bias")] for n in (0, 2))
    hidden = (features * scales).op("Conv", first[0].reshape(*first[0].shape[:2], 1, -1), first[1]).op("Selu")
    reach = pyramid.extent.max(3, keep=True) / 4
    offsets = images.convolve(hidden, last[0], last[1]).op("Min", reach).op("Max", reach * -1)
    return offsets.reshape(0, 2, PLACES, -1).transpose(0, 3, 2, 1)
