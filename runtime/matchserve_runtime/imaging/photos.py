"""A photo whose header has been read, and its pixels as the host decodes them."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import simplejpeg

from matchserve_runtime.arrays import Array
from matchserve_runtime.devices.foreign import Foreign
from matchserve_runtime.errors import BadImage, BadInput
from matchserve_runtime.imaging.decoding import open_image
from matchserve_runtime.imaging.image_file import LIBPNG_LUMA, grey_of
from matchserve_runtime.imaging.jpeg_header import JpegHeader, read_jpeg_header
from matchserve_runtime.imaging.views import View, view_of
from matchserve_runtime.memory import MemoryBudget
from matchserve_runtime.settings import MAX_IMAGE_BYTES, MAX_PIXELS, Settings

# Decoding, converting and turning hold up to this many times the bytes of the stored pixels.
WORKING_COPIES = 4
# An image that needs less is not worth asking how much memory is free.
UNRESERVED_BYTES = 64 << 20
# libjpeg shrinks by these as it decodes. Short of this margin over the view, its coarser filter would change matches.
JPEG_DIVISORS, JPEG_MARGIN = (8, 4, 2), 2
_BUDGET = MemoryBudget()


@dataclass(frozen=True, eq=False)
class Photo:
    # What to call it in a message.
    label: str
    view: View
    # The bytes of a file, or 8-bit pixels in grey or RGB, or pixels on a device that renders this view.
    source: memoryview | Array | Foreign
    # About how many bytes a pixel takes as stored.
    pixel_bytes: int
    # Only an ordinary JPEG has this header, and a device may be able to decode such a file.
    jpeg: JpegHeader | None = None
    # In the pixels of the view: 1 where a keypoint may lie, and 0 elsewhere.
    mask: Array | None = None

    @classmethod
    def of_pixels(cls, pixels: Array) -> "Photo":
        """A photo that is neither turned nor resized."""
        return cls("image", view_of((pixels.shape[1], pixels.shape[0])), pixels, pixels[0, 0].size)

    def turned(self, turns: int) -> "Photo":
        """The photo as a detector sees it after so many more quarter turns anticlockwise."""
        mask = None if self.mask is None else np.ascontiguousarray(np.rot90(self.mask, turns))
        return replace(self, view=self.view.turned(turns), mask=mask)

    def masked(self, mask: Array) -> "Photo":
        """The photo with no keypoint wherever `mask`, a 2-D array in the pixels of the file as stored, is zero."""
        if mask.shape[::-1] != self.view.image_size:
            found, wanted = ("x".join(map(str, size)) for size in (mask.shape[::-1], self.view.image_size))
            raise BadInput(
                f"the mask of {self.label} is {found}, and the image is stored as {wanted}; "
                "give a mask of that size, before any turn that EXIF asks for"
            )
        return replace(self, mask=self.view.render_mask(mask))

    def decode(self, colour: bool, *, rendered: bool = True) -> Array:
        """The view's pixels, or unless `rendered` the stored ones. They are RGB if `colour` and the photo has any."""
        needed = WORKING_COPIES * self.pixel_bytes * math.prod(self.view.image_size)
        needed += math.prod(self.view.size) * (3 if colour else 1)
        reserved = _BUDGET.reserving(needed) if needed >= UNRESERVED_BYTES else contextlib.nullcontext()
        with _about(self.label), reserved:
            pixels = self._shrunk_by_libjpeg(colour) if rendered else None
            pixels = self._stored(colour) if pixels is None else pixels
            return self.view.render(pixels) if rendered else pixels

    def _stored(self, colour: bool) -> Array:
        if isinstance(self.source, memoryview):
            return open_image(_as_bytes(self.source)).decode(colour)
        assert isinstance(self.source, np.ndarray)
        # An array reaches a server as a PNG file, and must give the same here.
        return self.source if colour or self.source.ndim == 2 else grey_of(self.source, LIBPNG_LUMA)

    def _shrunk_by_libjpeg(self, colour: bool) -> Array | None:
        """None where that does not apply, and for a file that earns any complaint."""
        if not (self.jpeg and self.view.by_area):
            return None
        room = min(stored / seen for stored, seen in zip(self.view.upright_size, self.view.size, strict=True))
        width, height = self.view.image_size
        for divisor in JPEG_DIVISORS:
            # A side that does not divide would gain part of a pixel, and so shift the keypoints.
            if divisor * JPEG_MARGIN <= room and width % divisor == height % divisor == 0:
                space = "RGB" if colour and self.jpeg.channels > 1 else "GRAY"
                least = {"min_width": width // divisor, "min_height": height // divisor}
                with contextlib.suppress(ValueError):
                    pixels = np.asarray(simplejpeg.decode_jpeg(self.source, space, strict=True, **least))
                    return pixels if space == "RGB" else pixels[:, :, 0]
                break
        return None


def open_photo(encoded: bytes | memoryview, settings: Settings, label: str) -> Photo:
    """Reads the header alone, and holds it to the limits."""
    source, jpeg = memoryview(encoded), read_jpeg_header(encoded)
    with _about(label):
        if jpeg and len(source) <= MAX_IMAGE_BYTES and jpeg.width * jpeg.height <= MAX_PIXELS:
            size, orientation, pixel_bytes = (jpeg.width, jpeg.height), jpeg.orientation, jpeg.channels
        else:
            source = memoryview(_as_bytes(source))
            file = open_image(_as_bytes(source))
            size, orientation, pixel_bytes = (file.width, file.height), file.orientation, file.pixel_bytes
        view = view_of(size, orientation, settings.resize, settings.resize_filter)
    return Photo(label, view, source, pixel_bytes, jpeg)


def open_pixels(pixels: Array | Foreign, orientation: int, settings: Settings, label: str) -> Photo:
    """As `open_photo`, for (height, width) or (height, width, channels) pixels with an EXIF orientation."""
    height, width, *channels = pixels.shape
    with _about(label):
        if width * height > MAX_PIXELS:
            raise BadInput(f"is {width}x{height}, over the limit of {MAX_PIXELS:,} pixels; shrink it")
        view = view_of((width, height), orientation, settings.resize, settings.resize_filter)
    return Photo(label, view, pixels, math.prod(channels))


def _as_bytes(source: memoryview) -> bytes:
    """Makes no copy if the memoryview shows the whole of a `bytes`."""
    return source.obj if isinstance(source.obj, bytes) and len(source.obj) == len(source) else source.tobytes()


@contextlib.contextmanager
def _about(label: str) -> Iterator[None]:
    """The decoders' messages have no subject."""
    try:
        yield
    except BadInput as error:
        raise BadImage(label, str(error)) from error
