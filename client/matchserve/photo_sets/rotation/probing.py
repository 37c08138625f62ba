"""Measures the angles between as few pairs as will connect the photos, on their previews."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np

from matchserve.photo_sets.extraction import LARGE_PREVIEW, SMALL_PREVIEW, Preview, SetExtractor, Shot
from matchserve.photo_sets.inputs.photo_set import Orientation, PhotoSet
from matchserve.photo_sets.matching import IdPair, PairMatcher
from matchserve.photo_sets.output.store import ResultStore
from matchserve.photo_sets.pairing.chooser import Partners
from matchserve.photo_sets.pairing.groups import connected_groups
from matchserve.photo_sets.pairing.orders import NamePair
from matchserve.photo_sets.progress import Progress
from matchserve.photo_sets.report import verification
from matchserve.photo_sets.rotation.angles import SAME_DEGREES, TURNED_DEGREES, Angle, clear_winner, fit_angle, wrapped
from matchserve.photo_sets.rotation.headings import headings
from matchserve.photo_sets.rotation.sift_angles import SiftAngles
from matchserve.photo_sets.rotation.solving import choose_angles
from matchserve.results import Floats
from matchserve_runtime.coherence import trust

# No other turn is tried on a pair if its angle is sure, and this share of its keypoints agree as it stands.
STRONG_SHARE = 0.15
# In a set that has turned photos, each tries more partners, so that wrong angles are outvoted.
FIRST_PARTNERS, PARTNERS_IF_TURNED, MOST_PARTNERS = 2, 6, 20
# In each round, a group that is still apart tries this many pairs that leave it, and one more for every four photos.
JOINING_ROUNDS, PAIRS_IN_A_ROUND = 2, 3


class Trial(NamedTuple):
    """A way to measure a pair: its second photo is turned by the first of `degrees`, and if need be by the others."""

    preview: Preview
    degrees: tuple[int, ...]
    # A group of more photos than this gets no tries to join the others.
    largest_group: float = math.inf


SMALL, LARGE = (Trial(preview, (0, 90, 180, 270)) for preview in (SMALL_PREVIEW, LARGE_PREVIEW))
DIAGONAL = Trial(SMALL_PREVIEW, (45, 135, 225, 315))
# SIFT needs no turning. The previews only say how the photos stand.
# Where they hold many photos together, those show no bare ground, and are likely a scene of their own.
BY_SIFT = Trial(SMALL_PREVIEW, (), largest_group=8)


class TurnFinder:
    """`fixed` has the orientations that may not change, and the photos of `unsettled` get one."""

    def __init__(
        self,
        photo_set: PhotoSet,
        extractor: SetExtractor,
        matcher: PairMatcher,
        store: ResultStore,
        fixed: Mapping[str, Orientation],
        unsettled: Sequence[str],
        progress: Progress,
    ) -> None:
        self._extractor, self._matcher, self._store = extractor, matcher, store
        self._fixed, self._names = fixed, [*fixed, *unsettled]
        self._sift = SiftAngles(photo_set)
        self._tried = defaultdict[Trial, set[frozenset[str]]](set)
        self._angles: dict[NamePair, Angle] = {}
        self._trials = progress.bar(count(), "Trying turns", None, "pair")

    def take_sequence(self, ids: Mapping[str, int]) -> None:
        """Judges each photo and the next by their whole features. Those that match well need no previews."""
        known = set(self._names)
        pairs = [pair for pair in pairwise(ids) if known >= set(pair) and not self._fixed.keys() >= set(pair)]
        sides = [(ids[first], ids[second]) for first, second in pairs]
        for (angle, is_strong), pair in zip(self._angles_of(sides, SMALL_PREVIEW.keypoints), pairs, strict=True):
            if is_strong:
                self._angles[pair] = angle
                self._tried[SMALL].add(frozenset(pair))

    def settle(self, likely_pairs: Callable[[bool], Partners], *, can_tilt: bool) -> dict[str, Orientation]:
        """`likely_pairs` ranks the partners of the unsettled photos, at more cost if it is told to be thorough."""
        with contextlib.closing(self._trials):
            likely = self._probe(likely_pairs, can_tilt)
        chosen = choose_angles(self._names, self._fixed, self._angles, likely, can_tilt=can_tilt)
        unsettled, measured = self._names[len(self._fixed) :], {name for pair in self._angles for name in pair}
        # A photo that matched nothing was most likely taken as those before and after it were.
        for before, name, after in zip(unsettled, unsettled[1:], unsettled[2:], strict=False):
            if name not in measured and abs(wrapped(chosen[before] - chosen[after])) <= SAME_DEGREES:
                chosen[name] = chosen[before]
        return {name: Orientation().rotated(chosen[name]) for name in unsettled}

    def _probe(self, likely_pairs: Callable[[bool], Partners], can_tilt: bool) -> dict[NamePair, int]:
        """Measures angles, and gives the likely pairs."""
        likely = self._ranked(likely_pairs(False))
        group_of = {name: group[0] for group in self._groups() for name in group}
        first = [pair for pair, rank in likely.items() if rank < FIRST_PARTNERS and len({*map(group_of.get, pair)}) > 1]
        involved = {name for pair in first for name in pair}
        shots = ((name, self._fixed.get(name, Orientation())) for name in self._names if name in involved)
        self._extractor.previews(shots, "Previewing")
        self._measure(first, SMALL)
        self._join(likely, SMALL)
        heading = headings(self._names, self._angles).values()
        if self._is_turned() or len(self._groups()) > 1 or max(heading) - min(heading) > 2 * TURNED_DEGREES:
            likely = self._ranked(likely_pairs(True)) | likely
            self._join(likely, SMALL)
        self._measure(self._suspects(likely), SMALL)
        # Photos that overlap little, or show bare fields, may need more detail.
        for trial in BY_SIFT, LARGE:
            if not self._is_turned():
                self._join(likely, trial)
        if self._is_turned():
            self._measure((pair for pair, rank in likely.items() if rank < PARTNERS_IF_TURNED), SMALL)
            for trial in (SMALL, BY_SIFT, DIAGONAL, LARGE) if can_tilt else (SMALL, BY_SIFT, LARGE):
                self._join(likely, trial, surely=True)
        return likely

    def _is_turned(self) -> bool:
        return any(angle.is_turned for angle in self._angles.values())

    def _ranked(self, partners: Partners) -> dict[NamePair, int]:
        """Each pair once, with its best rank, and the best first. Its second photo is one that may be turned."""
        ranks: dict[NamePair, int] = {}
        known = set(self._names)
        for rank in range(MOST_PARTNERS):
            for name, others in partners.items():
                if rank < len(others) and others[rank] in known and (name, others[rank]) not in ranks:
                    ranks[others[rank], name] = rank
        return ranks

    def _groups(self, *, surely: bool = False) -> list[list[str]]:
        pairs = [pair for pair, angle in self._angles.items() if angle.is_sure or not surely]
        return connected_groups(self._names, [*pairs, *pairwise(self._fixed)])

    def _join(self, likely: Mapping[NamePair, int], trial: Trial, *, surely: bool = False) -> None:
        for _ in range(JOINING_ROUNDS):
            if len(groups := self._groups(surely=surely)) == 1:
                return
            group_of = {name: number for number, group in enumerate(groups) for name in group}
            tries = [PAIRS_IN_A_ROUND + len(group) // 4 if len(group) <= trial.largest_group else 0 for group in groups]
            # The largest group is reached by the tries of the others.
            tries[0], pairs = 0, []
            for pair in sorted(likely, key=likely.__getitem__):
                ends = {group_of[name] for name in pair}
                if len(ends) == 2 and frozenset(pair) not in self._tried[trial] and any(tries[end] > 0 for end in ends):
                    pairs.append(pair)
                    for end in ends:
                        tries[end] -= 1
            self._measure(pairs, trial)

    def _suspects(self, likely: Iterable[NamePair]) -> list[NamePair]:
        """For each photo, a pair that a chain of small angles puts far apart, as a bend between two strips does."""
        heading, suspects = headings(self._names, self._angles), dict[str, NamePair]()
        group_of = {name: group[0] for group in connected_groups(self._names, self._angles) for name in group}
        # Where a pair has been measured as turned, no more proof is needed.
        proven = {group_of[pair[0]] for pair, angle in self._angles.items() if angle.is_turned}
        for first, second in likely:
            is_far = abs(wrapped(heading[second] - heading[first])) > TURNED_DEGREES
            if is_far and group_of[first] == group_of[second] and group_of[first] not in proven:
                suspects.setdefault(second, (first, second))
        return list(suspects.values())

    def _measure(self, wanted: Iterable[NamePair], trial: Trial) -> None:
        # In the order of the photos, previews are still loaded when they are needed again.
        place = {name: index for index, name in enumerate(self._names)}
        untried = {frozenset(pair): pair for pair in wanted if frozenset(pair) not in self._tried[trial]}
        pairs = sorted(untried.values(), key=lambda pair: (place[pair[1]], place[pair[0]]))
        self._tried[trial].update(map(frozenset, pairs))
        found = self._by_sift(pairs) if trial == BY_SIFT else self._by_turning(pairs, trial)
        for pair, angles in found.items():
            before = self._angles.get(pair) or self._angles.get(pair[::-1], Angle(0, 0))
            if (best := clear_winner(angles)) and best.support > before.support:
                self._angles.pop(pair[::-1], None)
                self._angles[pair] = best

    def _by_sift(self, pairs: Sequence[NamePair]) -> dict[NamePair, list[Angle]]:
        # SIFT needs OpenCV, as verification does.
        if not verification.IS_POSSIBLE:
            return {}
        shots = ((name, self._fixed.get(name, Orientation())) for pair in pairs for name in pair)
        ids = self._extractor.previews(shots, None, BY_SIFT.preview)
        views = {name: self._store.outline(one).view for (name, _), one in ids.items()}
        pairs = [pair for pair in pairs if views.keys() >= set(pair)]
        found = zip(self._sift.between(pairs, views), self._trials, strict=False)
        return {pair: [angle] for (pair, angle), _ in found}

    def _by_turning(self, pairs: Sequence[NamePair], trial: Trial) -> dict[NamePair, list[Angle]]:
        at_first = list(self._fit(pairs, trial.degrees[:1], trial.preview))
        found = {pair: [angle] for pair, angle, _ in at_first}
        weak = [pair for pair, _, is_strong in at_first if not is_strong]
        for pair, angle, _ in self._fit(weak, trial.degrees[1:], trial.preview):
            found[pair].append(angle)
        return found

    def _fit(
        self, pairs: Sequence[NamePair], turns: Sequence[int], preview: Preview
    ) -> Iterator[tuple[NamePair, Angle, bool]]:
        """Each pair's angle as it stands, found with its second photo turned, and whether that result is strong."""

        def shots_of(pair: NamePair, degrees: int) -> tuple[Shot, Shot]:
            first, second = (self._fixed.get(name, Orientation()) for name in pair)
            return (pair[0], first), (pair[1], second.rotated(degrees))

        trials = {(pair, degrees): shots_of(pair, degrees) for pair in pairs for degrees in turns}
        ids = self._extractor.previews((shot for shots in trials.values() for shot in shots), None, preview)
        sides = {
            trial: (ids[first], ids[second])
            for trial, (first, second) in trials.items()
            if first in ids and second in ids
        }
        fitted = self._angles_of(list(sides.values()), preview.keypoints)
        for (angle, is_strong), (pair, degrees) in zip(fitted, sides, strict=True):
            next(self._trials)
            # A photo that only the server can read is shown at the nearest quarter turn, whatever is asked.
            if not (degrees % 90 and 0 in self._store.outline(sides[pair, degrees][1]).view.to_image[:, :2]):
                yield pair, Angle(wrapped(angle.degrees - degrees), angle.support), is_strong

    def _angles_of(self, sides: Sequence[IdPair], most: int) -> Iterator[tuple[Angle, bool]]:
        """Between the views of these features, each with whether it is strong. About `most` keypoints are judged."""

        # In a sequence, each pair begins with the photo that ended the one before.
        @lru_cache(2)
        def points(feature_id: int) -> tuple[Floats, int]:
            view = self._store.outline(feature_id).view
            return view.from_image(self._store.keypoints(feature_id)), max(view.size)

        if not sides:
            return
        with contextlib.closing(self._matcher.match(sides.__iter__)) as results:
            for (matches0, scores0, _), (first, second) in zip(results, sides, strict=True):
                (points0, _), (points1, long_side) = points(first), points(second)
                every = max(1, len(points0) // most)
                matched = np.flatnonzero(matches0[::every] >= 0) * every
                angle = fit_angle(points0[matched], points1[matches0[matched]], long_side)
                trusted = angle.support * every * trust(scores0[matches0 >= 0])
                has_share = trusted >= STRONG_SHARE * min(len(points0), len(points1))
                yield angle, angle.is_sure and has_share and abs(angle.degrees) <= SAME_DEGREES
