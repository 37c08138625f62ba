"""A COLMAP database through SQLite itself, since pycolmap would move it to a schema that older COLMAPs crash on."""

import contextlib
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from matchserve.errors import InputError, MatchserveError

# COLMAP 3.8's tables, and the positions as 3.11 has them. Each later version adds what it needs when it opens the file.
BLOB_TABLE = "INTEGER PRIMARY KEY NOT NULL, rows INTEGER NOT NULL, cols INTEGER NOT NULL, data BLOB"
OF_AN_IMAGE = "FOREIGN KEY(image_id) REFERENCES images(image_id) ON DELETE CASCADE"
SCHEMA = f"""
CREATE TABLE cameras (
    camera_id INTEGER PRIMARY KEY AUTOINCREMENT NOT NULL, model INTEGER NOT NULL, width INTEGER NOT NULL,
    height INTEGER NOT NULL, params BLOB, prior_focal_length INTEGER NOT NULL
);
CREATE TABLE images (
    image_id INTEGER PRIMARY KEY AUTOINCREMENT NOT NULL, name TEXT NOT NULL UNIQUE, camera_id INTEGER NOT NULL,
    prior_qw REAL, prior_qx REAL, prior_qy REAL, prior_qz REAL, prior_tx REAL, prior_ty REAL, prior_tz REAL,
    CONSTRAINT image_id_check CHECK(image_id >= 0 and image_id < 2147483647),
    FOREIGN KEY(camera_id) REFERENCES cameras(camera_id)
);
CREATE UNIQUE INDEX index_name ON images(name);
CREATE TABLE pose_priors (
    image_id INTEGER PRIMARY KEY NOT NULL, position BLOB, coordinate_system INTEGER NOT NULL, position_covariance BLOB,
    {OF_AN_IMAGE}
);
CREATE TABLE keypoints (image_id {BLOB_TABLE}, {OF_AN_IMAGE});
CREATE TABLE descriptors (image_id {BLOB_TABLE}, {OF_AN_IMAGE});
CREATE TABLE matches (pair_id {BLOB_TABLE});
CREATE TABLE two_view_geometries (
    pair_id {BLOB_TABLE}, config INTEGER NOT NULL, F BLOB, E BLOB, H BLOB, qvec BLOB, tvec BLOB
);
"""
ID_LIMIT = 2**31 - 1
# COLMAP's numbers for a camera among sensors, and for latitude, longitude and altitude.
CAMERA_SENSOR, WGS84 = 0, 0
BUSY_SECONDS = 1.0


@dataclass(frozen=True)
class Camera:
    model: int
    width: int
    height: int
    params: bytes
    prior_focal_length: int


@dataclass(frozen=True)
class Image:
    image_id: int
    camera_id: int


class Database:
    """Only adds rows, and fills only the tables and columns that the file has."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._run = connection.execute
        tables = [name for (name,) in self._run("SELECT name FROM sqlite_master WHERE type = 'table'")]
        query = "SELECT name FROM pragma_table_info(?)"
        self._columns = {table: {name for (name,) in self._run(query, (table,))} for table in tables}

    def images(self) -> dict[str, Image]:
        rows = self._run("SELECT name, image_id, camera_id FROM images ORDER BY image_id")
        return {name: Image(*ids) for name, *ids in rows}

    def cameras(self) -> dict[int, Camera]:
        rows = self._run("SELECT camera_id, model, width, height, params, prior_focal_length FROM cameras")
        return {camera_id: Camera(*fields) for camera_id, *fields in rows}

    def positions(self) -> dict[int, bytes]:
        """From the photos' GPS, by image."""
        key = "image_id" if "image_id" in self._columns["pose_priors"] else "corr_data_id"
        return dict(self._run(f"SELECT {key}, position FROM pose_priors WHERE coordinate_system = {WGS84}"))

    def keypoints(self, image_id: int) -> NDArray[np.float32] | None:
        row = self._run("SELECT rows, cols, data FROM keypoints WHERE image_id = ?", (image_id,)).fetchone()
        return np.frombuffer(row[2] or b"", "<f4").reshape(row[0], max(row[1], 2))[:, :2] if row else None

    def pairs(self) -> set[tuple[int, int]]:
        """Those with matches or a geometry, each with its lower id first."""
        rows = self._run("SELECT pair_id FROM matches UNION SELECT pair_id FROM two_view_geometries")
        return {divmod(pair_id, ID_LIMIT) for (pair_id,) in rows}

    def add_camera(self, camera: Camera) -> int:
        return self._insert("cameras", **vars(camera))

    def add_image(self, name: str, camera_id: int, position: bytes | None) -> Image:
        place = dict(zip(("prior_tx", "prior_ty", "prior_tz"), np.frombuffer(position or b"").tolist(), strict=False))
        image_id = self._insert("images", name=name, camera_id=camera_id, **place)
        if position and "pose_priors" in self._columns:
            self._insert(
                "pose_priors",
                image_id=image_id,
                corr_data_id=image_id,
                corr_sensor_id=camera_id,
                corr_sensor_type=CAMERA_SENSOR,
                position=position,
                position_covariance=_doubles(np.full(9, np.nan)),
                gravity=_doubles(np.full(3, np.nan)),
                coordinate_system=WGS84,
            )
        # COLMAP makes up rigs and frames for a database without any, but once it has some, nothing may lack one.
        if self._has_rows("rigs"):
            rig_id = self._rig_of(camera_id)
            if self._has_rows("frames"):
                sensor = {"sensor_id": camera_id, "sensor_type": CAMERA_SENSOR}
                self._insert("frame_data", frame_id=self._insert("frames", rig_id=rig_id), data_id=image_id, **sensor)
        return Image(image_id, camera_id)

    def add_keypoints(self, image_id: int, keypoints: NDArray[Any]) -> None:
        self._insert("keypoints", image_id=image_id, **_matrix(keypoints, "<f4"))

    def add_pair(self, ids: tuple[int, int], matches: NDArray[Any], geometry: Any) -> None:
        """The lower id comes first. `geometry` is pycolmap's TwoViewGeometry."""
        pair_id = ids[0] * ID_LIMIT + ids[1]
        self._insert("matches", pair_id=pair_id, **_matrix(matches, "<u4"))
        blobs = {name: _doubles(matrix) for name in "FEH" if (matrix := getattr(geometry, name)) is not None}
        inliers = _matrix(geometry.inlier_matches, "<u4")
        self._insert("two_view_geometries", pair_id=pair_id, config=int(geometry.config), **inliers, **blobs)

    def _has_rows(self, table: str) -> bool:
        return table in self._columns and bool(self._run(f"SELECT 1 FROM {table} LIMIT 1").fetchone())

    def _rig_of(self, camera_id: int) -> int:
        query = (
            "SELECT rig_id FROM rigs WHERE ref_sensor_id = ? AND ref_sensor_type = ? "
            "UNION SELECT rig_id FROM rig_sensors WHERE sensor_id = ? AND sensor_type = ?"
        )
        row = self._run(query, 2 * (camera_id, CAMERA_SENSOR)).fetchone()
        return int(row[0]) if row else self._insert("rigs", ref_sensor_id=camera_id, ref_sensor_type=CAMERA_SENSOR)

    def _insert(self, table: str, **values: object) -> int:
        row = {column: value for column, value in values.items() if column in self._columns[table]}
        statement = f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
        return self._run(statement, list(row.values())).lastrowid or 0


@contextlib.contextmanager
def open_database(path: Path, *, writing: bool = False) -> Iterator[Database]:
    """What is written is one transaction, which is kept only if the block ends well. An empty file gets the schema."""
    is_new = writing and not path.stat().st_size
    try:
        with contextlib.closing(sqlite3.connect(path, BUSY_SECONDS, isolation_level=None)) as connection:
            if is_new:
                connection.executescript(f"BEGIN; {SCHEMA} COMMIT;")
            connection.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
            yield Database(connection)
            connection.commit()
    except sqlite3.DatabaseError as error:
        if "locked" in str(error):
            raise InputError(f"another program is using {path}; close it, then run this again") from error
        if "disk I/O" in str(error):
            raise MatchserveError(f"cannot use {path} ({error}); check the disk, then run this again") from error
        raise UnusableDatabase(f"cannot use {path} ({error}); move it, or add --overwrite") from error


class UnusableDatabase(MatchserveError):
    """It is damaged, read-only, or not COLMAP's."""


def _matrix(rows: NDArray[Any], dtype: str) -> dict[str, object]:
    return {"rows": len(rows), "cols": 2, "data": np.asarray(rows, dtype).tobytes()}


def _doubles(numbers: ArrayLike) -> bytes:
    return np.asarray(numbers, "<f8").tobytes()
