"""Extracts each photo of a set once and matches its pairs, taking from the store whatever earlier runs finished."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from matchserve.client import IN_FLIGHT, Client
from matchserve.errors import InputError
from matchserve.ordered import in_order
from matchserve.photo_sets.checkpoints import Checkpoints
from matchserve.photo_sets.extraction import UnusablePhoto, extract, read_photo, split_settings
from matchserve.photo_sets.formats import Format, MatchedPair, Photos
from matchserve.photo_sets.output import Output
from matchserve.photo_sets.pairing import LARGEST_BLOCK, NamePair, Pairing
from matchserve.photo_sets.progress import Progress
from matchserve.photo_sets.store import PairKey
from matchserve.results import Features

SUMMARY = "run.json"
SUMMARY_FORMAT_VERSION = 1
# As many as the server decodes at once. Each may be tens of megabytes.
PHOTOS_IN_FLIGHT = 8
BATCHES_IN_FLIGHT = 4
# What fits in a server's cache and in the store's, with room to spare for the photos that pass through.
CPU_BLOCK_BYTES, GPU_BLOCK_BYTES = 50 * 10**6, 150 * 10**6


@dataclass(frozen=True)
class PhotoSet:
    folder: Path
    names: Sequence[str]
    pairing: Pairing
    # Quarter turns anticlockwise, for the photos that a pairs file turns.
    turns: Mapping[str, int] = field(default_factory=dict)


class Run:
    """`settings` are those of `Client.match` that the user chose. The counts grow as the run goes."""

    def __init__(
        self,
        client: Client,
        model: str | None,
        settings: Mapping[str, Any],
        output: Output,
        progress: Progress,
        in_flight: int | None = None,
    ) -> None:
        self.model, self._fingerprint = client.identify(model)
        self._client, self._output, self._store, self._progress = client, output, output.store, progress
        self._settings = settings
        self._in_flight = in_flight or max(IN_FLIGHT, BATCHES_IN_FLIGHT * client.max_batch_size(self.model))
        self._checkpoints = Checkpoints(self._store, client, self.model, self._fingerprint)
        self._extraction, self._matching = split_settings(settings)
        self.computed_by: str | None = None
        self.photos = self.photos_reused = self.pairs = self.pairs_reused = self.matches = 0

    def complete(self, photo_set: PhotoSet, form: Format) -> None:
        ids = self._extract(photo_set)
        names = list(ids)
        total = sum(1 for _ in photo_set.pairing(names, LARGEST_BLOCK))
        if not total:
            raise InputError("no pair has two photos that can be used; mend those that were skipped")
        self.computed_by = self._store.features(ids[names[0]]).computed_by
        room = CPU_BLOCK_BYTES if str(self.computed_by).startswith("onnxruntime") else GPU_BLOCK_BYTES
        block = max(1, min(room // self._store.largest_features_bytes(ids.values()), LARGEST_BLOCK))

        self._output.remove([SUMMARY])
        photos = Photos(photo_set.folder, ids, self._store)
        with contextlib.closing(self._match(ids, lambda: photo_set.pairing(names, block))) as matched:
            form.write(photos, self._progress.bar(matched, "Matching", total, "pair"), self._output, self._progress)
        self._output.write(SUMMARY, self._summary(form))

    def _extract(self, photo_set: PhotoSet) -> dict[str, int]:
        """The store's id for the features of each photo that can be used."""
        known = self._store.feature_ids()

        def features_of(name: str) -> tuple[str, Features | None] | UnusablePhoto:
            turns = photo_set.turns.get(name, 0)
            try:
                content = read_photo(photo_set.folder / name)
                recipe = json.dumps([self._fingerprint, self._extraction, turns], sort_keys=True)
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
                ids[name] = known[key] if features is None else self._store.add_features(key, features)
                self._checkpoints.save_if_due()
                self.photos += 1
                self.photos_reused += features is None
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
