"""The methods of a client and of a loaded model. They check arguments and build results around a transport."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from matchserve.errors import BadImage, InputError
from matchserve.feature_forms import is_record
from matchserve.fitting import Fitter, restored
from matchserve.images import ImageLike, label_of, mask_file
from matchserve.model_info import ModelInfo, model_info
from matchserve.results import Features, Matches, as_features
from matchserve.streaming.pairs import FeaturesLike, Pair, PairStream
from matchserve.tensors import as_inputs, as_parameters, features_from, matches_between, matches_from
from matchserve.transport.protocol import Parameters, Tensors, Transport
from matchserve.transport.retries import Deadline
from matchserve.versions import Version, pinned

DEFAULT_TIMEOUT = 120.0
IN_FLIGHT = 32
# What a model takes is asked again after this long, in case it has been rebuilt.
DESCRIPTION_SECONDS = 30

Resize = int | Sequence[int]
Self = TypeVar("Self", bound="Matcher")


class Matcher(ABC):
    """What can be asked of a model, wherever it runs. `timeout` is the seconds that a call may take by default."""

    def __init__(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._timeout = timeout
        self._described: dict[str | None, tuple[ModelInfo, float]] = {}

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

    def describe(
        self, model: str | None = None, *, model_version: Version = None, timeout: float | None = None
    ) -> ModelInfo:
        """The defaults, the limits and the kind of `model`."""
        return model_info(self._transport().describe(pinned(model, model_version), self._deadline(timeout)))

    def match(
        self,
        image0: ImageLike | FeaturesLike,
        image1: ImageLike | FeaturesLike,
        model: str | None = None,
        *,
        model_version: Version = None,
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
                Either may be `Features` instead, and then no turn is tried.
            model: One of `models()`. It may be left out where the server has only one.
            model_version: A number that was given to `matchserve build --version`. None is the default version.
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
        model = pinned(model, model_version)
        settings = as_parameters(resize, resize_filter, max_keypoints, keypoint_threshold, match_threshold)
        settings |= as_parameters(rotation=_checked(rotation))
        given: dict[str, Any] = {"image0": image0, "image1": image1}
        if not any(map(is_record, given.values())):
            return matches_from(*self._send_images(model, given | _masks(mask0=mask0, mask1=mask1), settings, timeout))
        extraction = as_parameters(resize, resize_filter, max_keypoints, keypoint_threshold)
        deadline, sides = self._deadline(timeout), []
        for side, (image, mask) in enumerate(zip(given.values(), (mask0, mask1), strict=True)):
            if not is_record(image):
                image = self._extract_side(model, side, image, mask, extraction, deadline.remaining)
            elif mask is not None:
                raise InputError(f"mask{side} is for an image; give it to `extract`, or index the features instead")
            sides.append(image)
        return self.match_features(
            sides[0], sides[1], model, match_threshold=match_threshold, timeout=deadline.remaining
        )

    def extract(
        self,
        image: ImageLike,
        model: str | None = None,
        *,
        model_version: Version = None,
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
        model = pinned(model, model_version)
        settings = as_parameters(resize, resize_filter, max_keypoints, keypoint_threshold)
        settings |= as_parameters(turns=turns or None, ignore_exif=ignore_exif or None)
        return features_from(*self._send_images(model, {"image": image} | _masks(mask=mask), settings, timeout))

    def match_features(
        self,
        features0: FeaturesLike,
        features1: FeaturesLike,
        model: str | None = None,
        *,
        model_version: Version = None,
        match_threshold: float | None = None,
        timeout: float | None = None,
    ) -> Matches:
        """Match `features0` to `features1`, each a `Features` or a dictionary that makes one.

        Past the model's `keypoint_limit`, only the best keypoints are matched, with a warning. The result's indices
        are those of the arrays given. The other arguments are those of `match`.
        """
        model = pinned(model, model_version)
        settings, deadline = as_parameters(match_threshold=match_threshold), self._deadline(timeout)
        fitter = self._fitter(model, timeout)
        first, second = (
            fitter.fit(as_features(features0, "features0"), 0),
            fitter.fit(as_features(features1, "features1"), 1),
        )
        model, answer = self._transport().send_features(model, first.sent, second.sent, settings, deadline)
        return restored(matches_between(first.sent, second.sent, model, answer), first, second)

    def match_many(
        self,
        pairs: Iterable[Pair],
        model: str | None = None,
        *,
        model_version: Version = None,
        resize: Resize | None = None,
        resize_filter: str | None = None,
        max_keypoints: int | None = None,
        keypoint_threshold: float | None = None,
        match_threshold: float | None = None,
        rotation: str = "auto",
        timeout: float | None = None,
        in_flight: int = IN_FLIGHT,
        on_error: Callable[[Pair, InputError], object] | None = None,
        same_thread: bool = False,
    ) -> Generator[Matches, None, None]:
        """Yield each pair's matches in order, as they are ready. It raises if the build changes among the features.

        Args:
            pairs: Each side is an image, which is copied as it is read, or `Features`, which are sent only once.
            timeout: The seconds that each request may take.
            in_flight: The most pairs that are read ahead.
            on_error: It is given a bad pair and its error, and that pair yields nothing. Without it, the pair raises.
            same_thread: Reads `pairs` in the caller's thread, as a source that uses SQLite needs. A result may then
                wait for the next pair. Otherwise, anything but a collection is read in a thread of its own.

        The other arguments are those of `match`.
        """
        if not (isinstance(in_flight, int | np.integer) and in_flight >= 1):
            raise InputError(f"in_flight is {in_flight!r}; give a whole number from 1 up")
        model = pinned(model, model_version)
        deadline = partial(self._deadline, timeout)
        settings = as_parameters(resize, resize_filter, max_keypoints, keypoint_threshold)
        matching = as_parameters(match_threshold=match_threshold)
        of_images = settings | matching | as_parameters(rotation=_checked(rotation))
        stream = PairStream(
            lambda two: matches_from(*self._send_images(model, two, of_images, timeout)),
            lambda side, image: self._extract_side(model, side, image, None, settings, timeout),
            self._transport().copied,
            self._fitter(model, timeout),
            self._transport().feature_cache(model, matching, deadline),
        )
        return stream.run(pairs, int(in_flight), deadline().seconds, on_error, same_thread=same_thread)

    def identify(
        self, model: str | None = None, *, model_version: Version = None, timeout: float | None = None
    ) -> tuple[str, str]:
        """The name of `model`, and the fingerprint that its answers carry, which all the servers must share."""
        return self._transport().identify(pinned(model, model_version), self._deadline(timeout))

    def max_batch_size(
        self, model: str | None = None, *, model_version: Version = None, timeout: float | None = None
    ) -> int:
        """The most pairs of features that `model` matches at once. Four times this as `in_flight` keeps it busy."""
        return self._transport().max_batch_size(pinned(model, model_version), self._deadline(timeout))

    def infer(
        self,
        model: str,
        inputs: Mapping[str, ArrayLike],
        *,
        model_version: Version = None,
        timeout: float | None = None,
    ) -> Tensors:
        """Run a `model` from `matchserve convert` on named `inputs`, which are cast to its types."""
        model = pinned(model, model_version)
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

    def _extract_side(
        self, model: str | None, side: int, image: Any, mask: Any, settings: Parameters, timeout: float | None
    ) -> Features:
        try:
            return features_from(*self._send_images(model, {"image": image} | _masks(mask=mask), settings, timeout))
        except BadImage as error:
            label = f"{error.image}{side}" if error.image in ("image", "mask") else error.image
            raise BadImage(label, error.problem) from error

    def _fitter(self, model: str | None, timeout: float | None) -> Fitter:
        def described_lately() -> ModelInfo:
            if not (known := self._described.get(model)) or time.monotonic() > known[1]:
                known = self.describe(model, timeout=timeout), time.monotonic() + DESCRIPTION_SECONDS
                self._described[model] = known
            return known[0]

        return Fitter(described_lately)

    def _deadline(self, timeout: float | None) -> Deadline:
        return Deadline(self._timeout if timeout is None else timeout)


def _checked(rotation: object) -> object:
    """A pair with features never takes this to the model, which would otherwise check it."""
    if not (isinstance(rotation, str) and rotation.strip().lower() in ("auto", "none")):
        raise InputError(f"rotation is {rotation!r}; give auto or none")
    return rotation


def _masks(**masks: ImageLike | None) -> dict[str, ImageLike]:
    return {name: mask_file(mask, name) for name, mask in masks.items() if mask is not None}
