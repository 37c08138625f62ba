"""Runs the SuperPoint network on images of any size.

An image too large for one pass is cut into tiles. On a GPU each tile is padded to one of a few canvases, because
TensorRT for RTX spends two seconds compiling for every shape that it has not seen. Neither changes the keypoints.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.batching import batch_sizes, run_by_shape
from matchserve_runtime.engines import Runner
from matchserve_runtime.extractors.tiles import SMALLEST_SIDE, Span, spans
from matchserve_runtime.features import Features
from matchserve_runtime.padding import bucket_for
from matchserve_runtime.settings import MAX_KEYPOINTS, Settings
from matchserve_runtime.store.manifest import Manifest

# A tile this size takes about 500 MB while it runs on the CPU.
LONGEST_UNPADDED_SIDE = 960
# Of one image. A thin strip can have thousands, whose features together would take gigabytes.
TILES_AT_ONCE = 8
SLOT_COUNTS = (1024, 2048, MAX_KEYPOINTS)


class Canvas(NamedTuple):
    width: int
    height: int
    largest_batch: int


@dataclass(frozen=True)
class Tile:
    image: Array
    settings: Settings
    x: Span
    y: Span
    canvas: Canvas

    @property
    def image_size(self) -> tuple[int, int]:
        return self.image.shape[1], self.image.shape[0]

    @property
    def pixels(self) -> Array:
        return self.image[self.y.start : self.y.stop, self.x.start : self.x.stop]


def place(tile: Tile, inputs: Tensors, row: int) -> None:
    """Fill in the inputs that tell the network where a tile lies."""
    x, y = tile.x, tile.y
    inputs["window"][row] = x.keep_start - x.start, y.keep_start - y.start, x.keep_stop - x.start, y.keep_stop - y.start
    inputs["placement"][row] = x.start, y.start, *tile.image_size
    inputs["extent"][row] = x.length, y.length


@functools.lru_cache(256)
def cut(width: int, height: int, canvases: tuple[Canvas, ...]) -> list[tuple[Span, Span, Canvas]]:
    if not canvases:
        grid = product(spans(width, LONGEST_UNPADDED_SIDE), spans(height, LONGEST_UNPADDED_SIDE))
        return [(x, y, Canvas(x.length, y.length, 1)) for x, y in grid]

    def cost(canvas: Canvas) -> int:
        return len(spans(width, canvas.width)) * canvas.width * len(spans(height, canvas.height)) * canvas.height

    canvas = min(canvases, key=cost)
    return [(x, y, canvas) for x, y in product(spans(width, canvas.width), spans(height, canvas.height))]


def is_blank(image: Array) -> bool:
    """A network answers a blank image with points near its edges, which would match any other blank image's."""
    # The first row settles it for nearly every photo.
    return bool((image[0] == image[0, 0]).all() and (image == image[0]).all())


class SuperPoint:
    # Whether `_run` takes any number of tiles up to the largest batch.
    fills_batches = False

    def __init__(self, manifest: Manifest, runner: Runner) -> None:
        self._runner = runner
        self._canvases = tuple(Canvas(*canvas) for canvas in manifest.canvases)
        self._descriptor_width = manifest.descriptor_width

    def warm_up(self) -> None:
        self._runner.prepare(
            [
                {"batch": batch, "width": canvas.width, "height": canvas.height, "count": slots}
                for canvas, slots in product(self._canvases or [Canvas(64, 64, 1)], SLOT_COUNTS)
                for batch in batch_sizes(canvas.largest_batch)
            ]
        )

    def extract(self, images: Sequence[tuple[Array, Settings]]) -> list[Features]:
        tiles = [self._tiles(image, settings) for image, settings in images]
        found = iter(self._run_tiles([tile for own in tiles for tile in own[:TILES_AT_ONCE]]))
        results = []
        for own, (image, settings) in zip(tiles, images, strict=True):
            best = self._best(list(islice(found, min(len(own), TILES_AT_ONCE))), image, settings)
            for done in range(TILES_AT_ONCE, len(own), TILES_AT_ONCE):
                best = self._best([best, *self._run_tiles(own[done : done + TILES_AT_ONCE])], image, settings)
            results.append(best)
        return results

    def _run_tiles(self, tiles: Sequence[Tile]) -> list[Features]:
        return run_by_shape(
            tiles,
            shape_of=lambda tile: (tile.canvas, self._slots_for(tile.settings)),
            largest_batch=lambda shape: shape[0].largest_batch,
            run=lambda shape, batch: self._run(*shape, batch),
            fills=self.fills_batches,
        )

    def _slots_for(self, settings: Settings) -> int:
        return bucket_for(settings.max_keypoints, SLOT_COUNTS)

    def _tiles(self, image: Array, settings: Settings) -> list[Tile]:
        height, width = image.shape
        if min(width, height) < SMALLEST_SIDE or is_blank(image):
            return []
        return [Tile(image, settings, *part) for part in cut(width, height, self._canvases)]

    def _run(self, canvas: Canvas, slots: int, tiles: list[Tile]) -> list[Features]:
        inputs: Tensors = {
            "tile": np.zeros((len(tiles), canvas.height, canvas.width), np.uint8),
            "window": np.zeros((len(tiles), 4), np.int32),
            "placement": np.zeros((len(tiles), 4), np.int32),
            "extent": np.zeros((len(tiles), 2), np.int32),
            "slots": np.zeros(slots, np.int32),
        }
        for row, tile in enumerate(tiles):
            place(tile, inputs, row)
            inputs["tile"][row, : tile.y.length, : tile.x.length] = tile.pixels
        found, sizes = self._runner.run(inputs), [tile.image_size for tile in tiles]
        return list(map(Features, found["keypoints"], found["scores"], found["descriptors"], sizes))

    def _best(self, parts: list[Features], image: Array, settings: Settings) -> Features:
        size = image.shape[1], image.shape[0]
        if not parts:
            return Features.none(self._descriptor_width, size)
        features = parts[0]
        if len(parts) > 1:
            scores = np.concatenate([part.scores for part in parts])
            keypoints = np.concatenate([part.keypoints for part in parts])
            descriptors = np.concatenate([part.descriptors for part in parts], axis=1)
            best = np.argsort(-scores, kind="stable")[: settings.max_keypoints]
            features = Features(keypoints, scores, descriptors, size)[best]
        return features[: min(settings.max_keypoints, np.count_nonzero(features.scores > settings.keypoint_threshold))]
