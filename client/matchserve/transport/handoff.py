"""Memory shared with a server on this machine and account, so that files and features need not go through gRPC.

The region is a memfd, which has no name to be opened by. A server's process gets it over a Unix socket, and only once
the kernel has said that it runs under this account.
"""

import bisect
import contextlib
import json
import math
import mmap
import os
import re
import secrets
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matchserve.images import ImageFile
from matchserve.transport.connection import Connection
from matchserve.transport.protocol import Parameters, Tensors
from matchserve.transport.retries import Deadline

INPUT, OUTPUT = "handoff", "handoff_reply"
IS_POSSIBLE = sys.platform == "linux" and hasattr(os, "memfd_create")
# Only the pages that have been used take memory. A request that finds no room goes through gRPC.
REGION_BYTES, ALIGNMENT = 256 << 20, 64
TOKEN_LENGTH = 32
ADDRESS = re.compile(f"matchserve-[0-9a-f]{{{TOKEN_LENGTH}}}")
OFFER_SECONDS, RETRY_SECONDS = 5, 30
# Each of a model's processes must be given the region, and a request may meet a new one each time.
MOST_OFFERS = 3
CREDENTIALS, TABLE_LENGTH = struct.Struct("3i"), struct.Struct("<I")


Inputs = Mapping[str, NDArray[Any] | ImageFile]


class Handoff:
    """Sends requests through the region, which it makes on first use and offers to each process that lacks it."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock = connection, threading.Lock()
        self._region: Region | None = None
        self._unusable_until = 0.0 if connection.is_local and IS_POSSIBLE else math.inf

    def close(self) -> None:
        with self._lock:
            self._unusable_until = math.inf
            if self._region:
                self._region.close()
            self._region = None

    def infer(self, model: str, inputs: Inputs, parameters: Parameters, deadline: Deadline) -> Tensors | None:
        """Return None if the inputs must go through gRPC instead."""
        if not (region := self._usable_region()):
            return None
        with region.holding(inputs) as places:
            for _ in range(MOST_OFFERS if places else 0):
                reply = self._connection.infer(model, region.message(places), parameters, deadline)
                if "address" not in (answer := unpack(reply[OUTPUT])):
                    return answer
                if not region.offer(answer["address"].item().decode()):
                    # The server runs under another account, or behind a tunnel or in a container.
                    self._unusable_until = max(self._unusable_until, time.monotonic() + RETRY_SECONDS)
                    break
        return None

    def _usable_region(self) -> "Region | None":
        with self._lock:
            if time.monotonic() < self._unusable_until:
                return None
            try:
                self._region = self._region or Region()
            except OSError:
                # A sandbox or a limit on memory forbids it.
                self._unusable_until = math.inf
            return self._region


class Region:
    def __init__(self) -> None:
        import fcntl

        self._file = os.fdopen(os.memfd_create("matchserve", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "rb", 0)
        os.fchmod(self._file.fileno(), 0o600)
        os.ftruncate(self._file.fileno(), REGION_BYTES)
        fcntl.fcntl(self._file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        self._memory = mmap.mmap(self._file.fileno(), REGION_BYTES)
        self._token = secrets.token_hex(TOKEN_LENGTH // 2)
        self._lock = threading.Lock()
        # This lists the start and end of each part that is in use, in order.
        self._used = [(REGION_BYTES, REGION_BYTES)]
        self._connections: dict[str, socket.socket] = {}

    def close(self) -> None:
        """The servers let go of the memory, and this process does once no call is using it."""
        with self._lock:
            for connection in self._connections.values():
                connection.close()
            self._file.close()

    @contextlib.contextmanager
    def holding(self, inputs: Inputs) -> Iterator[dict[str, Any]]:
        """Give each input's place until the block ends, or none if there is no room, or a file cannot be read."""
        sizes = [one.nbytes + ALIGNMENT - one.nbytes % ALIGNMENT for one in inputs.values()]
        if not (part := self._take(sum(sizes))):
            yield {}
            return
        try:
            offsets = np.cumsum([part[0], *sizes]).tolist()
            places = {name: self._write(one, at) for (name, one), at in zip(inputs.items(), offsets, strict=False)}
            yield places if all(places.values()) else {}
        finally:
            with self._lock:
                self._used.remove(part)

    def message(self, places: Mapping[str, Any]) -> Tensors:
        fields = {"region": self._token, "tensors": places, "sent": time.monotonic()}
        return {INPUT: np.frombuffer(json.dumps(fields).encode(), np.uint8)[None]}

    def offer(self, address: str) -> bool:
        """Whether the process that listens there is this account's, and now has the region."""
        with self._lock:
            if address in self._connections or not ADDRESS.fullmatch(address):
                return address in self._connections
            self._forget_ended()
            connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            with contextlib.suppress(OSError, ValueError):
                connection.settimeout(OFFER_SECONDS)
                connection.connect(f"\0{address}")
                peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size)
                if CREDENTIALS.unpack(peer)[1] == os.geteuid():
                    socket.send_fds(connection, [self._token.encode()], [self._file.fileno()])
                    if connection.recv(len(self._token)):
                        connection.setblocking(False)
                        self._connections[address] = connection
                        return True
            connection.close()
            return False

    def _forget_ended(self) -> None:
        for address, connection in list(self._connections.items()):
            with contextlib.suppress(BlockingIOError):
                connection.recv(1)
                self._connections.pop(address).close()

    def _take(self, size: int) -> tuple[int, int] | None:
        with self._lock:
            start = 0
            for begins, ends in self._used:
                if begins - start >= size:
                    bisect.insort(self._used, part := (start, start + size))
                    return part
                start = ends
        return None

    def _write(self, one: NDArray[Any] | ImageFile, offset: int) -> tuple[str, tuple[int, ...], int] | None:
        if not isinstance(one, ImageFile):
            np.ndarray(one.shape, one.dtype, self._memory, offset)[...] = one
            return one.dtype.name, one.shape, offset
        with contextlib.suppress(OSError), open(one.path, "rb", 0) as file:  # noqa: PTH123
            # Asking for one more byte shows a file that has grown since it was measured.
            if file.readinto(memoryview(self._memory)[offset : offset + one.nbytes + 1]) == one.nbytes:
                return "uint8", (1, one.nbytes), offset
        return None


def unpack(reply: NDArray[np.uint8]) -> Tensors:
    """The outputs that a reply holds. From a process that lacks the region, that is only its `address`."""
    content = reply.ravel()
    start = TABLE_LENGTH.size + TABLE_LENGTH.unpack_from(content.data)[0]
    fields = json.loads(content[TABLE_LENGTH.size : start].tobytes())
    places = fields.pop("tensors").items()
    arrays: Tensors = {
        name: np.ndarray(shape, dtype, content, start + offset) for name, (dtype, shape, offset) in places
    }
    return arrays | {name: np.array([[text.encode()]], object) for name, text in fields.items()}
