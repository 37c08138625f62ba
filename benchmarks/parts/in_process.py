"""Our pipeline, called as Triton's steps call it, without Triton."""

import contextlib
from dataclasses import replace
from functools import partial
from typing import Any

from cases import COUNTS, DRONE, FEATURE_ARRAYS, MAIN, Case
from matchserve_runtime.engines import tf32
from matchserve_runtime.features import Features
from matchserve_runtime.imaging.photos import Photo, open_photo
from matchserve_runtime.model import open_model
from matchserve_runtime.pipeline import Pipeline, succeeded
from matchserve_runtime.store.manifest import Manifest
from matchserve_runtime.store.repository import Role, version_folder
from part import Part, matched_ends
from results import Measure

BATCH = 32


class InProcess:
    def __init__(self, part: Part) -> None:
        folder = version_folder(part.repository, part.model, Role.DIRECT)
        tf32.claim_process()
        self._part, self._pipeline = part, Pipeline(open_model(Manifest.read(folder), folder))
        self._defaults = self._pipeline.model.manifest.defaults

    def time_matcher(self, case: Case, count: int, measures: tuple[Measure, Measure]) -> None:
        """On `count` pairs a call: from host arrays, and from slots on the device."""
        arrays, lane = case.reference(self._part.folder), self._pipeline.model.device.compute
        # Each pair has arrays of its own, as requests do.
        on_host = [
            Features(*(arrays[f"{name}{side}"].copy() for name in FEATURE_ARRAYS), case.size) for side in (0, 1) * count
        ]
        with contextlib.closing(self._pipeline.lease()) as lease:
            on_device = [lease.upload(side, lane) for side in on_host]
            for measure, sides in zip(measures, (on_host, on_device), strict=True):
                jobs = [(*pair, self._defaults) for pair in zip(sides[::2], sides[1::2], strict=True)]
                detail = f"{count} pairs a call" if count > 1 else ""
                self._part.time(measure, partial(self._match, jobs), _ends, count, case=case, detail=detail)

    def time_files(self, case: Case, count: int = 1) -> None:
        settings = replace(self._defaults, **case.settings)

        def match() -> Any:
            files = [(path.read_bytes(), path.name) for path in case.photos(self._part.folder)]
            jobs = [(*(open_photo(file, settings, name) for file, name in files), settings) for _ in range(count)]
            return self._match(jobs)

        measure, detail = (Measure.FILES, "") if count == 1 else (Measure.BATCH_FILES, f"{count} pairs a call")
        self._part.time(measure, match, _ends, count, case=case, detail=detail)

    def _match(self, jobs: list[Any]) -> Any:
        return jobs[-1][:2], succeeded(self._pipeline.match(jobs).result()[-1])


def _ends(outcome: Any) -> Any:
    sides, matched = outcome
    keypoints = [
        side.view.in_image(found.keypoints) if isinstance(side, Photo) else found.keypoints
        for side, found in zip(sides, matched, strict=True)
    ]
    return matched_ends(keypoints, matched[0].matches)


def run(part: Part) -> None:
    ours = InProcess(part)
    part.wait_for_turn()
    for case in part.cases:
        ours.time_files(case)
        if part.on_gpu and case in (DRONE, MAIN):
            ours.time_files(case, BATCH)
    for case in (case for case in COUNTS if case in part.cases):
        ours.time_matcher(case, 1, (Measure.FROM_HOST, Measure.ON_DEVICE))
    if part.on_gpu:
        ours.time_matcher(MAIN, BATCH, (Measure.BATCH_FROM_HOST, Measure.BATCH_ON_DEVICE))
