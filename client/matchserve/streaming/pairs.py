"""What is behind `Client.match_many`."""

import contextlib
import reprlib
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from matchserve.errors import InputError
from matchserve.images import UNREADABLE, ImageLike, SupportsArray, as_array, encode
from matchserve.results import Features, Matches
from matchserve.streaming.batches import Batches
from matchserve.streaming.server_cache import Outcome, ServerCache, Side, settle

Pair = Sequence[ImageLike | Features]

# A pair's work grows with the square of its keypoints, from the server's smallest bucket up.
FEWEST_KEYPOINTS, USUAL_KEYPOINTS = 256, 1024


@dataclass(slots=True)
class _Job:
    pair: Pair
    # The same, with images copied that the caller could change before their turn.
    copied: Pair
    # Those of its sides that are features.
    sides: list[Side]
    work: int = USUAL_KEYPOINTS**2
    new_bytes: int = 0
    largest_batch: int = 1


@dataclass(frozen=True)
class PairStream:
    match_images: Callable[[ImageLike, ImageLike], Matches]
    extract: Callable[[ImageLike], Features]
    cache: ServerCache

    def run(
        self,
        pairs: Iterable[Pair],
        in_flight: int,
        timeout: float,
        on_error: Callable[[Pair, InputError], object] | None,
    ) -> Generator[Matches, None, None]:
        with contextlib.closing(Batches(self._match, in_flight, timeout).run(map(self._job, pairs))) as outcomes:
            for job, outcome in outcomes:
                if isinstance(outcome, Matches):
                    yield outcome
                elif on_error and isinstance(outcome, InputError):
                    on_error(job.pair, outcome)
                else:
                    raise outcome

    def _job(self, pair: Pair) -> _Job:
        sides = [self.cache.side(side) for side in pair if isinstance(side, Features)] if _is_pair(pair) else []
        if len(sides) < 2:
            return _Job(pair, list(map(_copied, pair)) if _is_pair(pair) else pair, sides)
        keypoints = max(len(sides[0].features), len(sides[1].features), FEWEST_KEYPOINTS)
        new_bytes = sum(side.features.descriptors.nbytes for side in sides if side.is_new)
        return _Job(pair, pair, sides, keypoints**2, new_bytes, self.cache.largest_batch)

    def _match(self, jobs: list[_Job]) -> list[Outcome]:
        if len(jobs[0].sides) == 2:
            return self.cache.match([job.sides for job in jobs])
        (job,) = jobs
        try:
            return [self._match_with_an_image(job)]
        except InputError as error:
            return [error]
        finally:
            settle(job.sides)

    def _match_with_an_image(self, job: _Job) -> Outcome:
        if not _is_pair(job.pair):
            raise InputError(f"pairs holds {reprlib.repr(job.pair)}; give two images or Features for each pair")
        first, second = job.copied
        if not (isinstance(first, Features) or isinstance(second, Features)):
            return self.match_images(first, second)
        sides = [job.sides[0] if isinstance(side, Features) else Side(self.extract(side)) for side in job.copied]
        return self.cache.match([sides])[0]


def _copied(side: Any) -> Any:
    """What cannot be copied is left to be refused in its turn."""
    with contextlib.suppress(*UNREADABLE):
        if isinstance(side, bytearray | memoryview):
            return bytes(side)
        if isinstance(side, Image.Image):
            # A copy would lose a TIFF's tags.
            return encode(side, "image")
        if isinstance(side, SupportsArray):
            return np.array(as_array(side))
    return side


def _is_pair(pair: object) -> bool:
    return isinstance(pair, Sequence | np.ndarray) and not isinstance(pair, str | bytes) and len(pair) == 2
