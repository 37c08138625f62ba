"""The adapter between Triton's Python backend and a step. Every model.py imports this class, so it must stay here."""

import asyncio  # noqa: F401 - else the backend imports it during the first request, which takes 40 ms
import ctypes
import gc
import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as backend

from matchserve_runtime.arrays import Tensors
from matchserve_runtime.errors import BadInput, Failure
from matchserve_runtime.feature_cache import NotCached
from matchserve_runtime.store.repository import CONVERTED, ROLE_PARAMETER, Role
from matchserve_server.launch.executable import require_numpy_1
from matchserve_server.private_memory import make_shared_memory_private
from matchserve_server.response_cache import refuse_response_cache
from matchserve_server.steps.base import Request, Step
from matchserve_server.steps.converted import ConvertedStep
from matchserve_server.steps.from_features import CachedStep, MatcherStep, PadStep, UnpadStep
from matchserve_server.steps.from_images import ExtractStep, MatchStep

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3

STEPS: dict[Role, type[Step[Any]]] = {
    Role.MATCH: MatchStep,
    Role.EXTRACT: ExtractStep,
    Role.CACHED: CachedStep,
    Role.PAD: PadStep,
    Role.MATCHER: MatcherStep,
    Role.UNPAD: UnpadStep,
}


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        make_shared_memory_private()
        refuse_response_cache(arguments)
        logging.basicConfig(level=logging.INFO, format=f"{arguments['model_name']}: %(message)s")
        # The launcher refuses this too, but Triton can be started without it.
        if "pytriton" in Path("/proc/self/exe").resolve().parts:
            require_numpy_1()
        _keep_freed_memory()
        role = json.loads(arguments["model_config"])["parameters"][ROLE_PARAMETER]["string_value"]
        folder = Path(arguments["model_repository"], arguments["model_version"])
        step = ConvertedStep if role == CONVERTED else STEPS[Role(role)]
        self._step = step(folder, int(arguments["model_instance_device_id"]))
        # Otherwise every full collection walks all that was imported and loaded, and stalls a request for 20 ms.
        gc.collect()
        gc.freeze()

    def execute(self, requests: list[Any]) -> list[Any]:
        # Asking `is_cancelled()` here would save work, but it aborts Triton 2.51 when many callers time out.
        return [_response(answer) for answer in self._step.answer([_request(request) for request in requests])]


def _request(request: Any) -> Request:
    return Request({tensor.name(): tensor.as_numpy() for tensor in request.inputs()}, json.loads(request.parameters()))


def _response(answer: Tensors | Exception) -> Any:
    if not isinstance(answer, Exception):
        # Not ascontiguousarray, which would give a scalar an axis.
        return backend.InferenceResponse([backend.Tensor(name, np.asarray(x, order="C")) for name, x in answer.items()])
    code = backend.TritonError.INVALID_ARG if isinstance(answer, BadInput) else backend.TritonError.INTERNAL
    if isinstance(answer, NotCached):
        code = backend.TritonError.NOT_FOUND
    message = str(answer) if isinstance(answer, Failure) else f"{answer!r}; the server's log has the traceback"
    return backend.InferenceResponse(error=backend.TritonError(message, code))


def _keep_freed_memory() -> None:
    """By default glibc hands each freed array back to the kernel, and faulting it in again costs 3 ms a pair."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(M_TRIM_THRESHOLD, 64 << 20)
