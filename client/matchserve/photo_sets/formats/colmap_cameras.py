"""Which photos share a COLMAP camera, and what it starts from. This follows COLMAP's own import, from headers alone."""

import math
import posixpath
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from matchserve.errors import InputError
from matchserve.interop.colmap_database import Camera, Image, open_database
from matchserve.interop.colmap_geometry import DEFAULT_MODEL, MODELS, guessed_camera, known_camera, pycolmap
from matchserve.photo_sets.formats import Photos
from matchserve.photo_sets.inputs.headers import Header, read_header
from matchserve.photo_sets.inputs.intrinsics import by_photo, read_intrinsics
from matchserve.photo_sets.progress import Progress, some_of

# These are Pillow's names for the formats that COLMAP reads.
READABLE = ("JPEG", "MPO", "PNG", "TIFF", "BMP", "PPM")


@dataclass(frozen=True)
class NewPhoto:
    # Photos with one key share a camera. If the database has it already, the key is its id.
    key: Hashable
    camera: Camera
    # This is the latitude, the longitude and the altitude, as COLMAP stores them.
    position: bytes | None


class CameraRules:
    """The arguments are the command's options."""

    def __init__(
        self,
        camera_mode: str = "auto",
        camera_model: str = DEFAULT_MODEL,
        camera_params: str | None = None,
        intrinsics: Path | None = None,
    ) -> None:
        self._mode, self._model = camera_mode, camera_model.strip().upper().replace("-", "_")
        if self._model not in MODELS:
            raise InputError(f"COLMAP has no camera model {camera_model!r}; choose from {', '.join(MODELS)}")
        self._params = None if camera_params is None else _numbers(self._model, camera_params)
        self.options = {"camera_mode": camera_mode, "camera_model": self._model}
        self.options |= {"camera_params": ",".join(map(str, self._params))} if self._params else {}
        self._file, self._lines = intrinsics, read_intrinsics(intrinsics, MODELS) if intrinsics else {}
        # These photos' cameras are given, each with a key that those who share it have in common.
        self._given: dict[str, tuple[Hashable, Camera]] = {}
        self._in_file: list[str] = []
        self._focal_per_mm: dict[tuple[str, str], float] = {}

    def take_from(self, database_file: Path) -> None:
        """Photos keep the cameras that they have in the database that their features come from."""
        with open_database(database_file) as database:
            cameras = database.cameras()
            for name, image in database.images().items():
                self._given[name] = ("database", image.camera_id), cameras[image.camera_id]

    def check(self, names: Sequence[str]) -> None:
        found = by_photo(self._lines, names)
        if self._lines and not found:
            raise InputError(
                f"{self._file} names no photo: it has {next(iter(self._lines))}, and they are like {names[0]}; "
                "start each line with a photo's name, a folder or a pattern such as *"
            )
        self._in_file = list(found)
        for name, line in found.items():
            self._given[name] = ("line", line.line), known_camera(line.model, line.size, line.params)

    def assign(
        self, photos: Photos, held: Mapping[str, Image], cameras: Mapping[int, Camera], progress: Progress
    ) -> dict[str, NewPhoto]:
        """A camera for each photo that the database lacks, in COLMAP's order. One that cannot have any is skipped."""
        photo_set, new = photos.photo_set, sorted(name for name in photos.names if name not in held)
        if other := [
            name for name in self._in_file if name in held and cameras[held[name].camera_id] != self._given[name][1]
        ]:
            progress.note(f"The database keeps its own cameras, and not those of {self._file}, for {some_of(other)}")
        if self._lines and (unlisted := [name for name in new if name not in self._given]):
            progress.note(f"Not in {self._file}, so their cameras are guessed: {some_of(unlisted)}")
        # One photo of each camera in each folder shows which new photos share it.
        present = (name for name in reversed(list(held)) if photo_set.path(name).is_file()) if new else ()
        examples = {(held[name].camera_id, posixpath.dirname(name)): name for name in present}
        headers = {name: read_header(photo_set.path(name)) for name in [*examples.values(), *new]}
        usual = {(one.size, one.camera) for name, one in headers.items() if one and name not in photo_set.queries}

        def is_guest(header: Header, name: str) -> bool:
            """The options describe the set's cameras, and a query may come from another."""
            return name in photo_set.queries and (header.size, header.camera) not in usual

        def key_of(header: Header, name: str) -> Hashable:
            mode = "auto" if self._mode == "single" and is_guest(header, name) else self._mode
            shared = {"single": "all", "per-folder": ("folder", posixpath.dirname(name)), "auto": header.camera}
            return self._given[name][0] if name in self._given else shared.get(mode) or ("photo", name)

        known: dict[Hashable, tuple[Hashable, Camera]] = {}
        for (camera_id, _), name in sorted(examples.items()):
            # A camera that is given is shared only with one that has its very numbers.
            if (header := headers[name]) and self._given.get(name, (0, cameras[camera_id]))[1] == cameras[camera_id]:
                known.setdefault(key_of(header, name), (camera_id, cameras[camera_id]))
        assigned = {}
        for name in new:
            if not (header := headers[name]) or header.format not in READABLE:
                progress.skip(name, "was refused by COLMAP, which cannot read it; give JPEG, PNG or TIFF")
                continue
            if (key := key_of(header, name)) not in known:
                known[key] = key, self._camera(name, header, photo_set.path(name), is_guest=is_guest(header, name))
            key, camera = known[key]
            if (size := photos.outline(name).image_size) != (camera.width, camera.height):
                sizes = f"{size[0]}x{size[1]}, and its camera {camera.width}x{camera.height}"
                progress.skip(name, f"was refused by COLMAP: it is {sizes}; give photos of one size for each camera")
                continue
            place = header.latitude_and_longitude
            position = (
                np.array([*place, header.altitude], "<f8").tobytes() if place and header.altitude is not None else None
            )
            assigned[name] = NewPhoto(key, camera, position)
        return assigned

    def _camera(self, name: str, header: Header, path: Path, *, is_guest: bool) -> Camera:
        if name in self._given:
            return self._given[name][1]
        if self._params and not is_guest:
            return known_camera(self._model, header.size, self._params)
        focal = header.focal_pixels
        if not focal and header.focal_mm and header.make_and_model:
            # Only COLMAP has the table of sensors' widths, and it decodes a photo to look one up.
            if header.make_and_model not in self._focal_per_mm:
                inferred = pycolmap.infer_camera_from_image(path)
                share = inferred.focal_length / max(header.size) * inferred.has_prior_focal_length
                self._focal_per_mm[header.make_and_model] = share / header.focal_mm
            focal = self._focal_per_mm[header.make_and_model] * header.focal_mm * max(header.size)
        return guessed_camera(self._model, header.size, focal)


def _numbers(model: str, typed: str) -> list[float]:
    try:
        numbers = [float(field) for field in re.split(r"[\s,;]+", typed.strip())]
    except ValueError:
        numbers = []
    if len(numbers) != len(MODELS[model].split(",")) or not all(map(math.isfinite, numbers)):
        raise InputError(f"--camera-params is {typed!r}; give {model}'s numbers: {MODELS[model]}")
    return numbers
