"""Image files to 8-bit pixels as stored. A file's header is read, and held to the limits, before any pixel is.

Messages have no subject, which the caller puts in front.
"""

import io
import re
from collections.abc import Callable
from functools import partial

import numpy as np
from PIL import Image
from PIL.BmpImagePlugin import BmpImageFile
from PIL.ExifTags import Base as Tag
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.PpmImagePlugin import PpmImageFile
from PIL.WebPImagePlugin import WebPImageFile

from matchserve_runtime.arrays import Array
from matchserve_runtime.errors import BadInput
from matchserve_runtime.imaging.depth import eight_bit
from matchserve_runtime.imaging.image_file import (
    DAMAGE,
    LIBPNG_LUMA,
    MIRRORS_X,
    MIRRORS_Y,
    OPENCV_LUMA,
    SWAPS_AXES,
    ImageFile,
    damaged,
    decode_with_opencv,
)
from matchserve_runtime.imaging.jpeg_file import decode_jpeg, split_header
from matchserve_runtime.imaging.jpeg_header import read_jpeg_header
from matchserve_runtime.settings import MAX_IMAGE_BYTES, MAX_PIXELS

__all__ = ["MIRRORS_X", "MIRRORS_Y", "SWAPS_AXES", "ImageFile", "open_image"]

JPEG = b"\xff\xd8\xff"
TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
HEIC = re.compile(rb"....ftyp(he[iv][cxms]|mif1|msf1)", re.DOTALL)
TEXT_PNM = (b"P2", b"P3")
# Not through `Image.open`, whose size limit is lower than ours and belongs to the whole process.
HEADER_READERS: dict[bytes, Callable[[io.BytesIO], Image.Image]] = {
    rb"\x89PNG": PngImageFile,
    rb"RIFF....WEBP": WebPImageFile,
    rb"BM": BmpImageFile,
    rb"P[1-6f]\s": PpmImageFile,
}
PNG_DEPTH_AT = 24


def open_image(encoded: bytes) -> ImageFile:
    if not encoded:
        raise BadInput("is empty; give the bytes of an image file")
    if len(encoded) > MAX_IMAGE_BYTES:
        raise BadInput(f"has {len(encoded):,} bytes, over the limit of {MAX_IMAGE_BYTES:,}; compress or shrink it")
    try:
        file = _read_header(encoded)
    except Image.DecompressionBombError as error:
        # The reader of WebP applies it by itself.
        raise BadInput(f"is over Pillow's limit for its format ({error}); shrink it, or save it as PNG") from error
    except DAMAGE as error:
        raise damaged(error) from error
    if file.width * file.height > MAX_PIXELS:
        raise BadInput(f"is {file.width}x{file.height}, over the limit of {MAX_PIXELS:,} pixels; shrink it")
    return file


def _read_header(encoded: bytes) -> ImageFile:
    if jpeg := read_jpeg_header(encoded):
        return ImageFile(*jpeg[:4], partial(decode_jpeg, encoded, jpeg.channels))
    if encoded.startswith(JPEG):
        # Pillow would skip stray bytes one at a time.
        with JpegImageFile(io.BytesIO(split_header(encoded)[0])) as image:
            channels = len(image.getbands())
            return ImageFile(*image.size, _orientation(image), channels, partial(decode_jpeg, encoded, channels))
    if encoded.startswith(TIFF):
        from matchserve_runtime.imaging.tiff_file import open_tiff

        return open_tiff(encoded)
    if HEIC.match(encoded):
        return _open_heic(encoded)
    for signature, reader in HEADER_READERS.items():
        if re.match(signature, encoded, re.DOTALL):
            with reader(io.BytesIO(encoded)) as image:
                return _open_for_opencv(encoded, image)
    raise BadInput(
        "is not an image that matchserve reads (JPEG, PNG, TIFF, WebP, BMP, PGM/PPM or HEIC), "
        "or is truncated within its header; save it as JPEG or PNG"
    )


def _orientation(image: Image.Image) -> int:
    try:
        # The base method reads only the header, where PNG's own would decode every pixel.
        orientation = Image.Image.getexif(image).get(Tag.Orientation, 1)
    except DAMAGE:
        # Viewers, too, show a photo whose EXIF is garbled.
        return 1
    return orientation if isinstance(orientation, int) else 1


def _open_for_opencv(encoded: bytes, image: Image.Image) -> ImageFile:
    is_png, channels = image.format == "PNG", len(image.getbands())
    # Pillow's mode does not tell deep colour, which is scaled before it is made grey, as its 8-bit copy would be.
    may_be_deep = encoded[PNG_DEPTH_AT] > 8 if is_png else image.format == "PPM"
    if encoded.startswith(TEXT_PNM):
        # OpenCV loses a last number that nothing follows.
        encoded += b"\n"

    def decode(colour: bool) -> Array:
        return eight_bit(decode_with_opencv(encoded, colour or may_be_deep))

    pixel_bytes = max(channels * (2 if may_be_deep else 1), 2)
    return ImageFile(*image.size, _orientation(image), pixel_bytes, decode, LIBPNG_LUMA if is_png else OPENCV_LUMA)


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
