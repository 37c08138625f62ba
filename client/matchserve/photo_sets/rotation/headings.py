"""From the angles between some pairs, a few of them wrong, to a heading for every photo."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from matchserve.photo_sets.pairing.orders import NamePair
from matchserve.photo_sets.rotation.angles import SAME_DEGREES, Angle, wrapped

SMOOTHING_SWEEPS = 30


def headings(names: Sequence[str], angles: Mapping[NamePair, Angle]) -> dict[str, float]:
    """Each photo's angle within its connected group. It adds up along a chain, past a full turn if need be."""
    return _smoothed(_joined(names, angles), angles)


def _joined(names: Sequence[str], angles: Mapping[NamePair, Angle]) -> dict[str, float]:
    """The best supported pairs join groups first. All the pairs between two groups vote on the angle between them."""
    edges = defaultdict[str, list[tuple[str, Angle]]](list)
    for (first, second), angle in angles.items():
        edges[first].append((second, angle))
        edges[second].append((first, Angle(-angle.degrees, angle.support)))
    heading, group_of = dict.fromkeys(names, 0.0), {name: [name] for name in names}
    for pair in sorted(angles, key=lambda pair: -angles[pair].support):
        smaller, larger = sorted((group_of[name] for name in pair), key=len)
        if smaller is larger:
            continue
        votes = [
            Angle(heading[other] - heading[name] - degrees, support)
            for name in smaller
            for other, (degrees, support) in edges[name]
            if group_of[other] is larger
        ]
        shift = _most_backed(votes)
        for name in smaller:
            heading[name] += shift
            group_of[name] = larger
        larger += smaller
    return heading


def _most_backed(votes: Sequence[Angle]) -> float:
    def backing(vote: Angle) -> tuple[int, int]:
        agreeing = (other for other in votes if abs(wrapped(other.degrees - vote.degrees)) <= SAME_DEGREES)
        return sum(other.support for other in agreeing), vote.support

    return max(votes, key=backing).degrees


def _smoothed(heading: dict[str, float], angles: Mapping[NamePair, Angle]) -> dict[str, float]:
    """Each photo moves towards what its pairs say, so that small errors do not add up. Wrong pairs have no say."""
    if not angles:
        return heading
    place, values = {name: index for index, name in enumerate(heading)}, np.array([*heading.values()])
    first, second = np.array([[place[name] for name in pair] for pair in angles]).T
    (degrees, support), ends = np.array([*angles.values()]).T, np.r_[first, second]
    for _ in range(SMOOTHING_SWEEPS):
        errors = (values[second] - values[first] - degrees + 180) % 360 - 180
        weights = np.tile(support * (abs(errors) <= SAME_DEGREES), 2)
        pull, total = (np.bincount(ends, one, len(values)) for one in (weights * np.r_[errors, -errors], weights))
        # Both photos of a pair move, so each goes half of the way.
        values += pull / np.maximum(total, 1) / 2
    return dict(zip(heading, values.tolist(), strict=True))
