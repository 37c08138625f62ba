"""The files of hloc, the Hierarchical Localization toolbox, in its own layout."""

import contextlib
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matchserve.errors import InputError
from matchserve.extras import needing
from matchserve.photo_sets.formats import Format, MatchedPair, Photos
from matchserve.photo_sets.output.folder import OutputFolder
from matchserve.photo_sets.output.store import keypoints_digest
from matchserve.photo_sets.pairing import LARGEST_BLOCK, NamePair, PhotoSet, listed
from matchserve.photo_sets.progress import Progress
from matchserve.photo_sets.turning import turns_of

with needing("hloc", "--format hloc"):
    import h5py

FEATURES, MATCHES, PAIRS = "features.h5", "matches.h5", "pairs.txt"
VERSION_ATTRIBUTE, FORMAT_VERSION = "matchserve_format_version", 1
# This is the oldest layout with indexed groups, which stay quick however many pairs there are.
LAYOUT = ("v108", "v110")
MOST_BLANKS = 2 * LARGEST_BLOCK
# Features are written between the pairs, while the server has work.
PAIRS_FOR_EACH_PHOTO = 32

# These serve h5py's low-level calls. With the usual ones, writing a pair takes longer than matching it on a GPU.
LINKS, GROUPS, DATASETS = map(h5py.h5p.create, (h5py.h5p.LINK_CREATE, h5py.h5p.GROUP_CREATE, h5py.h5p.DATASET_CREATE))
LINKS.set_char_encoding(h5py.h5t.CSET_UTF8)
# Without times, the same matches make the same file.
GROUPS.set_obj_track_times(False)
DATASETS.set_obj_track_times(False)
_type_of = cache(h5py.h5t.py_create)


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

    def check(self, names: Sequence[str]) -> None:
        super().check(names)
        by_group: dict[str, str] = {}
        for name in names:
            if name.split() != [name]:
                raise InputError(
                    f"{name!r} has a space in its name, where hloc would split it in two; "
                    "rename the photos, or choose another --format"
                )
            if (other := by_group.setdefault(_group(name), name)) != name:
                raise InputError(
                    f"hloc would file the matches of both {other} and {name} as {_group(name)}; rename one"
                )

    def recognises(self, output: OutputFolder) -> bool:
        try:
            if output.exists(MATCHES):
                with _open(output.folder / MATCHES, "r") as matches:
                    if VERSION_ATTRIBUTE not in matches.attrs:
                        return False
            return not output.store.ids_by_keypoints().keys().isdisjoint(_held_photos(output).values())
        except OSError:
            return False

    def stale_pairs(self, photos: Photos, output: OutputFolder, *, outdated: bool) -> PhotoSet | None:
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
        names = [name for name in ours if name in involved and (photos.folder / name).is_file()]
        views = {name: output.store.features(known[self._held[name]]).view for name in names}
        turns = {name: turns_of(view) for name, view in views.items() if view}
        return PhotoSet(photos.folder, names, listed(pairs), turns)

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
        unwritten = [name for name in reversed(photos.names) if name in self._stale or name not in self._held]
        dropped = {pair for pair in self._pairs if not self._stale.isdisjoint(pair)}
        # These pairs stay in the file, and this run has not listed them yet.
        others = dict.fromkeys(pair for pair in self._pairs if pair not in dropped)
        with (
            output.writing(PAIRS) as listing,
            output.appending(MATCHES) as matches_path,
            output.appending(FEATURES) as features_path,
        ):
            with (
                _open(features_path, "a") as features,
                _open(matches_path, "a") as matches,
                contextlib.closing(_MatchTable(matches)) as table,
                (output.scratch / "listed").open("w+b") as lines,
            ):
                for name in sorted(self._stale):
                    del features[name]
                for names in sorted(dropped):
                    del matches["/".join(map(_group, names))]
                for number, pair in enumerate(pairs, 1):
                    # As in hloc, a pair that is there either way round is done.
                    ways = {pair.names, pair.names[::-1]}
                    dropped -= ways
                    for way in (done := ways & others.keys()):
                        del others[way]
                    if not done:
                        table.add(pair)
                    lines.write(_line(pair.names))
                    if unwritten and number % PAIRS_FOR_EACH_PHOTO == 0:
                        _add_features(features, photos, unwritten.pop())
                while unwritten:
                    _add_features(features, photos, unwritten.pop())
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
    held = {}

    def visit(path: str, item: object) -> None:
        name, _, field = path.rpartition("/")
        if field == "keypoints" and isinstance(item, h5py.Dataset):
            held[name] = keypoints_digest(item[()])

    if output.exists(FEATURES):
        with _open(output.folder / FEATURES, "r") as file:
            file.visititems(visit)
    return held


def _held_pairs(output: OutputFolder, names: Iterable[str]) -> Iterator[NamePair]:
    name_of = {_group(name): name for name in names}
    if output.exists(MATCHES):
        with _open(output.folder / MATCHES, "r") as file:
            for first in filter(name_of.__contains__, file):
                yield from ((name_of[first], name_of[second]) for second in file[first] if second in name_of)


def _line(names: NamePair) -> bytes:
    return f"{names[0]} {names[1]}\n".encode()


def _add_features(file: h5py.File, photos: Photos, name: str) -> None:
    features, group = photos.features(name), file.create_group(name)
    for field in "keypoints", "scores", "descriptors", "image_size":
        array = np.ascontiguousarray(getattr(features, field))
        _fill(_dataset(group.id, field.encode(), array.dtype, array.shape), array)
    assert features.view
    # hloc scales its epipolar threshold by this, the size of one of the detector's pixels.
    group["keypoints"].attrs["uncertainty"] = features.view.pixel_size.mean()


class _MatchTable:
    """Fills a pair's group in memory and copies it to the file, which takes half as long as making it there."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file.id
        self._memory = h5py.File(uuid.uuid4().hex, "w", driver="core", backing_store=False, libver=LAYOUT)
        self._firsts = {name.encode() for name in file}
        # Each count that is in use has a group in memory, with its datasets. The oldest comes first.
        self._blanks: dict[int, list[Any]] = {}

    def close(self) -> None:
        self._memory.close()

    def add(self, pair: MatchedPair) -> None:
        first, second = _group(pair.names[0]).encode(), _group(pair.names[1]).encode()
        if first not in self._firsts:
            self._firsts.add(first)
            h5py.h5g.create(self._file, first, LINKS, GROUPS)
        group, matches, scores = self._blanks.get(len(pair.matches0)) or self._new_blank(len(pair.matches0))
        _fill(matches, pair.matches0.astype(np.int16))
        _fill(scores, pair.matching_scores0.astype(np.float16))
        h5py.h5o.copy(group, b".", self._file, first + b"/" + second, None, LINKS)

    def _new_blank(self, count: int) -> list[Any]:
        if len(self._blanks) >= MOST_BLANKS:
            del self._blanks[next(iter(self._blanks))]
        # Without a name, it is freed with the last reference to it.
        group = h5py.h5g.create(self._memory.id, None, None, GROUPS)
        matches = _dataset(group, b"matches0", np.dtype(np.int16), (count,))
        scores = _dataset(group, b"matching_scores0", np.dtype(np.float16), (count,))
        return self._blanks.setdefault(count, [group, matches, scores])


def _dataset(group: h5py.h5g.GroupID, name: bytes, dtype: np.dtype[Any], shape: tuple[int, ...]) -> h5py.h5d.DatasetID:
    return h5py.h5d.create(group, name, _type_of(dtype), h5py.h5s.create_simple(shape), DATASETS)


def _fill(dataset: h5py.h5d.DatasetID, array: NDArray[Any]) -> None:
    dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, array, _type_of(array.dtype))


def _open(path: Path, mode: str) -> h5py.File:
    is_new = mode == "a" and not path.stat().st_size
    file = h5py.File(path, "w" if is_new else mode, libver=LAYOUT if is_new else (LAYOUT[0], "latest"), locking=False)
    if is_new:
        file.attrs[VERSION_ATTRIBUTE] = FORMAT_VERSION
    return file


def _group(name: str) -> str:
    return name.replace("/", "-")
