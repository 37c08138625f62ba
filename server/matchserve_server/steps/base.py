"""What every step shares. It prepares each request alone, refusing bad input, then runs the good ones together."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from matchserve_runtime import check, loading
from matchserve_runtime.arrays import Tensors
from matchserve_runtime.errors import Failure
from matchserve_runtime.extractors import Extractor
from matchserve_runtime.matcher import Matcher
from matchserve_runtime.store.manifest import ONNX_RUNTIME, Manifest

log = logging.getLogger(__name__)
Job = TypeVar("Job")

# Triton counts a batch in requests, and a small request can ask for a very large image.
BATCH_BYTES = 256 << 20


@dataclass(frozen=True)
class Request:
    tensors: Tensors
    parameters: Mapping[str, object]


class Answering(Generic[Job]):
    def bytes_for(self, request: Request) -> int:
        """What the request's job will hold until its batch is answered, where that can dwarf the request."""
        return 0

    def prepare(self, request: Request) -> Job:
        raise NotImplementedError

    def wait_for(self, job: Job) -> None:
        """Finish whatever `prepare` left running in the background, and raise what it raised."""

    def run(self, jobs: Sequence[Job]) -> list[Tensors]:
        raise NotImplementedError

    def answer(self, requests: Sequence[Request]) -> list[Tensors | Exception]:
        """One answer for each request. Nothing that goes wrong with one reaches the others."""
        return [answer for batch in self._within_memory(requests) for answer in self._answer_together(batch)]

    def _within_memory(self, requests: Sequence[Request]) -> Sequence[Sequence[Request]]:
        if len(requests) == 1:
            return [requests]
        batches: list[list[Request]] = [[]]
        held = 0
        for request in requests:
            needed = 0
            # `prepare` will meet the same fault, and report it.
            with contextlib.suppress(Exception):
                needed = self.bytes_for(request)
            if held + needed > BATCH_BYTES and batches[-1]:
                batches.append([])
                held = 0
            batches[-1].append(request)
            held += needed
        return batches

    def _answer_together(self, requests: Sequence[Request]) -> list[Tensors | Exception]:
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
