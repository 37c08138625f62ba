"""The HDF5 layout of hloc, the Hierarchical Localization toolbox."""

import uuid
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matchserve.extras import needing
from matchserve.results import Features, Floats, Indices

with needing("hloc", "reading or writing hloc's files"):
    import h5py

VERSION_ATTRIBUTE, FORMAT_VERSION = "matchserve_format_version", 1
# This is the oldest layout with indexed groups, which stay quick however many pairs there are.
LAYOUT = ("v108", "v110")
MOST_BLANKS = 256

# These serve h5py's low-level calls. With the usual ones, writing a pair takes longer than matching it on a GPU.
LINKS, GROUPS, DATASETS = map(h5py.h5p.create, (h5py.h5p.LINK_CREATE, h5py.h5p.GROUP_CREATE, h5py.h5p.DATASET_CREATE))
LINKS.set_char_encoding(h5py.h5t.CSET_UTF8)
# Without times, the same matches make the same file.
GROUPS.set_obj_track_times(False)
DATASETS.set_obj_track_times(False)
_type_of = cache(h5py.h5t.py_create)


def keypoint_sets(group: h5py.Group) -> Iterator[tuple[str, h5py.Dataset]]:
    """Each photo's name and keypoints. A name's folders are groups."""
    for key, item in group.items():
        if isinstance(item, h5py.Group):
            yield from keypoint_sets(item)
        elif key == "keypoints":
            yield group.name.lstrip("/"), item


def add_features(file: h5py.File, name: str, features: Features) -> None:
    # The group may be there already, with a global descriptor in it.
    group = file.require_group(name)
    for field in "keypoints", "scores", "descriptors", "image_size":
        array = np.ascontiguousarray(getattr(features, field))
        group.pop(field, None)
        _fill(_dataset(group.id, field.encode(), array.dtype, array.shape), array)
    # hloc scales its epipolar threshold by this, the size of one of the detector's pixels.
    group["keypoints"].attrs["uncertainty"] = features.view.pixel_size.mean() if features.view else 1.0


class MatchTable:
    """Fills a pair's group in memory and copies it to the file, which takes half as long as making it there."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file.id
        self._memory = h5py.File(uuid.uuid4().hex, "w", driver="core", backing_store=False, libver=LAYOUT)
        self._firsts = {name.encode() for name in file}
        # Each count that is in use has a group in memory, with its datasets. The oldest comes first.
        self._blanks: dict[tuple[int, np.dtype[Any]], list[Any]] = {}

    def close(self) -> None:
        self._memory.close()

    def add(self, names: tuple[str, str], matches0: Indices, scores0: Floats) -> None:
        first, second = group_of(names[0]).encode(), group_of(names[1]).encode()
        if first not in self._firsts:
            self._firsts.add(first)
            h5py.h5g.create(self._file, first, LINKS, GROUPS)
        # hloc's own type cannot point past 32,767 keypoints.
        kind = len(matches0), np.dtype(np.int32 if matches0.max(initial=0) > np.iinfo(np.int16).max else np.int16)
        group, matches, scores = self._blanks.get(kind) or self._new_blank(*kind)
        _fill(matches, matches0.astype(kind[1]))
        _fill(scores, scores0.astype(np.float16))
        h5py.h5o.copy(group, b".", self._file, first + b"/" + second, None, LINKS)

    def _new_blank(self, count: int, dtype: np.dtype[Any]) -> list[Any]:
        if len(self._blanks) >= MOST_BLANKS:
            del self._blanks[next(iter(self._blanks))]
        # Without a name, it is freed with the last reference to it.
        group = h5py.h5g.create(self._memory.id, None, None, GROUPS)
        matches = _dataset(group, b"matches0", dtype, (count,))
        scores = _dataset(group, b"matching_scores0", np.dtype(np.float16), (count,))
        return self._blanks.setdefault((count, dtype), [group, matches, scores])


def _dataset(group: h5py.h5g.GroupID, name: bytes, dtype: np.dtype[Any], shape: tuple[int, ...]) -> h5py.h5d.DatasetID:
    return h5py.h5d.create(group, name, _type_of(dtype), h5py.h5s.create_simple(shape), DATASETS)


def _fill(dataset: h5py.h5d.DatasetID, array: NDArray[Any]) -> None:
    dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, array, _type_of(array.dtype))


def open_file(path: Path, mode: str) -> h5py.File:
    is_new = mode == "a" and not path.stat().st_size
    file = h5py.File(path, "w" if is_new else mode, libver=LAYOUT if is_new else (LAYOUT[0], "latest"), locking=False)
    if is_new:
        file.attrs[VERSION_ATTRIBUTE] = FORMAT_VERSION
    return file


def group_of(name: str) -> str:
    """A photo's name as a group of the matches file."""
    return name.replace("/", "-")
