"""Servers' addresses as people give them, to a gRPC target."""

import ipaddress
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from matchserve.errors import InputError, ServerUnavailable

DEFAULT_PORT = 8001


@dataclass(frozen=True)
class Address:
    # An IPv6 address is in brackets.
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        """The addresses that a server listens on to hear everyone also lead to this machine."""
        return bool(
            re.fullmatch(r"(?i)localhost\.?|127\.[\d.]+|0\.0\.0\.0|\[[0:]+1?\]|\[::ffff:127\.[\d.]+\]", self.host)
        )


def parse(url: str | Sequence[str]) -> list[Address]:
    """One or more, in a sequence or between commas."""
    given = url if isinstance(url, Sequence) and not isinstance(url, str) else [url]
    texts = [text for one in given for text in str(one or "").split(",") if text.strip()]
    return list(dict.fromkeys(map(_address, texts or [""])))


def _address(url: str) -> Address:
    """Also from what people paste: a scheme in front, a slash behind, no port or only one."""
    if url.strip().lstrip(":").isdecimal():
        url = f"localhost:{url.strip().lstrip(':')}"
    pattern = r"(?:grpc://|http://|dns:///)?(\[[0-9a-f:.]+\]|[\w.-]+)(?::(\d{1,5}))?/?"
    found = re.fullmatch(pattern, url.strip(), re.IGNORECASE)
    if not found or not 0 < int(found[2] or DEFAULT_PORT) < 65536:
        secure = ", and ask for TLS with --tls or tls=True" if re.match(r"\s*(https|grpcs):", url) else ""
        raise InputError(f"{url!r} is not a server address; give HOST:PORT, such as localhost:{DEFAULT_PORT}{secure}")
    return Address(found[1], int(found[2] or DEFAULT_PORT))


def target(addresses: Sequence[Address]) -> str:
    """gRPC looks up one name itself, again and again. A list it takes only as numbers, and all of one family."""
    if len(addresses) == 1:
        return f"dns:///{addresses[0]}"
    found = [(number, address.port) for address in addresses for number in _numbers(address)]
    if all(number.version == 4 for number, _ in found):
        return "ipv4:" + ",".join(f"{number}:{port}" for number, port in found)
    return "ipv6:" + ",".join(f"[{'::ffff:' * (number.version == 4)}{number}]:{port}" for number, port in found)


def _numbers(address: Address) -> list[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    try:
        records = socket.getaddrinfo(address.host.strip("[]"), address.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ServerUnavailable(f"cannot look up {address.host} ({error}); check its name, or leave it out") from error
    numbers = list(dict.fromkeys(ipaddress.ip_address(record[4][0]) for record in records))
    # A machine with both kinds would get a double share.
    return [number for number in numbers if number.version == 4] or numbers
