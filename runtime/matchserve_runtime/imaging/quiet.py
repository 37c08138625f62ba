"""Global settings of the image libraries, for a process that is ours alone."""

import logging
import warnings

from PIL import Image


def quieten_decoders() -> None:
    """Our own limit gives a better message, and a camera's malformed EXIF is no news for the server's log."""
    Image.MAX_IMAGE_PIXELS = None
    warnings.filterwarnings("ignore", module="PIL")
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
