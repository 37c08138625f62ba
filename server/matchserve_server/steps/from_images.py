"""The steps that take encoded images: NAME and NAME_extract. Each is one process, so features are never serialised."""

import os
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from matchserve_runtime.arrays import Tensors
from matchserve_runtime.errors import BadInput
from matchserve_runtime.extractors import DecodingExtractor
from matchserve_runtime.extractors.table import takes_colour
from matchserve_runtime.features import Features
from matchserve_runtime.imaging.images import View, load_view, view_bytes
from matchserve_runtime.padding import Pair
from matchserve_runtime.settings import EXTRACTION, MATCHING, Settings
from matchserve_server.steps.base import Request, Step

DECODING_THREADS = 8


@dataclass(frozen=True)
class _Job:
    # Every image of a batch is decoding before the first is waited for.
    views: list[Callable[[], View]]
    settings: Settings


class _ImageStep(Step[_Job]):
    inputs: Sequence[str]
    parameters: Collection[str]

    def load(self) -> None:
        self._decoders = ThreadPoolExecutor(min(DECODING_THREADS, len(os.sched_getaffinity(0))))
        self._colour = takes_colour(self.manifest)
        self._extractor = self.open_extractor()

    def bytes_for(self, request: Request) -> int:
        resize = self.manifest.defaults.overridden(request.parameters, self.parameters).resize
        return sum(view_bytes(request.tensors[name].item(), resize, self._colour) for name in self.inputs)

    def prepare(self, request: Request) -> _Job:
        settings = self.manifest.defaults.overridden(request.parameters, self.parameters)
        images = [request.tensors[name] for name in self.inputs]
        if len(images[0]) != 1:
            raise BadInput(
                f"{self.inputs[0]} holds a batch of {len(images[0])}; results differ in length, "
                "so send one to a request and the server will batch them"
            )
        named = zip(images, self.inputs, strict=True)
        return _Job([self._start(image.item(), settings.resize, name) for image, name in named], settings)

    def _start(self, encoded: bytes, resize: tuple[int, ...], name: str) -> Callable[[], View]:
        if isinstance(self._extractor, DecodingExtractor) and (view := self._extractor.view_of(encoded, resize, name)):
            return lambda: view
        return self._decoders.submit(load_view, encoded, resize, name, self._colour).result

    def wait_for(self, job: _Job) -> None:
        for view in job.views:
            view()

    def extract(self, jobs: Sequence[_Job]) -> tuple[list[View], list[Features]]:
        views = [(view(), job.settings) for job in jobs for view in job.views]
        features = self._extractor.extract([(view.pixels, settings) for view, settings in views])
        return [view for view, _ in views], features


class ExtractStep(_ImageStep):
    inputs = ("image",)
    parameters = EXTRACTION

    def run(self, jobs: Sequence[_Job]) -> list[Tensors]:
        return [
            {
                **_in_image(view, features, ""),
                "descriptors": np.asarray(features.descriptors)[None],
                "view_size": np.array([features.image_size], np.int32),
                "view_to_image": view.to_image[None],
                "computed_by": self.computed_by,
            }
            for view, features in zip(*self.extract(jobs), strict=True)
        ]


class MatchStep(_ImageStep):
    inputs = ("image0", "image1")
    parameters = EXTRACTION + MATCHING

    def load(self) -> None:
        super().load()
        self._matcher = self.open_matcher()

    def run(self, jobs: Sequence[_Job]) -> list[Tensors]:
        views, features = self.extract(jobs)
        pairs = list(map(Pair, features[::2], features[1::2], (job.settings.match_threshold for job in jobs)))
        return [
            {
                **_in_image(view0, pair.first, "0"),
                **_in_image(view1, pair.second, "1"),
                **matched,
                "computed_by": self.computed_by,
            }
            for view0, view1, pair, matched in zip(
                views[::2], views[1::2], pairs, self._matcher.match(pairs), strict=True
            )
        ]


def _in_image(view: View, features: Features, suffix: str) -> Tensors:
    return {
        f"keypoints{suffix}": view.in_image(features.keypoints)[None],
        f"scores{suffix}": features.scores[None],
        f"image_size{suffix}": np.array([view.image_size], np.int32),
    }
