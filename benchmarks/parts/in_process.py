"""Our extractor and matcher, called as Triton's steps call them, without Triton."""

import gc
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cases import COUNTS, FEATURE_ARRAYS, MAIN, Case
from gpu_memory import used_gigabytes
from matchserve_runtime import loading
from matchserve_runtime.extractors import DecodingExtractor
from matchserve_runtime.extractors.table import takes_colour
from matchserve_runtime.features import Features
from matchserve_runtime.imaging.images import load_view
from matchserve_runtime.padding import Pair
from matchserve_runtime.store.manifest import Manifest
from matchserve_runtime.store.repository import version_folder
from part import Part, matched_ends
from results import Measure

BATCH = 32


class InProcess:
    def __init__(self, part: Part) -> None:
        self._part, self._folder = part, version_folder(part.repository, part.model)
        self._manifest = Manifest.read(self._folder)
        self._extractor = loading.open_extractor(self._manifest, self._folder)
        self._matcher = loading.open_matcher(self._manifest, self._folder)
        self._decoders = ThreadPoolExecutor(2)

    def time_matcher(self, case: Case, count: int, measures: tuple[Measure, Measure]) -> None:
        """On `count` pairs a call: from host arrays, and with the descriptors on the GPU."""
        for measure, place in zip(measures, (lambda features: features, self._matcher.keep), strict=True):
            with self._part.attempt(measure):
                # Each pair has arrays of its own, as requests do.
                sides = [place(side) for _ in range(count) for side in self._authors_features(case)]
                detail = f"{count} pairs a call" if count > 1 else ""
                self._part.time(measure, partial(self._match, sides), _ends, count, case=case, detail=detail)

    def time_files(self, case: Case) -> None:
        self._part.time(Measure.FILES, lambda: self._match_images(self._read(case)), _ends, case=case)

    def time_stages(self) -> None:
        images = self._decode(MAIN)
        self._part.time(Measure.DECODING, partial(self._decode, MAIN), detail="on the CPU, a thread each")
        self._part.time(Measure.EXTRACTOR, partial(self._extractor.extract, images))
        if self._part.on_gpu:
            batch = partial(self._match_images, images * BATCH)
            self._part.time(Measure.MODEL, batch, _ends, BATCH, detail=f"{BATCH} pairs a call")

    def weigh_matcher(self, case: Case) -> None:
        """A second matcher, which is prepared for one pair of this count and for nothing else."""
        manifest = replace(Manifest.read(self._folder), buckets=[case.keypoints])
        manifest.networks["matcher"].planned.ranges["batch"] = [1, 1, 1]
        gc.collect()
        before = used_gigabytes()
        matcher = loading.open_matcher(manifest, self._folder)
        matcher.match([Pair(*self._authors_features(case), manifest.defaults.match_threshold)])
        self._part.report(Measure.MATCHER_MEMORY, case=case, gigabytes=used_gigabytes() - before)

    def _authors_features(self, case: Case) -> list[Features]:
        arrays = case.reference(self._part.folder)
        return [Features(*(arrays[f"{name}{side}"] for name in FEATURE_ARRAYS), case.size) for side in (0, 1)]

    def _decode(self, case: Case) -> list[Any]:
        def pixels(photo: Path) -> Any:
            return load_view(photo.read_bytes(), (), photo.name, takes_colour(self._manifest)).pixels

        return self._with_settings(self._decoders.map(pixels, case.photos(self._part.folder)), case)

    def _read(self, case: Case) -> list[Any]:
        """Left encoded, if the extractor decodes such files itself."""
        if isinstance(self._extractor, DecodingExtractor):
            photos = case.photos(self._part.folder)
            views = [self._extractor.view_of(photo.read_bytes(), (), photo.name) for photo in photos]
            if all(views):
                return self._with_settings([view.pixels for view in views], case)
        return self._decode(case)

    def _with_settings(self, images: Iterable[Any], case: Case) -> list[Any]:
        settings = replace(self._manifest.defaults, **case.settings)
        return [(image, settings) for image in images]

    def _match_images(self, images: list[Any]) -> Any:
        return self._match(self._extractor.extract(images))

    def _match(self, sides: list[Features]) -> Any:
        threshold = self._manifest.defaults.match_threshold
        pairs = [Pair(first, second, threshold) for first, second in zip(sides[::2], sides[1::2], strict=True)]
        return pairs[-1], self._matcher.match(pairs)[-1]


def _ends(outcome: Any) -> Any:
    pair, matched = outcome
    return matched_ends([pair.first.keypoints, pair.second.keypoints], matched["matches0"][0])


def run(part: Part) -> None:
    ours = InProcess(part)
    part.wait_for_turn()
    counts = [case for case in COUNTS if case in part.cases]
    for case in counts:
        ours.time_matcher(case, 1, (Measure.FROM_HOST, Measure.ON_DEVICE))
    for case in part.cases:
        ours.time_files(case)
    with part.attempt():
        ours.time_stages()
    if part.on_gpu:
        ours.time_matcher(MAIN, BATCH, (Measure.BATCH_FROM_HOST, Measure.BATCH_ON_DEVICE))
        for case in counts:
            with part.attempt(Measure.MATCHER_MEMORY):
                ours.weigh_matcher(case)
