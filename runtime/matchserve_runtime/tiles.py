"""Cuts an image into overlapping tiles whose SuperPoint keypoints are together those of the whole image."""

from dataclasses import dataclass
from itertools import pairwise

CELL = 8
# No keypoint lies this near the edge of the image.
BORDER = 4
# A score depends on pixels up to 38 beyond its cell, and NMS on scores up to 20 away: eight cells in all.
MARGIN = 8 * CELL
# With fewer than two cells a side, everything is border.
SMALLEST_SIDE = 2 * CELL


@dataclass(frozen=True)
class Span:
    """One axis of a tile: the pixels that it reads, and the part of them whose keypoints it reports."""

    start: int
    stop: int
    keep_start: int
    keep_stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


def spans(length: int, longest: int) -> list[Span]:
    """Spans of about equal length, none over `longest` pixels."""
    cells = length // CELL
    count = 1 if length <= longest else -(-cells // ((longest - 2 * MARGIN) // CELL - 1))
    cuts = [cells * index // count * CELL for index in range(count + 1)]
    return [
        Span(
            start=max(low - MARGIN, 0),
            stop=min(high + MARGIN, length),
            keep_start=max(low, BORDER),
            keep_stop=min(high, cells * CELL - BORDER),
        )
        for low, high in pairwise(cuts)
    ]
