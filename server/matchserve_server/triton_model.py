"""The adapter between Triton's Python backend and a step. Every model.py imports this class, so it must stay here."""

import asyncio  # noqa: F401 - else the backend imports it during the first request, which takes 40 ms
import gc
import json
import logging
import secrets
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as backend

from matchserve_runtime.engines import tf32
from matchserve_runtime.errors import BadImage, BadInput, Failure
from matchserve_runtime.store.repository import CONVERTED, ROLE_PARAMETER, Role
from matchserve_server.launch.log import marking_failures
from matchserve_server.launch.tritonserver import require_numpy_1
from matchserve_server.steps import process
from matchserve_server.steps.base import Answer, MatchingStep, Request
from matchserve_server.steps.converted import ConvertedStep
from matchserve_server.steps.direct import DirectStep, ExtractStep
from matchserve_server.steps.from_features import CachedStep, MatcherStep, PadStep, UnpadStep
from matchserve_server.steps.metrics import Metrics
from matchserve_server.steps.pair_requests import NotCached
from matchserve_server.steps.response_cache import refuse_response_cache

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
        logging.basicConfig(level=logging.INFO, format=f"{arguments['model_name']}: %(message)s")
        # The launcher refuses this too, but Triton can be started without it.
        if "pytriton" in Path("/proc/self/exe").resolve().parts:
            require_numpy_1()
        tf32.claim_process()
        process.keep_freed_memory()
        process.quieten_decoders()
        role = json.loads(arguments["model_config"])["parameters"][ROLE_PARAMETER]["string_value"]
        folder = Path(arguments["model_repository"], arguments["model_version"])
        step = ConvertedStep if role == CONVERTED else STEPS[Role(role)]
        self._step = step(folder, int(arguments["model_instance_device_id"]))
        self._metrics = self._step.timers and Metrics(arguments["model_name"], self._step.timers)
        # Otherwise every full collection walks all that was imported and loaded, and stalls a request for 20 ms.
        gc.collect()
        gc.freeze()

    def execute(self, requests: list[Any]) -> list[Any]:
        # Asking `is_cancelled()` here would save work, but it aborts Triton 2.51 when many callers time out.
        given = list(map(_request, requests))
        return list(map(_response, self._step.answer(given), given))

    def finalize(self) -> None:
        if self._metrics:
            self._metrics.close()


def _request(request: Any) -> Request:
    tensors = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
    return Request(tensors, json.loads(request.parameters()), request.requested_output_names(), request.request_id())


def _response(answer: Answer, request: Request) -> Any:
    if not isinstance(answer, Exception):
        # Not ascontiguousarray, which would give a scalar an axis.
        wanted = [
            backend.Tensor(name, np.asarray(x, order="C")) for name, x in answer.items() if name in request.outputs
        ]
        return backend.InferenceResponse(wanted)
    error = _error(answer)
    # Tracebacks lead back to the answers, and that cycle would keep the whole batch until the next collection.
    answer.__traceback__ = answer.__cause__ = answer.__context__ = None
    return backend.InferenceResponse(error=error)


def _error(failure: Exception) -> Any:
    """Triton passes on only a status and a text, so the text's last line is JSON for programs to read."""
    statuses, details = backend.TritonError, dict[str, object]()
    if isinstance(failure, NotCached):
        status, details["entries"] = statuses.NOT_FOUND, failure.entries
    elif isinstance(failure, BadImage):
        status, details["image"] = statuses.INVALID_ARG, failure.image
    elif isinstance(failure, BadInput):
        status = statuses.INVALID_ARG
    else:
        # Its text may hold the server's paths, or another caller's data.
        status, details["incident"] = statuses.INTERNAL, (incident := secrets.token_hex(6))
        logging.getLogger(__name__).error("internal error %s", incident, exc_info=failure)
        failure = Failure(f"internal error {incident}; the server's log has the cause under that id")
    return backend.TritonError(f"{failure}\n{json.dumps({'matchserve': {'code': failure.code} | details})}", status)
