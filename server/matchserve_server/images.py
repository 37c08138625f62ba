"""Encoded images to the upright, resized pixels that a detector sees, and positions back to the stored pixels."""

import io
import re
import warnings
from dataclasses import dataclass, replace

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import TiffImageFile

from matchserve_server.arrays import Array
from matchserve_server.errors import BadInput
from matchserve_server.jpeg_header import read_jpeg_header
from matchserve_server.settings import MAX_PIXELS

FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "PPM")
DEFAULT_LONG_SIDE = 1600
SENSOR_BITS = (8, 10, 12, 14, 16)
SEPARATE_PLANES = 2
LOST_JPEG_DATA = re.compile("premature end|bad Huffman code|instead of RST", re.IGNORECASE)

# The EXIF orientations that mirror the stored x axis, mirror its y axis, and then swap the two.
MIRRORS_X, MIRRORS_Y, SWAPS_AXES = (2, 3, 7, 8), (3, 4, 6, 7), (5, 6, 7, 8)
TURNED = range(2, 9)
IDENTITY = np.eye(2, 3)
IDENTITY.flags.writeable = False

# Our own limit gives a better message, and a camera's malformed EXIF is no news for the server's log.
Image.MAX_IMAGE_PIXELS = None
warnings.filterwarnings("ignore", module="PIL")


@dataclass(frozen=True)
class View:
    # (height, width) in grey, or (height, width, 3) in RGB.
    pixels: Array
    # Width and height of the image as stored.
    image_size: tuple[int, int]
    # The 2x3 affine map from (x, y) in `pixels` to (x, y) as stored.
    to_image: Array

    def in_image(self, keypoints: Array) -> Array:
        if self.to_image is not IDENTITY:
            # NumPy is several times as fast on two long rows as on many short ones.
            keypoints = (self.to_image[:, :2] @ keypoints.T + self.to_image[:, 2:]).T
        return keypoints.astype(np.float32, order="C")


def load_view(encoded: bytes, resize: tuple[int, ...], label: str, colour: bool = False) -> View:
    try:
        view = make_view(*_decode(encoded, colour), resize)
    except BadInput as error:
        raise BadInput(f"{label} {error}") from error
    if colour and view.pixels.ndim == 2:
        return replace(view, pixels=cv2.cvtColor(view.pixels, cv2.COLOR_GRAY2RGB))
    return view


def make_view(stored: Array, orientation: int, resize: tuple[int, ...]) -> View:
    height, width = stored.shape[:2]
    size = (height, width) if orientation in SWAPS_AXES else (width, height)
    target = _target_size(size, resize)
    if target == size and orientation not in TURNED:
        return View(np.ascontiguousarray(stored), size, IDENTITY)

    upright, to_image = stored, np.eye(3)
    if orientation in MIRRORS_X:
        upright, to_image[0] = upright[:, ::-1], (-1, 0, width - 1)
    if orientation in MIRRORS_Y:
        upright, to_image[1] = upright[::-1], (0, -1, height - 1)
    if orientation in SWAPS_AXES:
        upright, to_image = upright.swapaxes(0, 1), to_image[:, (1, 0, 2)]

    pixels = np.ascontiguousarray(upright)
    if target != size:
        # Bilinear on 8-bit pixels, as in the evaluation that SuperGlue's authors published.
        pixels = cv2.resize(pixels, target, interpolation=cv2.INTER_LINEAR)
        scale_x, scale_y = size[0] / target[0], size[1] / target[1]
        to_image = to_image @ [[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2], [0, 0, 1]]
    return View(pixels, (width, height), to_image[:2])


def _target_size(size: tuple[int, int], resize: tuple[int, ...]) -> tuple[int, int]:
    if resize == (-1,) or (not resize and max(size) <= DEFAULT_LONG_SIDE):
        return size
    if len(resize) == 2:
        width, height = resize
    else:
        long_side = resize[0] if resize else DEFAULT_LONG_SIDE
        width, height = (max(1, round(side * long_side / max(size))) for side in size)
    if width * height > MAX_PIXELS:
        raise BadInput(f"would be resized to {width}x{height}, over the limit of {MAX_PIXELS:,} pixels; ask for less")
    return width, height


def _decode(encoded: bytes, colour: bool) -> tuple[Array, int]:
    """8-bit pixels as stored, and the EXIF orientation. The header is read before any pixel is.

    They are RGB if `colour` is asked for and the image has any, and otherwise grey.
    """
    if not encoded:
        raise BadInput("is empty; give the bytes of an image file")
    try:
        if jpeg := read_jpeg_header(encoded):
            _require_within_limit(jpeg.width, jpeg.height)
            return _decode_jpeg(encoded, colour and jpeg.is_colour), jpeg.orientation
        with Image.open(io.BytesIO(encoded), formats=FORMATS) as image:
            _require_within_limit(*image.size)
            # The base method reads only the header, where PNG's own would decode every pixel.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
            if isinstance(image, JpegImageFile) and image.mode in ("L", "RGB"):
                return _decode_jpeg(encoded, colour and image.mode == "RGB"), orientation
            if isinstance(image, TiffImageFile):
                return _eight_bit(_decode_tiff(encoded, image, orientation, colour)), orientation
            return _eight_bit(_decode_any(encoded, colour)), orientation
    except UnidentifiedImageError as error:
        raise BadInput(
            "is not an image that matchserve reads, or is truncated within its header; save it as JPEG or PNG"
        ) from error
    except (OSError, ValueError, SyntaxError, cv2.error) as error:
        raise BadInput(f"is truncated, damaged or oddly encoded ({error}); copy it again, or save it as PNG") from error


def _require_within_limit(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadInput(f"is {width}x{height}, over the limit of {MAX_PIXELS:,} pixels; shrink it")


def _decode_any(encoded: bytes, colour: bool) -> Array:
    flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION | (cv2.IMREAD_ANYCOLOR if colour else 0)
    pixels = cv2.imdecode(np.frombuffer(encoded, np.uint8), flags)
    if pixels is None:
        raise OSError("its pixels cannot be decoded")
    return pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)


def _decode_jpeg(encoded: bytes, colour: bool) -> Array:
    """The same pixels as OpenCV's, which makes up whatever is missing from the middle of a file and says nothing."""
    try:
        pixels = np.asarray(simplejpeg.decode_jpeg(encoded, "RGB" if colour else "GRAY", strict=True))
        return pixels if colour else pixels[:, :, 0]
    except ValueError as complaint:
        if LOST_JPEG_DATA.search(str(complaint)):
            raise
    # Cameras earn libjpeg's other warnings with sound photos.
    return _decode_any(encoded, colour)


def _decode_tiff(encoded: bytes, header: TiffImageFile, orientation: int, colour: bool) -> Array:
    bits = header.tag_v2.get(ExifTags.Base.BitsPerSample, (1,))
    if header.tag_v2.get(ExifTags.Base.PlanarConfiguration) == SEPARATE_PLANES and len(bits) > 1 and bits[0] > 8:
        raise BadInput("stores deep channels as separate planes, which OpenCV misreads; save it interleaved, or as PNG")
    # OpenCV turns a TIFF upright even when told not to.
    upright = _decode_any(encoded, colour)
    pixels = upright.swapaxes(0, 1) if orientation in SWAPS_AXES else upright
    return pixels[:: -1 if orientation in MIRRORS_Y else 1, :: -1 if orientation in MIRRORS_X else 1]


def _eight_bit(pixels: Array) -> Array:
    if pixels.dtype == np.uint8:
        return pixels
    low, high = pixels.min(), pixels.max()
    if pixels.dtype == np.uint16:
        # Cameras often store 10 or 12 bits in 16, which would otherwise come out nearly black.
        bits = next(bits for bits in SENSOR_BITS if int(high) < 2**bits)
        return (pixels >> (bits - 8)).astype(np.uint8)
    if pixels.dtype.kind == "f" and low >= 0 and high <= 1:
        return np.asarray(np.rint(pixels * 255), np.uint8)
    raise BadInput(f"has {pixels.dtype} pixels from {low} to {high}; save it with 8 or 16 bits, or floats from 0 to 1")
