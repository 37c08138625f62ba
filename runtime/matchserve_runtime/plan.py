"""Which tiles and pairs run together, and at which shapes. Nothing here touches a device."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product, zip_longest
from typing import NamedTuple, TypeVar

from matchserve_runtime.devices import Lengths
from matchserve_runtime.imaging.views import Size
from matchserve_runtime.padding import bucket_for
from matchserve_runtime.tiles import SMALLEST_SIDE, Span, spans

Item = TypeVar("Item")

# A tile this size takes about 500 MB while it runs on the CPU.
LONGEST_UNPADDED_SIDE = 960
# A detector that sees images whole gets whole cells, so that it can halve them four times.
WHOLE_IMAGE_CELL = 16
# An extractor returns at least this many places, since fewer save no time and each count is a shape to prepare.
FEWEST_PLACES = 1024
# A GPU is busy by this many keypoints a side in one batch. On a CPU, batching pays only while a pair is small.
GPU_BATCH_KEYPOINTS, CPU_BATCH_KEYPOINTS = 8192, 1024
# The entries of a fused batch's similarity matrices, which bound its memory.
LARGEST_SIMILARITIES = 4096**2


class Canvas(NamedTuple):
    width: int
    height: int
    largest_batch: int


class Tile(NamedTuple):
    # Its photo's place in the list that was planned.
    photo: int
    x: Span
    y: Span
    is_last: bool


class Batch(NamedTuple):
    lengths: Lengths
    tiles: list[Tile]


@dataclass(frozen=True)
class ImageShapes:
    """TensorRT for RTX compiles for every new size, so on a GPU an image is padded to one of a few canvases."""

    # Empty where any size runs.
    canvases: tuple[Canvas, ...]
    # The longest side, for a detector whose results depend on the whole image. Others get large images in tiles.
    whole_up_to: int | None
    # Kernels skip a batch's empty places, and give each image its own number of keypoints.
    fused: bool
    # The matcher's. They are also the numbers of keypoints that the extractor can be asked for.
    buckets: tuple[int, ...]

    @property
    def _counts(self) -> Sequence[int]:
        return self.buckets[-1:] if self.fused else [bucket for bucket in self.buckets if bucket >= FEWEST_PLACES]

    def every(self) -> list[Lengths]:
        return [
            _image_lengths(canvas, batch, count)
            for canvas, count in product(self.canvases or [Canvas(64, 64, 1)], self._counts)
            for batch in batch_sizes(canvas.largest_batch)
        ]

    def plan(self, photos: Sequence[tuple[Size, int]]) -> list[Batch]:
        """From each view's size and keypoint limit. A photo's tiles run in order, and never two in one batch."""
        parts = [_cut(self, size) for size, _ in photos]
        batches = []
        for turn, layer in enumerate(zip_longest(*parts)):
            by_shape: dict[tuple[Canvas, int], list[Tile]] = defaultdict(list)
            for index, part in enumerate(layer):
                if part:
                    count = bucket_for(photos[index][1], self._counts)
                    by_shape[part[2], count].append(Tile(index, part[0], part[1], turn + 1 == len(parts[index])))
            for (canvas, count), tiles in by_shape.items():
                for size, own in _batched(tiles, canvas.largest_batch, fills=self.fused):
                    batches.append(Batch(_image_lengths(canvas, size, count), own))
        return batches


def _image_lengths(canvas: Canvas, batch: int, count: int) -> Lengths:
    return {"batch": batch, "height": canvas.height, "width": canvas.width, "count": count}


@functools.lru_cache(256)
def _cut(shapes: ImageShapes, size: Size) -> list[tuple[Span, Span, Canvas]]:
    (width, height), canvases = size, shapes.canvases
    if shapes.whole_up_to:
        exact = Canvas(width + -width % WHOLE_IMAGE_CELL, height + -height % WHOLE_IMAGE_CELL, 1)
        fitting = [canvas for canvas in canvases if canvas.width >= width and canvas.height >= height] or [exact]
        canvas = min(fitting, key=lambda canvas: canvas.width * canvas.height)
        return [(Span(0, width, 0, width), Span(0, height, 0, height), canvas)]
    if min(size) < SMALLEST_SIDE:
        return []
    if not canvases:
        grid = product(spans(width, LONGEST_UNPADDED_SIDE), spans(height, LONGEST_UNPADDED_SIDE))
        return [(x, y, Canvas(x.length, y.length, 1)) for x, y in grid]

    def cost(canvas: Canvas) -> int:
        return len(spans(width, canvas.width)) * canvas.width * len(spans(height, canvas.height)) * canvas.height

    canvas = min(canvases, key=cost)
    return [(x, y, canvas) for x, y in product(spans(width, canvas.width), spans(height, canvas.height))]


@dataclass(frozen=True)
class PairShapes:
    buckets: tuple[int, ...]
    batch_limit: int
    # A CPU runs any count as well as any other, so there a pair is padded only to its longer side.
    exact: bool
    # Kernels skip padding, so pairs of any counts share a batch, and its empty places cost next to nothing.
    fused: bool

    def every(self) -> list[Lengths]:
        return [{"batch": n, "bucket": bucket} for bucket in self.buckets for n in batch_sizes(self._largest(bucket))]

    def plan(self, longest: Sequence[int]) -> list[tuple[Lengths, list[int]]]:
        """From the most keypoints that each pair can have on a side, to the pairs of each batch."""
        # The ratio test needs room for a second-best partner.
        sizes = [max(count, 2) if self.exact else bucket_for(count, self.buckets) for count in longest]
        waiting = sorted(range(len(sizes)), key=lambda index: -sizes[index])
        batches: list[tuple[Lengths, list[int]]] = []
        while waiting:
            bucket = sizes[waiting[0]]
            alike = [index for index in waiting if self.fused or sizes[index] == bucket]
            size, pairs = next(_batched(alike, self._largest(bucket), fills=self.fused))
            batches.append(({"batch": size, "bucket": bucket}, pairs))
            waiting = waiting[len(pairs) :]
        return batches

    def _largest(self, bucket: int) -> int:
        if self.fused:
            return max(1, min(self.batch_limit, LARGEST_SIMILARITIES // bucket**2))
        return max(1, min(self.batch_limit, (CPU_BATCH_KEYPOINTS if self.exact else GPU_BATCH_KEYPOINTS) // bucket))


def batch_sizes(largest: int) -> list[int]:
    """Powers of two, falling. Any number of jobs is a sum of these, so no batch needs filling."""
    return [2**power for power in reversed(range(largest.bit_length()))]


def _batched(items: list[Item], largest: int, *, fills: bool) -> Iterator[tuple[int, list[Item]]]:
    """Each batch's size and items. With `fills`, the last may have empty places."""
    while items:
        size = next(size for size in batch_sizes(largest) if size <= (2 * len(items) - 1 if fills else len(items)))
        yield size, items[:size]
        items = items[size:]


def runs_within(items: Iterable[Item], most: int, budget: int, cost: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Neighbouring items, at most so many and within the budget together. One that exceeds it goes alone."""
    run: list[Item] = []
    spent = 0
    for item in items:
        needed = cost(item)
        if run and (len(run) == most or spent + needed > budget):
            yield run
            run, spent = [], 0
        run.append(item)
        spent += needed
    if run:
        yield run
