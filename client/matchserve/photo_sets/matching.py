"""Matches pairs of stored features, taking from the store whatever has been matched before."""

import contextlib
import json
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from matchserve.errors import require_one_build
from matchserve.photo_sets.model import ServedModel
from matchserve.photo_sets.output.store import ResultStore
from matchserve.photo_sets.pairing.orders import LARGEST_BLOCK
from matchserve.results import Features, Floats, Indices, Matches

IdPair = tuple[int, int]

# The best keypoints of this many photos stay loaded, which is more than a block of such large features.
TRIMMED_PHOTOS = 48
# A query for each pair would slow a GPU, so a photo's stored pairs are looked up together. Two blocks may be under way.
LOOKED_UP_PHOTOS = 2 * LARGEST_BLOCK


class StoredMatches(NamedTuple):
    matches0: Indices
    matching_scores0: Floats
    is_from_earlier_run: bool


class PairMatcher:
    """Only keypoints that are `allowed` are matched, and the best if the model takes fewer. Indices are of them all."""

    def __init__(self, model: ServedModel, store: ResultStore, allowed: Mapping[int, NDArray[np.bool_]]) -> None:
        self._model, self._store, self._limit, self._allowed = model, store, model.import_limit, allowed
        self._settings = json.dumps(model.matching)
        self._last_earlier_pair = store.last_pair()
        self._count = cache(lambda feature_id: store.outline(feature_id).keypoints)
        self._trimmed: LRUCache[int, tuple[Features, Indices]] = LRUCache(TRIMMED_PHOTOS)
        self.computed = 0

    def match(self, pairs: Callable[[], Iterable[IdPair]]) -> Generator[StoredMatches, None, None]:
        """`pairs` is called twice, and must give the same each time."""
        store, last = self._store, self._store.last_pair()

        # What this call adds does not count, so that both passes over the pairs agree.
        stored_with = lru_cache(LOOKED_UP_PHOTOS)(lambda first: store.pair_numbers(first, self._settings, last))

        def stored_as(pair: IdPair) -> int | None:
            return stored_with(pair[0]).get(pair[1]) if last else None

        # This runs ahead of the loop below, and keeps the server busy while files are written.
        with contextlib.closing(self._compute(pair for pair in pairs() if not stored_as(pair))) as results:
            for pair in pairs():
                if number := stored_as(pair):
                    yield StoredMatches(*store.matches(number), number <= self._last_earlier_pair)
                else:
                    yield StoredMatches(*next(results), False)

    def match_ahead(self, pairs: Iterable[IdPair]) -> None:
        """Put the matches in the store, where `match` will find them."""
        deque(self._compute(pair for pair in pairs if not self._store.pair_number((*pair, self._settings))), 0)

    def _compute(self, pairs: Iterable[IdPair]) -> Generator[tuple[Indices, Floats], None, None]:
        model, asked = self._model, deque[IdPair]()

        def sides() -> Iterator[list[Features]]:
            for pair in pairs:
                asked.append(pair)
                yield [self._best(one)[0] for one in pair]

        results = model.client.match_many(
            sides(), model.name, in_flight=model.in_flight, same_thread=True, **model.matching
        )
        with contextlib.closing(results):
            for matches in results:
                require_one_build(model.name, model.fingerprint, matches.fingerprint)
                arrays = self._of_the_whole(pair := asked.popleft(), matches)
                self._store.add_matches((*pair, self._settings), *arrays)
                self.computed += 1
                yield arrays

    def _is_whole(self, feature_id: int) -> bool:
        return self._count(feature_id) <= self._limit and feature_id not in self._allowed

    def _best(self, feature_id: int) -> tuple[Features, Indices | None]:
        """The features to match, and their indices in the whole unless they are the whole."""
        if self._is_whole(feature_id):
            return self._store.features(feature_id), None
        if feature_id not in self._trimmed:
            whole = self._store.features(feature_id)
            ranked = np.argsort(-whole.scores, kind="stable")
            ranked = ranked[self._allowed[feature_id][ranked]] if feature_id in self._allowed else ranked
            kept = np.sort(ranked[: self._limit]).astype(np.int32)
            arrays = whole.keypoints[kept], whole.scores[kept], whole.descriptors[:, kept]
            self._trimmed[feature_id] = Features(*arrays, whole.image_size, whole.view), kept
        return self._trimmed[feature_id]

    def _of_the_whole(self, pair: IdPair, matches: Matches) -> tuple[Indices, Floats]:
        kept0, kept1 = (None if self._is_whole(one) else self._best(one)[1] for one in pair)
        # A -1 then picks itself.
        partners = matches.matches0 if kept1 is None else np.append(kept1, np.int32(-1))[matches.matches0]
        if kept0 is None:
            return partners, matches.matching_scores0
        matches0, scores0 = np.full(self._count(pair[0]), -1, np.int32), np.zeros(self._count(pair[0]), np.float32)
        matches0[kept0], scores0[kept0] = partners, matches.matching_scores0
        return matches0, scores0
