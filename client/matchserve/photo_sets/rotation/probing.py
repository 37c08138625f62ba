"""Measures the angles between as few pairs as will connect the photos, on their previews."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count, pairwise

from matchserve.ordered import in_order
from matchserve.photo_sets.extraction import LARGE_PREVIEW, SMALL_PREVIEW, SetExtractor, Shot
from matchserve.photo_sets.inputs.photo_set import Orientation
from matchserve.photo_sets.matching import PairMatcher
from matchserve.photo_sets.output.store import ResultStore
from matchserve.photo_sets.pairing.chooser import Partners
from matchserve.photo_sets.pairing.groups import connected_groups
from matchserve.photo_sets.pairing.orders import NamePair
from matchserve.photo_sets.progress import Progress
from matchserve.photo_sets.rotation.angles import SAME_DEGREES, Angle, clear_winner, fit_angle, wrapped
from matchserve.photo_sets.rotation.solving import TURNED_DEGREES, choose_turns, headings
from matchserve.results import Floats, Indices

# No other turn is tried on a pair if this many of its matches, and this share of its keypoints, agree as it stands.
STRONG_COUNT, STRONG_SHARE = 40, 0.15
FIRST_PARTNERS, MOST_PARTNERS = 2, 20
# In each round, a group that is still apart tries this many pairs that leave it, and one more for every four photos.
JOINING_ROUNDS, PAIRS_IN_A_ROUND = 2, 3


class TurnFinder:
    """`fixed` has the orientations that may not change, and the photos of `unsettled` get one."""

    def __init__(
        self,
        extractor: SetExtractor,
        matcher: PairMatcher,
        store: ResultStore,
        fixed: Mapping[str, Orientation],
        unsettled: Sequence[str],
        progress: Progress,
    ) -> None:
        self._extractor, self._matcher, self._store = extractor, matcher, store
        self._fixed, self._names = fixed, [*fixed, *unsettled]
        self._tried: set[frozenset[str]] = set()
        self._angles: dict[NamePair, Angle] = {}
        self._preview = SMALL_PREVIEW
        self._trials = progress.bar(count(), "Trying turns", None, "pair")

    def settle(self, likely_pairs: Callable[[bool], Partners]) -> dict[str, Orientation]:
        """`likely_pairs` ranks the partners of the unsettled photos, at more cost if it is told to be thorough."""
        likely = self._ranked(likely_pairs(False))
        first = [pair for pair, rank in likely.items() if rank < FIRST_PARTNERS]
        involved = {name for pair in first for name in pair}
        shots = ((name, self._fixed.get(name, Orientation())) for name in self._names if name in involved)
        self._extractor.previews(shots, "Previewing")
        with contextlib.closing(self._trials):
            self._measure(first)
            self._join(likely)
            heading = headings(self._names, self._angles)
            if len(self._groups()) > 1 or max(heading.values()) - min(heading.values()) > 2 * TURNED_DEGREES:
                likely = self._ranked(likely_pairs(True)) | likely
                self._join(likely)
            self._measure(self._suspects(likely))
            # Photos that overlap little, or show bare fields, may need more detail.
            self._preview, self._tried = LARGE_PREVIEW, set()
            self._join(likely)
        turns = choose_turns(self._names, self._fixed, self._angles, likely)
        unsettled, measured = self._names[len(self._fixed) :], {name for pair in self._angles for name in pair}
        # A photo that matched nothing was most likely taken as those before and after it were.
        for before, name, after in zip(unsettled, unsettled[1:], unsettled[2:], strict=False):
            if name not in measured and turns[before] == turns[after]:
                turns[name] = turns[before]
        return {name: Orientation(0, turns[name]) for name in unsettled}

    def _ranked(self, partners: Partners) -> dict[NamePair, int]:
        """Each pair once, with its best rank, and the best first. Its second photo is one that may be turned."""
        ranks: dict[NamePair, int] = {}
        known = set(self._names)
        for rank in range(MOST_PARTNERS):
            for name, others in partners.items():
                if rank < len(others) and others[rank] in known and (name, others[rank]) not in ranks:
                    ranks[others[rank], name] = rank
        return ranks

    def _groups(self) -> list[list[str]]:
        return connected_groups(self._names, [*self._angles, *pairwise(self._fixed)])

    def _join(self, likely: Mapping[NamePair, int]) -> None:
        for _ in range(JOINING_ROUNDS):
            groups = self._groups()
            group_of = {name: number for number, group in enumerate(groups) for name in group}
            tries = [PAIRS_IN_A_ROUND + len(group) // 4 for group in groups]
            # The largest group is reached by the tries of the others.
            tries[0], pairs = 0, []
            for pair in sorted(likely, key=likely.__getitem__):
                ends = {group_of[name] for name in pair}
                if len(ends) == 2 and frozenset(pair) not in self._tried and any(tries[end] > 0 for end in ends):
                    pairs.append(pair)
                    for end in ends:
                        tries[end] -= 1
            self._measure(pairs)

    def _suspects(self, likely: Iterable[NamePair]) -> list[NamePair]:
        """For each photo, a pair that a chain of small angles puts far apart, as a bend between two strips does."""
        heading, suspects = headings(self._names, self._angles), dict[str, NamePair]()
        group_of = {name: group[0] for group in connected_groups(self._names, self._angles) for name in group}
        # Where a pair has been measured as turned, no more proof is needed.
        proven = {group_of[pair[0]] for pair, angle in self._angles.items() if abs(angle.degrees) > TURNED_DEGREES}
        for first, second in likely:
            is_far = abs(wrapped(heading[second] - heading[first])) > TURNED_DEGREES
            if is_far and group_of[first] == group_of[second] and group_of[first] not in proven:
                suspects.setdefault(second, (first, second))
        return list(suspects.values())

    def _measure(self, wanted: Iterable[NamePair]) -> None:
        pairs = list({frozenset(pair): pair for pair in wanted if frozenset(pair) not in self._tried}.values())
        # In the order of the photos, previews are still loaded when they are needed again.
        place = {name: index for index, name in enumerate(self._names)}
        pairs.sort(key=lambda pair: (place[pair[1]], place[pair[0]]))
        self._tried.update(map(frozenset, pairs))
        upright = list(self._fit(pairs, [0]))
        found = {pair: [angle] for pair, angle, _ in upright}
        weak = [pair for pair, _, is_strong in upright if not is_strong]
        for pair, angle, _ in self._fit(weak, [1, 2, 3]):
            found[pair].append(angle)
        self._angles |= {pair: best for pair, angles in found.items() if (best := clear_winner(angles))}

    def _fit(self, pairs: Sequence[NamePair], turns: Sequence[int]) -> Iterator[tuple[NamePair, Angle, bool]]:
        """Each pair's angle as it stands, found with its second photo turned, and whether that result is strong."""

        def shots_of(pair: NamePair, turn: int) -> tuple[Shot, Shot]:
            first, second = (self._fixed.get(name, Orientation()) for name in pair)
            return (pair[0], first), (pair[1], second.turned(turn))

        trials = {(pair, turn): shots_of(pair, turn) for pair in pairs for turn in turns}
        ids = self._extractor.previews((shot for shots in trials.values() for shot in shots), None, self._preview)
        sides = {
            trial: (ids[first], ids[second])
            for trial, (first, second) in trials.items()
            if first in ids and second in ids
        }

        def points(feature_id: int) -> tuple[Floats, int]:
            view = self._store.outline(feature_id).view
            return view.from_image(self._store.keypoints(feature_id)), max(view.size)

        def fit(job: tuple[Indices, tuple[Floats, int], tuple[Floats, int]]) -> tuple[Angle, bool]:
            matches0, (points0, _), (points1, long_side) = job
            angle = fit_angle(points0[matches0 >= 0], points1[matches0[matches0 >= 0]], long_side)
            needed = max(STRONG_COUNT, STRONG_SHARE * min(len(points0), len(points1)))
            return angle, angle.support >= needed and abs(angle.degrees) <= SAME_DEGREES

        if not sides:
            return
        with contextlib.closing(self._matcher.match(sides.values)) as results:
            jobs = (
                (one.matches0, points(first), points(second))
                for one, (first, second) in zip(results, sides.values(), strict=True)
            )
            with contextlib.closing(in_order(fit, jobs, min(8, os.cpu_count() or 1))) as fitted:
                for (angle, is_strong), (pair, turn) in zip(fitted, sides, strict=True):
                    next(self._trials)
                    yield pair, Angle(wrapped(angle.degrees - 90 * turn), angle.support), is_strong
