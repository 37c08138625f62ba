"""Picks the strongest peaks of a heat map. Indices stay integers throughout."""

import numpy as np

from matchserve_builder.graphs.graph import Value
from matchserve_runtime.settings import MAX_KEYPOINTS


def block_maxima(heat: Value, block: int) -> Value:
    """(batch, rows, columns) from (batch, 1, height, width). Peaks `block` apart never share a block."""
    return heat.op("MaxPool", kernel_shape=[block, block], strides=[block, block]).squeeze(1)


def strongest(heat: Value, blocks: Value, block: int, count: Value) -> tuple[Value, Value]:
    """The positions (x, y) and scores of the peaks in the best `count` blocks. `count` is even.

    A slot for which no block scores above 0 has a score of 0 or less, and a position in the first block.
    """
    # Fillers let a small image answer for more slots than it has blocks.
    candidates = blocks.reshape(0, -1).append([0, MAX_KEYPOINTS], -1)

    # TensorRT's TopK stops at 3840, so take one half, strike it out, and take the other.
    better, better_at = candidates.top(count / 2)
    worse, worse_at = candidates.op("ScatterElements", better_at, better.op("Min", -2), axis=1).top(count / 2)
    scores = better.concat(1, worse)
    chosen = better_at.concat(1, worse_at).where(scores > 0, 0)

    across, width = blocks.size(2).cast(np.int32), heat.size(3).cast(np.int32)
    row = chosen / across
    block_corner = (row * width + (chosen - row * across)) * block
    down, along = np.divmod(np.arange(block * block), block)
    members = block_corner.unsqueeze(2) + (width * down + along)
    member_scores = heat.reshape(0, -1).take_along(1, members.reshape(0, -1)).reshape(0, -1, block * block)
    pixel = members.take_along(2, member_scores.argmax(2).unsqueeze(2))
    y = pixel / width
    return (pixel - y * width).concat(2, y), scores
