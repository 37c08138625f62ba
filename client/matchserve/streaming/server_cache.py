"""Matches through NAME_cached: many pairs to a request, and features by their keys once the server holds them."""

import struct
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from matchserve.errors import InputError, NotCached, UnknownModel, require_one_build
from matchserve.results import Features, Matches
from matchserve.tensors import feature_tensors, matches_between, origin_of
from matchserve.transport.protocol import Joined, Tensors

# An entry of `keys` that holds features has this mark, the width, the height and the count, then the three arrays.
PACKED_MARK, PACKED_HEADER = b"MSF1", struct.Struct("<4siiI")
MOST_REQUEST_BYTES = 40 * 10**6
# The second try adds the features that the first missed, but it may go to a server that lacks others.
TRIES_BY_KEY = 2
# This is the least that NAME_cached can be asked.
NO_KEYPOINTS = {"keys": np.array([[PACKED_HEADER.pack(PACKED_MARK, 1, 1, 0), b"@0"]], object)}

Outcome = Matches | InputError


@dataclass
class _Entry:
    key: bytes = b""
    # It is set once the first request that carried the features has ended, well or badly.
    settled: threading.Event = field(default_factory=threading.Event)


@dataclass(eq=False, slots=True)
class Side:
    features: Features
    entry: _Entry = field(default_factory=_Entry)
    # The first pair to use the features is the one that sends them.
    is_new: bool = True


Sides = Sequence[Side]


class ServerCache:
    """`send` takes tensors with their batch axis, and gives the model's name and its answer."""

    def __init__(self, send: Callable[[Tensors], tuple[str, Tensors]], max_batch_size: Callable[[], int]) -> None:
        self._send, self._ask_max_batch_size = send, max_batch_size
        self._entries: WeakKeyDictionary[Features, _Entry] = WeakKeyDictionary()
        self._max_batch_size: int | None = None
        self._fingerprints: set[str | None] = set()

    @property
    def largest_batch(self) -> int:
        """This is half of the server's, which then has room to join a small request to a full one."""
        return max(1, (self._max_batch_size or 1) // 2)

    def side(self, features: Features) -> Side:
        """Call this from one thread, in the order in which pairs go to `match`."""
        if entry := self._entries.get(features):
            return Side(features, entry, is_new=False)
        side = Side(features)
        self._entries[features] = side.entry
        return side

    def match(self, pairs: Sequence[Sides]) -> list[Outcome]:
        """The pairs that bring something new go first and wait for nothing, or a chain would run one at a time."""
        bringing = [index for index, (first, second) in enumerate(pairs) if first.is_new or second.is_new]
        others = sorted(set(range(len(pairs))).difference(bringing))
        try:
            outcomes = self._match_apart_on_failure([pairs[index] for index in bringing])
        finally:
            for index in bringing:
                settle(pairs[index])
        for side in (side for index in others for side in pairs[index] if not side.entry.key):
            side.entry.settled.wait()
        outcomes += self._match_apart_on_failure([pairs[index] for index in others])
        by_index = dict(zip(bringing + others, outcomes, strict=True))
        return [by_index[index] for index in range(len(pairs))]

    def _match_apart_on_failure(self, pairs: Sequence[Sides]) -> list[Outcome]:
        """The server refuses a request as a whole. Halving it finds the pairs that are at fault."""
        try:
            return list(self._match_together(pairs)) if pairs else []
        except InputError as error:
            if len(pairs) == 1 or isinstance(error, UnknownModel):
                return [error] * len(pairs)
        half = len(pairs) // 2
        return self._match_apart_on_failure(pairs[:half]) + self._match_apart_on_failure(pairs[half:])

    def _match_together(self, pairs: Sequence[Sides]) -> list[Matches]:
        if self._max_batch_size is None:
            self._max_batch_size = self._ask_max_batch_size()
        sides = [side for pair in pairs for side in pair]
        model, answer = self._send_until_found(sides)
        # Features from another model are the caller's own choice.
        made = {side.features.fingerprint for side in sides if side.features.model == model} - {None}
        self._fingerprints.update(made | {origin_of(answer)["fingerprint"]})
        require_one_build(model, *self._fingerprints)
        for side, key in zip(sides, answer["cached_keys"].flat, strict=True):
            side.entry.key = key
        return [
            matches_between(first.features, second.features, model, answer, row)
            for row, (first, second) in enumerate(pairs)
        ]

    def _send_until_found(self, sides: Sides) -> tuple[str, Tensors]:
        carried = {side.features for side in sides if not side.entry.key}
        for _ in range(TRIES_BY_KEY):
            try:
                return self._send(_inputs(sides, carried))
            except NotCached as error:
                carried.update(sides[position].features for position in error.entries)
        # With everything in it, the request succeeds whichever server gets it and whatever is evicted meanwhile.
        return self._send(_inputs(sides, {side.features for side in sides}))


def settle(sides: Iterable[Side]) -> None:
    """Let go of the pairs that wait for these to be sent."""
    for side in sides:
        if side.is_new:
            side.entry.settled.set()


def _inputs(sides: Sides, carried: Collection[Features]) -> Tensors:
    """Each entry is a key, or carried features, or the position at which they have already appeared."""
    if len(sides) > 2 and sum(features.descriptors.nbytes for features in carried) > MOST_REQUEST_BYTES:
        raise InputError("these features are too large for one request; send fewer pairs in it")
    entries: list[bytes | Joined] = []
    positions: dict[Features, int] = {}
    for position, side in enumerate(sides):
        if side.features not in carried:
            entries.append(side.entry.key)
        elif (first := positions.setdefault(side.features, position)) == position:
            entries.append(_packed(side.features))
        else:
            entries.append(b"@%d" % first)
    return {"keys": np.array(entries, object).reshape(-1, 2)}


def _packed(features: Features) -> Joined:
    *arrays, size = feature_tensors(features, 0).values()
    header = PACKED_HEADER.pack(PACKED_MARK, *size[0], len(features))
    return Joined([header, *(array.ravel().view(np.uint8).data for array in arrays)])
