"""pycolmap's SIFT and exhaustive matching at their defaults. An argument limits the keypoints of each photo."""

import contextlib
import sqlite3
import sys
from pathlib import Path

import pycolmap

from sfm.worker import Message, serve


def keep_coarsest(database: Path, count: int) -> None:
    """COLMAP stores fine to coarse. Its own limit counts neither second orientations nor the last level kept."""
    with contextlib.closing(sqlite3.connect(database)) as connection, connection:
        for table in "keypoints", "descriptors":
            kept = "substr(data, -:count * (length(data) / rows))"
            connection.execute(f"UPDATE {table} SET data = {kept}, rows = :count WHERE rows > :count", {"count": count})


def do(job: Message) -> Message:
    database = Path(job["out"], "database.db")
    database.parent.mkdir()
    pycolmap.extract_features(database, job["images"])
    if sys.argv[1:]:
        keep_coarsest(database, int(sys.argv[1]))
    pycolmap.match_exhaustive(database)
    return {"note": f"pycolmap {pycolmap.__version__} on the {'GPU' if pycolmap.has_cuda else 'CPU'}"}


if __name__ == "__main__":
    serve(do)
