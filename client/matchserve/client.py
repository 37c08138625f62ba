"""The client of a server. Its methods are those of `Matcher`, and it leaves the sending to `transport.remote`."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from matchserve.matcher import DEFAULT_TIMEOUT, Matcher
from matchserve.transport.addresses import DEFAULT_PORT
from matchserve.transport.protocol import Transport
from matchserve.transport.retries import RECONNECT_SECONDS
from matchserve.transport.security import Tls


class Client(Matcher):
    """A connection to one or more matchserve servers. Threads may share it, and it survives pickling and forking.

    Args:
        url: HOST:PORT, a list of them, or a name with several DNS records. Requests go to each address in turn.
        timeout: The seconds that a call may take, with its retries, unless it is given a `timeout` of its own.
        tls: True to trust the public authorities, or a `Tls` with the files to use.
        headers: These go with every request.
        trusted_network: Lets a header that holds a secret go to another machine without TLS.
        reconnect_seconds: How long to wait for a server that has answered before and is now away.
    """

    def __init__(
        self,
        url: str | Sequence[str] = f"localhost:{DEFAULT_PORT}",
        *,
        timeout: float = DEFAULT_TIMEOUT,
        tls: bool | Tls = False,
        headers: Mapping[str, str] | None = None,
        trusted_network: bool = False,
        reconnect_seconds: float = RECONNECT_SECONDS,
    ) -> None:
        # Importing gRPC takes longer than all the rest of this package.
        from matchserve.transport.remote import Remote

        super().__init__(timeout)
        self._connect = partial(
            Remote, url, tls=tls, headers=headers, trusted_network=trusted_network, reconnect_seconds=reconnect_seconds
        )
        self._remotes = {os.getpid(): self._connect()}

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own connection when it is first used."""
        return vars(self) | {"_remotes": {}}

    def _transport(self) -> Transport:
        """Each process has its own, since a forked child must neither use nor close its parent's."""
        return self._remotes.get(os.getpid()) or self._remotes.setdefault(os.getpid(), self._connect())
