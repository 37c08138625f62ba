"""A COLMAP database that is ready for its mapper: cameras, keypoints, matches and verified two-view geometry."""

import contextlib
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matchserve.interop.colmap_database import (
    HALF_PIXEL,
    USELESS_CONFIGS,
    Database,
    Image,
    UnusableDatabase,
    open_database,
)
from matchserve.interop.colmap_geometry import for_pycolmap, pycolmap
from matchserve.photo_sets.formats import Format, MatchedPair, Photos, Side, is_in_folder
from matchserve.photo_sets.formats.colmap_cameras import CameraRules, NewPhoto
from matchserve.photo_sets.formats.colmap_verification import verified
from matchserve.photo_sets.formats.snapping import counterparts
from matchserve.photo_sets.inputs.imported import is_colmap_database
from matchserve.photo_sets.output.folder import OutputFolder
from matchserve.photo_sets.output.store import keypoints_digest
from matchserve.photo_sets.pairing.orders import NamePair
from matchserve.photo_sets.progress import Progress
from matchserve.photo_sets.request import PairsRequest
from matchserve.results import Indices

DATABASE = "database.db"
# With fewer of its keypoints at the places of those in the database, a photo shows something else.
# Another ranking of the same detector keeps a third or more, and the next photo of a set has under 2% by chance.
LEAST_SHARE_IN_PLACE = 0.25
NO_MATCHES = np.zeros(0, np.int32), np.zeros(0, np.float32)


class Colmap(Format):
    name = "colmap"
    appended_files = (DATABASE,)
    holds_self_pairs = False
    can_verify = True

    def __init__(self, rules: CameraRules) -> None:
        self._rules, self.options = rules, rules.options
        # COLMAP's own database has descriptors. They are matched, and new photos' are added.
        self._is_colmaps = False
        self._needs_backup: bool | None = None
        self._new: dict[str, NewPhoto] = {}
        self._images: dict[str, Image] = {}
        self._cameras: dict[int, pycolmap.Camera] = {}
        self._held_pairs: dict[tuple[int, int], tuple[int, int]] = {}
        # Where a photo's keypoints are not those in the database, this has the index there of each or -1, and those.
        self._snapped: dict[str, tuple[Indices, NDArray[Any]]] = {}

    def features_file(self, request: PairsRequest) -> Path | None:
        own = request.out / DATABASE
        if request.features and not is_in_folder(request, DATABASE):
            if is_colmap_database(request.features):
                self._rules.take_from(request.features)
        elif own.is_file() and not request.overwrite:
            with contextlib.suppress(UnusableDatabase), open_database(own) as database:
                self._is_colmaps = database.is_described()
        return own if self._is_colmaps else request.features

    def check(self, names: Sequence[str]) -> None:
        super().check(names)
        self._rules.check(names)

    def recognises(self, output: OutputFolder) -> bool:
        known, has_ours = output.store.ids_by_keypoints(HALF_PIXEL), False
        with contextlib.suppress(UnusableDatabase), open_database(output.folder / DATABASE) as database:
            held = (database.keypoints(image.image_id) for image in database.images().values())
            has_ours = any(keypoints_digest(keypoints) in known for keypoints in held if keypoints is not None)
        # This is first asked before the run has taken any of the database's keypoints into the store.
        if self._needs_backup is None:
            self._needs_backup = self._is_colmaps and not (has_ours and DATABASE in output.recorded())
        return has_ours or self._is_colmaps

    def prepare(self, photos: Photos, output: OutputFolder, progress: Progress) -> None:
        cameras = {}
        if output.exists(DATABASE):
            with open_database(output.folder / DATABASE) as database:
                self._images, cameras = database.images(), database.cameras()
                progress.note(
                    f"Adding to {DATABASE}, whose {len(self._images)} photos keep their ids, cameras and pairs"
                )
                for name in filter(self._images.__contains__, photos.names):
                    self._compare(name, database.keypoints(self._images[name].image_id), photos, progress)
        if self._snapped:
            progress.note(f"{DATABASE} keeps its keypoints, since a model may point at them; --overwrite starts afresh")
        self._new = self._rules.assign(photos, self._images, cameras, progress)
        if self._needs_backup:
            output.back_up([DATABASE], copy=True)
            output.record(DATABASE)

    def _compare(self, name: str, held: NDArray[Any] | None, photos: Photos, progress: Progress) -> None:
        keypoints = photos.keypoints(name) + HALF_PIXEL
        if held is None or (keypoints.shape == held.shape and np.allclose(keypoints, held, rtol=0, atol=1e-6)):
            return
        found = counterparts(keypoints, held, photos.outline(name).view.pixel_size.max())
        if np.count_nonzero(found >= 0) >= max(1, LEAST_SHARE_IN_PLACE * min(len(keypoints), len(held))):
            self._snapped[name] = found, held
        else:
            progress.skip(
                name,
                f"has other keypoints in {DATABASE}, which a model may point at; "
                "give the photo a new name, or add --overwrite",
            )

    def finished_pair(self, names: NamePair) -> MatchedPair | None:
        first, second = sorted(self._images[name].image_id for name in names)
        counts = self._held_pairs.get((first, second))
        return MatchedPair(names, *NO_MATCHES, *counts) if counts else None

    def verify(self, pair: MatchedPair, first: Side, second: Side) -> MatchedPair:
        matched = np.flatnonzero(pair.matches0 >= 0)
        images, columns, keypoints = [self._images[name] for name in pair.names], [matched, pair.matches0[matched]], []
        for index, (name, side) in enumerate(zip(pair.names, (first, second), strict=True)):
            found, held = self._snapped.get(name, (None, None))
            columns[index] = columns[index] if found is None else found[columns[index]]
            keypoints.append(side.keypoints + HALF_PIXEL if held is None else held)
        # COLMAP stores a pair with its lower id first.
        step = 1 if images[0].image_id < images[1].image_id else -1
        images, keypoints, matches = images[::step], keypoints[::step], np.column_stack(columns[::step])
        is_kept = (matches >= 0).all(axis=1)
        matches, cameras = matches[is_kept], [self._cameras[image.camera_id] for image in images]

        geometry = verified(first, second, cameras, keypoints, matches, pair.matching_scores0[matched][is_kept])
        inliers = 0 if int(geometry.config) in USELESS_CONFIGS else len(geometry.inlier_matches)
        return replace(pair, inliers=inliers, geometry=((images[0].image_id, images[1].image_id), matches, geometry))

    def write(self, photos: Photos, pairs: Iterable[MatchedPair], output: OutputFolder, progress: Progress) -> None:
        in_place = contextlib.nullcontext(output.folder / DATABASE)
        target = in_place if output.exists(DATABASE) else output.appending(DATABASE)
        with target as path, open_database(path, writing=True) as database:
            self._add_photos(database, photos)
            self._cameras = {key: for_pycolmap(key, camera) for key, camera in database.cameras().items()}
            self._held_pairs = database.pairs()
            for pair in pairs:
                if pair.geometry:
                    database.add_pair(*pair.geometry)

    def _add_photos(self, database: Database, photos: Photos) -> None:
        self._images = images = database.images()
        camera_ids: dict[Hashable, int] = {camera_id: camera_id for camera_id in database.cameras()}
        for name, photo in self._new.items():
            if photo.key not in camera_ids:
                camera_ids[photo.key] = database.add_camera(photo.camera)
            images[name] = database.add_image(name, camera_ids[photo.key], photo.position)
        for name in photos.names:
            if database.keypoints(images[name].image_id) is None:
                database.add_keypoints(images[name].image_id, photos.keypoints(name) + HALF_PIXEL)
                if self._is_colmaps:
                    database.add_descriptors(images[name].image_id, photos.features(name).descriptors)
