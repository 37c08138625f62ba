"""What a photo's header says of its size, its camera and its place. No pixels are decoded."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image, JpegImagePlugin
from PIL.ExifTags import GPS, IFD, Base

from matchserve.errors import MatchserveError
from matchserve.images import UNREADABLE, teach_pillow_heic

JPEG_START = b"\xff\xd8"
MILLIMETRES_IN_UNIT = {2: 25.4, 3: 10.0, 4: 1.0, 5: 0.001}
DIAGONAL_OF_35_MM_FILM = 43.27


@dataclass(frozen=True)
class Header:
    # This is Pillow's name for it, such as JPEG.
    format: str
    size: tuple[int, int]
    orientation: int = 1
    make_and_model: tuple[str, str] | None = None
    # A length that the file does not give is 0.
    focal_mm: float = 0.0
    focal_35_mm: float = 0.0
    pixels_per_mm: float = 0.0
    latitude_and_longitude: tuple[float, float] | None = None
    altitude: float | None = None

    @property
    def camera(self) -> tuple[object, ...] | None:
        """Photos that agree on this share their intrinsics, by COLMAP's rule."""
        focal = self.focal_35_mm or self.focal_mm
        return (self.make_and_model, focal, self.size) if self.make_and_model and focal else None

    @property
    def focal_pixels(self) -> float:
        """This is 0 if the header alone cannot tell."""
        return self.focal_35_mm / DIAGONAL_OF_35_MM_FILM * math.hypot(*self.size) or self.focal_mm * self.pixels_per_mm


def read_header(path: Path) -> Header | None:
    """None if the file is missing or is not one that Pillow opens. Damaged EXIF counts as none."""
    # A pipe might never end.
    with contextlib.suppress(MatchserveError, Image.DecompressionBombError, *UNREADABLE):
        if path.is_file():
            with path.open("rb") as file:
                start = file.peek(16)
                teach_pillow_heic(start, "reading a HEIC photo's header")
                # `Image.open` would refuse a phone's 200 megapixels.
                photo = JpegImagePlugin.JpegImageFile(file) if start.startswith(JPEG_START) else Image.open(file)
                with contextlib.suppress(*UNREADABLE):
                    # The base method reads only the header, where PNG's own would decode every pixel.
                    return _with_exif(str(photo.format), photo.size, Image.Image.getexif(photo))
                return Header(str(photo.format), photo.size)
    return None


def _with_exif(kind: str, size: tuple[int, int], exif: Image.Exif) -> Header:
    lens, gps = exif.get_ifd(IFD.Exif), exif.get_ifd(IFD.GPSInfo)
    make, model = (str(exif.get(tag, "")).strip("\0 ") for tag in (Base.Make, Base.Model))
    unit = MILLIMETRES_IN_UNIT.get(lens.get(Base.FocalPlaneResolutionUnit, 0), math.inf)
    latitude = _degrees(gps, GPS.GPSLatitude, GPS.GPSLatitudeRef)
    longitude = _degrees(gps, GPS.GPSLongitude, GPS.GPSLongitudeRef)
    # A receiver with no fix writes zeros.
    has_fix = abs(latitude) <= 90 and abs(longitude) <= 180 and (latitude, longitude) != (0, 0)
    altitude = _number(gps.get(GPS.GPSAltitude)) * (-1 if gps.get(GPS.GPSAltitudeRef) in (1, b"\1") else 1)
    orientation = exif.get(Base.Orientation, 1)
    return Header(
        kind,
        size,
        orientation=int(orientation) if orientation in range(1, 9) else 1,
        make_and_model=(make, model) if make and model else None,
        focal_mm=_length(lens.get(Base.FocalLength)),
        focal_35_mm=_length(lens.get(Base.FocalLengthIn35mmFilm)),
        pixels_per_mm=_length(lens.get(Base.FocalPlaneXResolution)) / unit * _scale_since_taken(size, lens),
        latitude_and_longitude=(latitude, longitude) if has_fix else None,
        altitude=altitude if math.isfinite(altitude) else None,
    )


def _scale_since_taken(size: tuple[int, int], lens: Mapping[int, Any]) -> float:
    """Many programs shrink a photo and keep its EXIF. A change of shape is a crop, which keeps the scale."""
    short, long = sorted(_length(lens.get(tag)) for tag in (Base.ExifImageWidth, Base.ExifImageHeight))
    scale = max(size) / long if short else 1.0
    return scale if abs(short * scale - min(size)) <= 1 else 1.0


def _degrees(gps: Mapping[int, Any], tag: int, hemisphere: int) -> float:
    parts = gps.get(tag)
    degrees = sum(_number(part) / 60**place for place, part in enumerate(parts if type(parts) is tuple else [parts]))
    return float(-abs(degrees) if str(gps.get(hemisphere)).upper().startswith(("S", "W")) else degrees)


def _length(value: Any) -> float:
    return number if 0 < (number := _number(value)) < math.inf else 0.0


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, ZeroDivisionError):
        return math.nan
