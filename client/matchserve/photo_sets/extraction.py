"""Extracts the features of a set's photos, taking from the store whatever earlier runs finished."""

import contextlib
import hashlib
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from matchserve.errors import BadImage, InputError, require_one_build
from matchserve.ordered import in_order
from matchserve.photo_sets.inputs.masks import allowed_keypoints
from matchserve.photo_sets.inputs.photo_file import PhotoFile, extract
from matchserve.photo_sets.inputs.photo_set import Orientation, PhotoSet
from matchserve.photo_sets.model import ServedModel
from matchserve.photo_sets.output.store import ResultStore
from matchserve.photo_sets.progress import Progress
from matchserve.results import Features, View

# The server decodes 8 at once, and as many are read and hashed meanwhile if there are cores. Each may be tens of MB.
PHOTOS_IN_FLIGHT = min(16, max(8, os.cpu_count() or 1))


class Preview(NamedTuple):
    """A cheap extraction: this share of the photo's long side within these limits, and this many keypoints at most."""

    share: float
    sides: tuple[int, int]
    keypoints: int


SMALL_PREVIEW, LARGE_PREVIEW = Preview(0.5, (320, 640), 512), Preview(0.75, (320, 1024), 2048)

Shot = tuple[str, Orientation]
Result = TypeVar("Result")


class SetExtractor:
    """Its methods give the ids of features in the store. A photo that cannot be used is skipped and left out."""

    def __init__(
        self,
        model: ServedModel,
        store: ResultStore,
        photo_set: PhotoSet,
        imported: Mapping[str, Features],
        progress: Progress,
    ) -> None:
        self._model, self._store, self._photo_set = model, store, photo_set
        self._imported, self._progress = imported, progress
        self._known = store.feature_ids()
        self._earlier = set(self._known.values())
        self._files: dict[Path, PhotoFile] = {}
        self._done: dict[tuple[Shot, Preview | None], int] = {}
        self._are_settings_proven = False
        self._allowed_by_key: dict[str, NDArray[np.bool_]] = {}
        # Another program's features keep their masked keypoints, so this says by their id which may be matched.
        self.allowed: dict[int, NDArray[np.bool_]] = {}
        self.computed = 0

    def is_from_earlier_run(self, feature_id: int) -> bool:
        return feature_id in self._earlier

    def digests(self, names: Iterable[str]) -> dict[str, bytes]:
        """Of the photos' files."""
        shots = [(name, Orientation()) for name in names]
        read = self._each(shots, lambda shot: self._file(self._photo_set.path(shot[0])).digest, "Reading")
        return {name: digest for (name, _), digest in read}

    def features(self, orientations: Mapping[str, Orientation], doing: str | None = "Extracting") -> dict[str, int]:
        ids = self._ids(list(orientations.items()), doing, None)
        return {name: one for (name, _), one in ids.items()}

    def new_features(self, orientations: Mapping[str, Orientation]) -> Generator[tuple[str, int], None, None]:
        """The work of `features`, which gives each photo that had to be extracted as soon as it is stored."""
        for shot in self._compute(list(orientations.items()), "Extracting", None):
            if shot[0] not in self._imported:
                yield shot[0], self._done[shot, None]

    def previews(self, shots: Iterable[Shot], doing: str | None, preview: Preview = SMALL_PREVIEW) -> dict[Shot, int]:
        """A few keypoints at a small size, which is enough to tell which way up a photo is, and what it looks like."""
        return self._ids(list(dict.fromkeys(shots)), doing, preview)

    def _ids(self, shots: Sequence[Shot], doing: str | None, preview: Preview | None) -> dict[Shot, int]:
        deque(self._compute(shots, doing, preview), 0)
        return {shot: self._done[shot, preview] for shot in shots if shot[0] not in self._progress.skipped}

    def _compute(self, shots: Sequence[Shot], doing: str | None, preview: Preview | None) -> Iterator[Shot]:
        """It gives those that the store did not have."""

        def compute(shot: Shot) -> tuple[str, Features | None]:
            is_imported = shot[0] in self._imported and not preview
            return self._import(shot[0]) if is_imported else self._extract(*shot, preview)

        wanted = [shot for shot in shots if (shot, preview) not in self._done]
        for shot, (key, features) in self._each(wanted, compute, doing):
            if features is not None:
                self._known[key] = self._store.add_features(key, features, compact=features.computed_by is None)
                self.computed += 1
            self._done[shot, preview] = self._known[key]
            if key in self._allowed_by_key:
                self.allowed[self._known[key]] = self._allowed_by_key[key]
            if features is not None:
                yield shot

    def _each(
        self, shots: Sequence[Shot], call: Callable[[Shot], Result], doing: str | None
    ) -> Iterator[tuple[Shot, Result]]:
        def outcome_of(shot: Shot) -> Result | BadImage:
            try:
                return call(shot)
            except BadImage as error:
                return error

        shots = [shot for shot in shots if shot[0] not in self._progress.skipped]
        with contextlib.closing(in_order(outcome_of, shots, min(PHOTOS_IN_FLIGHT, self._model.in_flight))) as outcomes:
            shown = self._progress.bar(outcomes, doing, len(shots), "photo") if doing and shots else outcomes
            for outcome, shot in zip(shown, shots, strict=True):
                if isinstance(outcome, BadImage):
                    self._skip(shot[0], outcome)
                else:
                    yield shot, outcome

    def _skip(self, name: str, error: BadImage) -> None:
        """If a plain picture is refused too, the settings are at fault, and every photo would be."""
        if not self._are_settings_proven and name not in self._imported:
            try:
                self._model.client.extract(np.zeros((48, 64), np.uint8), self._model.name, **self._model.extraction)
            except BadImage as refusal:
                raise InputError(f"no photo can be used with these settings: each {refusal.problem}") from error
            self._are_settings_proven = True
        mask = self._photo_set.masks.get(name)
        is_mask = mask and error.image in ("mask", str(mask), str(mask.absolute()))
        self._progress.skip(name, f"has a mask, {mask}, that {error.problem}" if is_mask else error.problem)

    def _file(self, path: Path) -> PhotoFile:
        if path not in self._files:
            self._files[path] = PhotoFile(path)
        return self._files[path]

    def _extract(self, name: str, orientation: Orientation, preview: Preview | None) -> tuple[str, Features | None]:
        model, photo = self._model, self._file(self._photo_set.path(name))
        mask = self._file(self._photo_set.masks[name]) if name in self._photo_set.masks else None
        settings = self._preview_settings(photo, preview) if preview else model.extraction
        # Keys with a bare count of turns are of photos that were turned on top of their EXIF orientation.
        inputs: list[object] = [model.fingerprint, settings, orientation.rot and f"{orientation.rot} turns"]
        inputs += (
            [orientation.turns, mask and mask.digest.hex()] if orientation.turns or orientation.tilt or mask else []
        )
        inputs += [orientation.tilt] if orientation.tilt else []
        if (key := self._store.key_of(*inputs, content=photo.digest)) in self._known:
            return key, None
        may_stretch = model.needs_contrast and not preview
        features = extract(model.client, photo, orientation, mask, model.name, settings, may_stretch=may_stretch)
        require_one_build(model.name, model.fingerprint, features.fingerprint)
        self._are_settings_proven |= not preview
        return key, features

    def _preview_settings(self, photo: PhotoFile, preview: Preview) -> dict[str, Any]:
        keypoints = min(preview.keypoints, self._model.used["max_keypoints"])
        settings = {**self._model.extraction, "max_keypoints": keypoints}
        # A model that has a width and a height of its own may take no other.
        if len(self._model.info.resize) < 2:
            side = preview.share * max(photo.header.size) if photo.header else np.inf
            settings["resize"] = int(np.clip(side, *preview.sides))
        return settings

    def _import(self, name: str) -> tuple[str, Features | None]:
        features = self._imported[name]
        arrays = features.keypoints, features.scores, features.descriptors
        content = b"".join(hashlib.sha256(array.tobytes()).digest() for array in arrays)
        mask = self._photo_set.masks.get(name)
        allowed = allowed_keypoints(self._file(mask).path, features) if mask else None
        content += b"" if allowed is None else allowed.tobytes()
        inputs = self._model.fingerprint, self._model.import_limit, features.image_size
        key = self._store.key_of("imported", *inputs, content=content)
        if allowed is not None:
            self._allowed_by_key[key] = allowed
        if key in self._known:
            return key, None
        return key, replace(features, view=View(features.image_size, np.eye(2, 3)))
