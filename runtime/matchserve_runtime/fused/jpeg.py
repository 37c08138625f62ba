"""A JPEG file that stands in for its pixels, so that the GPU can decode it. libjpeg does if they are read."""

from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from matchserve_plugins.fused.jpeg import JPEG_BYTES, VERDICT_FIELDS, Scan, read_scan
from matchserve_runtime.arrays import Array
from matchserve_runtime.imaging.images import IDENTITY, View, is_seen_as_stored, load_view
from matchserve_runtime.imaging.jpeg_header import read_jpeg_header
from matchserve_runtime.store.manifest import TensorSpec

TO_DECODER = TensorSpec("jpegs", "uint8", ["batch", JPEG_BYTES])
VERDICTS = TensorSpec("verdicts", "int32", ["batch", VERDICT_FIELDS])


@dataclass(frozen=True)
class Undecoded:
    shape: tuple[int, int]
    scan: Scan
    encoded: bytes
    label: str
    colour: bool

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(load_view(self.encoded, (-1,), self.label, self.colour).pixels, dtype)

    def place(self, description: Array, tile: Array) -> None:
        """Into one image's part of the decoder's `jpegs` and `tile`."""
        description.data[:] = self.scan.description
        tile.data.cast("B")[: len(self.scan.data)] = self.scan.data


def undecoded_view(encoded: bytes, resize: tuple[int, ...], label: str, colour: bool = False) -> View | None:
    """None unless the kernels take the file, and it needs neither turning nor resizing."""
    header = read_jpeg_header(encoded)
    if not (header and is_seen_as_stored((header.width, header.height), header.orientation, resize)):
        return None
    if not (scan := read_scan(encoded, header.segments)):
        return None
    pixels = Undecoded((header.height, header.width), scan, encoded, label, colour)
    return View(cast(Array, pixels), (header.width, header.height), IDENTITY)
