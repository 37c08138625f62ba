"""The step of NAME~direct: images or features to matches in one process, so that features are never serialised."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.calls import Call, image_call, submit_calls
from matchserve_runtime.errors import BadInput
from matchserve_runtime.features import converted
from matchserve_runtime.model import ROLES
from matchserve_runtime.settings import MATCHING
from matchserve_server.steps import handoff
from matchserve_server.steps.base import Answer, MatchingStep, Request
from matchserve_server.steps.base64_files import file_in
from matchserve_server.steps.pair_requests import FEATURE_TENSORS, from_tensors
from matchserve_server.steps.tally import QUEUE, TRANSPORT

FEATURE_INPUTS = {f"{name}{side}" for name in FEATURE_TENSORS for side in (0, 1)}


@dataclass(frozen=True)
class _Job:
    request: Request
    # Without one, its answer is the address of the handoff's socket.
    call: Call | None
    by_handoff: bool


class DirectStep(MatchingStep[_Job]):
    """It also runs NAME in a repository that has no NAME~direct."""

    roles: Sequence[str] = ROLES

    def load(self) -> None:
        self._pipeline = self.open_pipeline(*self.roles)
        self._regions = handoff.Regions()
        self._address = handoff.reply({}, address=self._regions.address)

    def is_final(self, outputs: Tensors) -> bool:
        return outputs is not self._address

    def prepare(self, request: Request) -> _Job:
        with self._pipeline.timers.timing(TRANSPORT):
            if handoff.INPUT not in request.tensors:
                return self._job(request, by_handoff=False)
            if (shared := self._regions.read(request.tensors[handoff.INPUT])) is None:
                return _Job(request, None, by_handoff=True)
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
            call = Call([from_tensors(tensors, side, self.manifest) for side in (0, 1)], settings)
        else:
            files = {name.replace("file", "image"): _content(x, name) for name, x in sorted(tensors.items())}
            call = image_call(self.manifest, files, request.parameters, tensors.keys())
        return _Job(request, call, by_handoff)

    def run(self, jobs: Sequence[_Job]) -> list[Answer]:
        results = iter(submit_calls(self._pipeline, [job.call for job in jobs if job.call]).result())
        with self._pipeline.timers.timing(TRANSPORT):
            return [self._answer(job, next(results) if job.call else None) for job in jobs]

    def _answer(self, job: _Job, answer: Answer | None) -> Answer:
        if isinstance(answer, Exception):
            return answer
        if answer is None:
            return self._address
        self.tally.add_results(answer)
        if job.by_handoff:
            return handoff.reply(answer | self.origin(job.request))
        if "descriptors" in answer:
            # The config promises float32, whereas a handoff says what it holds.
            answer["descriptors"] = converted(answer["descriptors"][0], np.float32)[None]
        is_unsent = "turns" in answer and answer["turns"].any() and "turns" not in job.request.outputs
        return answer | self.origin(job.request, 1, **({"turns": answer["turns"].item()} if is_unsent else {}))


class ExtractStep(DirectStep):
    """NAME_extract in a repository that has no NAME~direct."""

    roles = ("extractor",)


def _content(tensor: Array, name: str) -> bytes | memoryview:
    if tensor.dtype.hasobject:
        return file_in(bytes(tensor.item()), name)
    return tensor.reshape(-1).view(np.uint8).data
