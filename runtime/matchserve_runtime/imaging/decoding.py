"""Image files to 8-bit pixels as stored. A file's header is read, and held to the limits, before any pixel is.

Messages have no subject, which the caller puts in front.
"""

import io
import math
import re
import struct
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
import simplejpeg
from PIL import Image, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import PREFIXES as TIFF_PREFIXES
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from matchserve_runtime.arrays import Array
from matchserve_runtime.errors import BadInput
from matchserve_runtime.imaging.jpeg_header import read_jpeg_header
from matchserve_runtime.settings import MAX_IMAGE_BYTES, MAX_PIXELS

# What the libraries raise for a bad file.
DAMAGE = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error, cv2.error)
HEIC = re.compile(rb"....ftyp(he[iv][cxms]|mif1|msf1)", re.DOTALL)
LOST_JPEG_DATA = re.compile("premature end|bad Huffman code|instead of RST", re.IGNORECASE)
TEXT_PNM = (b"P2", b"P3")
BIG_TIFF, PREVIEW, SEPARATE_PLANES, WHITE_IS_ZERO = b"+", 1, 2, 0

SENSOR_BITS = (8, 10, 12, 14, 16)
# So few pixels are a sensor's faults, and say nothing of an image's range.
HOT_SHARE = 1e-4
# Resampling takes floats a little outside 0 to 1.
OVERSHOOT = 0.2

# The EXIF orientations that mirror the stored x axis, mirror its y axis, and then swap the two.
MIRRORS_X, MIRRORS_Y, SWAPS_AXES = (2, 3, 7, 8), (3, 4, 6, 7), (5, 6, 7, 8)

# Our own limit gives a better message, and a camera's malformed EXIF is no news for the server's log.
Image.MAX_IMAGE_PIXELS = None
warnings.filterwarnings("ignore", module="PIL")


class ImageFile(NamedTuple):
    width: int
    height: int
    orientation: int
    # About how many bytes a pixel takes as stored.
    pixel_bytes: int
    # Takes whether colour is wanted, and may give RGB even if it is not.
    decoder: Callable[[bool], Array]

    def decode(self, colour: bool) -> Array:
        """RGB if `colour` is asked for and the image has any, and otherwise grey."""
        try:
            pixels = _eight_bit(self.decoder(colour))
        except DAMAGE as error:
            raise _damaged(error) from error
        return pixels if colour or pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)


def open_image(encoded: bytes) -> ImageFile:
    if not encoded:
        raise BadInput("is empty; give the bytes of an image file")
    if len(encoded) > MAX_IMAGE_BYTES:
        raise BadInput(f"has {len(encoded):,} bytes, over the limit of {MAX_IMAGE_BYTES:,}; compress or shrink it")
    try:
        file = _read_header(encoded)
    except UnidentifiedImageError as error:
        raise BadInput(
            "is not an image that matchserve reads (JPEG, PNG, TIFF, WebP, BMP, PGM/PPM or HEIC), "
            "or is truncated within its header; save it as JPEG or PNG"
        ) from error
    except DAMAGE as error:
        raise _damaged(error) from error
    if file.width * file.height > MAX_PIXELS:
        raise BadInput(f"is {file.width}x{file.height}, over the limit of {MAX_PIXELS:,} pixels; shrink it")
    return file


def _damaged(error: Exception) -> BadInput:
    cause = " ".join(str(error).split())[:300]
    return BadInput(f"is truncated, damaged or oddly encoded ({cause}); copy it again, or save it as PNG")


def _read_header(encoded: bytes) -> ImageFile:
    if jpeg := read_jpeg_header(encoded):
        return ImageFile(*jpeg[:4], partial(_decode_jpeg, encoded, jpeg.channels))
    if encoded.startswith(tuple(TIFF_PREFIXES)):
        return _open_tiff(encoded)
    if HEIC.match(encoded):
        return _open_heic(encoded)
    with Image.open(io.BytesIO(encoded), formats=("JPEG", "PNG", "WEBP", "BMP", "PPM")) as image:
        channels = len(image.getbands())
        if encoded.startswith(TEXT_PNM):
            # OpenCV loses a last number that nothing follows.
            encoded += b"\n"
        is_jpeg = image.format in ("JPEG", "MPO")
        decoder = partial(_decode_jpeg, encoded, channels) if is_jpeg else partial(_decode_any, encoded)
        return ImageFile(*image.size, _orientation(image), max(channels, 1 if is_jpeg else 2), decoder)


def _orientation(image: Image.Image) -> int:
    try:
        # The base method reads only the header, where PNG's own would decode every pixel.
        orientation = Image.Image.getexif(image).get(Tag.Orientation, 1)
    except DAMAGE:
        # Viewers, too, show a photo whose EXIF is garbled.
        return 1
    return orientation if isinstance(orientation, int) else 1


def _decode_any(encoded: bytes, colour: bool) -> Array:
    flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION | (cv2.IMREAD_ANYCOLOR if colour else 0)
    pixels = cv2.imdecode(np.frombuffer(encoded, np.uint8), flags)
    if pixels is None:
        raise OSError("its pixels cannot be decoded")
    if pixels.ndim == 2:
        return pixels
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB) if pixels.dtype == np.uint8 else pixels[:, :, ::-1]


def _decode_jpeg(encoded: bytes, channels: int, colour: bool) -> Array:
    """The same pixels as OpenCV's, which makes up whatever is missing from the middle of a file and says nothing."""
    colour = colour and channels > 1
    try:
        pixels = np.asarray(simplejpeg.decode_jpeg(encoded, "RGB" if colour else "GRAY", strict=True))
        # simplejpeg has its own way with CMYK, which it has read only to find damage.
        if channels != 4:
            return pixels if colour else pixels[:, :, 0]
    except ValueError as complaint:
        # Cameras earn libjpeg's other warnings with sound photos.
        if LOST_JPEG_DATA.search(str(complaint)):
            raise
    return _decode_any(encoded, colour)


def _open_tiff(encoded: bytes) -> ImageFile:
    """From its tags alone, since Pillow opens fewer kinds than OpenCV decodes."""
    tags = ImageFileDirectory_v2(encoded[: 16 if BIG_TIFF in encoded[2:4] else 8])
    stream = io.BytesIO(encoded)
    stream.seek(min(tags.next, len(encoded)))
    tags.load(stream)

    def number(tag: Tag, default: int | None = None) -> int:
        """Only the width and the height have no default, and neither may be 0."""
        value: Any = tags.get(tag, default)
        value = value[0] if isinstance(value, tuple) and value else value
        if not isinstance(value, int) or value < (1 if default is None else 0):
            raise OSError(f"it has no proper {tag.name}")
        return value

    bits, channels = number(Tag.BitsPerSample, 1), number(Tag.SamplesPerPixel, 1)
    orientation = number(Tag.Orientation, 1)
    if number(Tag.NewSubfileType, 0) & PREVIEW:
        raise BadInput("starts with a small preview, as a camera's raw file does; export the photo as JPEG or TIFF")
    if bits > 8 and channels > 1 and number(Tag.PlanarConfiguration, 1) == SEPARATE_PLANES:
        raise BadInput("stores deep channels as separate planes, which OpenCV misreads; save it interleaved, or as PNG")
    if bits > 8 and (channels == 2 or number(Tag.PhotometricInterpretation, 1) == WHITE_IS_ZERO):
        raise BadInput("has deep grey with alpha or with white as zero, which OpenCV misreads; save it as PNG")

    def decode(colour: bool) -> Array:
        # OpenCV cannot make floats grey while it reads them.
        pixels = _decode_any(encoded, colour or bits > 16)
        # It turns a TIFF upright even when told not to.
        pixels = pixels.swapaxes(0, 1) if orientation in SWAPS_AXES else pixels
        return pixels[:: -1 if orientation in MIRRORS_Y else 1, :: -1 if orientation in MIRRORS_X else 1]

    pixel_bytes = max(channels * bits // 8, 2)
    return ImageFile(number(Tag.ImageWidth), number(Tag.ImageLength), orientation, pixel_bytes, decode)


def _open_heic(encoded: bytes) -> ImageFile:
    try:
        import pillow_heif
    except ImportError as error:
        raise BadInput(
            "is HEIC, which needs matchserve's heic extra on the server; "
            "run `pip install '.[heic]'` in its checkout there, or save the photo as JPEG"
        ) from error
    file = pillow_heif.open_heif(io.BytesIO(encoded))
    width, height = file.size
    # Turning is part of decoding a HEIC, so no reader shows its pixels any other way.
    return ImageFile(width, height, 1, 4, lambda _: np.asarray(file.to_pillow().convert("RGB")))


def _eight_bit(pixels: Array) -> Array:
    if pixels.dtype == np.uint8:
        return pixels
    low, high = pixels.min(), pixels.max()
    tolerated = math.ceil(HOT_SHARE * pixels.shape[0] * pixels.shape[1]) * pixels[0, 0].size

    def stays_under(ceiling: float) -> bool:
        return bool(high < ceiling or np.count_nonzero(pixels >= ceiling) <= tolerated)

    if pixels.dtype.kind == "f" and low >= -OVERSHOOT and stays_under(1 + OVERSHOOT):
        return np.asarray(np.rint(pixels.clip(0, 1) * 255), np.uint8)
    if low >= 0 and stays_under(2**16) and (pixels.dtype.kind != "f" or np.array_equal(pixels, np.rint(pixels))):
        # Cameras often store 10 or 12 bits in 16, which would otherwise come out nearly black.
        bits = next(bits for bits in SENSOR_BITS if stays_under(2**bits))
        return (pixels.clip(0, 2**bits - 1).astype(np.uint16, copy=False) >> (bits - 8)).astype(np.uint8)
    raise BadInput(f"has {pixels.dtype} pixels from {low} to {high}; save it with 8 or 16 bits, or floats from 0 to 1")
