"""Sorts a stream of pairs into those of features, which share requests, and those with an image, which go alone."""

import contextlib
import reprlib
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from matchserve.errors import InputError
from matchserve.feature_forms import is_record
from matchserve.fitting import Fitted, Fitter, restored
from matchserve.images import ImageLike
from matchserve.ordered import Job, LiveWindow, Window
from matchserve.results import Features, Matches, as_features
from matchserve.streaming.server_cache import Outcome, Side, settle
from matchserve.transport.protocol import FeatureCache

FeaturesLike = Features | Mapping[str, Any]
Pair = Sequence[ImageLike | FeaturesLike]

# The server is given this much work ahead. More would only bring timeouts, and a backlog after Ctrl-C.
BACKLOG_SECONDS = 1.0
# A pair's work grows with the square of its keypoints, from the server's smallest bucket up.
FEWEST_KEYPOINTS, USUAL_KEYPOINTS = 256, 1024


class _Queued(NamedTuple):
    pair: Pair
    # Its images are copied, since the caller could change them before their turn.
    sides: Sequence[Any] = ()
    # By side, the features that the caller gave.
    fitted: Sequence[Fitted | None] = (None, None)
    fault: InputError | None = None


@dataclass(frozen=True)
class PairStream:
    # It takes the two by the names of their arguments.
    match_images: Callable[[Mapping[str, ImageLike]], Matches]
    # From a side's number and its image.
    extract: Callable[[int, ImageLike], Features]
    copied: Callable[[Any], Any]
    fitter: Fitter
    cache: FeatureCache

    def run(
        self,
        pairs: Iterable[Pair],
        in_flight: int,
        timeout: float,
        on_error: Callable[[Pair, InputError], object] | None,
        *,
        same_thread: bool,
    ) -> Generator[Matches, None, None]:
        # A collection keeps nobody waiting.
        kind = Window if same_thread or isinstance(pairs, Collection) else LiveWindow
        window = kind(self._match, in_flight, min(BACKLOG_SECONDS, timeout / 4))
        with contextlib.closing(window.run(map(self._job, pairs))) as outcomes:
            for queued, outcome in outcomes:
                if isinstance(outcome, Matches):
                    yield outcome
                elif on_error:
                    on_error(queued.pair, outcome)
                else:
                    raise outcome

    def _job(self, pair: Pair) -> Job[_Queued]:
        try:
            if not (isinstance(pair, Sequence | np.ndarray) and not isinstance(pair, str | bytes) and len(pair) == 2):
                raise InputError(f"pairs holds {reprlib.repr(pair)}; give two images or Features for each pair")
            fitted = [self._fitted(one, side) for side, one in enumerate(pair)]
        except InputError as error:
            return Job(_Queued(pair, fault=error), USUAL_KEYPOINTS**2)
        sides = [self.cache.side(fit.sent) if fit else self.copied(x) for x, fit in zip(pair, fitted, strict=True)]
        if len(_features_among(sides)) < 2:
            return Job(_Queued(pair, sides, fitted), USUAL_KEYPOINTS**2)
        keypoints = max(len(sides[0].features), len(sides[1].features), FEWEST_KEYPOINTS)
        new_bytes = sum(side.features.descriptors.nbytes for side in sides if side.is_new)
        return Job(_Queued(pair, sides, fitted), keypoints**2, new_bytes, self.cache.largest_batch)

    def _fitted(self, one: object, side: int) -> Fitted | None:
        return self.fitter.fit(as_features(one, f"features{side}"), side) if is_record(one) else None

    def _match(self, batch: list[_Queued]) -> Sequence[Outcome]:
        _, sides, fitted, fault = batch[0]
        if fault:
            return [fault]
        if len(features := _features_among(sides)) == 2:
            outcomes = self.cache.match([queued.sides for queued in batch])
            return [_restored(outcome, queued.fitted) for outcome, queued in zip(outcomes, batch, strict=True)]
        try:
            if not features:
                return [self.match_images({"image0": sides[0], "image1": sides[1]})]
            sides = [x if isinstance(x, Side) else Side(self.extract(side, x)) for side, x in enumerate(sides)]
            fitted = [fit or Fitted(x.features, x.features) for fit, x in zip(fitted, sides, strict=True)]
            return [_restored(self.cache.match([sides])[0], fitted)]
        except InputError as error:
            return [error]
        finally:
            settle(features)


def _features_among(sides: Sequence[object]) -> list[Side]:
    return [side for side in sides if isinstance(side, Side)]


def _restored(outcome: Outcome, fitted: Sequence[Fitted | None]) -> Outcome:
    first, second = fitted
    return restored(outcome, first, second) if isinstance(outcome, Matches) and first and second else outcome
