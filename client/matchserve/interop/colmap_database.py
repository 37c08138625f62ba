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
from matchserve.results import Features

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
# COLMAP puts (0, 0) at the corner of the first pixel, and we put it at the centre.
HALF_PIXEL = 0.5
# COLMAP stores SIFT's descriptors as bytes at this scale, and those of the later types as the bytes of floats.
SIFT_TYPE, SIFT_WIDTH, SIFT_SCALE = 0, 128, 512
# These configurations of a two-view geometry are of no use to the mapper: undefined, degenerate and a watermark.
USELESS_CONFIGS = (0, 1, 7)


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

    def keypoints(self, image_id: int) -> NDArray[np.float32] | None:
        row = self._run("SELECT rows, cols, data FROM keypoints WHERE image_id = ?", (image_id,)).fetchone()
        return np.frombuffer(row[2] or b"", "<f4").reshape(row[0], max(row[1], 2))[:, :2] if row else None

    def described(self) -> list[str]:
        """The photos that have keypoints and descriptors."""
        query = "SELECT name FROM images JOIN keypoints USING (image_id) JOIN descriptors USING (image_id)"
        return [name for (name,) in self._run(f"{query} ORDER BY image_id")]

    def is_described(self) -> bool:
        """Whether it has keypoints, and descriptors for them all, as COLMAP's own extraction leaves it."""
        return 0 < len(self.described()) == self._run("SELECT count(*) FROM keypoints").fetchone()[0]

    def descriptor_type(self) -> int:
        """Before COLMAP 4 there was only SIFT."""
        query = "SELECT max(type) FROM (SELECT type FROM descriptors LIMIT 1)"
        found = self._run(query).fetchone()[0] if "type" in self._columns["descriptors"] else None
        return max(found or SIFT_TYPE, SIFT_TYPE)

    def features(self, name: str) -> Features:
        """COLMAP keeps no scores. It ranks keypoints by their size, so that serves as one."""
        query = (
            "SELECT k.rows, k.cols, k.data, d.cols, d.data, width, height FROM images JOIN cameras USING (camera_id) "
            "JOIN keypoints AS k USING (image_id) JOIN descriptors AS d USING (image_id) WHERE name = ?"
        )
        count, columns, places, width, values, *size = self._run(query, (name,)).fetchone()
        keypoints = np.frombuffer(places or b"", "<f4").reshape(count, max(columns, 2))
        descriptors: NDArray[Any] = np.frombuffer(values or b"", "u1").reshape(count, width or SIFT_WIDTH)
        is_sift = self.descriptor_type() == SIFT_TYPE
        descriptors = descriptors / np.float32(SIFT_SCALE) if is_sift else descriptors.view("<f4")
        # After x and y come a scale and an angle, or the four entries of an affine shape, or nothing.
        scores = np.linalg.norm(keypoints[:, 2::2], axis=1) if columns > 2 else np.ones(count, np.float32)
        return Features(keypoints[:, :2] - HALF_PIXEL, scores, descriptors.T, (size[0], size[1]))

    def pairs(self) -> dict[tuple[int, int], tuple[int, int]]:
        """The numbers of matches and of useful inliers of each pair that has either, with its lower id first."""
        matches = dict(self._run("SELECT pair_id, rows FROM matches"))
        inliers = dict(self._run(f"SELECT pair_id, rows * (config NOT IN {USELESS_CONFIGS}) FROM two_view_geometries"))
        return {divmod(key, ID_LIMIT): (matches.get(key, 0), inliers.get(key, 0)) for key in matches | inliers}

    def matches(self, ids: tuple[int, int], *, verified: bool) -> NDArray[np.uint32] | None:
        """The lower id comes first."""
        query = f"SELECT data FROM {'two_view_geometries' if verified else 'matches'} WHERE pair_id = ?"
        row = self._run(query, (ids[0] * ID_LIMIT + ids[1],)).fetchone()
        return np.frombuffer(row[0] or b"", "<u4").reshape(-1, 2) if row else None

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

    def add_descriptors(self, image_id: int, descriptors: NDArray[Any]) -> None:
        """In the type of those that it has, or as SIFT's. `descriptors` has a column for each keypoint."""
        kind = self.descriptor_type()
        rows = np.ascontiguousarray(descriptors.T, "<f4")
        rows = np.rint(rows * SIFT_SCALE).clip(0, 255).astype("u1") if kind == SIFT_TYPE else rows.view("u1")
        self._insert(
            "descriptors", image_id=image_id, type=kind, rows=len(rows), cols=rows.shape[1], data=rows.tobytes()
        )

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
    if not path.is_file():
        raise UnusableDatabase(f"{path} is not a file; give a COLMAP database")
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
        if "disk I/O" in str(error) or "disk is full" in str(error):
            raise MatchserveError(f"cannot use {path} ({error}); check the disk, then run this again") from error
        raise UnusableDatabase(
            f"cannot use {path} ({error}); give a whole COLMAP database that can be written"
        ) from error


class UnusableDatabase(InputError):
    """It is damaged, read-only, or not COLMAP's."""


def _matrix(rows: NDArray[Any], dtype: str) -> dict[str, object]:
    return {"rows": len(rows), "cols": 2, "data": np.asarray(rows, dtype).tobytes()}


def _doubles(numbers: ArrayLike) -> bytes:
    return np.asarray(numbers, "<f8").tobytes()
