"""The files of hloc, the Hierarchical Localization toolbox, in its own layout."""

import contextlib
import uuid
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matchserve.errors import InputError
from matchserve.extras import needing
from matchserve.photo_sets.formats import Format, MatchedPair, Photos
from matchserve.photo_sets.output import Output
from matchserve.photo_sets.pairing import LARGEST_BLOCK
from matchserve.photo_sets.progress import Progress

with needing("hloc", "--format hloc"):
    import h5py

FEATURES, MATCHES, PAIRS = "features.h5", "matches.h5", "pairs.txt"
FORMAT_VERSION = 1
# The oldest with indexed groups, which stay quick however many pairs there are.
LAYOUT = ("v108", "v110")
MOST_BLANKS = 2 * LARGEST_BLOCK
# Features are written between the pairs, while the server has work.
PAIRS_FOR_EACH_PHOTO = 32

# For h5py's low-level calls. With the usual ones, writing a pair takes longer than matching it on a GPU.
LINKS, GROUPS, DATASETS = map(h5py.h5p.create, (h5py.h5p.LINK_CREATE, h5py.h5p.GROUP_CREATE, h5py.h5p.DATASET_CREATE))
LINKS.set_char_encoding(h5py.h5t.CSET_UTF8)
# Without times, the same matches make the same file.
GROUPS.set_obj_track_times(False)
DATASETS.set_obj_track_times(False)
_type_of = cache(h5py.h5t.py_create)


class Hloc(Format):
    name = "hloc"
    files = (FEATURES, MATCHES, PAIRS)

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

    def write(self, photos: Photos, pairs: Iterable[MatchedPair], output: Output, progress: Progress) -> None:
        unwritten = photos.names[::-1]
        with (
            _create(output, FEATURES) as features,
            _create(output, MATCHES) as matches,
            contextlib.closing(_MatchTable(matches)) as table,
            (output.scratch / PAIRS).open("w", encoding="utf-8", newline="") as listing,
        ):
            for number, pair in enumerate(pairs, 1):
                table.add(pair)
                listing.write(" ".join(pair.names) + "\n")
                if unwritten and number % PAIRS_FOR_EACH_PHOTO == 0:
                    _add_features(features, photos, unwritten.pop())
            while unwritten:
                _add_features(features, photos, unwritten.pop())
        output.install(self.files)


def _add_features(file: h5py.File, photos: Photos, name: str) -> None:
    features, group = photos.features(name), file.create_group(name)
    for field in "keypoints", "scores", "descriptors", "image_size":
        array = np.ascontiguousarray(getattr(features, field))
        _fill(_dataset(group.id, field.encode(), array.dtype, array.shape), array)
    assert features.view
    # One of the detector's pixels, in the photo's. hloc scales its epipolar threshold by this.
    group["keypoints"].attrs["uncertainty"] = features.view.pixel_size.mean()


class _MatchTable:
    """Fills a pair's group in memory and copies it to the file, which takes half as long as making it there."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file.id
        self._memory = h5py.File(uuid.uuid4().hex, "w", driver="core", backing_store=False, libver=LAYOUT)
        self._firsts: set[bytes] = set()
        # For each count that is in use, the group in memory and its datasets. The oldest comes first.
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


def _create(output: Output, name: str) -> h5py.File:
    file = h5py.File(output.scratch / name, "w", libver=LAYOUT, locking=False)
    file.attrs["matchserve_format_version"] = FORMAT_VERSION
    return file


def _group(name: str) -> str:
    return name.replace("/", "-")
