"""What a COLMAP database says before it is mapped."""

import contextlib
import sqlite3
from pathlib import Path

ID_LIMIT = 2**31 - 1
# The mapper ignores a pair with fewer.
FEWEST_INLIERS = 15


def describe(database: Path, overlap: Path) -> dict[str, float]:
    """`overlap`, if there is such a file, lists pairs that are known to overlap."""
    with contextlib.closing(sqlite3.connect(database)) as connection:
        names = dict(connection.execute("SELECT image_id, name FROM images"))
        (keypoints,) = connection.execute("SELECT avg(rows) FROM keypoints").fetchone()
        tried, verified = (
            {frozenset(map(names.get, divmod(pair_id, ID_LIMIT))) for (pair_id,) in connection.execute(query)}
            for query in (
                "SELECT pair_id FROM matches",
                f"SELECT pair_id FROM two_view_geometries WHERE rows >= {FEWEST_INLIERS}",
            )
        )
    figures = {"keypoints": keypoints, "pairs": len(tried), "verified": len(verified)}
    if overlap.is_file():
        lines = [line for line in overlap.read_text().splitlines() if not line.startswith("#")]
        known = {frozenset(line.split()[:2]) for line in lines}
        figures |= {"overlaps_tried": len(known & tried), "overlaps_verified": len(known & verified)}
    return figures


def save_for_mapping(database: Path, copy: Path) -> None:
    """Without descriptors and unverified matches, which the mapper does not read."""
    copy.unlink(missing_ok=True)
    with contextlib.closing(sqlite3.connect(database, isolation_level=None)) as connection:
        connection.executescript("DELETE FROM descriptors; DELETE FROM matches")
        connection.execute("VACUUM INTO ?", (str(copy),))
