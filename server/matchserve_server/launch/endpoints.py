"""Where a server listens."""

import contextlib
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path

from matchserve_runtime.errors import BadInput

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class ServerTls:
    """A server's PEM files. With `client_ca`, a client must show a certificate that it signed."""

    certificate: Path
    key: Path
    client_ca: Path | None = None

    def options(self) -> list[str]:
        files = {"server-cert": self.certificate, "server-key": self.key, "root-cert": self.client_ca}
        mode = "--grpc-use-ssl-mutual=true" if self.client_ca else "--grpc-use-ssl=true"
        return [mode, *(f"--grpc-{name}={path.absolute()}" for name, path in files.items() if path)]

    def require_usable(self) -> None:
        """Check the files now, since Triton would load every model and then blame the port."""

        def refuse_password() -> str:
            raise OSError("the key is encrypted")

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.certificate, self.key, refuse_password)
        except OSError as error:
            raise BadInput(
                f"cannot use {self.certificate} with {self.key} ({error}); "
                "give --tls-cert a PEM certificate, and --tls-key its own key, unencrypted"
            ) from error
        try:
            if self.client_ca:
                context.load_verify_locations(self.client_ca)
        except OSError as error:
            raise BadInput(f"cannot use {self.client_ca} ({error}); give --tls-client-ca PEM certificates") from error


@dataclass(frozen=True)
class Endpoints:
    """The address and ports of a server. A port of None turns that service off."""

    host: str = LOOPBACK
    grpc_port: int = 8001
    http_port: int | None = 8000
    metrics_port: int | None = 8002
    tls: ServerTls | None = None

    @property
    def ports(self) -> dict[str, int | None]:
        return {"grpc": self.grpc_port, "http": self.http_port, "metrics": self.metrics_port}

    @property
    def url(self) -> str:
        """Where a client on this machine finds the gRPC service."""
        return f"{_bracketed(_reachable(self.host))}:{self.grpc_port}"

    @property
    def http_address(self) -> tuple[str, int | None]:
        return _reachable(self._host_of("http")), self.http_port

    def _host_of(self, service: str) -> str:
        # Triton's HTTP service has no TLS, and would be a way around it.
        return LOOPBACK if self.tls and service == "http" else self.host

    def options(self) -> list[str]:
        options = self.tls.options() if self.tls else []
        for service, port in self.ports.items():
            if port is None:
                options.append(f"--allow-{service}=false")
            else:
                host = _bracketed(self.host) if service == "grpc" else self._host_of(service)
                options += [f"--{service}-address={host}", f"--{service}-port={port}"]
        return options

    def require_usable(self) -> None:
        """Check the ports now, since Triton would find a busy one only after loading every model."""
        if self.tls:
            self.tls.require_usable()
        with contextlib.ExitStack() as held:
            for service, port in self.ports.items():
                if port is None:
                    continue
                host = self._host_of(service)
                family = socket.AF_INET6 if ":" in host else socket.AF_INET
                try:
                    held.enter_context(socket.create_server((host, port), family=family))
                except (OSError, OverflowError) as error:
                    raise BadInput(
                        f"cannot listen on {host} port {port} ({error}); choose another --{service}-port or --host"
                    ) from error

    def is_open(self, service: str) -> bool:
        """Triton listens only once its models are ready. Asking over gRPC could need a client's certificate."""
        if (port := self.ports[service]) is None:
            return True
        try:
            with socket.create_connection((_reachable(self._host_of(service)), port), timeout=2) as connection:
                # A free port can be handed to the caller, which then connects to itself.
                return bool(connection.getsockname() != connection.getpeername())
        except OSError:
            return False


def _reachable(host: str) -> str:
    return {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])
