"""Pixels as the files that cameras and editors write."""

import io

import cv2
import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps

ORIENTATION = ExifTags.Base.Orientation


def encoded(pixels, kind, orientation=None, **options):
    file = io.BytesIO()
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][ORIENTATION] = orientation
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(file, kind, **options)
    return file.getvalue()


def upright(pixels, orientation):
    """Pillow's reading of the orientation, as the oracle."""
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(encoded(pixels, "PNG", orientation)))))


def tiff(pixels, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, photometric="rgb" if pixels.ndim == 3 else "minisblack", **options)
    return file.getvalue()


def by_opencv(pixels, suffix, *options):
    return cv2.imencode(suffix, pixels, options)[1].tobytes()


def deep(pixels, gain=257):
    return pixels.astype(np.uint16) * gain
