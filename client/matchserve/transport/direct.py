"""Calls to NAME~direct, which takes files and features in the forms that cost least."""

import contextlib
import os
import stat
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from matchserve import images
from matchserve.errors import UnknownModel
from matchserve.images import ImageLike
from matchserve.transport import handoff
from matchserve.transport.connection import Connection
from matchserve.transport.handoff import File, Region
from matchserve.transport.retries import Deadline
from matchserve.transport.wire import Tensors

SUFFIX = "~direct"
# How long it is taken as known what a server has, and that it cannot share memory.
KNOWN_SECONDS = 30
# Each of a model's processes must be given the region, and a request may meet a new one each time.
MOST_OFFERS = 3


class _Inputs(NamedTuple):
    # The type and shape of each. Empty if the server has no such model.
    tensors: dict[str, tuple[np.dtype[Any], tuple[int, ...]]]
    until: float


class Direct:
    """Each call gives None where the server has no such route, for the public models to be used instead."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._inputs: dict[str, _Inputs] = {}
        self._lock = threading.Lock()
        self._region: Region | None = None
        self._apart_until = 0.0 if connection.is_local and handoff.IS_POSSIBLE else float("inf")

    def close(self) -> None:
        with self._lock:
            self._apart_until = float("inf")
            if self._region:
                self._region.close()
            self._region = None

    def send_files(
        self, model: str, files: Mapping[str, File | bytes], parameters: Mapping[str, str], deadline: Deadline
    ) -> Tensors | None:
        inputs = {
            name.replace("image", "file"): _as_tensor(x) if isinstance(x, bytes) else x for name, x in files.items()
        }
        return self._send(model, inputs, parameters, deadline) if "file" in self._inputs_of(model, deadline) else None

    def send_features(
        self, model: str, inputs: Tensors, parameters: Mapping[str, str], deadline: Deadline
    ) -> Tensors | None:
        _, shape = self._inputs_of(model, deadline).get("descriptors0", (None, (0, -1)))
        fits = inputs["descriptors0"].shape[1] == inputs["descriptors1"].shape[1] == shape[1]
        return self._send(model, inputs, parameters, deadline) if fits else None

    def _inputs_of(self, model: str, deadline: Deadline) -> dict[str, tuple[np.dtype[Any], tuple[int, ...]]]:
        if (known := self._inputs.get(model)) is None or time.monotonic() > known.until:
            tensors = {}
            with contextlib.suppress(UnknownModel):
                tensors = self._connection.inputs(model + SUFFIX, deadline)
            self._inputs[model] = known = _Inputs(tensors, time.monotonic() + KNOWN_SECONDS)
        return known.tensors

    def _send(
        self, model: str, inputs: Mapping[str, NDArray[Any] | File], parameters: Mapping[str, str], deadline: Deadline
    ) -> Tensors | None:
        types = self._inputs_of(model, deadline)
        try:
            if answer := self._hand_over(model + SUFFIX, inputs, parameters, deadline):
                return answer
            # A build that matches in fp16 takes its descriptors so. One that overflows is refused as infinite.
            with np.errstate(over="ignore"):
                tensors = {
                    name: _as_tensor(images.encode(x.path, x.path))
                    if isinstance(x, File)
                    else np.asarray(x, types[name][0])
                    for name, x in inputs.items()
                }
            return self._connection.infer(model + SUFFIX, tensors, parameters, deadline)
        except (UnknownModel, KeyError):
            # Another of the servers, or a reloaded one, has another build.
            self._inputs.pop(model, None)
            return None

    def _hand_over(
        self, model: str, inputs: Mapping[str, NDArray[Any] | File], parameters: Mapping[str, str], deadline: Deadline
    ) -> Tensors | None:
        if not (region := self._shared_region()):
            return None
        with region.holding(inputs) as places:
            for _ in range(MOST_OFFERS if places else 0):
                reply = self._connection.infer(model, region.message(places or {}), parameters, deadline)
                if "address" not in (answer := handoff.unpack(reply[handoff.OUTPUT])):
                    return answer
                if not region.offer(answer["address"].item().decode()):
                    # It runs under another account, or behind a tunnel or in a container.
                    self._apart_until = max(self._apart_until, time.monotonic() + KNOWN_SECONDS)
                    break
        return None

    def _shared_region(self) -> Region | None:
        with self._lock:
            if time.monotonic() < self._apart_until:
                return None
            try:
                self._region = self._region or Region()
            except OSError:
                # A sandbox or a limit on memory forbids it.
                self._apart_until = float("inf")
            return self._region


def file_of(image: ImageLike, label: str) -> File | bytes:
    """A file on disk is left to be read once it is known where to."""
    if isinstance(image, str | os.PathLike):
        with contextlib.suppress(OSError, ValueError):
            status = os.stat(path := os.path.expanduser(image))  # noqa: PTH111, PTH116
            if stat.S_ISREG(status.st_mode) and 0 < status.st_size <= images.MAX_IMAGE_BYTES:
                return File(path, status.st_size)
    return images.encode(image, label)


def _as_tensor(content: bytes) -> NDArray[np.uint8]:
    return np.frombuffer(content, np.uint8)[None]
