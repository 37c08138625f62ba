"""Reads and writes the features and matches of a COLMAP database, without changing its schema.

Keypoints are in matchserve's coordinates here, and in COLMAP's in the file. Writing needs the `colmap` extra.
"""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from matchserve.errors import InputError
from matchserve.files import PathLike, replacing
from matchserve.interop.colmap_database import HALF_PIXEL, SIFT_TYPE, SIFT_WIDTH, Database, Image, open_database
from matchserve.interop.lazy import LazyFeatures
from matchserve.results import Features, Indices, Matches

__all__ = ["read_features", "read_matches", "write_features", "write_matches"]


def read_features(path: PathLike) -> Mapping[str, Features]:
    """The features in the database at `path`, by the photo's name. Each photo's are read when they are asked for.

    Photos without descriptors are left out. A keypoint's score is its size, by which COLMAP ranks them.
    """

    def read(name: str) -> Features:
        with open_database(Path(path).expanduser()) as database:
            try:
                return database.features(name)
            except ValueError as error:
                raise InputError(f"{path} has damaged features of {name} ({error}); extract them again") from error

    with open_database(Path(path).expanduser()) as database:
        if not (names := database.described()) and database.images():
            raise InputError(f"{path} holds no descriptors; give a database from COLMAP's feature_extractor")
    return LazyFeatures(names, read)


def write_features(path: PathLike, features: Mapping[str, Features], camera_id: int | None = None) -> None:
    """Add `features`, by the photo's name, to the database at `path`, which is made if need be.

    A new photo gets the database's camera `camera_id`, or else one of its own with an unknown focal length.
    Descriptors are stored if they are SIFT's. A photo that has keypoints there is refused, and then nothing is added.
    """
    from matchserve.interop.colmap_geometry import DEFAULT_MODEL, guessed_camera

    with _adding_to(path) as database:
        images, cameras = database.images(), database.cameras()
        if camera_id is not None and camera_id not in cameras:
            raise InputError(f"{path} has no camera {camera_id}; give one that it has, or None")
        for name, one in features.items():
            if not (image := images.get(name)):
                own = (
                    camera_id
                    if camera_id is not None
                    else database.add_camera(guessed_camera(DEFAULT_MODEL, one.image_size))
                )
                image = database.add_image(name, own, None)
            elif database.keypoints(image.image_id) is not None:
                raise InputError(f"{path} has keypoints of {name} already; leave it out, or write another database")
            if (camera := cameras.get(image.camera_id)) and (camera.width, camera.height) != one.image_size:
                raise InputError(
                    f"{name} is not {camera.width}x{camera.height}, as its camera in {path} is; give another"
                )
            database.add_keypoints(image.image_id, one.keypoints + HALF_PIXEL)
            is_sift = len(one.descriptors) == SIFT_WIDTH and one.descriptors.min(initial=0) >= 0
            if is_sift and database.descriptor_type() == SIFT_TYPE:
                database.add_descriptors(image.image_id, one.descriptors)


def read_matches(path: PathLike, name0: str, name1: str, *, verified: bool = False) -> Indices:
    """The matches of the photos `name0` and `name1` in the database at `path`, or only the `verified` ones.

    The result is an (M, 2) array of indices into their keypoints.
    """
    with open_database(Path(path).expanduser()) as database:
        ids = [image.image_id for image in _images(database.images(), (name0, name1), path)]
        if (matches := database.matches((min(ids), max(ids)), verified=verified)) is None:
            raise InputError(f"{path} has no {'verified ' * verified}matches of {name0} and {name1}; match them first")
    return matches[:, :: 1 if ids[0] < ids[1] else -1].astype(np.int32)


def write_matches(path: PathLike, matches: Mapping[tuple[str, str], Matches]) -> None:
    """Verify `matches` as COLMAP does and add them, by their two photos' names, to the database at `path`.

    They must be of the keypoints that it has. A pair that is there is refused, and then nothing is added.
    """
    from matchserve.interop.colmap_geometry import for_pycolmap, two_view_geometry

    with open_database(Path(path).expanduser(), writing=True) as database:
        images, cameras, held = database.images(), database.cameras(), set(database.pairs())
        for names, one in matches.items():
            sides = _images(images, names, path)
            keypoints = [one.keypoints0 + HALF_PIXEL, one.keypoints1 + HALF_PIXEL]
            for name, side, points in zip(names, sides, keypoints, strict=True):
                stored = database.keypoints(side.image_id)
                if stored is None or stored.shape != points.shape or not np.allclose(stored, points, atol=0.01):
                    raise InputError(f"{path} has other keypoints of {name} than these matches; match its own features")
            matched = np.flatnonzero(one.matches0 >= 0)
            # COLMAP stores a pair with its lower id first.
            step = 1 if sides[0].image_id < sides[1].image_id else -1
            (first, second), rows = sides[::step], np.c_[matched, one.matches0[matched]][:, ::step]
            if (ids := (first.image_id, second.image_id)) in held or first == second:
                raise InputError(
                    f"{path} cannot take {names[0]} with {names[1]}: that is one photo, or it has the pair"
                )
            held.add(ids)
            both = [for_pycolmap(side.camera_id, cameras[side.camera_id]) for side in (first, second)]
            database.add_pair(ids, rows, two_view_geometry(both, keypoints[::step], rows))


def _images(images: Mapping[str, Image], names: tuple[str, str], path: PathLike) -> list[Image]:
    if missing := [name for name in names if name not in images]:
        raise InputError(f"{path} has no photo {missing[0]}; check the name, or add its features first")
    return [images[name] for name in names]


@contextlib.contextmanager
def _adding_to(path: PathLike) -> Iterator[Database]:
    with contextlib.ExitStack() as stack:
        if not (target := Path(path).expanduser()).exists():
            target = Path(stack.enter_context(replacing(path)).name)
        yield stack.enter_context(open_database(target, writing=True))
