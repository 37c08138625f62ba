"""Asks a running Triton about its models. It uses HTTP, which needs no client's certificate."""

import contextlib
import http.client
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import quote

ANSWER_SECONDS = 10


@dataclass(frozen=True)
class Status:
    host: str
    port: int | None
    headers: Mapping[str, str] = field(default_factory=dict)

    def is_ready(self, model: str) -> bool | None:
        """None where Triton does not say, because HTTP is off or its health API has a key."""
        return {200: True, 400: False, 404: False}.get(self._get(f"/v2/models/{quote(model)}/ready")[0])

    def parameter(self, model: str, key: str) -> str | None:
        """A parameter of the config with which the model is answering now."""
        code, body = self._get(f"/v2/models/{quote(model)}/config")
        parameters = json.loads(body).get("parameters", {}) if code == 200 else {}
        return str(parameters[key]["string_value"]) if key in parameters else None

    def held_connection(self) -> http.client.HTTPConnection | None:
        """A connection that Triton has accepted, and that stays open until it is closed."""
        if self.port is None:
            return None
        connection = http.client.HTTPConnection(self.host, self.port, timeout=1)
        try:
            connection.request("GET", "/v2/health/live")
            connection.getresponse().read()
        except (OSError, http.client.HTTPException):
            connection.close()
            return None
        return connection

    def _get(self, path: str) -> tuple[int, bytes]:
        if self.port is not None:
            connection = http.client.HTTPConnection(self.host, self.port, timeout=ANSWER_SECONDS)
            with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(connection):
                connection.request("GET", path, headers=dict(self.headers))
                response = connection.getresponse()
                return response.status, response.read()
        return 0, b""
