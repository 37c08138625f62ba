"""Runs a detector that sees each image whole, because its results depend on all of it. DISK is one.

Any network with these inputs will do:

    canvas  uint8 (batch, height, width, channels)   the image at the top left, in RGB or grey, and zeros beyond
    extent  int32 (batch, 2)                         width and height of the image
    slots   int32 (count,)                           only its length matters: how many keypoints to return

It gives `keypoints` (batch, count, 2), `scores` (batch, count) and `descriptors` (batch, width, count), in float32 and
by falling score. A slot with no keypoint has a score of 0 or less. On a GPU the canvas is one of the manifest's; on a
CPU it is the image, with its sides rounded up to whole cells.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np

from matchserve_runtime.arrays import Array
from matchserve_runtime.batching import batch_sizes, run_by_shape
from matchserve_runtime.engines import Runner
from matchserve_runtime.errors import BadInput
from matchserve_runtime.extractors.superpoint import SLOT_COUNTS, Canvas, is_blank
from matchserve_runtime.features import Features
from matchserve_runtime.padding import bucket_for
from matchserve_runtime.settings import Settings
from matchserve_runtime.store.manifest import Manifest

NAME = "whole-image"
# Every canvas is whole cells, so a network can halve it four times.
CELL = 16

_Job = tuple[Array, Settings]


def channels_of(manifest: Manifest) -> int:
    return next(int(spec.shape[-1]) for spec in manifest.networks["extractor"].inputs if spec.name == "canvas")


class WholeImage:
    def __init__(self, manifest: Manifest, runner: Runner) -> None:
        self._manifest, self._runner = manifest, runner
        self._canvases = [Canvas(*canvas) for canvas in manifest.canvases]
        self._channels = channels_of(manifest)
        ranges = manifest.networks["extractor"].ranges
        self._longest_side = min(ranges["width"][-1], ranges["height"][-1])

    def warm_up(self) -> None:
        self._runner.prepare(
            [
                {"batch": batch, "width": canvas.width, "height": canvas.height, "count": slots}
                for canvas, slots in product(self._canvases or [Canvas(CELL, CELL, 1)], SLOT_COUNTS)
                for batch in batch_sizes(canvas.largest_batch)
            ]
        )

    def extract(self, images: Sequence[_Job]) -> list[Features]:
        # An extractor that decodes files finds the blank ones then.
        blank = [isinstance(image, np.ndarray) and is_blank(image) for image, _ in images]
        found = iter(
            run_by_shape(
                [job for job, skipped in zip(images, blank, strict=True) if not skipped],
                shape_of=lambda job: (self._canvas_for(job[0]), bucket_for(job[1].max_keypoints, SLOT_COUNTS)),
                largest_batch=lambda shape: shape[0].largest_batch,
                run=lambda shape, batch: self._run(*shape, batch),
            )
        )
        return [
            Features.none(self._manifest.descriptor_width, size_of(image)) if skipped else next(found)
            for (image, _), skipped in zip(images, blank, strict=True)
        ]

    def _canvas_for(self, image: Array) -> Canvas:
        (width, height), longest = size_of(image), self._longest_side
        if max(width, height) > longest:
            raise BadInput(
                f"{self._manifest.name} sees an image whole, up to {longest} pixels a side, and this one would be "
                f"{width}x{height}; ask for a resize of {longest} or less"
            )
        if not self._canvases:
            return Canvas(width + -width % CELL, height + -height % CELL, 1)
        fitting = (canvas for canvas in self._canvases if canvas.width >= width and canvas.height >= height)
        return min(fitting, key=lambda canvas: canvas.width * canvas.height)

    def _run(self, canvas: Canvas, slots: int, jobs: list[_Job]) -> list[Features]:
        pixels = np.zeros((len(jobs), canvas.height, canvas.width, self._channels), np.uint8)
        sizes = [size_of(image) for image, _ in jobs]
        for target, (image, _), (width, height) in zip(pixels, jobs, sizes, strict=True):
            target[:height, :width] = np.atleast_3d(image)
        found = self._runner.run(
            {"canvas": pixels, "extent": np.array(sizes, np.int32), "slots": np.zeros(slots, np.int32)}
        )
        every_slot = map(Features, found["keypoints"], found["scores"], found["descriptors"], sizes)
        return [best_slots(features, settings) for features, (_, settings) in zip(every_slot, jobs, strict=True)]


def best_slots(features: Features, settings: Settings) -> Features:
    return features[: min(settings.max_keypoints, np.count_nonzero(features.scores > settings.keypoint_threshold))]


def size_of(image: Array) -> tuple[int, int]:
    return image.shape[1], image.shape[0]
