"""Picks the strongest peaks of a heat map. Indices stay integers throughout."""

import numpy as np

from matchserve_builder.graphs.graph import Value
from matchserve_runtime.settings import MAX_KEYPOINTS

# TensorRT's TopK stops at 3840, and takes twice as long above this.
MOST_AT_ONCE = 2048
# It gives a row to one of the GPU's processors, so candidates compete in rounds of this many rows.
ROWS_IN_ROUNDS = 8, 1


def nearby_max(heat: Value, radius: int, cell: int) -> Value:
    """The maximum of the square around each pixel, in a heat map whose sides are multiples of `cell`.

    A GPU pools 32 channels in the time of one, so neighbouring rows, and then columns, stand in as channels.
    """
    span, height, width = 2 * radius + 1, heat.size(2), heat.size(3)
    rows = heat.reshape(0, cell, height / cell, width).op("MaxPool", kernel_shape=[1, span], pads=[0, radius] * 2)
    columns = rows.reshape(0, height, width / cell, cell).transpose(0, 3, 1, 2)
    columns = columns.op("MaxPool", kernel_shape=[span, 1], pads=[radius, 0] * 2)
    return columns.transpose(0, 2, 3, 1).reshape(0, 1, height, width)


def suppress_neighbours(heat: Value, real: Value, radius: int, recovery_rounds: int, cell: int) -> Value:
    """Keeps the `real` pixels that are local maxima, then those that are once the kept ones' surroundings are 0."""
    heat = heat.where(real, 0)
    kept = real & heat.equals(nearby_max(heat, radius, cell))
    for _ in range(recovery_rounds):
        free = real & (nearby_max(kept.cast(np.float32), radius, cell) < 0.5)
        rest = heat.where(free, 0)
        kept = kept | (free & rest.equals(nearby_max(rest, radius, cell)))
    return heat.where(kept, 0)


def best_peaks(heat: Value, nms_radius: int, count: Value) -> tuple[Value, Value]:
    """As `strongest`, for a heat map of any size that is 0 except at peaks more than `nms_radius` apart."""
    block = nms_radius + 1
    heat = heat.append([0, 0, block - 1, block - 1], 0)
    return strongest(heat, block_maxima(heat, block), block, count)


def block_maxima(heat: Value, block: int) -> Value:
    """(batch, rows, columns) from (batch, 1, height, width). Peaks `block` apart never share a block."""
    return heat.op("MaxPool", kernel_shape=[block, block], strides=[block, block]).squeeze(1)


def strongest(heat: Value, blocks: Value, block: int, count: Value) -> tuple[Value, Value]:
    """The positions (x, y) and scores of the peaks in the best `count` blocks.

    A slot for which no block scores above 0 has a score of 0 or less, and a position in the first block.
    """
    scores, chosen = _top(blocks.reshape(0, -1), count)
    chosen = chosen.where(scores > 0, 0)

    across, width = blocks.size(2).cast(np.int32), heat.size(3).cast(np.int32)
    row = chosen / across
    block_corner = (row * width + (chosen - row * across)) * block
    down, along = np.divmod(np.arange(block * block), block)
    members = block_corner.unsqueeze(2) + (width * down + along)
    member_scores = heat.reshape(0, -1).take_along(1, members.reshape(0, -1)).reshape(0, -1, block * block)
    pixel = members.take_along(2, member_scores.argmax(2).unsqueeze(2))
    y = pixel / width
    return (pixel - y * width).concat(2, y), scores


def _top(candidates: Value, count: Value) -> tuple[Value, Value]:
    """Takes the best in turns, and strikes them out. A turn that `count` does not need looks at one in each row."""
    rows, turns = ROWS_IN_ROUNDS[0], list[tuple[Value, Value]]()
    # Fillers make the rows equal, and let a small image answer for more slots than it has candidates.
    length = ((candidates.size(1) + (rows - 1)) / rows).op("Max", count.op("Min", MOST_AT_ONCE))
    candidates = candidates.append([0, rows * MOST_AT_ONCE], -1).slice(1, 0, length * rows)
    for done in range(0, MAX_KEYPOINTS, MOST_AT_ONCE):
        if turns:
            taken, taken_at = turns[-1]
            candidates = candidates.op("ScatterElements", taken_at, taken.op("Min", -2), axis=1)
            is_needed = (count - done).op("Max", 0).op("Min", 1)
            candidates = candidates.slice(1, 0, (candidates.size(1) * is_needed).op("Max", rows))
        turns.append(_winners(candidates, (count - done).op("Max", 1).op("Min", MOST_AT_ONCE)))
    scores, places = (first.concat(1, *rest).slice(1, 0, count) for first, *rest in zip(*turns, strict=True))
    return scores, places


def _winners(scores: Value, count: Value) -> tuple[Value, Value]:
    """As `top`. The best of all are among the best of their rows."""
    places = None
    for rows in ROWS_IN_ROUNDS:
        starts = (scores.size(1) / rows).cast(np.int32) * np.arange(rows)[:, None]
        scores, within = scores.reshape(0, rows, -1).top(count)
        scores, chosen = scores.reshape(0, -1), (within + starts).reshape(0, -1)
        places = chosen if places is None else places.take_along(1, chosen)
    assert places is not None
    return scores, places
