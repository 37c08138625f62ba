"""One photo's file, and its features in a given orientation."""

import hashlib
import stat
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from matchserve.errors import BadImage, MatchserveError
from matchserve.images import MAX_IMAGE_BYTES, for_display, mask_pixels
from matchserve.matcher import Matcher
from matchserve.photo_sets.inputs.contrast import has_faint_scores, stretched
from matchserve.photo_sets.inputs.headers import Header, read_header
from matchserve.photo_sets.inputs.photo_set import Orientation
from matchserve.photo_sets.inputs.tilting import tilted_picture
from matchserve.results import Features

# This EXIF orientation stands for each number of quarter turns anticlockwise.
TAG_OF_TURNS = {1: 8, 2: 3, 3: 6}
# These are decoded upright, so a `rot` counts from that picture, unless it only repeats the tag.
READ_UPRIGHT = ("TIFF", "HEIF")


class PhotoFile:
    """A photo or a mask. It is read once for its digest, and `require_unchanged` keeps that digest true."""

    def __init__(self, path: Path) -> None:
        self.path, self._header = path.absolute(), list[Header | None]()
        digest = hashlib.sha256()
        try:
            self._version = self._current_version()
            with path.open("rb", buffering=0) as file:
                for chunk in iter(partial(file.read, 2**20), b""):
                    digest.update(chunk)
        except OSError as error:
            raise BadImage(str(path), f"cannot be read ({error.strerror}); check the file") from error
        self.digest = digest.digest()

    @property
    def header(self) -> Header | None:
        self._header = self._header or [read_header(self.path)]
        return self._header[0]

    def require_unchanged(self) -> None:
        if not self.path.exists() or self._current_version() != self._version:
            raise BadImage(str(self.path), "changed during this run; run this again once it is complete")

    def _current_version(self) -> tuple[int, ...]:
        status = self.path.stat()
        # A pipe or a device might never end.
        if not stat.S_ISREG(status.st_mode):
            raise BadImage(str(self.path), "is not a regular file; give an image file")
        if status.st_size > MAX_IMAGE_BYTES:
            limit = f"has {status.st_size:,} bytes, over the limit of {MAX_IMAGE_BYTES:,}"
            raise BadImage(str(self.path), f"{limit}; compress or shrink it")
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def extract(
    client: Matcher,
    photo: PhotoFile,
    orientation: Orientation,
    mask: PhotoFile | None,
    model: str,
    settings: Mapping[str, Any],
    *,
    may_stretch: bool = False,
) -> Features:
    """Keypoints are in the stored pixels, however the detector sees them."""
    rot, ignore_exif = orientation.rot, orientation.rot != 0
    if rot and (header := photo.header) and header.format in READ_UPRIGHT:
        rot, ignore_exif = 0 if header.orientation == TAG_OF_TURNS[rot] else rot, False
    turns, mask_path = (rot + orientation.turns) % 4, mask.path if mask else None
    features = client.extract(photo.path, model, turns=turns, ignore_exif=ignore_exif, mask=mask_path, **settings)
    is_faint = may_stretch and has_faint_scores(features)
    if orientation.tilt or is_faint:
        features = _redrawn(client, photo, mask, features, orientation.tilt, is_faint, model, settings)
    for file in filter(None, (photo, mask)):
        file.require_unchanged()
    return features


def _redrawn(
    client: Matcher,
    photo: PhotoFile,
    mask: PhotoFile | None,
    level: Features,
    degrees: int,
    is_faint: bool,
    model: str,
    settings: Mapping[str, Any],
) -> Features:
    """The `level` features bring the server's view of the photo. They stand if only the server can read its files."""
    assert level.view
    try:
        stored, _ = for_display(photo.path, str(photo.path))
        allowed = mask_pixels(mask.path, str(mask.path)) if mask else None
    except MatchserveError:
        return level
    if stored.size != level.image_size or (allowed is not None and allowed.shape[::-1] != stored.size):
        return level
    shown = stretched(stored) if is_faint else stored
    if shown is stored and not degrees:
        return level
    picture = tilted_picture(shown, allowed, level.view, degrees)
    features = client.extract(picture.pixels, model, mask=picture.allowed, **{**settings, "resize": picture.resize})
    return picture.in_photo(features, level.image_size)
