"""A mask's file, read at its own depth. Scaling it to 8 bits, as a photo is, would make zeros of small values."""

import cv2
import numpy as np

from matchserve_runtime.arrays import Array
from matchserve_runtime.errors import BadImage, BadInput
from matchserve_runtime.imaging.decoding import HEIC, JPEG, TEXT_PNM, TIFF, open_image
from matchserve_runtime.imaging.image_file import DAMAGE, damaged
from matchserve_runtime.imaging.masks import allowed_by
from matchserve_runtime.imaging.views import Size

# Lossy compression leaves ripples in the black beside an edge, which stay under this share of the brightest pixel.
RIPPLE_SHARE = 0.25


def read_mask(encoded: bytes, image_size: Size, label: str) -> Array:
    """Whether a keypoint may lie in each pixel of an image that is stored at `image_size`. EXIF plays no part."""
    try:
        file = open_image(encoded)
        if (file.width, file.height) != image_size:
            turned = ", without the turn that its EXIF asks for" * ((file.height, file.width) == image_size)
            raise BadInput(
                f"is {file.width}x{file.height}, and its image is stored as {image_size[0]}x{image_size[1]}; "
                f"give a mask of that size{turned}"
            )
        if encoded.startswith(JPEG) or HEIC.match(encoded) or encoded[8:16] == b"WEBPVP8 ":
            grey = file.decode(False)
            return np.asarray(grey > RIPPLE_SHARE * grey.max())
        if encoded.startswith(TIFF):
            # This refuses a file that lacks a strip, which OpenCV would fill in.
            file.decode(False)
        return allowed_by(_as_saved(encoded, image_size))
    except BadInput as error:
        raise BadImage(label, str(error)) from error


def _as_saved(encoded: bytes, size: Size) -> Array:
    # OpenCV loses a last number that nothing follows.
    content = encoded + b"\n" if encoded.startswith(TEXT_PNM) else encoded
    try:
        pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
        if pixels is None or pixels.shape[1::-1] != size:
            raise OSError("its pixels cannot be decoded")
    except DAMAGE as error:
        raise damaged(error) from error
    return pixels
