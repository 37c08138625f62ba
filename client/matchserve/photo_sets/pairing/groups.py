"""The connected components of a graph of photos."""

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
