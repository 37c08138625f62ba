"""TLS and headers, checked here because gRPC reports a bad one only as a failure to connect."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matchserve.errors import InputError
from matchserve.files import PathLike

# The last is how Triton takes the key of a restricted API.
SECRET_HEADER = re.compile("auth|cookie|credential|key|passw|secret|session|signature|token|^triton-grpc-protocol-")


@dataclass(frozen=True, kw_only=True)
class Tls:
    """How to check the server, and what to show one that asks for a client's certificate. The files are PEM.

    Args:
        ca: The authority that signed the server's certificate. By default, the public ones that gRPC trusts.
        cert, key: This client's certificate and its key, which by default is in the same file.
        server_name: The name that the server's certificate must have. By default, the host of the first address.
    """

    ca: PathLike | None = None
    cert: PathLike | None = None
    key: PathLike | None = None
    server_name: str | None = None


def credentials(tls: Tls) -> Any:
    """gRPC's credentials for a channel."""
    import ssl

    import grpc

    if tls.key and not tls.cert:
        raise InputError(f"the TLS key {tls.key} has no certificate; give both")
    ca, cert, key = (os.path.expanduser(path) if path else None for path in (tls.ca, tls.cert, tls.key or tls.cert))  # noqa: PTH111
    contents = [_read(path) if path else None for path in (ca, key, cert)]
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if ca:
            context.load_verify_locations(ca)
    except ssl.SSLError as error:
        raise InputError(f"{ca} holds no PEM certificate; give that of the server's authority") from error
    try:
        if cert:
            # Without a password, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(cert, key, password="")
    except ssl.SSLError as error:
        raise InputError(f"{cert} and {key} are not a certificate and its key; give both as unencrypted PEM") from error
    return grpc.ssl_channel_credentials(*contents)


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}); give a PEM file") from error


def metadata(headers: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    """No message repeats a header, which may be a secret."""
    if not isinstance(headers, Mapping):
        raise InputError(f"headers is a {type(headers).__name__}; give a dict of names and values")
    for number, (name, value) in enumerate(headers.items(), 1):
        if not (isinstance(name, str) and re.fullmatch(r"(?ai)(?!grpc-)[\w.-]+(?<!-bin)", name)):
            raise InputError(
                f"header {number} has a name that gRPC does not take; give letters, digits, '-', '_' and '.', "
                "without grpc- in front or -bin behind"
            )
        if not (isinstance(value, str) and re.fullmatch("[ -~]*", value.strip())):
            raise InputError(f"the header {name} has a value that gRPC does not take; give one line of ASCII text")
    return tuple((name.lower(), value.strip()) for name, value in headers.items())


def require_no_secret(headers: Iterable[tuple[str, str]], url: str) -> None:
    for name, _ in headers:
        if SECRET_HEADER.search(name):
            raise InputError(
                f"the header {name} would go to {url} unencrypted; add --tls or tls=True, or if nobody else can read "
                "that network, say so with --trusted-network or trusted_network=True"
            )
