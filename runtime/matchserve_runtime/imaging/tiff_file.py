"""Reads the first page of a TIFF, upright: Pillow and OpenCV turn one as they load it, and keypoints must fit that.

tifffile reads the samples as they are. OpenCV multiplies colour by any fourth band, and misreads planes and many tiles,
so it gets only the 8-bit kinds that need its libtiff.
"""

import contextlib
import io
import math
import struct
import zlib
from collections.abc import Iterator
from functools import partial
from lzma import LZMAError
from typing import Any

import numpy as np
import tifffile
from PIL.ExifTags import Base as Tag
from PIL.Image import DecompressionBombError
from PIL.JpegImagePlugin import JpegImageFile
from PIL.WebPImagePlugin import WebPImageFile
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG

from matchserve_runtime.arrays import Array
from matchserve_runtime.errors import BadInput
from matchserve_runtime.imaging.depth import WHITE, eight_bit
from matchserve_runtime.imaging.image_file import MIRRORS_X, MIRRORS_Y, SWAPS_AXES, ImageFile, decode_with_opencv
from matchserve_runtime.imaging.jpeg_file import has_all_scans

# Each costs some Python. This is the largest image in the smallest tiles.
MAX_CHUNKS = 1 << 20
GDAL_NO_DATA = 42113

# Each strip or tile of these is a file with a size of its own.
NESTED = {COMPRESSION.JPEG: JpegImageFile, COMPRESSION.WEBP: WebPImageFile}
OVERSIZED_CHUNK = "a strip or tile is larger than its tags say"
BY_BOTH = {COMPRESSION.NONE, COMPRESSION.PACKBITS, COMPRESSION.DEFLATE, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.LZW}
BY_TIFFFILE = {*BY_BOTH, *NESTED, COMPRESSION.LZMA, COMPRESSION.ZSTD}
# By number, since tifffile has renamed them.
CCITT = {2, 3, 4}
BY_OPENCV = {*BY_BOTH, *CCITT, COMPRESSION.JPEG}
PLAIN_COLOURS = {
    PHOTOMETRIC.MINISBLACK,
    PHOTOMETRIC.MINISWHITE,
    PHOTOMETRIC.RGB,
    PHOTOMETRIC.PALETTE,
    PHOTOMETRIC.SEPARATED,
}
RAW_COLOURS = {PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW}


def open_tiff(encoded: bytes) -> ImageFile:
    with _first_page(encoded) as page:
        width, height = int(page.imagewidth), int(page.imagelength)
        if min(width, height) < 1:
            raise OSError("it has no proper size")
        if page.is_reduced or page.photometric in RAW_COLOURS:
            what = "starts with a small preview" if page.is_reduced else "holds a sensor's own values"
            raise BadInput(f"{what}, as a camera's raw file does; export the photo as JPEG or TIFF")
        if page.dtype is None or page.dtype.kind not in "buif":
            raise BadInput("has samples that are neither integers nor floats of a usual size; save it as PNG")
        # A tile may be far larger than the image.
        pixel_bytes = max(math.ceil(max(page.nbytes, _chunk_bytes(page)) / (width * height)), 2)
        size = (height, width) if _orientation(page) in SWAPS_AXES else (width, height)
    return ImageFile(*size, 1, pixel_bytes, partial(_decode, encoded))


@contextlib.contextmanager
def _first_page(encoded: bytes) -> Iterator[Any]:
    try:
        # For these microscopes' files, tifffile would first walk through every page.
        with tifffile.TiffFile(io.BytesIO(encoded), is_lsm=False, is_ndpi=False, is_scanimage=False) as file:
            yield file.pages.first
    except (tifffile.TiffFileError, zlib.error, LZMAError) as error:
        raise OSError(error) from error
    except (TypeError, LookupError, ArithmeticError, AttributeError) as error:
        # tifffile takes a damaged tag's value as it comes, and fails wherever that is used.
        raise OSError(f"its tags make no sense: {error}") from error


def _orientation(page: Any) -> int:
    orientation = page.tags.valueof(Tag.Orientation, 1)
    return int(orientation) if isinstance(orientation, int) else 1


def _chunk_bytes(page: Any) -> int:
    return int(math.prod(page.chunks) * page.dtype.itemsize)


def _decode(encoded: bytes, colour: bool) -> Array:
    with _first_page(encoded) as page:
        _require_all_chunks(page, len(encoded))
        if _needs_opencv(page):
            pixels = _upright(decode_with_opencv(_without_orientation(encoded, page), colour), page)
        else:
            pixels = _picture(_upright(_samples(encoded, page), page), page)
    return np.ascontiguousarray(pixels)


def _upright(pixels: Array, page: Any) -> Array:
    orientation = _orientation(page)
    pixels = pixels[:: -1 if orientation in MIRRORS_Y else 1, :: -1 if orientation in MIRRORS_X else 1]
    return pixels.swapaxes(0, 1) if orientation in SWAPS_AXES else pixels


def _require_all_chunks(page: Any, file_bytes: int) -> None:
    """Both libraries would fill in a missing strip or tile."""
    expected, starts, lengths = math.prod(page.chunked), page.dataoffsets, page.databytecounts
    if expected > MAX_CHUNKS:
        raise BadInput(f"has {expected:,} strips or tiles, over the limit of {MAX_CHUNKS:,}; save it with larger ones")
    if min(len(starts), len(lengths)) < expected or max(map(sum, zip(starts, lengths, strict=False))) > file_bytes:
        raise OSError("some of its strips or tiles are missing")
    # Equal tiles may share their bytes, but each would be read again.
    if sum(lengths) > file_bytes + 2 * expected * _chunk_bytes(page):
        raise OSError("its strips or tiles overlap")


def _needs_opencv(page: Any) -> bool:
    """Refuses what neither library reads."""
    compression, colours = page.compression, page.photometric
    # The JPEG codec gives RGB for YCbCr.
    known_colours = colours in PLAIN_COLOURS or (compression, colours) == (COMPRESSION.JPEG, PHOTOMETRIC.YCBCR)
    by_tifffile = compression in BY_TIFFFILE and known_colours
    # libtiff multiplies by a further band if that is a fourth, or lies in a plane of its own.
    plain_bands = not page.extrasamples or (page.samplesperpixel < 4 and page.planarconfig == PLANARCONFIG.CONTIG)
    if compression in BY_OPENCV and page.bitspersample <= 8 and plain_bands:
        # tifffile's JPEG codec takes any three grey bands for YCbCr, and its LZW is in a further package.
        return (
            not by_tifffile
            or compression == COMPRESSION.JPEG
            or (compression == COMPRESSION.LZW and not _has_imagecodecs())
        )
    if not by_tifffile:
        names = [getattr(code, "name", code) for code in (colours, compression)]
        raise BadInput(
            f"is a TIFF of {page.bitspersample}-bit {names[0]} colours with compression {names[1]}, which matchserve "
            "does not read; save it as grey or RGB, with Deflate, LZW or ZSTD"
        )
    return False


def _has_imagecodecs() -> bool:
    try:
        import imagecodecs  # noqa: F401
    except ImportError:
        return False
    return True


def _without_orientation(encoded: bytes, page: Any) -> bytes | bytearray:
    """OpenCV turns a TIFF even when told not to, and turns each tile where it lies."""
    if _orientation(page) == 1:
        return encoded
    tag, plain = page.tags[Tag.Orientation], bytearray(encoded)
    struct.pack_into(page.parent.byteorder + tifffile.TIFF.DATA_FORMATS[tag.dtype][-1], plain, tag.valueoffset, 1)
    return plain


def _samples(encoded: bytes, page: Any) -> Array:
    """As (height, width, bands)."""
    if page.compression in NESTED:
        _require_sound_chunks(encoded, page)
    try:
        # Its axes are planes, depth, height, width and interleaved bands.
        samples = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    except (ImportError, ValueError, NotImplementedError) as error:
        if _has_imagecodecs() or not (isinstance(error, ImportError) or "imagecodecs" in str(error)):
            raise
        raise BadInput(
            "is a kind of TIFF that needs imagecodecs on the server; run `pip install imagecodecs` there"
        ) from error
    return np.asarray(samples[0] if len(samples) == 1 else np.moveaxis(samples[..., 0], 0, 2))


def _require_sound_chunks(encoded: bytes, page: Any) -> None:
    """The codecs take as much memory and time as a chunk's own header asks for."""
    for start, length in zip(page.dataoffsets, page.databytecounts, strict=False):
        if length:
            chunk = encoded[start : start + length]
            try:
                image = NESTED[page.compression](io.BytesIO(chunk))
            except DecompressionBombError as error:
                # In a user's process, Pillow's own limit comes first.
                raise OSError(OVERSIZED_CHUNK) from error
            with image:
                if image.width * image.height > 4 * math.prod(page.chunks):
                    raise OSError(OVERSIZED_CHUNK)
                if image.format == "JPEG" and not has_all_scans(chunk, len(image.getbands())):
                    raise OSError("a strip or tile lacks some of its scans")


def _picture(samples: Array, page: Any) -> Array:
    """Grey or RGB. Further bands, such as alpha or near infrared, are left out."""
    if page.photometric == PHOTOMETRIC.PALETTE:
        # Old programs wrote 8-bit entries.
        palette = page.colormap.T >> (8 if page.colormap.max() > WHITE else 0)
        return np.asarray(palette.astype(np.uint8)[samples[:, :, 0].astype(np.uint16)])
    is_cmyk = page.photometric == PHOTOMETRIC.SEPARATED
    # GDAL calls deep RGB grey with further bands.
    bands = samples[:, :, : 4 if is_cmyk else 3] if samples.shape[2] >= 3 else samples[:, :, 0]
    if page.bitspersample < 8:
        bands = bands.astype(np.uint8) * np.uint8(WHITE // (2**page.bitspersample - 1))
    pixels = eight_bit(bands, _no_data(page))
    if is_cmyk:
        return np.asarray((~pixels[:, :, :3] * (~pixels[:, :, 3:4]).astype(np.uint16) // WHITE).astype(np.uint8))
    return ~pixels if page.photometric == PHOTOMETRIC.MINISWHITE else pixels


def _no_data(page: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError):
        return float(page.tags.valueof(GDAL_NO_DATA))
    return None
