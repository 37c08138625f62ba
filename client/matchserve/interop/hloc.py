"""Reads and writes hloc's files of features and matches. This needs the `hloc` extra."""

import contextlib
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from matchserve.errors import InputError
from matchserve.files import PathLike, replacing
from matchserve.interop.hloc_files import MatchTable, add_features, group_of, keypoint_sets, open_file
from matchserve.interop.lazy import LazyFeatures
from matchserve.results import Features, Floats, Indices, Matches

__all__ = ["read_features", "read_matches", "write_features", "write_matches"]

# hloc's extractors name their scores differently, and its SIFT has sizes instead.
RANKINGS = ("scores", "keypoint_scores", "scales")


def read_features(path: PathLike) -> Mapping[str, Features]:
    """The features in the file at `path`, by the photo's name. Each photo's are read when they are asked for."""

    def read(name: str) -> Features:
        with _reading(path) as file:
            group = file[name]
            if missing := [field for field in ("descriptors", "image_size") if field not in group]:
                raise InputError(f"{path} has no {missing[0]} for {name}; give a file from hloc's extract_features")
            keypoints = group["keypoints"][()]
            rankings = [group[field][()].ravel() for field in RANKINGS if field in group]
            scores = next((one for one in rankings if one.any()), np.ones(len(keypoints), np.float32))
            try:
                return Features(keypoints, scores, group["descriptors"][()], group["image_size"][()])
            except InputError as error:
                raise InputError(f"in {path}, {name}'s {error}") from error

    with _reading(path) as file:
        names = [name for name, _ in keypoint_sets(file)]
        if len(file) and not names:
            raise InputError(f"{path} holds no keypoints; give hloc's file of local features, not matches or retrieval")
    return LazyFeatures(names, read)


def write_features(path: PathLike, features: Mapping[str, Features]) -> None:
    """Add `features`, by the photo's name, to the file at `path`, which is made if need be.

    A photo that has keypoints there is refused, since matches may point at them. Then the file stays as it was.
    """
    with _adding_to(path) as file:
        for name, one in features.items():
            if f"{name}/keypoints" in file:
                raise InputError(f"{path} has features of {name} already; leave it out, or write another file")
            add_features(file, name, one)


def read_matches(path: PathLike, name0: str, name1: str) -> tuple[Indices, Floats]:
    """The matches of the photos `name0` and `name1` in the file at `path`, whichever way round it has them.

    The result is an (M, 2) array of indices into their keypoints, and the (M,) confidences.
    """
    with _reading(path) as file:
        # Older versions of hloc join the names with an underscore.
        for joint, step in ("/", 1), ("/", -1), ("_", 1), ("_", -1):
            if (key := joint.join(map(group_of, (name0, name1)[::step]))) in file:
                partners, scores = file[key]["matches0"][()], file[key]["matching_scores0"][()]
                matched = np.flatnonzero(partners >= 0)
                return np.c_[matched, partners[matched]][:, ::step].astype(np.int32), scores[matched].astype(np.float32)
    raise InputError(f"{path} has no matches of {name0} and {name1}; check the names")


def write_matches(path: PathLike, matches: Mapping[tuple[str, str], Matches]) -> None:
    """Add `matches`, by their two photos' names, to the file at `path`, which is made if need be.

    A pair that is there either way round is refused. Then the file stays as it was.
    """
    with _adding_to(path) as file, contextlib.closing(MatchTable(file)) as table:
        for names, one in matches.items():
            if any("/".join(map(group_of, way)) in file for way in (names, names[::-1])):
                raise InputError(f"{path} has matches of {names[0]} and {names[1]} already; leave them out")
            table.add(names, one.matches0, one.matching_scores0)


@contextlib.contextmanager
def _reading(path: PathLike) -> Iterator[Any]:
    try:
        with open_file(Path(path).expanduser(), "r") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read {path} as HDF5 ({error}); give a whole file from hloc") from error


@contextlib.contextmanager
def _adding_to(path: PathLike) -> Iterator[Any]:
    with replacing(path) as copy:
        if Path(path).expanduser().exists():
            with _reading(path):
                shutil.copyfile(Path(path).expanduser(), copy.name)
        with open_file(Path(copy.name), "a") as file:
            yield file
