"""Sorts a stream of pairs into those of features, which share requests, and those with an image, which go alone."""

import contextlib
import reprlib
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from matchserve.errors import InputError
from matchserve.images import UNREADABLE, ImageLike, SupportsArray, as_array, encode
from matchserve.ordered import Job, Window
from matchserve.results import Features, Matches
from matchserve.streaming.server_cache import Outcome, ServerCache, Side, settle

Pair = Sequence[ImageLike | Features]

# The server is given this much work ahead. More would only bring timeouts, and a backlog after Ctrl-C.
BACKLOG_SECONDS = 1.0
# A pair's work grows with the square of its keypoints, from the server's smallest bucket up.
FEWEST_KEYPOINTS, USUAL_KEYPOINTS = 256, 1024


class _Queued(NamedTuple):
    pair: Pair
    # Its images are copied, since the caller could change them before their turn. What is no pair has no sides.
    sides: list[Any]


@dataclass(frozen=True)
class PairStream:
    """The two functions take images by the names of their arguments."""

    match_images: Callable[[Mapping[str, ImageLike]], Matches]
    extract: Callable[[Mapping[str, ImageLike]], Features]
    cache: ServerCache

    def run(
        self,
        pairs: Iterable[Pair],
        in_flight: int,
        timeout: float,
        on_error: Callable[[Pair, InputError], object] | None,
    ) -> Generator[Matches, None, None]:
        window = Window(self._match, in_flight, min(BACKLOG_SECONDS, timeout / 4))
        with contextlib.closing(window.run(map(self._job, pairs))) as outcomes:
            for queued, outcome in outcomes:
                if isinstance(outcome, Matches):
                    yield outcome
                elif on_error:
                    on_error(queued.pair, outcome)
                else:
                    raise outcome

    def _job(self, pair: Pair) -> Job[_Queued]:
        is_pair = isinstance(pair, Sequence | np.ndarray) and not isinstance(pair, str | bytes) and len(pair) == 2
        sides = [self.cache.side(x) if isinstance(x, Features) else _copied(x) for x in pair] if is_pair else []
        if len(_features_among(sides)) < 2:
            return Job(_Queued(pair, sides), USUAL_KEYPOINTS**2)
        keypoints = max(len(sides[0].features), len(sides[1].features), FEWEST_KEYPOINTS)
        new_bytes = sum(side.features.descriptors.nbytes for side in sides if side.is_new)
        return Job(_Queued(pair, sides), keypoints**2, new_bytes, self.cache.largest_batch)

    def _match(self, batch: list[_Queued]) -> Sequence[Outcome]:
        pair, sides = batch[0]
        if not sides:
            return [InputError(f"pairs holds {reprlib.repr(pair)}; give two images or Features for each pair")]
        if len(features := _features_among(sides)) == 2:
            return self.cache.match([queued.sides for queued in batch])
        try:
            if not features:
                return [self.match_images({"image0": sides[0], "image1": sides[1]})]
            return self.cache.match([[x if isinstance(x, Side) else Side(self.extract({"image": x})) for x in sides]])
        except InputError as error:
            return [error]
        finally:
            settle(features)


def _features_among(sides: Sequence[object]) -> list[Side]:
    return [side for side in sides if isinstance(side, Side)]


def _copied(image: Any) -> Any:
    """What cannot be copied is left to be refused in its turn."""
    with contextlib.suppress(*UNREADABLE):
        if isinstance(image, bytearray | memoryview):
            return bytes(image)
        if isinstance(image, Image.Image):
            # A copy would lose a TIFF's tags.
            return encode(image, "image")
        if isinstance(image, SupportsArray):
            return np.array(as_array(image))
    return image
