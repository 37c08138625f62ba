"""What a graph of photos connects."""

from collections import defaultdict
from collections.abc import Iterable

from matchserve.photo_sets.pairing.orders import NamePair


def connected_groups(names: Iterable[str], pairs: Iterable[NamePair]) -> list[list[str]]:
    """The largest group comes first, and each keeps the order of `names`. Pairs with other photos are ignored."""
    parent = {name: name for name in names}

    def root(name: str) -> str:
        while parent[name] != name:
            parent[name] = parent[parent[name]]
            name = parent[name]
        return name

    for first, second in pairs:
        if first in parent and second in parent:
            parent[root(second)] = root(first)
    groups = defaultdict[str, list[str]](list)
    for name in parent:
        groups[root(name)].append(name)
    return sorted(groups.values(), key=len, reverse=True)


def partners_of_partners(good: Iterable[NamePair], tried: Iterable[NamePair], fewest: int) -> dict[str, set[str]]:
    """For each photo with under `fewest` good pairs, those two steps away with which it has not been tried."""
    partners = defaultdict[str, set[str]](set)
    for first, second in good:
        if first != second:
            partners[first].add(second)
            partners[second].add(first)
    found = {
        name: {far for near in own for far in partners[near]} - own - {name}
        for name, own in partners.items()
        if len(own) < fewest
    }
    for first, second in tried:
        found.get(first, set()).discard(second)
        found.get(second, set()).discard(first)
    return {name: others for name, others in found.items() if others}
