"""Nearest neighbours among photos, by their places on the earth or by their global descriptors."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matchserve.photo_sets.pairing.orders import NamePair

# Distances are computed for this many photos at once, so that memory grows with the set and not with its square.
ROWS_AT_ONCE = 512
EARTH_RADIUS_METRES = 6_371_000


class NeighbourIndex:
    """`vectors` has a row for each of `names`, and photos are near when their rows are."""

    def __init__(self, names: Sequence[str], vectors: NDArray[Any]) -> None:
        self.names, self._vectors = names, vectors
        self._row = {name: row for row, name in enumerate(names)}
        self._squares = np.einsum("nd,nd->n", vectors, vectors)

    @classmethod
    def of_places(cls, places: Mapping[str, tuple[float, float]]) -> "NeighbourIndex":
        """Each place is a latitude and a longitude. Heights are left out, since GPS measures them badly."""
        latitude, longitude = np.radians(np.reshape(list(places.values()), (-1, 2))).T
        directions = np.c_[np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)]
        metres = EARTH_RADIUS_METRES * (directions - directions[:1])
        # Among photos with the very same fix, those that were taken one after the other are the nearest.
        return cls(list(places), np.c_[metres, 1e-3 * np.arange(len(places))])

    def nearest(self, asking: Iterable[str], among: Container[str], count: int) -> dict[str, list[str]]:
        """For each photo of `asking` that the index has, up to `count` others of `among`, with the nearest first."""
        is_excluded = np.array([name not in among for name in self.names], bool)
        found = self._search(asking, lambda _: is_excluded, count)
        return {name: [other for _, other in others] for name, others in found}

    def bridges(self, groups: Sequence[Sequence[str]], tried: Iterable[NamePair], count: int) -> list[NamePair]:
        """For each group but the first, the `count` nearest pairs that leave it and have not been tried."""
        group_of = {name: number for number, group in enumerate(groups) for name in group}
        labels = np.array([group_of.get(name, -1) for name in self.names])
        partners = defaultdict[str, list[int]](list)
        for first, second in tried:
            if first in self._row and second in self._row:
                partners[first].append(self._row[second])
                partners[second].append(self._row[first])

        def is_excluded(name: str) -> NDArray[np.bool_]:
            excluded: NDArray[np.bool_] = (labels == group_of[name]) | (labels < 0)
            excluded[partners[name]] = True
            return excluded

        found = self._search((name for group in groups[1:] for name in group), is_excluded, count)
        pairs, of_group, of_photo = [], Counter[int](), Counter[str]()
        for _, name, other in sorted((far, name, other) for name, others in found for far, other in others):
            # One photo that looks like everything must not use up its group's tries.
            share = max(2, -(-count // len(groups[group_of[name]])))
            if of_group[group_of[name]] < count and of_photo[name] < share:
                of_group[group_of[name]] += 1
                of_photo[name] += 1
                pairs.append((name, other))
        return pairs

    def _search(
        self, asking: Iterable[str], is_excluded: Callable[[str], NDArray[np.bool_]], count: int
    ) -> Iterator[tuple[str, list[tuple[float, str]]]]:
        rows = [self._row[name] for name in asking if name in self._row]
        for start in range(0, len(rows), ROWS_AT_ONCE):
            block = rows[start : start + ROWS_AT_ONCE]
            for row, products in zip(block, self._vectors[block] @ self._vectors.T, strict=True):
                squared = self._squares[row] + self._squares - 2 * products
                squared[is_excluded(self.names[row])] = squared[row] = np.inf
                best = np.argpartition(squared, min(count, len(squared)) - 1)[:count].tolist()
                yield self.names[row], sorted((squared[one], self.names[one]) for one in best if squared[one] < np.inf)
