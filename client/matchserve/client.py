"""The Python client."""

import os
import re
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from matchserve import images
from matchserve.errors import BadImage, InputError, MatchserveError, UnknownModel, require_one_build
from matchserve.images import ImageLike
from matchserve.results import Features, Matches
from matchserve.streaming.pairs import Pair, PairStream
from matchserve.streaming.server_cache import NO_KEYPOINTS, ServerCache
from matchserve.tensors import as_inputs, feature_tensors, features_from, matches_between, matches_from, origin_of
from matchserve.transport.addresses import DEFAULT_PORT
from matchserve.transport.connection import Connection
from matchserve.transport.direct import Direct, file_of
from matchserve.transport.retries import RECONNECT_SECONDS, Deadline
from matchserve.transport.security import Tls
from matchserve.transport.wire import Tensors

DEFAULT_TIMEOUT = 120.0
SUFFIXES = {"match": "", "extract": "_extract", "features": "_features", "cached": "_cached"}
IN_FLIGHT = 32
# gRPC does not say which server answered, but requests go round up to this many.
SERVERS_COMPARED = 16
RELOAD = "and restart it, or serve with --reload"

Answer = TypeVar("Answer")
Resize = int | Sequence[int]


class Client:
    """A connection to one or more matchserve servers, safe to share between threads.

    Requests go in turn to each address of `url`: a list, HOST:PORT,HOST:PORT, or a name with several DNS records.
    A busy server is tried again until the timeout, and one that has gone away for up to `reconnect_seconds`.
    `tls` is True or a `Tls`, and `headers` go with every request. One that holds a secret goes to another machine
    without TLS only if `trusted_network`. A Client can be pickled, and used in a forked child.

    Settings left as None take the model's defaults. `model` may be left out where the server has only one.
    `resize` is -1 to keep the size, the length of the long side, or (width, height); by default only images over
    1600 pixels long are shrunk. `resize_filter` is "area", or "linear" for the pixels that SuperGlue's authors used.
    `timeout` is in seconds, for the whole call.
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
        self._timeout = timeout
        options = {"tls": tls, "trusted_network": trusted_network, "reconnect_seconds": reconnect_seconds}
        self._connect = partial(Connection, url, headers=headers, **options)  # type: ignore[arg-type]
        self._only_model: dict[str, str] = {}
        self._links: dict[int, tuple[Connection, Direct]] = {}
        self._link()

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own connection when it is first used."""
        return vars(self) | {"_links": {}}

    def _link(self) -> tuple[Connection, Direct]:
        """This process's. A forked child must neither use nor close its parent's."""
        if (link := self._links.get(os.getpid())) is None:
            connection = self._connect()
            link = self._links.setdefault(os.getpid(), (connection, Direct(connection)))
        return link

    @property
    def _connection(self) -> Connection:
        return self._link()[0]

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for part in self._link():
            part.close()

    def models(self, *, timeout: float | None = None) -> list[str]:
        """The names that `match` takes as `model`."""
        return self._models("match", self._deadline(timeout))

    def match(
        self,
        image0: ImageLike,
        image1: ImageLike,
        model: str | None = None,
        *,
        resize: Resize | None = None,
        resize_filter: str | None = None,
        max_keypoints: int | None = None,
        keypoint_threshold: float | None = None,
        match_threshold: float | None = None,
        timeout: float | None = None,
    ) -> Matches:
        settings = {
            "resize": resize,
            "resize_filter": resize_filter,
            "max_keypoints": max_keypoints,
            "keypoint_threshold": keypoint_threshold,
            "match_threshold": match_threshold,
        }
        model, answer = self._send_images("match", model, {"image0": image0, "image1": image1}, settings, timeout)
        return matches_from(answer, model)

    def extract(
        self,
        image: ImageLike,
        model: str | None = None,
        *,
        resize: Resize | None = None,
        resize_filter: str | None = None,
        max_keypoints: int | None = None,
        keypoint_threshold: float | None = None,
        timeout: float | None = None,
    ) -> Features:
        settings = {
            "resize": resize,
            "resize_filter": resize_filter,
            "max_keypoints": max_keypoints,
            "keypoint_threshold": keypoint_threshold,
        }
        model, answer = self._send_images("extract", model, {"image": image}, settings, timeout)
        return features_from(answer, model)

    def match_features(
        self,
        features0: Features,
        features1: Features,
        model: str | None = None,
        *,
        match_threshold: float | None = None,
        timeout: float | None = None,
    ) -> Matches:
        """Up to 4096 keypoints a side, in any two counts."""
        inputs = feature_tensors(features0, 0) | feature_tensors(features1, 1)
        model, answer = self._send_features("features", model, match_threshold, timeout, inputs)
        return matches_between(features0, features1, model, answer)

    def match_many(
        self,
        pairs: Iterable[Pair],
        model: str | None = None,
        *,
        resize: Resize | None = None,
        resize_filter: str | None = None,
        max_keypoints: int | None = None,
        keypoint_threshold: float | None = None,
        match_threshold: float | None = None,
        timeout: float | None = None,
        in_flight: int = IN_FLIGHT,
        on_error: Callable[[Pair, InputError], object] | None = None,
    ) -> Generator[Matches, None, None]:
        """The matches of each pair, in order, reading at most `in_flight` pairs ahead. `timeout` is for each request.

        A side is an image or `Features`. One `Features` object crosses the wire once, and arrays are copied as they
        are read. A bad pair raises in its turn, or goes to `on_error` and yields nothing. So that results from
        features can be combined, a change of the model's fingerprint among them raises.
        """
        if not (isinstance(in_flight, int | np.integer) and in_flight >= 1):
            raise InputError(f"in_flight is {in_flight!r}; give a whole number from 1 up")
        seconds = self._deadline(timeout).seconds
        extraction: dict[str, Any] = {
            "resize": resize,
            "resize_filter": resize_filter,
            "max_keypoints": max_keypoints,
            "keypoint_threshold": keypoint_threshold,
            "timeout": timeout,
        }
        matcher = PairStream(
            partial(self.match, model=model, match_threshold=match_threshold, **extraction),
            partial(self.extract, model=model, **extraction),
            ServerCache(
                partial(self._send_features, "cached", model, match_threshold, timeout),
                partial(self.max_batch_size, model, timeout=timeout),
            ),
        )
        return matcher.run(pairs, int(in_flight), seconds, on_error)

    def identify(self, model: str | None = None, *, timeout: float | None = None) -> tuple[str, str]:
        """The model's name, and the fingerprint that its answers carry, which all the servers must share."""
        probes = range(1 if self._connection.is_local else SERVERS_COMPARED)
        answers = [self._send_features("cached", model, None, timeout, NO_KEYPOINTS) for _ in probes]
        name, fingerprints = answers[0][0], {origin_of(answer)["fingerprint"] for _, answer in answers}
        require_one_build(name, *fingerprints)
        if not (fingerprint := fingerprints.pop()):
            raise MatchserveError(f"the server at {self._connection.url} has an older matchserve; upgrade it")
        return name, fingerprint

    def max_batch_size(self, model: str | None = None, *, timeout: float | None = None) -> int:
        """The most pairs of features that the server matches at once. Four times this `in_flight` keeps it busy."""
        return self._call("cached", model, timeout, self._connection.max_batch_size)[1]

    def infer(self, model: str, inputs: Mapping[str, ArrayLike], *, timeout: float | None = None) -> Tensors:
        """Run a model from `matchserve convert`. Inputs are cast to its types, and scalars stay scalars."""
        deadline = self._deadline(timeout)
        try:
            types = {name: dtype for name, (dtype, _) in self._connection.inputs(model, deadline).items()}
        except UnknownModel as error:
            served = ", ".join(self._connection.models_with_role("converted", deadline)) or "none"
            raise UnknownModel(
                f"the server at {self._connection.url} has no model {model!r} (its converted ones are {served}); "
                f"add it with `matchserve convert` {RELOAD}"
            ) from error
        return self._connection.infer(model, as_inputs(inputs, types, model), {}, deadline)

    def _deadline(self, timeout: float | None) -> Deadline:
        return Deadline(self._timeout if timeout is None else timeout)

    def _models(self, role: str, deadline: Deadline) -> list[str]:
        return [name.removesuffix(SUFFIXES[role]) for name in self._connection.models_with_role(role, deadline)]

    def _send_images(
        self,
        role: str,
        model: str | None,
        given: Mapping[str, ImageLike],
        settings: Mapping[str, object],
        timeout: float | None,
    ) -> tuple[str, Tensors]:
        labels = {name: images.label_of(image, name) for name, image in given.items()}
        files = {name: file_of(image, labels[name]) for name, image in given.items()}
        (connection, direct), parameters = self._link(), _parameters(settings)

        def send(public: str, deadline: Deadline) -> Tensors:
            if answer := direct.send_files(public.removesuffix(SUFFIXES[role]), files, parameters, deadline):
                return answer
            contents = {
                name: x if isinstance(x, bytes) else images.encode(x.path, labels[name]) for name, x in files.items()
            }
            inputs = {name: np.array([[content]], object) for name, content in contents.items()}
            return connection.infer(public, inputs, parameters, deadline)

        try:
            return self._call(role, model, timeout, send)
        except BadImage as error:
            # The server knows an image only by the name of its tensor.
            raise BadImage(labels.get(error.image, error.image), error.problem) from error

    def _send_features(
        self, role: str, model: str | None, match_threshold: float | None, timeout: float | None, inputs: Tensors
    ) -> tuple[str, Tensors]:
        (connection, direct), parameters = self._link(), _parameters({"match_threshold": match_threshold})

        def send(public: str, deadline: Deadline) -> Tensors:
            name = public.removesuffix(SUFFIXES[role])
            answer = direct.send_features(name, inputs, parameters, deadline) if role == "features" else None
            return answer or connection.infer(public, inputs, parameters, deadline)

        try:
            return self._call(role, model, timeout, send)
        except InputError as error:
            # Triton itself refuses this one, in terms of its own shapes.
            found = re.search(rf"input '(descriptors\d)' for model '(.*)_{role}'. Expected \[-1,(\d+)", str(error))
            if not found:
                raise
            raise InputError(
                f"{found[1]} has width {inputs[found[1]].shape[1]}, and {found[2]} takes descriptors of width "
                f"{found[3]}; give features from the same kind of extractor"
            ) from error

    def _call(
        self, role: str, model: str | None, timeout: float | None, method: Callable[[str, Deadline], Answer]
    ) -> tuple[str, Answer]:
        """The model's name, and its answer. If the server does not have it, the error lists those that it has."""
        deadline = self._deadline(timeout)
        if model is None:
            model = self._only_model.get(role) or self._find_only_model(role, deadline)
        try:
            return model, method(f"{model}{SUFFIXES[role]}", deadline)
        except UnknownModel as error:
            self._only_model.pop(role, None)
            served = ", ".join(self._models(role, deadline)) or "none"
            raise UnknownModel(
                f"the server at {self._connection.url} has no model {model!r} (it has {served}); "
                f"choose one that it has, or add this one with `matchserve build` {RELOAD}"
            ) from error

    def _find_only_model(self, role: str, deadline: Deadline) -> str:
        names = self._models(role, deadline)
        if len(names) != 1:
            remedy = "name the model to use" if names else f"add one with `matchserve build` {RELOAD}"
            raise UnknownModel(f"the server at {self._connection.url} has {', '.join(names) or 'no models'}; {remedy}")
        return self._only_model.setdefault(role, names[0])


def _parameters(settings: Mapping[str, object]) -> dict[str, str]:
    """The server reads and checks every setting, so that plain Triton clients get the same messages."""
    return {name: _text(value) for name, value in settings.items() if value is not None}


def _text(setting: object) -> str:
    if isinstance(setting, Sequence | np.ndarray) and not isinstance(setting, str):
        return "x".join(map(str, setting))
    return str(setting)
