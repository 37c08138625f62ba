"""Memory shared with a server on this machine and account, so that files and features need not go through gRPC.

The region is a memfd, which has no name to be opened by. A server's process gets it over a Unix socket, and only once
the kernel has said that it runs under this account.
"""

import bisect
import contextlib
import json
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
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from matchserve.transport.wire import Tensors

INPUT, OUTPUT = "handoff", "handoff_reply"
IS_POSSIBLE = sys.platform == "linux" and hasattr(os, "memfd_create")
# Only the pages that have been used take memory. A request that finds no room goes through gRPC.
REGION_BYTES, ALIGNMENT = 256 << 20, 64
ADDRESS = re.compile("matchserve-[0-9a-f]{32}")
OFFER_SECONDS = 5
CREDENTIALS, TABLE_LENGTH = struct.Struct("3i"), struct.Struct("<I")


class File(NamedTuple):
    """It is read straight into the region."""

    path: str
    nbytes: int


class Region:
    def __init__(self) -> None:
        import fcntl

        self._file = os.fdopen(os.memfd_create("matchserve", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "rb", 0)
        os.fchmod(self._file.fileno(), 0o600)
        os.ftruncate(self._file.fileno(), REGION_BYTES)
        fcntl.fcntl(self._file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        self._memory = mmap.mmap(self._file.fileno(), REGION_BYTES)
        self._token = secrets.token_hex(16)
        self._lock = threading.Lock()
        # The start and end of each part that is in use, in order.
        self._used = [(REGION_BYTES, REGION_BYTES)]
        self._connections: dict[str, socket.socket] = {}

    def close(self) -> None:
        """The servers let go of the memory, and this process does once no call is using it."""
        with self._lock:
            for connection in self._connections.values():
                connection.close()
            self._file.close()

    @contextlib.contextmanager
    def holding(self, inputs: Mapping[str, NDArray[Any] | File]) -> Iterator[dict[str, Any] | None]:
        """Where each input lies until the block ends. None if there is no room, or a file cannot be read."""
        sizes = [one.nbytes + ALIGNMENT - one.nbytes % ALIGNMENT for one in inputs.values()]
        if not (part := self._take(sum(sizes))):
            yield None
            return
        try:
            offsets = np.cumsum([part[0], *sizes]).tolist()
            places = {name: self._write(one, at) for (name, one), at in zip(inputs.items(), offsets, strict=False)}
            yield places if all(places.values()) else None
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

    def _write(self, one: NDArray[Any] | File, offset: int) -> tuple[str, tuple[int, ...], int] | None:
        if not isinstance(one, File):
            np.ndarray(one.shape, one.dtype, self._memory, offset)[...] = one
            return one.dtype.name, one.shape, offset
        with contextlib.suppress(OSError), open(one.path, "rb", 0) as file:  # noqa: PTH123
            # The byte more shows a file that has grown since it was measured.
            if file.readinto(memoryview(self._memory)[offset : offset + one.nbytes + 1]) == one.nbytes:
                return "uint8", (1, one.nbytes), offset
        return None


def unpack(reply: NDArray[np.uint8]) -> Tensors:
    """The outputs that a reply holds. From a process that lacks the region, that is only its `address`."""
    content = reply.tobytes()
    start = TABLE_LENGTH.size + TABLE_LENGTH.unpack_from(content)[0]
    fields = json.loads(content[TABLE_LENGTH.size : start])
    places = fields.pop("tensors").items()
    arrays: Tensors = {
        name: np.ndarray(shape, dtype, content, start + offset) for name, (dtype, shape, offset) in places
    }
    return arrays | {name: np.array([[text.encode()]], object) for name, text in fields.items()}
