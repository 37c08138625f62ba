"""The step of NAME~direct: images or features to matches in one process, so that features are never serialised."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.errors import BadInput
from matchserve_runtime.features import Features, converted
from matchserve_runtime.imaging.photos import Photo, open_photo
from matchserve_runtime.imaging.views import View
from matchserve_runtime.model import ROLES
from matchserve_runtime.pipeline import Matched
from matchserve_runtime.settings import EXTRACTION, MATCHING, Settings
from matchserve_server.steps import handoff
from matchserve_server.steps.base import Answer, MatchingStep, Request
from matchserve_server.steps.from_features import matches_of
from matchserve_server.steps.pair_requests import FEATURE_TENSORS, from_tensors

QUEUE, TRANSPORT = "queue", "transport"
FEATURE_INPUTS = {f"{name}{side}" for name in FEATURE_TENSORS for side in (0, 1)}


@dataclass(frozen=True)
class _Job:
    request: Request
    # It has one photo to extract, or two sides to match. With none, its answer is the address of the handoff's socket.
    sides: Sequence[Photo | Features]
    settings: Settings
    by_handoff: bool


class DirectStep(MatchingStep[_Job]):
    """It also runs NAME in a repository that has no NAME~direct."""

    roles: Sequence[str] = ROLES

    def load(self) -> None:
        self._pipeline = self.open_pipeline(*self.roles)
        self._regions = handoff.Regions()

    def prepare(self, request: Request) -> _Job:
        with self._pipeline.timers.timing(TRANSPORT):
            if handoff.INPUT not in request.tensors:
                return self._job(request, by_handoff=False)
            if (shared := self._regions.read(request.tensors[handoff.INPUT])) is None:
                return _Job(request, [], self.manifest.defaults, by_handoff=True)
            tensors, waited_seconds = shared
            self._pipeline.timers.seconds[QUEUE] += waited_seconds
            return self._job(replace(request, tensors=tensors), by_handoff=True)

    def _job(self, request: Request, *, by_handoff: bool) -> _Job:
        tensors, defaults = request.tensors, self.manifest.defaults
        for name, tensor in tensors.items():
            if len(tensor) != 1:
                raise BadInput(
                    f"{name} holds a batch of {len(tensor)}; results differ in length, "
                    "so send one to a request and the server will batch them"
                )
        if tensors.keys() == FEATURE_INPUTS:
            settings = defaults.overridden(request.parameters, MATCHING)
            return _Job(request, [from_tensors(tensors, side, self.manifest) for side in (0, 1)], settings, by_handoff)
        files = {name.replace("file", "image"): tensor for name, tensor in sorted(tensors.items())}
        if list(files) not in (["image"], ["image0", "image1"]) or not self.manifest.detector:
            raise BadInput(
                f"this request has {', '.join(tensors) or 'no inputs'}; give one image or file to extract, "
                "two to match, or all the features of two"
            )
        settings = defaults.overridden(request.parameters, EXTRACTION + MATCHING * (len(files) - 1))
        photos = [open_photo(_content(x), settings, name) for name, x in files.items()]
        return _Job(request, photos, settings, by_handoff)

    def run(self, jobs: Sequence[_Job]) -> list[Answer]:
        # Both are queued before either is waited for.
        photos = [(x.sides[0], x.settings) for x in jobs if len(x.sides) == 1 and isinstance(x.sides[0], Photo)]
        extracting = self._pipeline.extract(photos)
        matching = self._pipeline.match([(x.sides[0], x.sides[1], x.settings) for x in jobs if len(x.sides) == 2])
        results = {1: iter(extracting.result()), 2: iter(matching.result())}
        with self._pipeline.timers.timing(TRANSPORT):
            return [self._answer(job, next(results[len(job.sides)]) if job.sides else None) for job in jobs]

    def _answer(self, job: _Job, result: Features | tuple[Matched, Matched] | Exception | None) -> Answer:
        if isinstance(result, Exception):
            return result
        if result is None:
            return handoff.reply({}, address=self._regions.address)
        views = [side.view for side in job.sides if isinstance(side, Photo)]
        if isinstance(result, Features):
            # The config promises float32, and a handoff says what it holds.
            descriptors = result.descriptors if job.by_handoff else converted(result.descriptors, np.float32)
            answer = _in_image(views[0], result, "") | {"descriptors": descriptors[None]}
            answer["view_to_image"] = views[0].to_image[None]
        else:
            answer = matches_of(result)
            for index, (view, side) in enumerate(zip(views, result, strict=False)):
                answer |= _in_image(view, side, str(index))
        answer |= self.origin(job.request)
        return handoff.reply(answer) if job.by_handoff else answer


class ExtractStep(DirectStep):
    """NAME_extract in a repository that has no NAME~direct."""

    roles = ("extractor",)


def _content(tensor: Array) -> bytes | memoryview:
    content: bytes | memoryview = tensor.item() if tensor.dtype.hasobject else tensor.reshape(-1).view(np.uint8).data
    return content


def _in_image(view: View, found: Features | Matched, suffix: str) -> Tensors:
    return {
        f"keypoints{suffix}": view.in_image(found.keypoints)[None],
        f"scores{suffix}": found.scores[None],
        f"image_size{suffix}": np.array([view.image_size], np.int32),
        f"view_size{suffix}": np.array([view.size], np.int32),
    }
