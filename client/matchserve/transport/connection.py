"""Calls to Triton over gRPC, with arrays in and out and its failures as our errors."""

import contextlib
import random
import re
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import grpc
import numpy as np
from tritonclient.grpc import MAX_GRPC_MESSAGE_SIZE, service_pb2, service_pb2_grpc

from matchserve import versions
from matchserve.errors import InputError, MatchserveError, UnknownModel
from matchserve.transport import addresses, security, wire
from matchserve.transport.addresses import Address
from matchserve.transport.failures import Cause, FailedCall
from matchserve.transport.forking import GATE
from matchserve.transport.protocol import Parameters, Tensors
from matchserve.transport.retries import RECONNECT_SECONDS, Deadline, Retries
from matchserve.transport.security import Tls

CONNECT_MILLISECONDS = 5000
# A build is spread over several Triton models, which add these to its name.
SUFFIXES = {"match": "", "extract": "_extract", "features": "_features", "cached": "_cached", "direct": "~direct"}
AFTER_BUILD_NAME = re.compile(rf"({versions.NUMBER.pattern})?({'|'.join(SUFFIXES.values())})$")
# Of several servers, one may lack a model for the moment, or know a version under its other name.
TRIES_AMONG_SERVERS = 16
# The server's configs carry this parameter, which tells its models from others on the same Triton.
ROLE_PARAMETER = "matchserve_role"
# A server whose request ids start with this mixes the id into its cache keys.
CLIENT_MARK = "matchserve:"
# A request whose id ends in this is answered with a description of the model too.
DESCRIBE_MARK = ":describe"
# A server that has vanished is noticed this long after its last sign of life: the wait for a ping, then for its answer.
KEEPALIVE_MILLISECONDS = 20_000, 10_000
# A request may wait in a queue for this share of its time. Started later, it might be answered after its caller left.
QUEUE_SHARE = 0.75
# Triton 2.51 can abort when it turns a request away just as the caller gives up, so a short call sets no such limit.
SHORTEST_WITH_QUEUE_LIMIT = 5


class TensorType(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


Signature = dict[str, TensorType]


def signature_of(metadata: Any) -> Signature:
    return {one.name: TensorType(np.dtype(wire.numpy_type(one.datatype)), tuple(one.shape)) for one in metadata.inputs}


class Connection:
    """One gRPC channel to all the servers of `url`. The arguments are those of `Client`."""

    def __init__(
        self,
        url: str | Sequence[str],
        *,
        tls: bool | Tls = False,
        headers: Mapping[str, str] | None = None,
        trusted_network: bool = False,
        reconnect_seconds: float = RECONNECT_SECONDS,
    ) -> None:
        servers = addresses.parse(url)
        if not isinstance(tls, bool | Tls):
            raise InputError(f"tls is a {type(tls).__name__}; give True, or a matchserve.Tls with the files to use")
        if not (isinstance(reconnect_seconds, int | float | np.number) and reconnect_seconds >= 0):
            raise InputError(f"reconnect_seconds is {reconnect_seconds!r}; give a number of seconds, or 0")
        self.url = ",".join(map(str, servers))
        self._tls, self._reconnect_seconds = bool(tls), reconnect_seconds
        self.is_local = len(servers) == 1 and servers[0].is_loopback
        self._request_id = CLIENT_MARK + secrets.token_hex(16)
        self._metadata = security.metadata(headers or {})
        if not (tls or trusted_network or all(server.is_loopback for server in servers)):
            security.require_no_secret(self._metadata, self.url)
        with GATE:
            self._channel = _channel(servers, Tls() if tls is True else tls or None, self.is_local)
        self._service = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        # It has no serialiser, so it takes and gives bytes.
        self._infer = self._channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        # These models have answered, so they are worth waiting for. "" stands for a call that is about no model.
        self._answered: set[str] = set()
        # These names, such as sift~v1, last answered as the plain name with Triton's own version number.
        self._numbered: dict[str, bool] = {}
        self._closed = threading.Event()

    def close(self) -> None:
        self._closed.set()
        with GATE:
            self._channel.close()

    def infer(self, model: str, inputs: Tensors, parameters: Parameters, deadline: Deadline) -> Tensors:
        seconds = deadline.remaining
        queue_seconds = QUEUE_SHARE * seconds if seconds > SHORTEST_WITH_QUEUE_LIMIT else 0
        request = wire.encode(model, inputs, parameters, self._request_id, queue_seconds)
        return wire.decode(self._call(self._infer, request, deadline, model))

    def infer_described(self, model: str, inputs: Tensors, deadline: Deadline) -> Tensors:
        request = wire.encode(model, inputs, {}, self._request_id + DESCRIBE_MARK)
        return wire.decode(self._call(self._infer, request, deadline, model))

    def ask(self, method: str, deadline: Deadline, about: str = "", **fields: object) -> Any:
        """Any other method of Triton's service, with the fields of its request. It waits for `about` to reload."""
        request = getattr(service_pb2, f"{method}Request")(**fields)
        return self._call(getattr(self._service, method), request, deadline, about)

    def inputs(self, model: str, deadline: Deadline) -> Signature:
        return signature_of(self.ask("ModelMetadata", deadline, model, name=model))

    def models_with_role(self, role: str, deadline: Deadline) -> list[str]:
        index = self.ask("RepositoryIndex", deadline, ready=True)
        configs = []
        for name in sorted({model.name for model in index.models}):
            # It may have been unloaded since.
            with contextlib.suppress(UnknownModel):
                configs.append(self.ask("ModelConfig", deadline, name=name).config)
        return [config.name for config in configs if config.parameters[ROLE_PARAMETER].string_value == role]

    def unloaded_models(self, deadline: Deadline) -> set[str]:
        """The Triton models that are in the server's repository and are not being served."""
        index = self.ask("RepositoryIndex", deadline).models
        return {model.name for model in index} - {model.name for model in index if model.state == "READY"}

    def _call(self, method: Callable[..., Any], request: object, deadline: Deadline, model: str) -> Any:
        retries, sent, misses = Retries(deadline, self._reconnect_seconds), request, 0
        if self._numbered and self._numbered.get(model):
            sent = _by_number(request, model)
        while not self._closed.is_set():
            try:
                with GATE:
                    response = method(sent, timeout=deadline.remaining, metadata=self._metadata)
            except grpc.RpcError as error:
                failure, has_answered = FailedCall(error.code().name, error.details() or ""), bool(self._answered)
                known, is_pinned = self._is_worth_waiting_for(model), bool(versions.split(model)[1])
                is_miss = failure.cause is Cause.UNLOADED and not known
                if is_pinned and failure.cause in (Cause.UNLOADED, Cause.UNKNOWN_MODEL):
                    # Alternating could keep step with the round robin, and give each server the wrong name every time.
                    is_numbered = sent is request if self.is_local else random.choice((False, True))
                    self._numbered[model], is_miss = is_numbered, True
                    sent = _by_number(request, model) if is_numbered else request
                    # A version that has answered is only away, whichever of its names was refused last.
                    if model in self._answered and failure.words.startswith("Request for unknown model"):
                        failure.cause = Cause.UNLOADED
                misses = misses + 1 if is_miss else 0
                if misses % (2 if self.is_local else TRIES_AMONG_SERVERS):
                    continue
                pause = retries.pause_after(failure, server_answered=has_answered, model_answered=known)
                if pause is None and not self._closed.is_set():
                    context = {"tls": self._tls, "has_answered": has_answered}
                    raise failure.as_error(self.url, deadline.seconds, **context) from error
                self._closed.wait(pause)
            except ValueError:
                # gRPC's answer when another thread has just closed the channel.
                if not self._closed.is_set():
                    raise
            else:
                self._answered.add(model)
                return response
        raise MatchserveError("this Client is closed; make a new one")

    def _is_worth_waiting_for(self, model: str) -> bool:
        """Whether a part of its build has answered. NAME~direct may be gone for good, and has the others to fall to."""
        builds = {AFTER_BUILD_NAME.sub("", name) for name in self._answered.copy()} - {""}
        return AFTER_BUILD_NAME.sub("", model) in builds and not model.endswith(SUFFIXES["direct"])


def _by_number(request: Any, model: str) -> Any:
    """The same request to the plain name, with the version in Triton's own field."""
    name, version = versions.split(model)
    if isinstance(request, bytes):
        # Of a field that is given twice, the later value counts.
        return request + service_pb2.ModelInferRequest(model_name=name, model_version=version).SerializeToString()
    return type(request)(name=name, version=version)


def _channel(servers: Sequence[Address], tls: Tls | None, is_local: bool) -> grpc.Channel:
    options: dict[str, object] = {
        "grpc.max_send_message_length": MAX_GRPC_MESSAGE_SIZE,
        "grpc.max_receive_message_length": MAX_GRPC_MESSAGE_SIZE,
        # Despite its name, this is how long gRPC gives a connection to open.
        "grpc.min_reconnect_backoff_ms": CONNECT_MILLISECONDS,
        # Notice a restarted server within a second, and keep other clients' failures out of this one.
        "grpc.initial_reconnect_backoff_ms": 100,
        "grpc.max_reconnect_backoff_ms": 1000,
        "grpc.use_local_subchannel_pool": 1,
        # Its default, 30 s, would outlast the retries when a name moves to new machines.
        "grpc.dns_min_time_between_resolutions_ms": 3000,
    }
    options["grpc.keepalive_time_ms"], options["grpc.keepalive_timeout_ms"] = KEEPALIVE_MILLISECONDS
    options["grpc.http2.ping_timeout_ms"] = KEEPALIVE_MILLISECONDS[1]
    if not is_local:
        options["grpc.lb_policy_name"] = "round_robin"
    if is_local or len(servers) > 1:
        # A proxy would be asked for the whole list as one host.
        options["grpc.enable_http_proxy"] = 0
    if tls and tls.server_name:
        options["grpc.default_authority"] = tls.server_name
    elif len(servers) > 1:
        options["grpc.default_authority"] = str(servers[0])
    if tls:
        return grpc.secure_channel(addresses.target(servers), security.credentials(tls), list(options.items()))
    return grpc.insecure_channel(addresses.target(servers), list(options.items()))
