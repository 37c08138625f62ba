"""The files of hloc, the Hierarchical Localization toolbox, in its own layout."""

import contextlib
import shutil
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from matchserve.errors import InputError
from matchserve.interop.hloc_files import (
    VERSION_ATTRIBUTE,
    MatchTable,
    add_features,
    group_of,
    keypoint_sets,
    open_file,
)
from matchserve.ordered import behind
from matchserve.photo_sets.formats import Format, MatchedPair, Photos, StalePairs, is_in_folder
from matchserve.photo_sets.inputs.photo_set import Orientation
from matchserve.photo_sets.output.folder import OutputFolder
from matchserve.photo_sets.output.store import keypoints_digest
from matchserve.photo_sets.pairing.orders import NamePair
from matchserve.photo_sets.progress import Progress
from matchserve.photo_sets.request import PairsRequest
from matchserve.results import View

FEATURES, MATCHES, PAIRS = "features.h5", "matches.h5", "pairs.txt"
# HDF5 has a thread of its own, or the one that feeds a GPU falls behind. Each write that waits may hold megabytes.
WRITES_WAITING = 16
# The x and y of a picture run this way in the stored one, after each number of quarter turns anticlockwise.
AXES = {1: [[0, -1], [1, 0]], 2: [[-1, 0], [0, -1]], 3: [[0, 1], [-1, 0]]}


class Hloc(Format):
    name = "hloc"
    files = (PAIRS,)
    appended_files = (FEATURES, MATCHES)

    def __init__(self) -> None:
        # The files hold these pairs, and photos whose keypoints have these digests.
        self._held: dict[str, bytes] = {}
        self._pairs: list[NamePair] = []
        self._is_outdated = False
        # These photos' features in the file give way to new ones.
        self._stale: set[str] = set()
        self._is_source = False

    def features_file(self, request: PairsRequest) -> Path | None:
        self._is_source = is_in_folder(request, FEATURES)
        return request.features

    def check(self, names: Sequence[str]) -> None:
        super().check(names)
        by_group: dict[str, str] = {}
        for name in names:
            if name.split() != [name]:
                raise InputError(
                    f"{name!r} has a space in its name, where hloc would split it in two; "
                    "rename the photos, or choose another --format"
                )
            if (other := by_group.setdefault(group_of(name), name)) != name:
                raise InputError(
                    f"hloc would file the matches of both {other} and {name} as {group_of(name)}; rename one"
                )

    def recognises(self, output: OutputFolder) -> bool:
        try:
            if output.exists(MATCHES):
                with open_file(output.folder / MATCHES, "r") as matches:
                    if VERSION_ATTRIBUTE not in matches.attrs:
                        return False
            return self._is_source or not output.store.ids_by_keypoints().keys().isdisjoint(
                _held_photos(output).values()
            )
        except OSError:
            return False

    def stale_pairs(self, photos: Photos, output: OutputFolder, *, outdated: bool) -> StalePairs | None:
        self._held, self._is_outdated = _held_photos(output), outdated
        self._pairs = list(_held_pairs(output, self._held))
        self.check(list(dict.fromkeys([*self._held, *photos.names])))
        if not self._held:
            return None
        known = output.store.ids_by_keypoints()
        ours = [name for name, digest in self._held.items() if digest in known]
        stale = set(ours) if outdated else self._changed(photos).intersection(ours)
        pairs = [pair for pair in self._pairs if not stale.isdisjoint(pair)]
        involved = stale.union(*pairs)
        names = [name for name in ours if name in involved and photos.photo_set.path(name).is_file()]
        views = {name: output.store.outline(known[self._held[name]]).view for name in names}
        return StalePairs(pairs, {name: Orientation(_rot_of(view)) for name, view in views.items()})

    def prepare(self, photos: Photos, output: OutputFolder, progress: Progress) -> None:
        changed = self._changed(photos)
        known = output.store.ids_by_keypoints() if changed else {}
        for name in sorted(changed):
            if self._held[name] not in known:
                progress.skip(name, f"has features in {FEATURES} that matchserve did not write; add --overwrite")
        stale = self._held.keys() & photos.ids.keys() if self._is_outdated else changed
        self._stale = stale.difference(progress.skipped)

    def _changed(self, photos: Photos) -> set[str]:
        shared = self._held.keys() & photos.ids.keys()
        return {name for name in shared if keypoints_digest(photos.keypoints(name)) != self._held[name]}

    def write(self, photos: Photos, pairs: Iterable[MatchedPair], output: OutputFolder, progress: Progress) -> None:
        unwritten = {name for name in photos.names if name in self._stale or name not in self._held}
        dropped = {pair for pair in self._pairs if not self._stale.isdisjoint(pair)}
        # These pairs stay in the file, and this run has not listed them yet.
        others = dict.fromkeys(pair for pair in self._pairs if pair not in dropped)
        with (
            output.writing(PAIRS) as listing,
            output.appending(MATCHES) as matches_path,
            output.appending(FEATURES) as features_path,
        ):
            with (
                open_file(features_path, "a") as features,
                open_file(matches_path, "a") as matches,
                contextlib.closing(MatchTable(matches)) as table,
                (output.scratch / "listed").open("w+b") as lines,
                behind(WRITES_WAITING) as later,
            ):
                for name in sorted(self._stale):
                    del features[name]
                for names in sorted(dropped):
                    del matches["/".join(map(group_of, names))]
                for pair in pairs:
                    # As in hloc, a pair that is there either way round is done.
                    ways = {pair.names, pair.names[::-1]}
                    dropped -= ways
                    for way in (done := ways & others.keys()):
                        del others[way]
                    if not done:
                        later(partial(table.add, pair.names, pair.matches0, pair.matching_scores0))
                    lines.write(_line(pair.names))
                    # Features go in with their first pair, while they are still loaded and the model has work.
                    for name in filter(unwritten.__contains__, pair.names):
                        later(partial(add_features, features, name, photos.features(name)))
                        unwritten.remove(name)
                for name in sorted(unwritten):
                    later(partial(add_features, features, name, photos.features(name)))
                listing.writelines(map(_line, others))
                lines.seek(0)
                shutil.copyfileobj(lines, listing)
            if self._stale:
                # In this order, old matches never stand beside new features.
                output.back_up([MATCHES, FEATURES])
                progress.note(
                    f"Replaced the features of {len(self._stale)} of the photos in {FEATURES}, and their matches"
                    + (f", less {len(dropped)} pairs whose other photo is missing" if dropped else "")
                    + f". A model that was made from the old files needs those, which are in {output.backup}"
                )


def _held_photos(output: OutputFolder) -> dict[str, bytes]:
    if not output.exists(FEATURES):
        return {}
    with open_file(output.folder / FEATURES, "r") as file:
        return {name: keypoints_digest(keypoints[()]) for name, keypoints in keypoint_sets(file)}


def _held_pairs(output: OutputFolder, names: Iterable[str]) -> Iterator[NamePair]:
    name_of = {group_of(name): name for name in names}
    if output.exists(MATCHES):
        with open_file(output.folder / MATCHES, "r") as file:
            for first in filter(name_of.__contains__, file):
                yield from ((name_of[first], name_of[second]) for second in file[first] if second in name_of)


def _line(names: NamePair) -> bytes:
    return f"{names[0]} {names[1]}\n".encode()


def _rot_of(view: View) -> int:
    """The turns that give this view, or 0 if it is as stored or mirrored, which only the EXIF can ask for."""
    return next((turns for turns, axes in AXES.items() if np.array_equal(np.sign(view.to_image[:, :2]), axes)), 0)
