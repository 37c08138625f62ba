"""Each descriptor's nearest neighbour in the other image, without ever holding all the distances."""

from typing import NamedTuple

import numpy as np

from matchserve_builder.graphs.graph import Value
from matchserve_builder.graphs.matching import NEVER, PaddedPair

# The matrix of distances is computed in this many strips of rows. At 8192 keypoints a strip takes 34 MB.
STRIPS = 8
# ONNX Runtime's ArgMax and TopK are eight times slower down columns than its ReduceMax over blocks of rows.
BLOCK_ROWS = 32


class Neighbours(NamedTuple):
    """Each is (batch, bucket). Of equally near neighbours, the first is taken."""

    best0: Value
    best1: Value
    # The squared distances from each keypoint of image 0 to its two nearest neighbours.
    nearest0: Value
    second0: Value


def nearest_neighbours(pair: PaddedPair) -> Neighbours:
    """By Euclidean distance. Padding is further from everything than any keypoint is."""
    rows, columns = _factors(pair)
    strips = rows.transpose(0, 2, 1).reshape(0, STRIPS, -1, rows.size(1))
    first, *rest = (_summary(strips.take(1, index) @ columns).unsqueeze(1) for index in range(STRIPS))
    summaries, bucket = first.concat(1, *rest), pair.scores.size(2)

    nearest0, second0, best0 = (summaries.take(2, part).reshape(0, -1).slice(1, 0, bucket) for part in range(3))
    closest, best_rows = (summaries.slice(2, start, start + STRIPS).reshape(0, 0, -1) for start in (3, 3 + STRIPS))
    strip = closest.argmax(1)
    row = best_rows.take_along(1, strip.unsqueeze(1)).squeeze(1).cast(np.int32)
    best1 = (strip * strips.size(2).cast(np.int32) + row).slice(1, 0, bucket)
    # Only an overflow could choose one of the entries that _factors added.
    last = bucket.cast(np.int32) - 1
    return Neighbours(
        best0.cast(np.int32).op("Min", last), best1.op("Min", last), nearest0.op("Neg"), second0.op("Neg")
    )


def _factors(pair: PaddedPair) -> tuple[Value, Value]:
    """[2a, -|a|², 1] and [b, 1, -|b|²], whose product is -|a - b|², so that no pass over it adds lengths or masks.

    Both are lengthened to whole blocks in every strip.
    """
    present, bucket, step = pair.present.unsqueeze(2), pair.scores.size(2), STRIPS * BLOCK_ROWS
    pads = bucket.graph.integers([*[0] * 7, (bucket + (step - 1)) / step * step - bucket])
    descriptors = pair.descriptors.cast(np.float32).where(present, 0)
    lengths = (descriptors * descriptors).sum(2, keep=True).op("Neg").where(present, NEVER).op("Pad", pads, NEVER)
    descriptors = descriptors.op("Pad", pads)
    rows = (descriptors.take(1, 0) * 2).concat(1, lengths.take(1, 0)).append([0, 1, 0], 1)
    return rows, descriptors.take(1, 1).append([0, 1, 0], 1).concat(1, lengths.take(1, 1))


def _summary(closeness: Value) -> Value:
    """Of a strip: each row's two largest values and best column, then each column's largest value and best row.

    They are packed in one tensor of (batch, 3 + 2 * STRIPS, rows), which makes ONNX Runtime finish with a strip before
    it computes the next. Floats hold such indices exactly.
    """
    two_closest, partners = closeness.top(2)
    of_rows = two_closest.concat(2, partners.slice(2, 0, 1).cast(np.float32)).transpose(0, 2, 1)

    starts = closeness.reshape(0, -1, BLOCK_ROWS, closeness.size(2)).max(2).argmax(1) * BLOCK_ROWS
    block = closeness.take_along(1, starts.unsqueeze(1) + np.arange(BLOCK_ROWS)[:, None]).transpose(0, 2, 1)
    of_columns = block.max(2), (starts + block.argmax(2)).cast(np.float32)
    return of_rows.concat(1, *(part.reshape(0, STRIPS, -1) for part in of_columns))
