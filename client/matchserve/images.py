"""Images as callers have them, to the encoded bytes that the server takes."""

import contextlib
import io
import os
import stat
import struct
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from matchserve.errors import BadImage, InputError
from matchserve.extras import needing
from matchserve.files import PathLike
from matchserve.gpu_tensors import gpu_of


@runtime_checkable
class SupportsArray(Protocol):
    def __array__(self) -> NDArray[Any]: ...


# A path, the bytes of an image file, or grey or RGB pixels.
ImageLike: TypeAlias = PathLike | bytes | bytearray | memoryview | Image.Image | SupportsArray

CHANNEL_COUNTS = (1, 3, 4)
# This is the server's limit too. Triton would take in all of a larger image before refusing it.
MAX_IMAGE_BYTES = 320_000_000
# What Pillow raises for a damaged file, and torch for a tensor that has no plain values.
UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, IndexError, struct.error, TypeError, RuntimeError)


@dataclass(frozen=True)
class ImageFile:
    """A file on disk, which is not read until it is known whether it can go straight into shared memory."""

    path: str
    nbytes: int

    def __array__(self, *_: object, **__: object) -> NDArray[np.uint8]:
        return np.frombuffer(encode(self.path, self.path), np.uint8)[None]


def file_of(image: ImageLike, label: str) -> ImageFile | NDArray[np.uint8]:
    """The encoded image as a batch of one, or a file that will give that."""
    if isinstance(image, str | os.PathLike):
        with contextlib.suppress(OSError, ValueError):
            status = os.stat(path := os.path.expanduser(image))  # noqa: PTH111, PTH116
            if stat.S_ISREG(status.st_mode) and 0 < status.st_size <= MAX_IMAGE_BYTES:
                return ImageFile(path, status.st_size)
    return np.frombuffer(encode(image, label), np.uint8)[None]


def label_of(image: object, fallback: str) -> str:
    """What to call an image in a message."""
    return os.fspath(image) if isinstance(image, str | os.PathLike) else fallback


def encode(image: ImageLike, label: str) -> bytes:
    """Files go as they are. Arrays are encoded without loss, so they give what the same pixels in a PNG file give."""
    if isinstance(image, str | os.PathLike):
        encoded = _read(image)
    elif isinstance(image, bytes | bytearray | memoryview):
        encoded = bytes(image)
    elif isinstance(image, Image.Image | SupportsArray):
        encoded = _encode_pixels(*pixels_of(image, label))
    else:
        raise BadImage(label, f"has type {type(image).__name__}; give a path, the bytes of a file, or an array")
    if not encoded:
        raise BadImage(label, "is empty; give an image file")
    _require_within_limit(len(encoded), label)
    return encoded


def pixels_of(image: Image.Image | SupportsArray, label: str) -> tuple[NDArray[Any], int]:
    """8-bit grey or RGB pixels, and their EXIF orientation."""
    array, orientation = _pixels_of(image, label)
    return _eight_bit(_channels_last(array, label), label), orientation


def copied(image: Any) -> Any:
    """An image that its owner can no longer change. What cannot be copied is left to be refused in its turn."""
    with contextlib.suppress(*UNREADABLE):
        if isinstance(image, bytearray | memoryview):
            return bytes(image)
        if isinstance(image, Image.Image):
            # A copy would lose a TIFF's tags.
            return encode(image, "image")
        if isinstance(image, SupportsArray):
            return np.array(as_array(image))
    return image


def mask_file(mask: ImageLike, label: str) -> ImageLike:
    """Pixels become a PBM file, with a bit for each. Anything else is left as it is."""
    if not isinstance(mask, Image.Image | SupportsArray):
        return mask
    from matchserve_runtime.errors import BadInput
    from matchserve_runtime.imaging.masks import COLOUR_CHANNELS, allowed_by

    try:
        is_plain = not isinstance(mask, Image.Image) or mask.mode.startswith(("1", "L", "I", "F"))
        pixels = as_array(mask.convert("RGBA") if isinstance(mask, Image.Image) and not is_plain else mask)
    except UNREADABLE as error:
        raise BadImage(label, f"has pixels that cannot be read ({error}); give a whole image") from error
    shape, pixels = pixels.shape, pixels[0] if pixels.ndim == 4 and len(pixels) == 1 else pixels
    if pixels.ndim == 3 and pixels.shape[2] not in COLOUR_CHANNELS and len(pixels) in CHANNEL_COUNTS:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.size == 0 or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in COLOUR_CHANNELS)):
        raise BadImage(label, f"has shape {shape}; give (height, width) pixels")
    try:
        allowed = allowed_by(pixels)
    except BadInput as error:
        raise BadImage(label, str(error)) from error
    # In this format a set bit is black.
    return f"P4 {allowed.shape[1]} {allowed.shape[0]}\n".encode() + np.packbits(~allowed, axis=1).tobytes()


def for_display(image: ImageLike, label: str) -> tuple[Image.Image, int]:
    """The photo in RGB, in the frame of its keypoints, and the EXIF orientation that turns it upright."""
    from matchserve_runtime.errors import BadInput

    encoded = encode(image, label)
    try:
        from matchserve_runtime.imaging.decoding import open_image

        file = open_image(encoded)
        return Image.fromarray(file.decode(True)).convert("RGB"), file.orientation
    except ImportError:
        # A client alone has none of the server's decoders.
        return _by_pillow(encoded, label)
    except BadInput as error:
        raise BadImage(label, str(error)) from error


def mask_pixels(path: PathLike, label: str) -> NDArray[np.bool_]:
    """Where a mask's file allows keypoints, in its stored pixels."""
    from matchserve_runtime.errors import BadInput
    from matchserve_runtime.imaging.masks import allowed_by

    try:
        with Image.open(path) as mask:
            return allowed_by(np.asarray(mask if mask.mode.startswith(("1", "L", "I", "F")) else mask.convert("RGBA")))
    except (Image.DecompressionBombError, BadInput, *UNREADABLE) as error:
        raise BadImage(label, f"has pixels that cannot be read ({error}); give a whole image") from error


def teach_pillow_heic(encoded: bytes, purpose: str) -> None:
    """Register the HEIC decoder if this file needs it."""
    if encoded[4:8] == b"ftyp":
        with needing("heic", purpose):
            from pillow_heif import register_heif_opener
        register_heif_opener()


def _by_pillow(encoded: bytes, label: str) -> tuple[Image.Image, int]:
    teach_pillow_heic(encoded, f"drawing {label}")
    try:
        with Image.open(io.BytesIO(encoded)) as stored:
            pixels, orientation = _pixels_of(stored, label)
    except (Image.DecompressionBombError, InputError, *UNREADABLE) as error:
        raise InputError(
            f"cannot draw {label} with Pillow ({error}); "
            "give a PNG of it, or run `pip install '.[builder]'` in the matchserve checkout for the server's decoders"
        ) from error
    return Image.fromarray(_eight_bit(pixels, label)).convert("RGB"), orientation


def _require_within_limit(size: int, label: str) -> None:
    if size > MAX_IMAGE_BYTES:
        raise BadImage(label, f"has {size:,} bytes, over the limit of {MAX_IMAGE_BYTES:,}; compress or shrink it")


def _read(path: PathLike) -> bytes:
    try:
        # A Path costs a tenth of a whole call, and its `expanduser` raises on a name like ~draft.jpg.
        with open(os.path.expanduser(path), "rb") as file:  # noqa: PTH111, PTH123
            size = os.fstat(file.fileno()).st_size
            # A pipe has no size, and may have no end.
            encoded = file.read(size or MAX_IMAGE_BYTES + 1) if size <= MAX_IMAGE_BYTES else b""
    except FileNotFoundError as error:
        raise BadImage(str(path), "does not exist; check the path") from error
    except (OSError, ValueError) as error:
        raise BadImage(
            str(path), f"cannot be read ({getattr(error, 'strerror', error)}); give an image file"
        ) from error
    _require_within_limit(size, os.fspath(path))
    return encoded


def _pixels_of(image: Image.Image | SupportsArray, label: str) -> tuple[NDArray[Any], int]:
    """The pixels, and their EXIF orientation."""
    try:
        if not isinstance(image, Image.Image):
            return as_array(image), 1
        is_grey = image.mode == "L" or image.mode.startswith(("I", "F"))
        pixels = np.asarray(image if is_grey else image.convert("RGB"))
    except UNREADABLE as error:
        raise BadImage(label, f"has pixels that cannot be read ({error}); give a whole image") from error
    try:
        # It is read last, since Pillow turns a TIFF as it loads it, and then drops the tag.
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except UNREADABLE:
        orientation = 1
    return pixels, int(orientation) if orientation in range(1, 9) else 1


def as_array(image: Any) -> NDArray[Any]:
    if hasattr(image, "detach"):
        # PyTorch gives NumPy no tensor that has a gradient, is on a GPU or is in bfloat16.
        image = image.detach().cpu()
        image = image.float() if "bfloat16" in str(image.dtype) else image
    elif gpu_of(image) is not None and hasattr(image, "get"):
        # CuPy copies to the host only when it is told to.
        image = image.get()
    array = np.asarray(image)
    # NumPy does not count the bfloat16 of JAX and ml_dtypes as a float.
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def _encode_pixels(pixels: NDArray[Any], orientation: int) -> bytes:
    # Compressing is slow, so it is kept for what would not fit without. PNG adds a little to each row.
    fits = pixels.nbytes < MAX_IMAGE_BYTES * 0.99
    # PGM costs next to nothing.
    if pixels.ndim == 2 and fits and orientation == 1:
        return f"P5 {pixels.shape[1]} {pixels.shape[0]} 255\n".encode() + pixels.tobytes()
    file, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).save(file, "PNG", compress_level=0 if fits else 1, exif=exif)
    return file.getvalue()


def _channels_last(array: NDArray[Any], label: str) -> NDArray[Any]:
    pixels = array[0] if array.ndim == 4 and len(array) == 1 else array
    if pixels.ndim == 3 and pixels.shape[2] not in CHANNEL_COUNTS and pixels.shape[0] in CHANNEL_COUNTS:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.size == 0 or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in CHANNEL_COUNTS)):
        raise BadImage(label, f"has shape {array.shape}; give (height, width) or (height, width, 3) pixels")
    if pixels.ndim == 2:
        return pixels
    # The server would ignore alpha, which may be on another scale than the colours.
    return pixels[:, :, 0] if pixels.shape[2] == 1 else pixels[:, :, :3]


def _eight_bit(pixels: NDArray[Any], label: str) -> NDArray[Any]:
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind not in "fiu":
        raise BadImage(label, f"has {pixels.dtype} pixels; give integers or floats")
    if not np.isfinite(pixels).any():
        raise BadImage(label, "has only NaN or infinite pixels; check how it was computed")
    # The server's own rule is used, so that an array gives what its file does. That module needs only NumPy.
    from matchserve_runtime.imaging.depth import eight_bit

    return eight_bit(pixels)
