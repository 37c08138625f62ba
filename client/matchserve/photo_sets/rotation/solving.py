"""From the angles between some pairs to a quarter turn for every photo."""

import heapq
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matchserve.photo_sets.pairing.groups import connected_groups
from matchserve.photo_sets.pairing.orders import NamePair
from matchserve.photo_sets.rotation.angles import Angle, wrapped

# A pair is taken to be worth half at this angle, and next to nothing at a quarter turn.
HALF_LOST_DEGREES = 40
# Unless a pair was measured at more than this, no quarter turn would bring it nearer, and its group stays as it is.
TURNED_DEGREES = 45
# A measured pair counts fully from this support on. One whose angle is only inferred counts this much.
FULL_SUPPORT, INFERRED_WEIGHT = 50, 0.3
# Of two solutions that are as good, the one that turns fewer photos wins, and then the one that keeps the first.
UNTURNED_BONUS = 1e-3
HEADING_STEP, MOST_SWEEPS = 5, 10


def headings(names: Sequence[str], angles: Mapping[NamePair, Angle]) -> dict[str, float]:
    """Each photo's angle from the first of its group, along the best supported pairs: a maximum spanning tree."""
    edges = defaultdict[str, list[tuple[int, str, float]]](list)
    for (first, second), (degrees, support) in angles.items():
        edges[first].append((-support, second, degrees))
        edges[second].append((-support, first, -degrees))
    found: dict[str, float] = {}
    for root in names:
        frontier = [(0, root, 0.0)]
        while frontier:
            _, name, heading = heapq.heappop(frontier)
            if name not in found:
                found[name] = heading
                for rank, other, degrees in edges[name]:
                    heapq.heappush(frontier, (rank, other, heading + degrees))
    return found


def choose_turns(
    names: Sequence[str], fixed: Container[str], angles: Mapping[NamePair, Angle], likely: Iterable[NamePair]
) -> dict[str, int]:
    """The turns that leave the measured and the `likely` pairs nearest to the same way up. The `fixed` get none."""
    heading, turns = headings(names, angles), dict.fromkeys(names, 0)
    groups = connected_groups(names, angles)
    group_of = {name: number for number, group in enumerate(groups) for name in group}
    edges = defaultdict[int, dict[NamePair, tuple[float, float]]](dict)
    for first, second in likely:
        if group_of[first] == group_of[second] and (second, first) not in angles:
            edges[group_of[first]][first, second] = heading[second] - heading[first], INFERRED_WEIGHT
    for pair, (degrees, support) in angles.items():
        edges[group_of[pair[0]]][pair] = degrees, min(1, support / FULL_SUPPORT)
    for number in {group_of[pair[0]] for pair, angle in angles.items() if abs(wrapped(angle.degrees)) > TURNED_DEGREES}:
        group = _Group(groups[number], fixed, edges[number])
        turns.update(zip(groups[number], group.solve([heading[name] for name in groups[number]]), strict=True))
    return turns


class _Group:
    """`edges` gives each pair's angle and weight."""

    def __init__(
        self, names: Sequence[str], fixed: Container[str], edges: Mapping[NamePair, tuple[float, float]]
    ) -> None:
        place = {name: index for index, name in enumerate(names)}
        self._is_free = np.array([name not in fixed for name in names])
        self._first, self._second = np.array([(place[first], place[second]) for first, second in edges]).T
        degrees, weights = np.array(list(edges.values())).T
        left = (degrees[:, None] + 90 * np.arange(4) + 180) % 360 - 180
        # This is what each pair is worth when its second photo is turned 0 to 3 times more than its first.
        self._worth = weights[:, None] / (1 + (left / HALF_LOST_DEGREES) ** 4)
        self._edges_of: list[list[int]] = [[] for _ in names]
        for edge, ends in enumerate(zip(self._first, self._second, strict=True)):
            for end in ends:
                self._edges_of[end].append(edge)

    def solve(self, headings: Sequence[float]) -> list[int]:
        """Strips may be flown at any heading, so every heading is tried as the one to turn all photos towards."""
        starts = (
            np.rint((towards - np.array(headings)) / 90).astype(int) % 4 for towards in range(0, 360, HEADING_STEP)
        )
        aligned = max((turns * self._is_free for turns in starts), key=self._score)
        # Headings drift along a chain, as around an object, and then it is better to start from no turns.
        best = max(map(self._improved, (np.zeros_like(aligned), aligned)), key=self._score)
        shifts = range(4 if self._is_free.all() else 1)
        return list(max(((best + shift) % 4 for shift in shifts), key=self._score).tolist())

    def _score(self, turns: NDArray[Any]) -> float:
        worth = self._worth[np.arange(len(self._worth)), (turns[self._second] - turns[self._first]) % 4].sum()
        return float(worth + UNTURNED_BONUS * (np.count_nonzero(turns == 0) + 0.5 * (turns[0] == 0)))

    def _improved(self, turns: NDArray[Any]) -> NDArray[Any]:
        """Each photo in turn takes the turn that suits its partners best, until none changes."""
        turns, options = turns.copy(), np.arange(4)[:, None]
        for _ in range(MOST_SWEEPS):
            before = turns.copy()
            for photo in np.flatnonzero(self._is_free):
                edges = self._edges_of[photo]
                first, second = self._first[edges], self._second[edges]
                relative = np.where(first == photo, turns[second] - options, options - turns[first]) % 4
                turns[photo] = self._worth[edges, relative].sum(axis=1).argmax()
            if np.array_equal(turns, before):
                break
        return turns
