"""Images as callers have them, to the encoded bytes that the server takes."""

import io
import math
import os
import struct
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from matchserve.errors import InputError
from matchserve.extras import needing
from matchserve.files import PathLike


@runtime_checkable
class SupportsArray(Protocol):
    def __array__(self) -> NDArray[Any]: ...


# A path, the bytes of an image file, or grey or RGB pixels.
ImageLike: TypeAlias = PathLike | bytes | bytearray | memoryview | Image.Image | SupportsArray

CHANNEL_COUNTS = (1, 3, 4)
# Resampling takes floats a little outside their range. Pixels standardised around zero go much further.
OVERSHOOT = 0.2
# So few pixels are a sensor's faults, and say nothing of an image's range.
HOT_SHARE = 1e-4
# The server's limit. Triton would take in all of a larger image before refusing it.
MAX_IMAGE_BYTES = 320_000_000
# What Pillow raises for a damaged file, and torch for a tensor that is on a GPU or has a gradient.
UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, struct.error, TypeError, RuntimeError)


def label_of(image: ImageLike, fallback: str) -> str:
    """What to call an image in a message."""
    return os.fspath(image) if isinstance(image, str | os.PathLike) else fallback


def encode(image: ImageLike, label: str) -> bytes:
    """Files go as they are. Arrays are encoded without loss, so they give what the same pixels in a PNG file give."""
    if isinstance(image, str | os.PathLike):
        encoded = _read(image)
    elif isinstance(image, bytes | bytearray | memoryview):
        encoded = bytes(image)
    elif isinstance(image, Image.Image | SupportsArray):
        encoded = _encode_pixels(*_pixels_of(image, label), label)
    else:
        raise InputError(f"{label} has type {type(image).__name__}; give a path, the bytes of a file, or an array")
    if not encoded:
        raise InputError(f"{label} is empty; give an image file")
    _require_within_limit(len(encoded), label)
    return encoded


def for_display(image: ImageLike, label: str) -> tuple[Image.Image, int]:
    """The photo in RGB as a viewer shows it, and the EXIF orientation that turned it so."""
    encoded = encode(image, label)
    if encoded[4:8] == b"ftyp":
        with needing("heic", f"drawing {label}"):
            from pillow_heif import register_heif_opener
        register_heif_opener()
    try:
        with Image.open(io.BytesIO(encoded)) as stored:
            orientation = Image.Image.getexif(stored).get(ExifTags.Base.Orientation, 1)
            photo = ImageOps.exif_transpose(stored)
    except Image.DecompressionBombError as error:
        raise InputError(f"{label} is over Pillow's size limit; raise PIL.Image.MAX_IMAGE_PIXELS to draw it") from error
    except UNREADABLE as error:
        raise InputError(f"cannot draw {label} ({error}); give the image that was matched, or a PNG of it") from error
    if photo.mode.startswith(("I", "F")):
        deep = np.asarray(photo, np.float32)
        photo = Image.fromarray((deep * (255 / max(_brightest(deep), 1e-6))).clip(0, 255).astype(np.uint8))
    return photo.convert("RGB"), orientation


def _brightest(pixels: NDArray[Any]) -> float:
    """The highest value, leaving out hot pixels."""
    hot = math.ceil(HOT_SHARE * pixels.shape[0] * pixels.shape[1]) * pixels[0, 0].size
    rank = pixels.size - 1 - (hot if hot < pixels.size else 0)
    return float(np.partition(pixels, rank, axis=None)[rank])


def _require_within_limit(size: int, label: str) -> None:
    if size > MAX_IMAGE_BYTES:
        raise InputError(f"{label} has {size:,} bytes, over the limit of {MAX_IMAGE_BYTES:,}; compress or shrink it")


def _read(path: PathLike) -> bytes:
    try:
        # A Path costs a tenth of a whole call, and its `expanduser` raises on a name like ~draft.jpg.
        with open(os.path.expanduser(path), "rb") as file:  # noqa: PTH111, PTH123
            size = os.fstat(file.fileno()).st_size
            # A pipe has no size, and may have no end.
            encoded = file.read(size or MAX_IMAGE_BYTES + 1) if size <= MAX_IMAGE_BYTES else b""
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist; check the path") from error
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} ({getattr(error, 'strerror', error)}); give an image file") from error
    _require_within_limit(size, os.fspath(path))
    return encoded


def _pixels_of(image: Image.Image | SupportsArray, label: str) -> tuple[NDArray[Any], int]:
    """The pixels, and their EXIF orientation."""
    try:
        if not isinstance(image, Image.Image):
            return np.asarray(image), 1
        is_grey = image.mode == "L" or image.mode.startswith(("I", "F"))
        pixels = np.asarray(image if is_grey else image.convert("RGB"))
    except UNREADABLE as error:
        raise InputError(f"cannot read the pixels of {label} ({error}); give a whole image in main memory") from error
    try:
        # Only now, since Pillow turns a TIFF as it loads it, and then drops the tag.
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except UNREADABLE:
        orientation = 1
    return pixels, int(orientation) if orientation in range(1, 9) else 1


def _encode_pixels(array: NDArray[Any], orientation: int, label: str) -> bytes:
    pixels = _unsigned(_channels_last(array, label), label)
    is_grey, is_deep = pixels.ndim == 2, pixels.dtype == np.uint16
    # Compressing is slow, so it is kept for what would not fit without. PNG adds a little to each row.
    fits = pixels.nbytes < MAX_IMAGE_BYTES * 0.99
    # PGM costs next to nothing, and Pillow has no deep colour.
    if (is_grey and fits and orientation == 1) or (is_deep and not is_grey):
        header = f"P{5 if is_grey else 6} {pixels.shape[1]} {pixels.shape[0]} {np.iinfo(pixels.dtype).max}\n"
        return header.encode() + pixels.astype(f">u{pixels.itemsize}", copy=False).tobytes()
    file, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).save(file, "PNG", compress_level=0 if fits else 1, exif=exif)
    return file.getvalue()


def _channels_last(array: NDArray[Any], label: str) -> NDArray[Any]:
    pixels = array[0] if array.ndim == 4 and len(array) == 1 else array
    if pixels.ndim == 3 and pixels.shape[2] not in CHANNEL_COUNTS and pixels.shape[0] in CHANNEL_COUNTS:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.size == 0 or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in CHANNEL_COUNTS)):
        raise InputError(f"{label} has shape {array.shape}; give (height, width) or (height, width, 3) pixels")
    if pixels.ndim == 2:
        return pixels
    # The server would ignore alpha, which may be on another scale than the colours.
    return pixels[:, :, 0] if pixels.shape[2] == 1 else pixels[:, :, :3]


def _unsigned(pixels: NDArray[Any], label: str) -> NDArray[Any]:
    """8 bits, or 16 for the server to scale."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind not in "fiu":
        raise InputError(f"{label} has {pixels.dtype} pixels; give uint8, or floats from 0 to 1")
    low, high = pixels.min(), pixels.max()
    if pixels.dtype.kind != "f" and low >= 0 and high < 2**16:
        return pixels.astype(np.uint8 if high < 2**8 else np.uint16)
    level = high if high < 2 else _brightest(pixels)
    if not (low >= -OVERSHOOT and level <= 255):
        raise InputError(f"{label} has pixels from {low} to {high}; give 0 to 255, or floats from 0 to 1")
    # No photo on a scale of 255 stays under 2.
    gain = 255.0 if pixels.dtype.kind == "f" and level < 2 else 1.0
    return np.asarray(np.rint(pixels.clip(0, 255 / gain).astype(np.float32) * gain), np.uint8)
