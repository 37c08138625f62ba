"""What every step shares. It prepares each request alone, refusing bad input, then runs the good ones together."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from matchserve_server import check, loading
from matchserve_server.arrays import Tensors
from matchserve_server.errors import Failure
from matchserve_server.extractors import Extractor
from matchserve_server.manifest import ONNX_RUNTIME, Manifest
from matchserve_server.matcher import Matcher

log = logging.getLogger(__name__)
Job = TypeVar("Job")


@dataclass(frozen=True)
class Request:
    tensors: Tensors
    parameters: Mapping[str, object]


class Answering(Generic[Job]):
    def prepare(self, request: Request) -> Job:
        raise NotImplementedError

    def wait_for(self, job: Job) -> None:
        """Finish whatever `prepare` left running in the background, and raise what it raised."""

    def run(self, jobs: Sequence[Job]) -> list[Tensors]:
        raise NotImplementedError

    def answer(self, requests: Sequence[Request]) -> list[Tensors | Exception]:
        """One answer for each request. Nothing that goes wrong with one reaches the others."""
        answers: dict[int, Tensors | Exception] = {}
        jobs: dict[int, Job] = {}
        for index, request in enumerate(requests):
            try:
                jobs[index] = self.prepare(request)
            except Exception as error:
                answers[index] = _logged(error)
        for index in list(jobs):
            try:
                self.wait_for(jobs[index])
            except Exception as error:
                answers[index] = _logged(error)
                del jobs[index]
        answers.update(zip(jobs, self._run_apart_on_failure(list(jobs.values())), strict=True))
        return [answers[index] for index in range(len(requests))]

    def _run_apart_on_failure(self, jobs: list[Job]) -> Sequence[Tensors | Exception]:
        try:
            return self.run(jobs)
        except Exception as error:
            if len(jobs) == 1:
                return [_logged(error)]
        return [self._run_apart_on_failure([job])[0] for job in jobs]


class Step(Answering[Job]):
    """A step of a matching model."""

    def __init__(self, folder: Path, device: int) -> None:
        self.manifest = Manifest.read(folder)
        self._folder, self._device = folder, device
        self.computed_by = np.array([[self.manifest.computed_by.encode()]], object)
        self.load()

    def load(self) -> None:
        """Open and warm up whatever the step runs."""

    def open_extractor(self) -> Extractor:
        extractor = loading.open_extractor(self.manifest, self._folder, self._device)
        if self.manifest.engine != ONNX_RUNTIME and "extractor" in self.manifest.networks:
            log.info("check passed: %s", check.check_extractor(self.manifest, extractor, self._reference()))
        return extractor

    def open_matcher(self) -> Matcher:
        matcher = loading.open_matcher(self.manifest, self._folder, self._device)
        if self.manifest.engine != ONNX_RUNTIME:
            log.info("check passed: %s", check.check_matcher(self.manifest, matcher, self._reference()))
        return matcher

    def _reference(self) -> check.Reference:
        return check.Reference.read(self.manifest, self._folder)


def _logged(error: Exception) -> Exception:
    if not isinstance(error, Failure):
        log.error("a request failed", exc_info=error)
    # Tracebacks lead back to the answers, and that cycle would keep the whole batch until the next collection.
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)
