"""The Python client. It checks arguments and builds results, and leaves the sending to `transport.remote`."""

import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from matchserve.errors import InputError
from matchserve.images import ImageLike
from matchserve.results import Features, Matches
from matchserve.streaming.pairs import Pair, PairStream
from matchserve.streaming.server_cache import NO_KEYPOINTS, ServerCache
from matchserve.tensors import as_inputs, as_parameters, feature_tensors, features_from, matches_between, matches_from
from matchserve.transport.addresses import DEFAULT_PORT
from matchserve.transport.remote import Remote
from matchserve.transport.retries import RECONNECT_SECONDS, Deadline
from matchserve.transport.security import Tls
from matchserve.transport.wire import Tensors

DEFAULT_TIMEOUT = 120.0
IN_FLIGHT = 32

Resize = int | Sequence[int]


class Client:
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
        self._timeout = timeout
        self._connect = partial(
            Remote, url, tls=tls, headers=headers, trusted_network=trusted_network, reconnect_seconds=reconnect_seconds
        )
        self._remotes = {os.getpid(): self._connect()}

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own connection when it is first used."""
        return vars(self) | {"_remotes": {}}

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the connection, and any calls that are waiting for it."""
        self._remote().close()

    def models(self, *, timeout: float | None = None) -> list[str]:
        """The names that `match` takes as `model`. `timeout` is in seconds."""
        return self._remote().models("match", self._deadline(timeout))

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
        """Find the corresponding points of two photos. A setting that is left as None takes the model's default.

        Args:
            image0, image1: Each is a path, the bytes of a file, a Pillow image, or an array of grey or RGB pixels.
            model: One of `models()`. It may be left out where the server has only one.
            resize: -1 to keep the size, the length of the long side, or (width, height). By default, only an image
                over 1600 pixels long is shrunk. Keypoints are in the stored image's pixels whatever this is.
            resize_filter: "area", or "linear" for the pixels that SuperGlue's authors used.
            max_keypoints: How many of each image's best keypoints to keep, from 1 to 8192.
            keypoint_threshold: The score that a keypoint must exceed.
            match_threshold: The confidence that a match must exceed, from 0 to 1.
            timeout: The seconds that this call may take.
        """
        settings = as_parameters(resize, resize_filter, max_keypoints, keypoint_threshold, match_threshold)
        images = {"image0": image0, "image1": image1}
        return matches_from(*self._remote().send_images("match", model, images, settings, self._deadline(timeout)))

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
        """Find the features of `image`, so that it can be matched many times. The arguments are those of `match`."""
        settings, images = as_parameters(resize, resize_filter, max_keypoints, keypoint_threshold), {"image": image}
        return features_from(*self._remote().send_images("extract", model, images, settings, self._deadline(timeout)))

    def match_features(
        self,
        features0: Features,
        features1: Features,
        model: str | None = None,
        *,
        match_threshold: float | None = None,
        timeout: float | None = None,
    ) -> Matches:
        """Match `features0` to `features1`, each of up to 8192 keypoints. The other arguments are those of `match`."""
        inputs = feature_tensors(features0, 0) | feature_tensors(features1, 1)
        settings = as_parameters(match_threshold=match_threshold)
        model, answer = self._remote().send_features(model, inputs, settings, self._deadline(timeout))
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
        """Yield the matches of each pair, in order. It raises if the model's build changes among the features.

        Args:
            pairs: Each side is an image, which is copied as it is read, or `Features`, which are sent only once.
            timeout: The seconds that each request may take.
            in_flight: The most pairs that are read ahead.
            on_error: It is given a bad pair and its error, and that pair yields nothing. Without it, the pair raises.

        The other arguments are those of `match`.
        """
        if not (isinstance(in_flight, int | np.integer) and in_flight >= 1):
            raise InputError(f"in_flight is {in_flight!r}; give a whole number from 1 up")
        deadline = partial(self._deadline, timeout)
        settings = as_parameters(resize, resize_filter, max_keypoints, keypoint_threshold)
        matching = as_parameters(match_threshold=match_threshold)
        stream = PairStream(
            lambda two: matches_from(*self._remote().send_images("match", model, two, settings | matching, deadline())),
            lambda one: features_from(*self._remote().send_images("extract", model, one, settings, deadline())),
            ServerCache(
                lambda keys: self._remote().send_keys(model, keys, matching, deadline()),
                partial(self.max_batch_size, model, timeout=timeout),
            ),
        )
        return stream.run(pairs, int(in_flight), deadline().seconds, on_error)

    def identify(self, model: str | None = None, *, timeout: float | None = None) -> tuple[str, str]:
        """The name of `model`, and the fingerprint that its answers carry, which all the servers must share."""
        return self._remote().identify(model, NO_KEYPOINTS, self._deadline(timeout))

    def max_batch_size(self, model: str | None = None, *, timeout: float | None = None) -> int:
        """The most pairs of features that `model` matches at once. Four times this as `in_flight` keeps it busy."""
        return self._remote().max_batch_size(model, self._deadline(timeout))

    def infer(self, model: str, inputs: Mapping[str, ArrayLike], *, timeout: float | None = None) -> Tensors:
        """Run a `model` from `matchserve convert` on named `inputs`, which are cast to its types."""
        remote, deadline = self._remote(), self._deadline(timeout)
        outputs = remote.infer(model, as_inputs(inputs, remote.input_types(model, deadline), model), {}, deadline)
        # Callers expect to be able to write to plain arrays.
        return {name: array.copy() for name, array in outputs.items()}

    def _remote(self) -> Remote:
        """Each process has its own, since a forked child must neither use nor close its parent's."""
        return self._remotes.get(os.getpid()) or self._remotes.setdefault(os.getpid(), self._connect())

    def _deadline(self, timeout: float | None) -> Deadline:
        return Deadline(self._timeout if timeout is None else timeout)
