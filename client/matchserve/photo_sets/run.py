"""Extracts each photo of a set once and matches its pairs, taking from the store whatever earlier runs finished."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from matchserve.client import IN_FLIGHT, Client
from matchserve.errors import InputError, require_one_build
from matchserve.ordered import in_order
from matchserve.photo_sets.checkpoints import Checkpoints
from matchserve.photo_sets.claim import SUMMARY, Claim
from matchserve.photo_sets.extraction import UnusablePhoto, extract, read_photo, split_settings
from matchserve.photo_sets.formats import Format, MatchedPair, Photos
from matchserve.photo_sets.pairing import LARGEST_BLOCK, NamePair, Pairing, PhotoSet, joined, of_two_photos
from matchserve.photo_sets.progress import Progress
from matchserve.photo_sets.store import PairKey
from matchserve.results import Features

SUMMARY_FORMAT_VERSION = 1
# As many as the server decodes at once. Each may be tens of megabytes.
PHOTOS_IN_FLIGHT = 8
BATCHES_IN_FLIGHT = 4
# What fits in a server's cache and in the store's, with room to spare for the photos that pass through.
CPU_BLOCK_BYTES, GPU_BLOCK_BYTES = 50 * 10**6, 150 * 10**6


class Run:
    """`settings` are those of `Client.match` that the user chose. The counts grow as the run goes."""

    def __init__(
        self,
        client: Client,
        model: str | None,
        settings: Mapping[str, Any],
        claim: Claim,
        progress: Progress,
        in_flight: int | None = None,
    ) -> None:
        self.model, self._fingerprint = client.identify(model)
        claim.require_unmixed(self.model, self._fingerprint, settings)
        self._client, self._claim, self._store, self._progress = client, claim, claim.output.store, progress
        # The photos whose features an earlier run computed.
        self._reused: set[str] = set()
        self._settings = settings
        self._in_flight = in_flight or max(IN_FLIGHT, BATCHES_IN_FLIGHT * client.max_batch_size(self.model))
        self._checkpoints = Checkpoints(self._store)
        self._extraction, self._matching = split_settings(settings)
        self.computed_by: str | None = None
        self.photos = self.photos_reused = self.pairs = self.pairs_reused = self.matches = 0

    def complete(self, photo_set: PhotoSet) -> None:
        claim, progress = self._claim, self._progress
        output, form = claim.output, claim.form
        ids = self._extract(photo_set)
        # Gaps in a sequence make other pairs.
        if len(ids) < len(photo_set.names):
            claim.require_free(replace(photo_set, names=list(ids)))
        self._require_pairs(photo_set.pairing, list(ids))
        claim.clear()

        pairing = photo_set.pairing
        if earlier := form.earlier_pairs(
            Photos(photo_set.folder, ids, self._store), output, outdated=claim.is_outdated
        ):
            pairing = joined(pairing, set(ids), earlier.pairing)
            if more := [name for name in earlier.names if name not in ids]:
                ids |= self._extract(replace(earlier, names=more))
        if not form.holds_self_pairs:
            pairing = of_two_photos(pairing)
        form.admit(Photos(photo_set.folder, ids, self._store), output, progress)
        ids = {name: one for name, one in ids.items() if name not in progress.skipped}
        names = list(ids)
        total = self._require_pairs(pairing, names)

        self.photos, self.photos_reused = len(ids), len(self._reused.intersection(ids))
        self.computed_by = self._store.features(ids[names[0]]).computed_by
        room = CPU_BLOCK_BYTES if str(self.computed_by).startswith("onnxruntime") else GPU_BLOCK_BYTES
        block = max(1, min(room // self._store.largest_features_bytes(ids.values()), LARGEST_BLOCK))
        photos = Photos(photo_set.folder, ids, self._store)
        with output.rewriting(SUMMARY) as summary:
            # Its presence says that the last run finished.
            output.remove([SUMMARY])
            with contextlib.closing(self._match(ids, lambda: pairing(names, block))) as matched:
                form.write(photos, progress.bar(matched, "Matching", total, "pair"), output, progress)
            claim.finish()
            summary.write(self._summary(form))

    @staticmethod
    def _require_pairs(pairing: Pairing, names: Sequence[str]) -> int:
        if not (total := sum(1 for _ in pairing(names, LARGEST_BLOCK))):
            raise InputError("no pair has two photos that can be used; mend those that were skipped")
        return total

    def _extract(self, photo_set: PhotoSet) -> dict[str, int]:
        """The store's id for the features of each photo that can be used."""
        known = self._store.feature_ids()

        def features_of(name: str) -> tuple[str, Features | None] | UnusablePhoto:
            turns = photo_set.turns.get(name, 0)
            try:
                content = read_photo(photo_set.folder / name)
                # Keys with a bare count of turns are of photos that were turned on top of their EXIF orientation.
                recipe = json.dumps([self._fingerprint, self._extraction, turns and f"{turns} turns"], sort_keys=True)
                key = hashlib.sha256(recipe.encode() + hashlib.sha256(content).digest()).hexdigest()
                return key, None if key in known else extract(
                    self._client, content, turns, self.model, self._extraction
                )
            except UnusablePhoto as error:
                return error

        names = [name for name in photo_set.names if name not in self._progress.skipped]
        ids = {}
        outcomes = in_order(features_of, names, min(PHOTOS_IN_FLIGHT, self._in_flight))
        with self._checkpoints, contextlib.closing(outcomes):
            for outcome, name in zip(
                self._progress.bar(outcomes, "Extracting", len(names), "photo"), names, strict=True
            ):
                if isinstance(outcome, UnusablePhoto):
                    self._progress.skip(name, str(outcome))
                    continue
                key, features = outcome
                if features is not None:
                    require_one_build(self.model, self._fingerprint, features.fingerprint)
                ids[name] = known[key] if features is None else self._store.add_features(key, features)
                self._checkpoints.save_if_due()
                if features is None:
                    self._reused.add(name)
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
        with self._checkpoints, contextlib.closing(results):
            for pair in pairs():
                arrays = store.earlier_matches(key_of(pair))
                self.pairs_reused += arrays is not None
                if arrays is None:
                    matches = next(results)
                    require_one_build(self.model, self._fingerprint, matches.fingerprint)
                    store.add_matches(key_of(pair), matches)
                    self._checkpoints.save_if_due()
                    arrays = matches.matches0, matches.matching_scores0
                matched = MatchedPair(pair, *arrays, int(np.count_nonzero(arrays[0] >= 0)))
                self.pairs += 1
                self.matches += matched.count
                yield matched

    def _summary(self, form: Format) -> bytes:
        summary = {
            "format_version": SUMMARY_FORMAT_VERSION,
            "format": form.name,
            "model": self.model,
            "computed_by": self.computed_by,
            "fingerprint": self._fingerprint,
            "settings": self._settings,
            "photos": self.photos,
            "pairs": self.pairs,
            "matches": self.matches,
            "skipped": self._progress.skipped,
        }
        return (json.dumps(summary, indent=1) + "\n").encode()
