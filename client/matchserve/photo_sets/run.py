"""The stages of a run: settle each photo's turn, extract, choose pairs, match and verify them, and write."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

import numpy as np

from matchserve.errors import InputError
from matchserve.ordered import in_order
from matchserve.photo_sets.extraction import SetExtractor
from matchserve.photo_sets.formats import MatchedPair, Photos, Side
from matchserve.photo_sets.inputs.photo_set import Orientation, PhotoSet
from matchserve.photo_sets.matching import IdPair, PairMatcher
from matchserve.photo_sets.model import ServedModel
from matchserve.photo_sets.output.overwriting import GRAPH, SUMMARY, OverwritePlan
from matchserve.photo_sets.pairing import orders
from matchserve.photo_sets.pairing.chooser import PairChooser
from matchserve.photo_sets.pairing.neighbours import NeighbourIndex
from matchserve.photo_sets.pairing.orders import LARGEST_BLOCK, NamePair, Pairing
from matchserve.photo_sets.pairing.vlad import similarity_index
from matchserve.photo_sets.preflight import Preflight
from matchserve.photo_sets.progress import Progress
from matchserve.photo_sets.report.summary import Summary
from matchserve.photo_sets.request import PairsRequest
from matchserve.photo_sets.rotation.probing import TurnFinder
from matchserve.results import Features

# This much fits in a server's cache and in the store's, with room to spare for the photos that pass through.
CPU_BLOCK_BYTES, GPU_BLOCK_BYTES = 50 * 10**6, 150 * 10**6
# On a GPU, a photo is matched with this many while the next are extracted. The other pairs then hide the writing.
MATCHED_AHEAD = 3
# Verifying one pair may take ten times as long as its neighbours, so there are more threads than cores.
VERIFYING_THREADS, VERIFIED_AT_ONCE = min(64, 3 * (os.cpu_count() or 1)), 4
# A mapper needs about this many inliers to place a photo, so groups that weaker pairs join still count as apart.
JOINING_INLIERS, JOINING_ROUNDS = 30, 5
NO_PAIRS = "no pair has two photos that can be used; mend those that were skipped"


class SetRun:
    """`imported` has the features that another program extracted, which are taken as they are."""

    def __init__(
        self,
        request: PairsRequest,
        model: ServedModel,
        plan: OverwritePlan,
        photo_set: PhotoSet,
        chooser: PairChooser,
        imported: Mapping[str, Features],
        progress: Progress,
    ) -> None:
        self._request, self._model, self._plan, self._progress = request, model, plan, progress
        self._photo_set, self._chooser, self._imported = photo_set, chooser, imported
        self._store, self._form = plan.output.store, plan.form
        self._extractor = SetExtractor(model, self._store, photo_set, imported, progress)
        self._matcher = PairMatcher(model, self._store, self._extractor.allowed)
        self._orientations = {name: photo_set.orientations.get(name, Orientation()) for name in photo_set.names}
        self._names: list[str] = []

    def complete(self, features_file: Path | None) -> Summary:
        plan, form, progress, output = self._plan, self._form, self._progress, self._plan.output
        preflight = Preflight(self._model, self._extractor, self._matcher, self._photo_set, progress)
        if features_file:
            preflight.require_matching_features(self._imported, features_file)
        preflight.require_usable_settings(self._orientations)
        if self._request.exhaustive:
            preflight.say_how_long(self._chooser.pairing(), self._orientations)
        progress.end_phase("start")
        settled = None
        if self._model.turns_photos:
            settled = self._settle_turns()
            progress.end_phase("turns")
        ids = self._extract_all()
        progress.end_phase("extraction")
        own = self._pairing()
        # Gaps in a sequence make other pairs, and similar photos were not known before.
        if len(ids) < len(self._photo_set.names) or self._request.similar or self._request.nearby:
            plan.require_free(replace(self._photo_set, names=self._names), own(self._names, LARGEST_BLOCK))
        _count_pairs(own, self._names)
        plan.clear()
        # Until now the old turns had to stay, since the files that were made with them did.
        if settled is not None:
            self._store.set_orientations(settled, forget_others=self._request.overwrite)

        stale = form.stale_pairs(Photos(self._photo_set, ids, self._store), output, outdated=plan.is_outdated)
        if stale:
            more = {name: one for name, one in stale.orientations.items() if name not in ids}
            self._orientations |= more | self._stored_orientations(more)
            ids = self._extractor.features(self._orientations)
        form.prepare(Photos(self._photo_set, ids, self._store), output, progress)
        ids = {name: one for name, one in ids.items() if name not in progress.skipped}
        pairing = own if ids.keys() >= set(self._names) else self._pairing()
        if stale:
            pairing = orders.joined(pairing, set(self._names), orders.listed(stale.pairs))
        if not form.holds_self_pairs:
            pairing = orders.only(pairing, lambda pair: pair[0] != pair[1])
        total = _count_pairs(pairing, list(ids))

        is_learned = self._model.info.extractor not in (None, "sift")
        photos = Photos(replace(self._photo_set, names=list(ids)), ids, self._store, learned=is_learned)
        summary = self._new_summary(photos)
        progress.end_phase("pairing")
        with output.writing(SUMMARY) as file:
            # Its presence says that the last run finished.
            output.remove([SUMMARY, *filter(output.is_ours, [GRAPH])])
            with contextlib.closing(self._all_pairs(photos, pairing, total, summary)) as matched:
                form.write(photos, matched, output, progress)
            plan.finish()
            file.write(summary.as_json(progress.skipped))
        progress.end_phase("closing")
        return summary

    def _extract_all(self) -> dict[str, int]:
        """The host takes longer over a photo than a GPU does, so matching each with those before fills the gaps."""
        request = self._request
        reach = min(request.sequential or MATCHED_AHEAD, MATCHED_AHEAD if self._model.on_gpu else 1)
        if (request.sequential or request.exhaustive) and not (request.queries or request.pairs):
            with contextlib.closing(self._extractor.new_features(self._orientations)) as extracted:
                self._matcher.match_ahead(_near_in_name(extracted, self._photo_set.names, reach))
        return self._extractor.features(self._orientations)

    def _pairing(self) -> Pairing:
        """Of the photos that have not been skipped so far."""
        self._names = [name for name in self._photo_set.names if name not in self._progress.skipped]
        self._chooser.use(self._names, lambda: self._similarity)
        return self._chooser.pairing()

    @cached_property
    def _similarity(self) -> NeighbourIndex:
        if self._model.turns_photos and not self._imported:
            # With the descriptors of all four turns in it, a photo's global descriptor is the same whichever way up.
            shots = ((name, Orientation(0, turns)) for name in self._names for turns in range(4))
            ids: dict[str, list[int]] = {}
            for (name, _), one in self._extractor.previews(shots, "Previewing").items():
                ids.setdefault(name, []).append(one)
        else:
            ids = {name: [one] for name, one in self._extractor.features(self._orientations).items()}
        training = [name for name in ids if name not in self._photo_set.queries]
        if not training:
            raise InputError(NO_PAIRS)
        source = self._store.key_of(self._model.fingerprint, self._model.recorded, bool(self._imported))
        return similarity_index(self._store, ids, training, source, self._progress)

    def _stored_orientations(self, names: Iterable[str]) -> dict[str, Orientation]:
        if not (self._model.turns_photos and (stored := self._store.orientations())):
            return {}
        return {name: stored[digest] for name, digest in self._extractor.digests(names).items() if digest in stored}

    def _settle_turns(self) -> dict[bytes, Orientation]:
        """By each file's digest. A photo keeps its turn for good, since its keypoints may be in a reconstruction."""
        photo_set, request, progress = self._photo_set, self._request, self._progress
        own = [name for name in photo_set.names if name not in self._imported]
        fixed = ({} if request.overwrite else self._stored_orientations(own)) | dict(photo_set.orientations)
        self._orientations |= fixed
        # A sequence is nearly always upright, and then the work that the run needs anyway is proof enough.
        is_sequence = list(request.ways) == ["sequential"] and not request.queries
        ids = self._extract_all() if is_sequence else {}
        digests = self._extractor.digests(own)
        if unsettled := [name for name in digests if name not in fixed]:
            on_disk = (name for name in photo_set.names if name in self._imported and photo_set.path(name).is_file())
            anchors = dict.fromkeys(on_disk, Orientation()) | fixed
            finder = TurnFinder(photo_set, self._extractor, self._matcher, self._store, anchors, unsettled, progress)
            finder.take_sequence(ids)
            self._names = [name for name in photo_set.names if name not in progress.skipped]
            self._chooser.use(self._names, lambda: self._similarity)
            fixed |= finder.settle(
                lambda thorough: self._chooser.likely_pairs(unsettled, thorough=thorough), can_tilt=self._model.can_tilt
            )
        # Two files with one content share a turn, as they would in the next run.
        by_digest = {digests[name]: fixed[name] for name in digests if name not in self._progress.skipped}
        self._orientations |= {name: by_digest[digest] for name, digest in digests.items() if digest in by_digest}
        self._orientations |= photo_set.orientations
        return by_digest

    def _new_summary(self, photos: Photos) -> Summary:
        outlines = {name: photos.outline(name) for name in photos.names}
        counts = {name: outline.keypoints for name, outline in outlines.items()}
        if many := [count for count in counts.values() if count > self._model.import_limit]:
            self._progress.note(
                f"{len(many)} photos have up to {max(many)} keypoints, of which the best {self._model.import_limit} "
                "are matched. Matches point at the keypoints of the file, as it has them"
            )
        summary = Summary(self._request, self._model, photos.photo_set, counts, self._orientations)
        summary.photos_reused = sum(map(self._extractor.is_from_earlier_run, photos.ids.values()))
        summary.verified = {} if self._form.can_verify else None
        return summary

    def _all_pairs(
        self, photos: Photos, pairing: Pairing, total: int, summary: Summary
    ) -> Generator[MatchedPair, None, None]:
        """The chosen pairs, and then further ones for as long as any of them is good."""
        room = GPU_BLOCK_BYTES if self._model.on_gpu else CPU_BLOCK_BYTES
        names, largest = photos.names, max(photos.outline(name).loaded_bytes for name in photos.names)
        block = max(1, min(room // largest, LARGEST_BLOCK))
        yield from self._verified(photos, lambda: pairing(names, block), summary, "Matching", total)

        further: list[NamePair] = []
        for _ in range(JOINING_ROUNDS if summary.verified is not None else 0):
            inliers = summary.verified or {}
            good = [pair for pair, count in inliers.items() if count >= JOINING_INLIERS]
            if not (pairs := self._chooser.further_pairs(good, lambda: chain(pairing(names, block), further))):
                break
            yield from self._verified(photos, pairs.__iter__, summary, "Further pairs", len(pairs))
            further.extend(pairs)
            if not any((summary.verified or {}).get(pair, 0) >= JOINING_INLIERS for pair in pairs):
                break
        self._progress.end_phase("matching")

    def _verified(
        self, photos: Photos, pairs: Callable[[], Iterable[NamePair]], summary: Summary, doing: str, total: int
    ) -> Iterator[MatchedPair]:
        """Matching, verifying and the caller's writing all overlap."""
        form, ids = self._form, photos.ids

        def verify(jobs: list[tuple[MatchedPair, Side, Side]]) -> list[MatchedPair]:
            return [pair if pair.inliers is not None else form.verify(pair, *sides) for pair, *sides in jobs]

        def jobs() -> Iterator[tuple[MatchedPair, Side, Side]]:
            for names in self._progress.bar(pairs(), doing, total, "pair"):
                if pair := form.finished_pair(names):
                    summary.pairs_reused += 1
                else:
                    matches0, scores0, is_reused = next(results)
                    pair = MatchedPair(names, matches0, scores0, int(np.count_nonzero(matches0 >= 0)))
                    summary.pairs_reused += is_reused
                yield pair, photos.side(names[0]), photos.side(names[1])

        results = self._matcher.match(
            lambda: ((ids[first], ids[second]) for first, second in pairs() if not form.finished_pair((first, second)))
        )
        remaining = jobs()
        batches = in_order(verify, iter(lambda: list(islice(remaining, VERIFIED_AT_ONCE)), []), VERIFYING_THREADS)
        with contextlib.closing(results), contextlib.closing(batches):
            for pair in chain.from_iterable(batches):
                summary.pairs += 1
                summary.matches += pair.count
                if pair.inliers and summary.verified is not None:
                    summary.verified[pair.names] = pair.inliers
                yield pair


def _near_in_name(extracted: Iterable[tuple[str, int]], names: Sequence[str], reach: int) -> Iterator[IdPair]:
    """Each photo, as it comes, with those that came before it and stand at most `reach` places before it."""
    place, recent = {name: index for index, name in enumerate(names)}, deque[tuple[str, int]](maxlen=reach)
    for name, own in extracted:
        yield from ((other, own) for earlier, other in recent if place[name] - place[earlier] <= reach)
        recent.append((name, own))


def _count_pairs(pairing: Pairing, names: Sequence[str]) -> int:
    if not (total := sum(1 for _ in pairing(names, LARGEST_BLOCK))):
        raise InputError(NO_PAIRS)
    return total
