"""The methods of a client and of a loaded model. They check arguments and build results around a transport."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from matchserve.errors import BadImage, InputError
from matchserve.images import ImageLike, label_of, mask_file
from matchserve.model_info import ModelInfo, model_info
from matchserve.results import Features, Matches
from matchserve.streaming.pairs import Pair, PairStream
from matchserve.streaming.server_cache import ServerCache
from matchserve.tensors import as_inputs, as_parameters, feature_tensors, features_from, matches_between, matches_from
from matchserve.transport.protocol import Parameters, Tensors, Transport
from matchserve.transport.retries import Deadline

DEFAULT_TIMEOUT = 120.0
IN_FLIGHT = 32

Resize = int | Sequence[int]
Self = TypeVar("Self", bound="Matcher")


class Matcher(ABC):
    """What can be asked of a model, wherever it runs. `timeout` is the seconds that a call may take by default."""

    def __init__(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._timeout = timeout

    @abstractmethod
    def _transport(self) -> Transport: ...

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the connection, and any calls that are waiting for it."""
        self._transport().close()

    def models(self, *, timeout: float | None = None) -> list[str]:
        """The names that `match` takes as `model`. `timeout` is in seconds."""
        return self._transport().models(self._deadline(timeout))

    def describe(self, model: str | None = None, *, timeout: float | None = None) -> ModelInfo:
        """The defaults, the limits and the kind of `model`."""
        return model_info(self._transport().describe(model, self._deadline(timeout)))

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
        rotation: str = "auto",
        mask0: ImageLike | None = None,
        mask1: ImageLike | None = None,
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
            rotation: With "auto", quarter turns of image 1 are tried where the upright result is weak, and the
                result's `turns` says which was used. "none" matches the images as they are.
            mask0, mask1: No keypoint lies where an image's mask is zero. Each is given as an image is, in any depth,
                and has the size of its image as stored.
            timeout: The seconds that this call may take.
        """
        settings = as_parameters(resize, resize_filter, max_keypoints, keypoint_threshold, match_threshold)
        given = {"image0": image0, "image1": image1} | _masks(mask0=mask0, mask1=mask1)
        return matches_from(*self._send_images(model, given, settings | as_parameters(rotation=rotation), timeout))

    def extract(
        self,
        image: ImageLike,
        model: str | None = None,
        *,
        resize: Resize | None = None,
        resize_filter: str | None = None,
        max_keypoints: int | None = None,
        keypoint_threshold: float | None = None,
        mask: ImageLike | None = None,
        turns: int = 0,
        ignore_exif: bool = False,
        timeout: float | None = None,
    ) -> Features:
        """Find the features of `image`, so that it can be matched many times.

        Args:
            mask: No keypoint lies where it is zero.
            turns: The detector sees the upright image after so many quarter turns anticlockwise, from 0 to 3. The
                keypoints are in the stored image's pixels whatever this is.
            ignore_exif: Takes the stored pixels for upright, whatever the EXIF orientation says.

        The other arguments are those of `match`.
        """
        settings = as_parameters(resize, resize_filter, max_keypoints, keypoint_threshold)
        settings |= as_parameters(turns=turns or None, ignore_exif=ignore_exif or None)
        return features_from(*self._send_images(model, {"image": image} | _masks(mask=mask), settings, timeout))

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
        model, answer = self._transport().send_features(model, inputs, settings, self._deadline(timeout))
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
        rotation: str = "auto",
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
        of_images = settings | matching | as_parameters(rotation=rotation)
        stream = PairStream(
            lambda two: matches_from(*self._send_images(model, two, of_images, timeout)),
            lambda one: features_from(*self._send_images(model, one, settings, timeout)),
            ServerCache(
                lambda keys: self._transport().send_keys(model, keys, matching, deadline()),
                partial(self.max_batch_size, model, timeout=timeout),
            ),
        )
        return stream.run(pairs, int(in_flight), deadline().seconds, on_error)

    def identify(self, model: str | None = None, *, timeout: float | None = None) -> tuple[str, str]:
        """The name of `model`, and the fingerprint that its answers carry, which all the servers must share."""
        return self._transport().identify(model, self._deadline(timeout))

    def max_batch_size(self, model: str | None = None, *, timeout: float | None = None) -> int:
        """The most pairs of features that `model` matches at once. Four times this as `in_flight` keeps it busy."""
        return self._transport().max_batch_size(model, self._deadline(timeout))

    def infer(self, model: str, inputs: Mapping[str, ArrayLike], *, timeout: float | None = None) -> Tensors:
        """Run a `model` from `matchserve convert` on named `inputs`, which are cast to its types."""
        transport, deadline = self._transport(), self._deadline(timeout)
        outputs = transport.infer(model, as_inputs(inputs, transport.input_types(model, deadline), model), {}, deadline)
        # Callers expect to be able to write to plain arrays.
        return {name: array.copy() for name, array in outputs.items()}

    def _send_images(
        self, model: str | None, given: Mapping[str, ImageLike], settings: Parameters, timeout: float | None
    ) -> tuple[str, Tensors]:
        try:
            return self._transport().send_images(model, given, settings, self._deadline(timeout))
        except BadImage as error:
            # A model knows an image only by the name of its argument.
            raise BadImage(label_of(given.get(error.image), error.image), error.problem) from error

    def _deadline(self, timeout: float | None) -> Deadline:
        return Deadline(self._timeout if timeout is None else timeout)


def _masks(**masks: ImageLike | None) -> dict[str, ImageLike]:
    return {name: mask_file(mask, name) for name, mask in masks.items() if mask is not None}
