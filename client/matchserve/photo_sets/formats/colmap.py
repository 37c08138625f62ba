"""A COLMAP database that is ready for its mapper: cameras, keypoints, matches and verified two-view geometry."""

import contextlib
import math
import os
import posixpath
import re
import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matchserve.errors import InputError
from matchserve.extras import needing
from matchserve.ordered import in_order
from matchserve.photo_sets.formats import Format, MatchedPair, Photos
from matchserve.photo_sets.formats.colmap_database import Camera, Database, Image, UnusableDatabase, open_database
from matchserve.photo_sets.formats.snapping import counterparts
from matchserve.photo_sets.output.folder import OutputFolder
from matchserve.photo_sets.output.store import keypoints_digest
from matchserve.photo_sets.progress import Progress
from matchserve.results import Indices

with needing("colmap", "--format colmap"):
    import pycolmap

# Importing pycolmap hands SIGTERM to its logger, which would end the program without letting it clear up.
if threading.current_thread() is threading.main_thread():
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)

DATABASE = "database.db"
# COLMAP puts (0, 0) at the corner of the first pixel, and we put it at the centre.
HALF_PIXEL = 0.5
# With fewer of its keypoints at the places of those in the database, a photo shows something else.
LEAST_SHARE_IN_PLACE = 0.4
# COLMAP aborts the process on a full disk. Its import takes this much, and more for each photo, most of it in a log.
IMPORT_BYTES, LOG_BYTES_EACH, MOST_LOG_BYTES, BYTES_EACH = 500_000, 100_000, 5_000_000, 1000


@dataclass(frozen=True)
class _Side:
    image_id: int
    camera: pycolmap.Camera
    keypoints: NDArray[Any]


@dataclass(frozen=True)
class _Import:
    """What COLMAP makes of photos, in a database of their own."""

    images: dict[str, Image]
    cameras: dict[int, Camera]
    positions: dict[int, bytes]


_Job = tuple[_Side, _Side, NDArray[np.uint32]]


class Colmap(Format):
    name = "colmap"
    appended_files = (DATABASE,)
    holds_self_pairs = False

    def __init__(
        self, camera_mode: str = "auto", camera_model: str = "SIMPLE_RADIAL", camera_params: str | None = None
    ) -> None:
        self._mode = pycolmap.CameraMode.__members__[camera_mode.upper().replace("-", "_")]
        self._reader = pycolmap.ImageReaderOptions()
        self._reader.camera_model = _camera_model(camera_model)
        if camera_params is not None:
            self._reader.camera_params = _camera_params(self._reader.camera_model, camera_params)
        params = {"camera_params": self._reader.camera_params} if self._reader.camera_params else {}
        self.options = {"camera_mode": camera_mode, "camera_model": self._reader.camera_model, **params}
        self._import = _Import({}, {}, {})
        # Where a photo's keypoints are not those in the database, this gives the index there of each, or -1.
        self._snapped: dict[str, Indices] = {}
        self._verification = pycolmap.TwoViewGeometryOptions()
        # With a seed, a resumed run writes the same database as an unbroken one.
        self._verification.ransac.random_seed = 0

    def recognises(self, output: OutputFolder) -> bool:
        if not (output.folder / DATABASE).is_file():
            return False
        known = output.store.ids_by_keypoints(HALF_PIXEL)
        with contextlib.suppress(UnusableDatabase), open_database(output.folder / DATABASE) as database:
            held = (database.keypoints(image.image_id) for image in database.images().values())
            return any(keypoints_digest(keypoints) in known for keypoints in held if keypoints is not None)
        return False

    def prepare(self, photos: Photos, output: OutputFolder, progress: Progress) -> None:
        held: dict[str, Image] = {}
        if output.exists(DATABASE):
            with open_database(output.folder / DATABASE) as database:
                held = database.images()
                progress.note(f"Adding to {DATABASE}, whose {len(held)} photos keep their ids, cameras and pairs")
                for name in filter(held.__contains__, photos.names):
                    self._compare(name, database.keypoints(held[name].image_id), photos, progress)
        if self._snapped:
            progress.note(f"{DATABASE} keeps its keypoints, since a model may point at them; --overwrite starts afresh")
        if new := [name for name in photos.names if name not in held]:
            # Beside a photo of each camera, COLMAP shows which of them a new photo shares.
            present = [name for name in reversed(held) if (photos.folder / name).is_file()]
            examples = {(held[name].camera_id, posixpath.dirname(name)): name for name in present}
            progress.note("Reading the photos' cameras")
            self._import = self._imported(photos.folder, [*examples.values(), *new], output.scratch / "cameras.db")
        for name in new:
            if name not in self._import.images:
                progress.skip(name, "was refused by COLMAP; give JPEG, PNG or TIFF, of one size for each camera")

    def _compare(self, name: str, held: NDArray[Any] | None, photos: Photos, progress: Progress) -> None:
        keypoints = photos.keypoints(name) + HALF_PIXEL
        if held is None or np.array_equal(keypoints, held):
            return
        view = photos.features(name).view
        assert view
        found = counterparts(keypoints, held, view.pixel_size.max())
        if np.count_nonzero(found >= 0) >= max(1, LEAST_SHARE_IN_PLACE * min(len(keypoints), len(held))):
            self._snapped[name] = found
        else:
            progress.skip(
                name,
                f"has other keypoints in {DATABASE}, which a model may point at; "
                "give the photo a new name, or add --overwrite",
            )

    def _imported(self, folder: Path, names: Sequence[str], path: Path) -> _Import:
        needed = IMPORT_BYTES + min(LOG_BYTES_EACH * len(names), MOST_LOG_BYTES) + BYTES_EACH * len(names)
        # Writing finds a quota too, which the free space does not show.
        path.write_bytes(bytes(needed))
        path.unlink()
        pycolmap.Database.open(path).close()
        pycolmap.import_images(path, folder, self._mode, list(names), self._reader)
        with open_database(path) as database:
            return _Import(database.images(), database.cameras(), database.positions())

    def write(self, photos: Photos, pairs: Iterable[MatchedPair], output: OutputFolder, progress: Progress) -> None:
        in_place = contextlib.nullcontext(output.folder / DATABASE)
        target = in_place if output.exists(DATABASE) else output.appending(DATABASE)
        with target as path, open_database(path, writing=True) as database:
            jobs = self._jobs(database, self._add_photos(database, photos), pairs)
            with contextlib.closing(in_order(self._verify, jobs, 2 * (os.cpu_count() or 1))) as verified:
                for (first, second, matches), geometry in verified:
                    database.add_pair((first.image_id, second.image_id), matches, geometry)

    def _add_photos(self, database: Database, photos: Photos) -> dict[str, Image]:
        images, imported = database.images(), self._import
        # This maps the ids of the import's cameras to the database's.
        camera_ids = {
            image.camera_id: images[name].camera_id for name, image in imported.images.items() if name in images
        }
        for name, image in imported.images.items():
            if name not in images:
                if image.camera_id not in camera_ids:
                    camera_ids[image.camera_id] = database.add_camera(imported.cameras[image.camera_id])
                position = imported.positions.get(image.image_id)
                images[name] = database.add_image(name, camera_ids[image.camera_id], position)
        for name in photos.names:
            if database.keypoints(images[name].image_id) is None:
                database.add_keypoints(images[name].image_id, photos.keypoints(name) + HALF_PIXEL)
        return images

    def _jobs(self, database: Database, images: dict[str, Image], pairs: Iterable[MatchedPair]) -> Iterator[_Job]:
        held = database.pairs()
        cameras = {camera_id: _for_pycolmap(camera_id, camera) for camera_id, camera in database.cameras().items()}

        def side(image: Image) -> _Side:
            keypoints = database.keypoints(image.image_id)
            assert keypoints is not None
            return _Side(image.image_id, cameras[image.camera_id], keypoints)

        for pair in pairs:
            first, second = (images[name] for name in pair.names)
            matched = np.flatnonzero(pair.matches0 >= 0)
            columns = [
                self._snapped[name][indices] if name in self._snapped else indices
                for name, indices in zip(pair.names, (matched, pair.matches0[matched]), strict=True)
            ]
            # COLMAP stores a pair with its lower id first.
            if first.image_id > second.image_id:
                first, second, columns = second, first, columns[::-1]
            if (first.image_id, second.image_id) not in held:
                matches = np.column_stack(columns)
                yield side(first), side(second), matches[(matches >= 0).all(axis=1)].astype(np.uint32)

    def _verify(self, job: _Job) -> tuple[_Job, pycolmap.TwoViewGeometry]:
        first, second, matches = job
        return job, pycolmap.estimate_two_view_geometry(
            first.camera, first.keypoints, second.camera, second.keypoints, matches, self._verification
        )


def _for_pycolmap(camera_id: int, camera: Camera) -> pycolmap.Camera:
    return pycolmap.Camera(
        camera_id=camera_id,
        model=pycolmap.CameraModelId(camera.model),
        width=camera.width,
        height=camera.height,
        params=np.frombuffer(camera.params, "<f8"),
        has_prior_focal_length=bool(camera.prior_focal_length),
    )


def _camera_model(typed: str) -> str:
    models = [name for name in pycolmap.CameraModelId.__members__ if name != "INVALID"]
    name = typed.strip().upper().replace("-", "_")
    if name not in models:
        raise InputError(f"COLMAP has no camera model {typed!r}; choose from {', '.join(models)}")
    return name


def _camera_params(model: str, typed: str) -> str:
    camera = pycolmap.Camera(model=model)
    try:
        numbers = [float(field) for field in re.split(r"[\s,;]+", typed.strip())]
    except ValueError:
        numbers = []
    if len(numbers) != len(camera.params_info.split(",")) or not all(map(math.isfinite, numbers)):
        raise InputError(f"--camera-params is {typed!r}; give {model}'s numbers: {camera.params_info}")
    return ",".join(map(str, numbers))
