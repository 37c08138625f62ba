"""Features that hloc or COLMAP has extracted, and whether a model can match them."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from matchserve.errors import InputError
from matchserve.results import Features

SQLITE_START = b"SQLite format 3"
# Unrelated descriptors of width 64 come this close by chance, and one extractor's come closer in any two photos.
LEAST_COSINE = 0.65
COMPARED = 1024


def is_colmap_database(path: Path) -> bool:
    if not path.is_file():
        raise InputError(f"{path} is not a file; give --features hloc's features.h5 or a COLMAP database")
    with path.open("rb") as file:
        return file.read(len(SQLITE_START)) == SQLITE_START


def read_features(path: Path) -> Mapping[str, Features]:
    """Each photo's are read when they are asked for."""
    if is_colmap_database(path):
        from matchserve.interop import colmap

        return colmap.read_features(path)
    from matchserve.interop import hloc

    return hloc.read_features(path)


def are_of_one_extractor(first: Features, second: Features) -> bool:
    """Of one photo. Many extractors give descriptors of one width, so only the values can tell them apart."""
    if len(first.descriptors) != len(second.descriptors):
        return False
    if not (len(first) and len(second)):
        return True
    fewer, more = sorted((first.descriptors, second.descriptors), key=lambda columns: columns.shape[1])
    fewer, more = (
        columns / np.linalg.norm(columns, axis=0).clip(1e-9)
        for columns in (fewer[:, :: len(fewer.T) // COMPARED + 1], more)
    )
    return bool(np.quantile((fewer.T @ more).max(axis=1), 0.9) >= LEAST_COSINE)
