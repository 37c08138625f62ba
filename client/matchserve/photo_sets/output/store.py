"""Everything that runs into one folder have computed, in SQLite, which keeps it whole when a run is killed."""

import contextlib
import dataclasses
import hashlib
import io
import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from matchserve.errors import InputError, MatchserveError
from matchserve.photo_sets.inputs.photo_set import Orientation
from matchserve.photo_sets.output.provenance import Provenance
from matchserve.results import Features, Floats, Indices, View

STORE = ".matchserve/store.db"
FORMAT_VERSION = 4
FLOATS, INDICES, WIDE_INDICES = "<f4", "<i2", "<i4"
# Descriptors are stored multiplied by this. Those from COLMAP's and hloc's files fit the smaller types without loss.
DESCRIPTOR_SCALES = {"u1": 512, "<f2": 1, FLOATS: 1}
# This is less than a GPU server's cache, so that features are dropped here first, and sent again without a miss.
LOADED_BYTES = 180 * 10**6
# Python spends this much on a photo's features, even if they have no keypoints.
ENTRY_BYTES = 2000
# Between extracting and matching, while the model has nothing to do, each outline is asked for several times.
LOADED_OUTLINES = 10_000
FLUSH_BYTES = 4 * 10**6
# This is the most work that kill -9 loses. A commit for each pair would take as long as a GPU takes to match it.
SECONDS_BETWEEN_COMMITS = 0.5
# Descriptors come last, so that keypoints are read without them.
VERSION_1 = """
CREATE TABLE features (
    id INTEGER PRIMARY KEY, key TEXT UNIQUE, facts TEXT, keypoints BLOB, scores BLOB, descriptors BLOB
);
CREATE TABLE matches (
    id INTEGER PRIMARY KEY, first INTEGER, second INTEGER, settings TEXT, partners BLOB, confidences BLOB,
    UNIQUE (first, second, settings)
);
CREATE TABLE outputs (name TEXT PRIMARY KEY);
"""
# `written` has every content that a file has had from us. What `outputs` names moves there in the migration.
VERSION_2 = """
CREATE TABLE written (name BLOB, digest TEXT, PRIMARY KEY (name, digest)) WITHOUT ROWID;
CREATE TABLE recipe (id INTEGER PRIMARY KEY, facts TEXT);
"""
# `arrays` has vocabularies and global descriptors as .npy files. A photo's orientation goes by its content's digest.
VERSION_3 = """
CREATE TABLE arrays (key TEXT PRIMARY KEY, content BLOB);
CREATE TABLE orientations (photo BLOB PRIMARY KEY, rot INTEGER, turns INTEGER) WITHOUT ROWID;
"""
VERSION_4 = """
ALTER TABLE orientations ADD COLUMN tilt INTEGER DEFAULT 0;
"""
MIGRATIONS = (VERSION_1, VERSION_2, VERSION_3, VERSION_4)

# A pair is known by its two features' ids and the settings of the matcher.
PairKey = tuple[int, int, str]


@contextlib.contextmanager
def open_store(path: Path) -> Iterator["ResultStore"]:
    """Open and migrate a store, and lock out other processes until the block ends."""
    try:
        with (
            # Closing any descriptor of the file would release SQLite's lock on it, so this one is closed last.
            path.open("ab") as file,
            ThreadPoolExecutor(1) as thread,
            contextlib.closing(sqlite3.connect(path, timeout=0)) as database,
        ):
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise MatchserveError(
                    f"{path} has format version {version}, from a later matchserve; upgrade matchserve"
                )
            # This applies only to a new file. With the usual 4 kB, every photo would take 500 system calls.
            database.execute("PRAGMA page_size = 32768")
            # Not WAL, which would write every descriptor twice.
            database.executescript("PRAGMA journal_mode = DELETE; BEGIN EXCLUSIVE; COMMIT;")
            if steps := "".join(MIGRATIONS[version:]):
                database.executescript(f"BEGIN; {steps} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;")
            try:
                yield ResultStore(database, lambda: thread.submit(os.fsync, file.fileno()))
            finally:
                database.commit()
    except sqlite3.OperationalError as error:
        if "locked" in str(error):
            raise InputError(f"another run is using {path}; wait for it, or choose another --out") from error
        raise MatchserveError(f"cannot use {path} ({error}); check the free space, then run this again") from error
    except sqlite3.DatabaseError as error:
        raise MatchserveError(f"{path} is damaged ({error}); delete it to start afresh, and add --overwrite") from error


def has_frames(path: Path) -> bool:
    """Whether the store's folder holds a video's frames. It is only read, even while a run holds it."""
    if not path.is_file():
        return False
    try:
        with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as database:
            if database.execute("SELECT 1 FROM outputs WHERE name = 'frames'").fetchone():
                return True
            if database.execute("PRAGMA user_version").fetchone() == (1,):
                return False
            return bool(_provenance(database).video)
    except sqlite3.DatabaseError:
        # A run is writing to it.
        return True


def keypoints_digest(keypoints: Floats) -> bytes:
    # Adding 0 makes -0 the same as 0.
    return hashlib.sha256((np.asarray(keypoints, FLOATS) + 0).tobytes()).digest()


@dataclasses.dataclass(frozen=True)
class Outline:
    """What is known of stored features without reading their arrays."""

    keypoints: int
    loaded_bytes: int
    image_size: tuple[int, int]
    view: View


class ResultStore:
    """Features by a key that says what they were computed from, and matches by the ids of their features."""

    def __init__(self, database: sqlite3.Connection, start_flush: Callable[[], Future[None]]) -> None:
        self._database, self._start_flush = database, start_flush
        self._flush, self._unflushed_bytes, self._commit_due = start_flush(), 0, 0.0
        self._loaded: LRUCache[int, Features] = LRUCache(LOADED_BYTES, _size)
        self._outlines: LRUCache[int, Outline] = LRUCache(LOADED_OUTLINES)

    @staticmethod
    def key_of(*inputs: object, content: bytes = b"") -> str:
        """The key of what is computed from these."""
        return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode() + content).hexdigest()

    def _added(self, size: int) -> None:
        """Write to the disk in the background, so that a commit has little to wait for, and commit if it is time."""
        self._unflushed_bytes += size
        if self._unflushed_bytes > FLUSH_BYTES and self._flush.done():
            self._flush, self._unflushed_bytes = self._start_flush(), 0
        if time.monotonic() >= self._commit_due:
            self._database.commit()
            self._commit_due = time.monotonic() + SECONDS_BETWEEN_COMMITS

    def feature_ids(self) -> dict[str, int]:
        return dict(self._database.execute("SELECT key, id FROM features"))

    def add_features(self, key: str, features: Features, *, compact: bool = False) -> int:
        """`compact` takes the time to look for a smaller type that holds the descriptors exactly."""
        assert features.view
        dtype, descriptors = FLOATS, features.descriptors
        for smaller in ("u1", "<f2") if compact else ():
            with np.errstate(all="ignore"):
                cast = (features.descriptors * DESCRIPTOR_SCALES[smaller]).astype(smaller)
            if np.array_equal(cast, features.descriptors * DESCRIPTOR_SCALES[smaller]):
                dtype, descriptors = smaller, cast
                break
        facts = {
            "image_size": features.image_size,
            "view_size": features.view.size,
            "view_to_image": features.view.to_image.tolist(),
            "descriptor_width": len(features.descriptors),
            "descriptor_type": dtype,
            "computed_by": features.computed_by,
        }
        arrays = [np.ascontiguousarray(array, FLOATS).data for array in (features.keypoints, features.scores)]
        arrays.append(np.ascontiguousarray(descriptors, dtype).data)
        # Two files may hold the same photo.
        is_new = self._database.execute(
            "INSERT OR IGNORE INTO features VALUES (NULL, ?, ?, ?, ?, ?)", (key, json.dumps(facts), *arrays)
        ).rowcount
        (feature_id,) = self._database.execute("SELECT id FROM features WHERE key = ?", (key,)).fetchone()
        if is_new:
            self._added(_size(features))
            self._keep_loaded(feature_id, features)
        return int(feature_id)

    def features(self, feature_id: int) -> Features:
        """The same object for as long as it stays loaded, which lets the client send it once."""
        if feature_id in self._loaded:
            return self._loaded[feature_id]
        return self._keep_loaded(feature_id, self._read_features(feature_id))

    def _keep_loaded(self, feature_id: int, features: Features) -> Features:
        if _size(features) <= LOADED_BYTES:
            self._loaded[feature_id] = features
        return features

    def _read_features(self, feature_id: int) -> Features:
        query = "SELECT facts, keypoints, scores, descriptors FROM features WHERE id = ?"
        text, *blobs = self._database.execute(query, (feature_id,)).fetchone()
        facts = json.loads(text)
        dtype = facts.get("descriptor_type", FLOATS)
        keypoints, scores, descriptors = map(np.frombuffer, blobs, (FLOATS, FLOATS, dtype))
        if dtype != FLOATS:
            descriptors = descriptors.astype(np.float32) / DESCRIPTOR_SCALES[dtype]
        return Features(
            keypoints.reshape(-1, 2),
            scores,
            descriptors.reshape(facts["descriptor_width"], len(scores)),
            facts["image_size"],
            view=_view(facts),
            computed_by=facts["computed_by"],
        )

    def keypoints(self, feature_id: int) -> Floats:
        (blob,) = self._database.execute("SELECT keypoints FROM features WHERE id = ?", (feature_id,)).fetchone()
        return np.frombuffer(blob, FLOATS).reshape(-1, 2)

    def outline(self, feature_id: int) -> Outline:
        if feature_id not in self._outlines:
            self._outlines[feature_id] = self._read_outline(feature_id)
        return self._outlines[feature_id]

    def _read_outline(self, feature_id: int) -> Outline:
        text, size = self._database.execute(
            "SELECT facts, length(scores) FROM features WHERE id = ?", (feature_id,)
        ).fetchone()
        facts, count = json.loads(text), size // 4
        size = ENTRY_BYTES + 4 * count * (3 + facts["descriptor_width"])
        return Outline(count, size, tuple(facts["image_size"]), _view(facts))

    def add_matches(self, key: PairKey, matches0: Indices, scores0: Floats) -> None:
        is_wide = matches0.max(initial=0) > np.iinfo(INDICES).max
        arrays = matches0.astype(WIDE_INDICES if is_wide else INDICES).tobytes(), scores0.astype(FLOATS).tobytes()
        self._database.execute("INSERT OR IGNORE INTO matches VALUES (NULL, ?, ?, ?, ?, ?)", (*key, *arrays))
        self._added(sum(map(len, arrays)))

    def last_pair(self) -> int:
        """Pairs are numbered from 1 as they are added."""
        return int(self._database.execute("SELECT coalesce(max(id), 0) FROM matches").fetchone()[0])

    def pair_number(self, key: PairKey) -> int | None:
        row = self._database.execute(
            "SELECT id FROM matches WHERE first = ? AND second = ? AND settings = ?", key
        ).fetchone()
        return int(row[0]) if row else None

    def pair_numbers(self, first: int, settings: str, last: int) -> dict[int, int]:
        """By their second features, of the pairs up to number `last` that begin with `first`."""
        query = "SELECT second, id FROM matches WHERE first = ? AND settings = ? AND id <= ?"
        return dict(self._database.execute(query, (first, settings, last)))

    def matches(self, number: int) -> tuple[Indices, Floats]:
        partners, scores = self._database.execute(
            "SELECT partners, confidences FROM matches WHERE id = ?", (number,)
        ).fetchone()
        dtype = WIDE_INDICES if len(partners) == len(scores) else INDICES
        return np.frombuffer(partners, dtype).astype(np.int32), np.frombuffer(scores, FLOATS)

    def array(self, key: str) -> NDArray[Any] | None:
        row = self._database.execute("SELECT content FROM arrays WHERE key = ?", (key,)).fetchone()
        return np.load(io.BytesIO(row[0])) if row else None

    def add_array(self, key: str, array: NDArray[Any]) -> None:
        np.save(file := io.BytesIO(), array)
        self._database.execute("INSERT OR IGNORE INTO arrays VALUES (?, ?)", (key, file.getvalue()))
        self._added(array.nbytes)

    def orientations(self) -> dict[bytes, Orientation]:
        return {photo: Orientation(*turns) for photo, *turns in self._database.execute("SELECT * FROM orientations")}

    def set_orientations(self, orientations: Mapping[bytes, Orientation], *, forget_others: bool) -> None:
        """All of them are kept or none, so that a resumed run settles the same photos together."""
        with self._database:
            if forget_others:
                self._database.execute("DELETE FROM orientations")
            rows = ((photo, *orientation) for photo, orientation in orientations.items())
            self._database.executemany("REPLACE INTO orientations VALUES (?, ?, ?, ?)", rows)

    def ids_by_keypoints(self, shift: float = 0.0) -> dict[bytes, int]:
        """By `keypoints_digest`, which shows whether keypoints in a file came from here."""
        rows = self._database.execute("SELECT id, keypoints FROM features")
        return {keypoints_digest(np.frombuffer(blob, FLOATS) + shift): one for one, blob in rows}

    def outputs(self) -> set[tuple[str, str]]:
        """Each file's name, with each digest that it has had."""
        return {(os.fsdecode(name), digest) for name, digest in self._database.execute("SELECT * FROM written")}

    def add_outputs(self, outputs: Iterable[Sequence[str]]) -> None:
        with self._database:
            rows = ((os.fsencode(name), digest) for name, digest in outputs)
            self._database.executemany("INSERT OR IGNORE INTO written VALUES (?, ?)", rows)

    def version_1_outputs(self) -> list[str]:
        return [name for (name,) in self._database.execute("SELECT name FROM outputs")]

    def forget_version_1_outputs(self) -> None:
        with self._database:
            self._database.execute("DELETE FROM outputs")

    def provenance(self) -> Provenance:
        return _provenance(self._database)

    def set_provenance(self, provenance: Provenance) -> None:
        if provenance != self.provenance():
            self._database.execute("REPLACE INTO recipe VALUES (1, ?)", (json.dumps(dataclasses.asdict(provenance)),))
        self._database.commit()


def _provenance(database: sqlite3.Connection) -> Provenance:
    row = database.execute("SELECT facts FROM recipe").fetchone()
    return Provenance(**json.loads(row[0])) if row else Provenance()


def _view(facts: Mapping[str, Any]) -> View:
    return View(tuple(facts["view_size"]), np.array(facts["view_to_image"]))


def _size(features: Features) -> int:
    return ENTRY_BYTES + features.keypoints.nbytes + features.scores.nbytes + features.descriptors.nbytes
