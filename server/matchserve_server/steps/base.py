"""What every step shares. It prepares each request alone, refusing bad input, then runs the good ones together."""

import json
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar, cast

import numpy as np

from matchserve_runtime.arrays import Tensors
from matchserve_runtime.checks import agreement
from matchserve_runtime.description import describe
from matchserve_runtime.engines.requirements import require_engine
from matchserve_runtime.model import open_model
from matchserve_runtime.pipeline import Pipeline
from matchserve_runtime.store.manifest import ONNX_RUNTIME, Manifest
from matchserve_runtime.timers import Timers
from matchserve_server.steps.tally import Tally

log = logging.getLogger(__name__)
Job = TypeVar("Job")
Answer = Tensors | Exception

# matchserve.Client's request ids start with this. The id reaches every step, and needs no place in a stored config.
CLIENT_MARK = "matchserve:"
# One that also ends in this asks for a description of the model.
DESCRIBE_MARK = ":describe"


@dataclass(frozen=True)
class Request:
    tensors: Tensors
    parameters: Mapping[str, object]
    # Only the outputs that it names here are sent.
    outputs: Collection[str] = ()
    id: str = ""
    # These are the ones that Triton was told to forward.
    headers: Mapping[str, object] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(sum(map(len, x.flat)) if x.dtype.hasobject else x.nbytes for x in self.tensors.values())

    @property
    def id_for_the_log(self) -> str:
        """A proxy's id comes first. Our client's is cut short, since the whole is its salt."""
        own = self.id[: len(CLIENT_MARK) + 8] if self.salt else self.id
        return str(self.headers.get("x-request-id", own))[:200]

    @property
    def salt(self) -> bytes:
        """This is mixed into its cache keys, which other callers then cannot work out."""
        return self.id.encode() if self.id.startswith(CLIENT_MARK) else b""


class Step(Generic[Job]):
    """What one Triton model does."""

    # Only a step that runs a pipeline has them.
    timers: Timers | None = None
    # The build's `fingerprint`, and what it is `computed_by`.
    identity: Mapping[str, str]
    build: str

    @cached_property
    def tally(self) -> Tally:
        return Tally()

    def is_final(self, outputs: Tensors) -> bool:
        """Whether these outputs end a caller's request, so that it is counted once however many steps it takes."""
        return True

    def prepare(self, request: Request) -> Job:
        raise NotImplementedError

    def run(self, jobs: Sequence[Job]) -> Sequence[Answer]:
        """A step that only rearranges tensors has its answers once it has prepared them."""
        return cast("Sequence[Answer]", jobs)

    def answer(self, requests: Sequence[Request]) -> list[Answer]:
        """One answer for each request. Nothing that goes wrong with one reaches the others."""
        answers: dict[int, Answer] = {}
        jobs: dict[int, Job] = {}
        for index, request in enumerate(requests):
            try:
                jobs[index] = self.prepare(request)
            except Exception as error:
                answers[index] = error
        answers.update(zip(jobs, self._run_apart_on_failure(list(jobs.values())), strict=True))
        return [answers[index] for index in range(len(requests))]

    def _run_apart_on_failure(self, jobs: list[Job]) -> Sequence[Answer]:
        try:
            return self.run(jobs) if jobs else []
        except Exception as error:
            if len(jobs) == 1:
                return [error]
        return [self._run_apart_on_failure([job])[0] for job in jobs]


class MatchingStep(Step[Job]):
    """A step of a model that `matchserve build` made."""

    def __init__(self, folder: Path, device: int) -> None:
        self.manifest = Manifest.read(folder)
        self._folder, self._device = folder, device
        self._origin = self.manifest.computed_by.encode(), self.manifest.result_fingerprint.encode()
        self.build = self.manifest.name
        self.identity = {"fingerprint": self.manifest.result_fingerprint, "computed_by": self.manifest.computed_by}
        self.load()

    def load(self) -> None:
        """Open and warm up whatever the step runs."""

    def open_pipeline(self, *roles: str) -> Pipeline:
        on_gpu = self.manifest.engine != ONNX_RUNTIME and any(role in self.manifest.networks for role in roles)
        if on_gpu:
            require_engine(self.manifest)
            from matchserve_runtime.engines import cuda

            # The process is ours alone, so its context's limits are too.
            cuda.use_device(self._device)
            cuda.shrink_stacks()
        pipeline = Pipeline(open_model(self.manifest, self._folder, roles, self._device))
        if on_gpu:
            reference = agreement.Reference.read(self.manifest, self._folder)
            log.info("check passed: %s", agreement.check_networks(pipeline, reference))
        pipeline.warm_up()
        self.timers = pipeline.timers
        return pipeline

    def _counted(self, outputs: Tensors) -> Tensors:
        self.tally.add_results(outputs)
        return outputs

    def origin(self, request: Request, rows: int = 1, **notes: object) -> Tensors:
        """The outputs that say what computed an answer.

        A stored repository cannot gain an output. So matchserve.Client gets the fingerprint, and any `notes`, as
        further lines of `computed_by`.
        """
        computed_by, fingerprint = self._origin
        if request.id.startswith(CLIENT_MARK):
            notes |= describe(self.manifest) if request.id.endswith(DESCRIBE_MARK) else {}
            if notes:
                computed_by = b"\n".join([computed_by, fingerprint, json.dumps(notes).encode()])
            elif "fingerprint" not in request.outputs:
                computed_by += b"\n" + fingerprint
        texts = {"computed_by": computed_by, "fingerprint": fingerprint}
        return {name: np.array([[text]] * rows, object) for name, text in texts.items()}
