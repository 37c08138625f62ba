"""Tensors from a client on this machine and account, through memory that the client shares with this process.

The client connects to this process's socket, and sends a random token with the descriptor of a sealed memfd. Its
requests then name that token, and where each tensor lies. The kernel says whose process has connected, and no other
account's is heard. So nothing is ever opened by name, and no one else can read the memory or learn its token.
"""

import contextlib
import fcntl
import json
import math
import mmap
import os
import secrets
import socket
import struct
import threading
import time

import numpy as np

from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.errors import BadInput

INPUT, OUTPUT = "handoff", "handoff_reply"
SOCKET_PREFIX = "matchserve-"
TOKEN_LENGTH = 32
TYPES = ("uint8", "int32", "float16", "float32")
CREDENTIALS, TABLE_LENGTH = struct.Struct("3i"), struct.Struct("<I")


class Regions:
    """A region lasts until its client closes the connection or ends."""

    def __init__(self) -> None:
        self.address = SOCKET_PREFIX + secrets.token_hex(TOKEN_LENGTH // 2)
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        # An abstract name leaves no file behind, and is seen only where loopback leads to this server.
        self._listener.bind(f"\0{self.address}")
        self._listener.listen()
        self._regions: dict[str, mmap.mmap] = {}
        threading.Thread(target=self._serve, name="handoff", daemon=True).start()

    def read(self, message: Array) -> tuple[Tensors, float] | None:
        """The tensors and the seconds since they were sent, or None if this process has not been given the region."""
        try:
            fields = json.loads(message.tobytes())
            if (region := self._regions.get(fields["region"])) is None:
                return None
            tensors = {name: _tensor(region, *place) for name, place in fields["tensors"].items()}
            return tensors, max(time.monotonic() - fields["sent"], 0)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
            raise BadInput(f"{INPUT} is not a message of matchserve.Client; send the tensors themselves") from error

    def _serve(self) -> None:
        while True:
            with contextlib.suppress(OSError, RuntimeError):
                threading.Thread(target=self._hold, args=[self._listener.accept()[0]], daemon=True).start()

    def _hold(self, connection: socket.socket) -> None:
        """Keep a client's region for as long as its connection lasts."""
        with connection, contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as cleanup:
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size)
            if CREDENTIALS.unpack(peer)[1] != os.geteuid():
                return
            token, descriptors, _, _ = socket.recv_fds(connection, TOKEN_LENGTH, 1)
            for descriptor in descriptors:
                cleanup.callback(os.close, descriptor)
            (descriptor,) = descriptors
            # Reading beyond the end of a file that has shrunk would kill this process.
            if len(token) == TOKEN_LENGTH and fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
                self._regions[token.decode()] = mmap.mmap(descriptor, 0, prot=mmap.PROT_READ)
                # A batch that is still reading the region keeps it mapped.
                cleanup.callback(self._regions.pop, token.decode(), None)
                connection.send(token)
                # A client speaks once, so anything more is its end.
                connection.recv(1)


def _tensor(region: mmap.mmap, dtype: str, shape: list[int], offset: int) -> Array:
    if dtype not in TYPES or len(shape) < 2 or min(shape) < 0:
        raise ValueError(dtype, shape)
    # Unlike the constructor, this holds a negative offset to the region too.
    return np.frombuffer(region, dtype, math.prod(shape), offset).reshape(shape)


def reply(answer: Tensors, **fields: str) -> Tensors:
    """One tensor in place of many, each of which would cost Triton 20 µs: a table in JSON, and then the arrays."""
    places, arrays, end = {}, [], 0
    for name, array in answer.items():
        if array.dtype.hasobject:
            fields[name] = array.item().decode()
        else:
            places[name], end = (array.dtype.str, array.shape, end), end + array.nbytes
            arrays.append(np.ascontiguousarray(array))
    table = json.dumps({"tensors": places, **fields}).encode()
    # The arrays that follow stay aligned.
    table += b" " * (-len(table) % 4)
    return {OUTPUT: np.frombuffer(b"".join([TABLE_LENGTH.pack(len(table)), table, *arrays]), np.uint8)[None]}  # type: ignore[list-item, unused-ignore]
