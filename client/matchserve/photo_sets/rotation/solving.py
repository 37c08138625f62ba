"""From the angles between some pairs to the angle at which the detector sees each photo."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matchserve.photo_sets.pairing.groups import connected_groups
from matchserve.photo_sets.pairing.orders import NamePair
from matchserve.photo_sets.rotation.angles import SAME_DEGREES, Angle, wrapped
from matchserve.photo_sets.rotation.headings import headings

# A hard pair, as over rows of crops, is taken to be worth half at the first angle, and an easy one at the second.
HALF_LOST_DEGREES = 18, 40
# A measured pair counts fully from this support on. One whose angle is only inferred counts this much.
FULL_SUPPORT, INFERRED_WEIGHT = 50, 0.3
# Any angle but a quarter turn costs time and resamples the photo, so it must gain this share of its pairs' worth.
TILT_COST = 0.04
# To begin with, a photo that is this near to a quarter turn takes it.
NEAR_ENOUGH_DEGREES = 10
# Of two solutions that are as good, the one that turns fewer photos wins, and then the one that keeps the first.
UNTURNED_BONUS = 1e-3
DEGREES_IN_A_STEP, MOST_SWEEPS = 5, 10


def choose_angles(
    names: Sequence[str],
    fixed: Container[str],
    angles: Mapping[NamePair, Angle],
    likely: Iterable[NamePair],
    *,
    can_tilt: bool = True,
) -> dict[str, int]:
    """The degrees that leave the measured and the `likely` pairs nearest to the same way up. The `fixed` get none."""
    heading, chosen = headings(names, angles), dict.fromkeys(names, 0)
    angles = {
        (first, second): angle
        for (first, second), angle in angles.items()
        if angle.is_sure or abs(wrapped(heading[second] - heading[first] - angle.degrees)) <= SAME_DEGREES
    }
    groups = connected_groups(names, angles)
    group_of = {name: number for number, group in enumerate(groups) for name in group}
    edges = defaultdict[int, dict[NamePair, tuple[float, float]]](dict)
    for pair, degrees in _inferred(likely, angles):
        edges[group_of[pair[0]]][pair] = degrees, INFERRED_WEIGHT
    for pair, (degrees, support) in angles.items():
        edges[group_of[pair[0]]][pair] = degrees, min(1, support / FULL_SUPPORT)
    turned = [(group_of[pair[0]], angle) for pair, angle in angles.items() if angle.is_turned]
    may_tilt = {number for number, angle in turned if angle.is_sure and can_tilt}
    for number in dict(turned):
        group = _Group(groups[number], fixed, edges[number], DEGREES_IN_A_STEP if number in may_tilt else 90)
        chosen.update(zip(groups[number], group.solve([heading[name] for name in groups[number]]), strict=True))
    return chosen


def _inferred(likely: Iterable[NamePair], angles: Mapping[NamePair, Angle]) -> Iterator[tuple[NamePair, float]]:
    """The angles of pairs that were not measured, through partners that both photos have.

    Along longer chains angles drift, as on a walk round a building. Full support is asked for, or one false pair
    between two scenes would speak for many.
    """
    partners = defaultdict[str, dict[str, Angle]](dict)
    for (first, second), angle in angles.items():
        partners[first][second], partners[second][first] = angle, Angle(-angle.degrees, angle.support)
    for first, second in likely:
        ways = [(there, partners[via][second]) for via, there in partners[first].items() if second in partners[via]]
        found = [Angle(there.degrees + on.degrees, min(there.support, on.support)) for there, on in ways]
        if second not in partners[first] and sum(angle.support for angle in found) >= FULL_SUPPORT:
            yield (first, second), max(found, key=lambda angle: angle.support).degrees


def _worth(degrees: NDArray[Any]) -> NDArray[Any]:
    """Of pairs that are left so far apart, from 0 to 1."""
    squared = np.square((degrees + 180) % 360 - 180)
    return np.asarray(sum(1 / (1 + np.square(squared / half**2)) for half in HALF_LOST_DEGREES) / 2)


class _Group:
    """Connected photos. Each edge has its pair's angle and a weight, and a photo may take any multiple of `step`."""

    def __init__(
        self, names: Sequence[str], fixed: Container[str], edges: Mapping[NamePair, tuple[float, float]], step: int
    ) -> None:
        place = {name: index for index, name in enumerate(names)}
        self._is_free, self._step = np.array([name not in fixed for name in names]), step
        self._first, self._second = np.array([[place[name] for name in pair] for pair in edges]).T
        self._degrees, self._weights = np.array(list(edges.values())).T
        self._edges_of: list[list[int]] = [[] for _ in names]
        for edge, ends in enumerate(zip(self._first, self._second, strict=True)):
            for end in ends:
                self._edges_of[end].append(edge)
        self._tilt_costs = TILT_COST * np.array([self._weights[own].sum() for own in self._edges_of])

    def solve(self, headings: Sequence[float]) -> list[int]:
        """Strips may be flown at any heading, so every heading is tried as the one to turn all photos towards."""
        starts = (self._nearest(towards - np.array(headings)) for towards in range(0, 360, DEGREES_IN_A_STEP))
        aligned = max(starts, key=self._score)
        # Headings drift along a chain, as around an object, and then it is better to start from no turns.
        best = max(map(self._improved, (np.zeros_like(aligned), aligned)), key=self._score)
        shifts = range(0, 360, self._step) if self._is_free.all() else [0]
        return list(max(((best + shift) % 360 for shift in shifts), key=self._score).tolist())

    def _nearest(self, wanted: NDArray[Any]) -> NDArray[Any]:
        quarters, steps = (step * np.rint(wanted / step).astype(int) for step in (90, self._step))
        return np.asarray(
            np.where(abs(wanted - quarters) <= NEAR_ENOUGH_DEGREES, quarters, steps) % 360 * self._is_free
        )

    def _score(self, chosen: NDArray[Any]) -> float:
        worth = self._weights @ _worth(self._degrees + chosen[self._second] - chosen[self._first])
        is_unturned = (chosen + 45) % 360 < 90
        bonus = UNTURNED_BONUS * (np.count_nonzero(is_unturned) + 0.5 * is_unturned[0])
        return float(worth - self._tilt_costs @ (chosen % 90 != 0) + bonus)

    def _improved(self, chosen: NDArray[Any]) -> NDArray[Any]:
        """Each photo in turn takes the angle that suits its partners best, until none changes."""
        chosen, options = chosen.copy(), np.arange(0, 360, self._step)
        for _ in range(MOST_SWEEPS):
            before = chosen.copy()
            for photo in np.flatnonzero(self._is_free):
                edges = self._edges_of[photo]
                first, second, degrees = self._first[edges], self._second[edges], self._degrees[edges]
                wanted = np.where(first == photo, chosen[second] + degrees, chosen[first] - degrees)
                worth = _worth(wanted - options[:, None]) @ self._weights[edges]
                chosen[photo] = options[(worth - self._tilt_costs[photo] * (options % 90 != 0)).argmax()]
            if np.array_equal(chosen, before):
                break
        return chosen
