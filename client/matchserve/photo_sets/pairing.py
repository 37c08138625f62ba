"""Which photos to match with which. Pairs are made as they are needed, since there may be millions."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

NamePair = tuple[str, str]
# A pairing is given the photos that could be read, and how many the caches hold. It gives the same pairs each time.
Pairing = Callable[[Sequence[str], int], Iterable[NamePair]]

LARGEST_BLOCK = 128


@dataclass(frozen=True)
class PhotoSet:
    folder: Path
    names: Sequence[str]
    pairing: Pairing
    # A pairs file may give photos these quarter turns anticlockwise.
    turns: Mapping[str, int] = field(default_factory=dict)


def exhaustive(names: Sequence[str], room: int) -> Iterator[NamePair]:
    """A block of photos stays in the caches while each later one is loaded once and matched with all of it."""
    for start in range(0, len(names), room):
        block = names[start : start + room]
        yield from combinations(block, 2)
        yield from ((name, later) for later in names[start + room :] for name in block)


def sequential(neighbours: int) -> Pairing:
    def pairs(names: Sequence[str], _room: int) -> Iterator[NamePair]:
        for index, name in enumerate(names):
            yield from ((name, other) for other in names[index + 1 : index + 1 + neighbours])

    return pairs


def listed(given: Iterable[NamePair]) -> Pairing:
    """A pair and its reverse count once, the way round that came first."""
    unique: dict[NamePair, None] = {}
    for pair in given:
        if (pair[1], pair[0]) not in unique:
            unique[pair] = None

    def pairs(names: Sequence[str], _room: int) -> Iterator[NamePair]:
        usable = set(names)
        return (pair for pair in unique if usable.issuperset(pair))

    return pairs


def joined(own: Pairing, own_names: Container[str], more: Pairing) -> Pairing:
    """The pairs of `own` among its own photos, then those of `more` that are not among them either way round."""

    def pairs(names: Sequence[str], room: int) -> Iterator[NamePair]:
        others = dict.fromkeys(more(names, room))
        for first, second in own([name for name in names if name in own_names], room):
            others.pop((first, second), None)
            others.pop((second, first), None)
            yield first, second
        yield from others

    return pairs


def of_two_photos(pairing: Pairing) -> Pairing:
    return lambda names, room: (pair for pair in pairing(names, room) if pair[0] != pair[1])
