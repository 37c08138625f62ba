"""The pairs that follow from names alone. They are made as they are needed, since there may be millions."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import combinations

NamePair = tuple[str, str]
# A pairing is given the photos that could be read, and how many the caches hold. It gives the same pairs each time.
Pairing = Callable[[Sequence[str], int], Iterable[NamePair]]

LARGEST_BLOCK = 128
# More folders than this with the same file names are so many scenes, and no rig.
MOST_CAMERAS_IN_A_RIG = 32


def exhaustive(names: Sequence[str], room: int) -> Iterator[NamePair]:
    """A block of photos stays in the caches while each later one is loaded once and matched with all of it."""
    for start in range(0, len(names), room):
        block = names[start : start + room]
        yield from combinations(block, 2)
        yield from ((name, later) for later in names[start + room :] for name in block)


def against(queries: Container[str]) -> Pairing:
    """Every query with every other photo, in blocks of queries."""

    def pairs(names: Sequence[str], room: int) -> Iterator[NamePair]:
        asking = [name for name in names if name in queries]
        for start in range(0, len(asking), room):
            yield from (
                (query, name) for name in names if name not in queries for query in asking[start : start + room]
            )

    return pairs


def sequential(neighbours: int) -> Pairing:
    def pairs(names: Sequence[str], _room: int) -> Iterator[NamePair]:
        for index, name in enumerate(names):
            yield from ((name, other) for other in names[index + 1 : index + 1 + neighbours])

    return pairs


def rig_pairs(names: Sequence[str]) -> list[NamePair]:
    """The photos that a rig took at one moment: cam0/17.png with cam1/17.png, or left/left_17 with right/right_17."""
    folders, moments = defaultdict[str, int](int), defaultdict[str, list[str]](list)
    for name in names:
        folder, file = posixpath.split(name)
        stem, camera = posixpath.splitext(file)[0], posixpath.basename(folder)
        folders[folder] += 1
        moments[stem.removeprefix(f"{camera}_").removesuffix(f"_{camera}")].append(name)
    by_cameras = defaultdict[NamePair, list[NamePair]](list)
    for moment in moments.values():
        for first, second in combinations(moment if len(moment) <= MOST_CAMERAS_IN_A_RIG else (), 2):
            by_cameras[posixpath.dirname(first), posixpath.dirname(second)].append((first, second))
    # Two folders may share a name or two by chance. A rig's cameras share most.
    return [
        pair
        for (first, second), pairs in by_cameras.items()
        if first != second and len(pairs) >= max(2, min(folders[first], folders[second]) / 2)
        for pair in pairs
    ]


def in_blocks(given: Iterable[NamePair]) -> Pairing:
    """Each pair once, with its earlier photo first, in the order of `exhaustive`, which loads photos least often."""
    unordered = {frozenset(pair) for pair in given}

    def pairs(names: Sequence[str], room: int) -> Iterator[NamePair]:
        place = {name: index for index, name in enumerate(names)}
        places = [sorted(map(place.__getitem__, pair)) for pair in unordered if pair <= place.keys()]
        places.sort(key=lambda pair: (pair[0] // room, pair[1], pair[0]))
        return ((names[first], names[second]) for first, second in places)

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


def union(pairings: Sequence[Pairing]) -> Pairing:
    """Each pair once, either way round. The pairs of the last pairing are not kept in memory."""

    def pairs(names: Sequence[str], room: int) -> Iterator[NamePair]:
        seen: set[NamePair] = set()
        for pairing in pairings:
            for pair in pairing(names, room):
                if pair not in seen:
                    seen.update(() if pairing is pairings[-1] else (pair, pair[::-1]))
                    yield pair

    return pairings[0] if len(pairings) == 1 else pairs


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


def only(pairing: Pairing, is_wanted: Callable[[NamePair], bool]) -> Pairing:
    return lambda names, room: filter(is_wanted, pairing(names, room))
