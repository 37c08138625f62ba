"""Extracts each photo of a set once and matches its pairs, taking from the store whatever earlier runs finished."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from matchserve.client import Client
from matchserve.errors import BadImage, InputError, require_one_build
from matchserve.matcher import IN_FLIGHT
from matchserve.ordered import in_order
from matchserve.photo_sets.extraction import extract, read_photo, split_settings
from matchserve.photo_sets.formats import Format, MatchedPair, Photos
from matchserve.photo_sets.output.overwriting import SUMMARY, OverwritePlan
from matchserve.photo_sets.output.store import PairKey
from matchserve.photo_sets.pairing import LARGEST_BLOCK, NamePair, Pairing, PhotoSet, joined, of_two_photos
from matchserve.photo_sets.progress import Progress
from matchserve.results import Features

SUMMARY_FORMAT_VERSION = 1
# The server decodes this many at once. Each may be tens of megabytes.
PHOTOS_IN_FLIGHT = 8
BATCHES_IN_FLIGHT = 4
# This much fits in a server's cache and in the store's, with room to spare for the photos that pass through.
CPU_BLOCK_BYTES, GPU_BLOCK_BYTES = 50 * 10**6, 150 * 10**6


@dataclass
class Summary:
    """What a run did. The reused photos and pairs are those that an earlier run had computed."""

    model: str
    computed_by: str | None = None
    photos: int = 0
    photos_reused: int = 0
    pairs: int = 0
    pairs_reused: int = 0
    matches: int = 0
    seconds: float = 0.0


class SetMatcher:
    """`settings` are those of `Client.match` that the user chose."""

    def __init__(
        self,
        client: Client,
        model: str | None,
        settings: Mapping[str, Any],
        plan: OverwritePlan,
        progress: Progress,
        in_flight: int | None = None,
    ) -> None:
        self.model, self._fingerprint = client.identify(model)
        plan.require_unmixed(self.model, self._fingerprint, settings)
        self._client, self._plan, self._store, self._progress = client, plan, plan.output.store, progress
        self._reused: set[str] = set()
        self._settings = settings
        self._in_flight = in_flight or max(IN_FLIGHT, BATCHES_IN_FLIGHT * client.max_batch_size(self.model))
        self._extraction, self._matching = split_settings(settings)
        self.summary = Summary(self.model)

    def run(self, photo_set: PhotoSet) -> None:
        plan, progress = self._plan, self._progress
        output, form = plan.output, plan.form
        ids = self._extract(photo_set)
        # Gaps in a sequence make other pairs.
        if len(ids) < len(photo_set.names):
            plan.require_free(replace(photo_set, names=list(ids)))
        self._require_pairs(photo_set.pairing, list(ids))
        plan.clear()

        pairing = photo_set.pairing
        photos = Photos(photo_set.folder, ids, self._store)
        if earlier := form.stale_pairs(photos, output, outdated=plan.is_outdated):
            pairing = joined(pairing, set(ids), earlier.pairing)
            if more := [name for name in earlier.names if name not in ids]:
                ids |= self._extract(replace(earlier, names=more))
        if not form.holds_self_pairs:
            pairing = of_two_photos(pairing)
        form.prepare(photos, output, progress)
        ids = {name: one for name, one in ids.items() if name not in progress.skipped}
        names = list(ids)
        total = self._require_pairs(pairing, names)

        self.summary.photos, self.summary.photos_reused = len(ids), len(self._reused.intersection(ids))
        self.summary.computed_by = self._store.features(ids[names[0]]).computed_by
        room = CPU_BLOCK_BYTES if str(self.summary.computed_by).startswith("onnxruntime") else GPU_BLOCK_BYTES
        block = max(1, min(room // self._store.largest_features_bytes(ids.values()), LARGEST_BLOCK))
        photos = Photos(photo_set.folder, ids, self._store)
        with output.writing(SUMMARY) as summary:
            # Its presence says that the last run finished.
            output.remove([SUMMARY])
            with contextlib.closing(self._match(ids, lambda: pairing(names, block))) as matched:
                form.write(photos, progress.bar(matched, "Matching", total, "pair"), output, progress)
            plan.finish()
            summary.write(self._summary(form))

    @staticmethod
    def _require_pairs(pairing: Pairing, names: Sequence[str]) -> int:
        if not (total := sum(1 for _ in pairing(names, LARGEST_BLOCK))):
            raise InputError("no pair has two photos that can be used; mend those that were skipped")
        return total

    def _extract(self, photo_set: PhotoSet) -> dict[str, int]:
        """The store's id for the features of each photo that can be used."""
        known = self._store.feature_ids()

        def features_of(name: str) -> tuple[str, Features | None] | BadImage:
            turns = photo_set.turns.get(name, 0)
            try:
                content = read_photo(photo_set.folder / name)
                # Keys with a bare count of turns are of photos that were turned on top of their EXIF orientation.
                inputs = json.dumps([self._fingerprint, self._extraction, turns and f"{turns} turns"], sort_keys=True)
                key = hashlib.sha256(inputs.encode() + hashlib.sha256(content).digest()).hexdigest()
                if key in known:
                    return key, None
                return key, extract(self._client, content, turns, self.model, self._extraction)
            except BadImage as error:
                return error

        names = [name for name in photo_set.names if name not in self._progress.skipped]
        ids = {}
        outcomes = in_order(features_of, names, min(PHOTOS_IN_FLIGHT, self._in_flight))
        with contextlib.closing(outcomes):
            shown = self._progress.bar(outcomes, "Extracting", len(names), "photo")
            for outcome, name in zip(shown, names, strict=True):
                if isinstance(outcome, BadImage):
                    self._progress.skip(name, outcome.problem)
                    continue
                key, features = outcome
                if features is None:
                    ids[name] = known[key]
                    self._reused.add(name)
                else:
                    require_one_build(self.model, self._fingerprint, features.fingerprint)
                    ids[name] = self._store.add_features(key, features)
        return ids

    def _match(
        self, ids: Mapping[str, int], pairs: Callable[[], Iterable[NamePair]]
    ) -> Generator[MatchedPair, None, None]:
        store, matching = self._store, json.dumps(self._matching)

        def key_of(pair: NamePair) -> PairKey:
            return ids[pair[0]], ids[pair[1]], matching

        # This runs ahead of the loop below, over the same pairs, and keeps the server busy while files are written.
        keys = map(key_of, pairs())
        wanted = (
            (store.features(key[0]), store.features(key[1])) for key in keys if store.earlier_matches(key) is None
        )
        results = self._client.match_many(wanted, self.model, in_flight=self._in_flight, **self._matching)
        with contextlib.closing(results):
            for pair in pairs():
                arrays = store.earlier_matches(key_of(pair))
                self.summary.pairs_reused += arrays is not None
                if arrays is None:
                    matches = next(results)
                    require_one_build(self.model, self._fingerprint, matches.fingerprint)
                    store.add_matches(key_of(pair), matches)
                    arrays = matches.matches0, matches.matching_scores0
                matched = MatchedPair(pair, *arrays, int(np.count_nonzero(arrays[0] >= 0)))
                self.summary.pairs += 1
                self.summary.matches += matched.count
                yield matched

    def _summary(self, form: Format) -> bytes:
        counts = {name: getattr(self.summary, name) for name in ("model", "computed_by", "photos", "pairs", "matches")}
        summary = {"format_version": SUMMARY_FORMAT_VERSION, "format": form.name, **counts}
        summary |= {"fingerprint": self._fingerprint, "settings": self._settings, "skipped": self._progress.skipped}
        return (json.dumps(summary, indent=1) + "\n").encode()
