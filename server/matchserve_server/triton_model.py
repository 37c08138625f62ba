"""The adapter between Triton's Python backend and a step. Every model.py imports this class, so it must stay here."""

import asyncio  # noqa: F401 - else the backend imports it during the first request, which takes 40 ms
import gc
import json
import logging
import os
import secrets
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import triton_python_backend_utils as backend

from matchserve_runtime.engines import tf32
from matchserve_runtime.errors import BadImage, BadInput, Failure
from matchserve_runtime.imaging.quiet import quieten_decoders
from matchserve_runtime.store.repository import CONVERTED, ROLE_PARAMETER, Role
from matchserve_server.launch.draining import Stopping
from matchserve_server.launch.log import marking_failures
from matchserve_server.launch.tritonserver import METRICS_VARIABLE, require_numpy_1
from matchserve_server.steps import process
from matchserve_server.steps.base import Answer, MatchingStep, Request
from matchserve_server.steps.converted import ConvertedStep
from matchserve_server.steps.direct import DirectStep, ExtractStep
from matchserve_server.steps.from_features import CachedStep, MatcherStep, PadStep, UnpadStep
from matchserve_server.steps.headers import ForwardedHeaders
from matchserve_server.steps.memory_guard import Busy, MemoryGuard
from matchserve_server.steps.metrics import Metrics
from matchserve_server.steps.pair_requests import NotCached
from matchserve_server.steps.response_cache import refuse_response_cache
from matchserve_server.steps.tally import OK
from matchserve_server.steps.triton_log import log_through_triton

STEPS: dict[Role, type[MatchingStep[Any]]] = {
    Role.DIRECT: DirectStep,
    Role.MATCH: DirectStep,
    Role.EXTRACT: ExtractStep,
    Role.CACHED: CachedStep,
    Role.PAD: PadStep,
    Role.MATCHER: MatcherStep,
    Role.UNPAD: UnpadStep,
}


class TritonPythonModel:
    @marking_failures()
    def initialize(self, arguments: dict[str, str]) -> None:
        process.make_shared_memory_private()
        refuse_response_cache(arguments)
        log_through_triton(arguments["model_name"])
        # The launcher refuses this too, but Triton can be started without it.
        if "pytriton" in Path("/proc/self/exe").resolve().parts:
            require_numpy_1()
        tf32.claim_process()
        process.keep_freed_memory()
        quieten_decoders()
        process.set_up_cache(config := json.loads(arguments["model_config"]))
        role = config["parameters"][ROLE_PARAMETER]["string_value"]
        folder = Path(arguments["model_repository"], arguments["model_version"])
        step = ConvertedStep if role == CONVERTED else STEPS[Role(role)]
        self._step = step(folder, int(arguments["model_instance_device_id"]))
        triton = psutil.Process(os.getppid())
        self._headers, self._guard = ForwardedHeaders(triton.cmdline()), MemoryGuard(triton)
        labels = {"model": arguments["model_name"], "version": arguments["model_version"], "build": self._step.build}
        self._metrics = None if os.environ.get(METRICS_VARIABLE) == "0" else Metrics(self._step, labels)
        # Otherwise every full collection walks all that was imported and loaded, and stalls a request for 20 ms.
        gc.collect()
        gc.freeze()

    def execute(self, requests: list[Any]) -> list[Any]:
        # Asking `is_cancelled()` here would save work, but it aborts Triton 2.51 when many callers time out.
        start, given = time.perf_counter(), list(map(self._request, requests))
        refusal = self._guard.refusal(given)
        answers: list[Answer] = [refusal] * len(given) if refusal else self._step.answer(given)
        responses = list(map(_response, answers, given))
        self._guard.finished()
        if self._metrics:
            self._count(answers, time.perf_counter() - start)
        return responses

    def _request(self, request: Any) -> Request:
        tensors = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        settings, headers = self._headers.split(json.loads(request.parameters()))
        return Request(tensors, settings, request.requested_output_names(), request.request_id(), headers)

    def _count(self, answers: list[Answer], seconds: float) -> None:
        """Triton's own counters take every response of a Python model for a success, even an error."""
        step = self._step
        for answer in answers:
            if isinstance(answer, Exception):
                step.tally.outcomes[
                    answer.code if isinstance(answer, BadInput | Busy | Stopping) else Failure.code
                ] += 1
            elif step.is_final(answer):
                step.tally.outcomes[OK] += 1
        step.tally.add_batch(seconds, step.timers.seconds if step.timers else {})

    def finalize(self) -> None:
        self._guard.close()
        if self._metrics:
            self._metrics.close()


def _response(answer: Answer, request: Request) -> Any:
    if not isinstance(answer, Exception):
        # Not ascontiguousarray, which would give a scalar an axis.
        wanted = [
            backend.Tensor(name, np.asarray(x, order="C")) for name, x in answer.items() if name in request.outputs
        ]
        return backend.InferenceResponse(wanted)
    error = _error(answer, request)
    # Tracebacks lead back to the answers, and that cycle would keep the whole batch until the next collection.
    answer.__traceback__ = answer.__cause__ = answer.__context__ = None
    return backend.InferenceResponse(error=error)


def _error(failure: Exception, request: Request) -> Any:
    """Triton passes on only a status and a text, so the text's last line is JSON for programs to read."""
    statuses, details = backend.TritonError, dict[str, object]()
    if isinstance(failure, Stopping):
        status = statuses.UNAVAILABLE
    elif isinstance(failure, NotCached):
        status, details["entries"] = statuses.NOT_FOUND, failure.entries
    elif isinstance(failure, BadImage):
        status, details["image"] = statuses.INVALID_ARG, failure.image
    elif isinstance(failure, BadInput):
        status = statuses.INVALID_ARG
    elif isinstance(failure, Busy):
        status = statuses.UNAVAILABLE
    else:
        # Its text may hold the server's paths, or another caller's data.
        status, details["incident"] = statuses.INTERNAL, (incident := secrets.token_hex(6))
        request_id = json.dumps(request.id_for_the_log)
        logging.getLogger(__name__).error("internal error %s in request %s", incident, request_id, exc_info=failure)
        failure = Failure(f"internal error {incident}; the server's log has the cause under that id")
    return backend.TritonError(f"{failure}\n{json.dumps({'matchserve': {'code': failure.code} | details})}", status)
