"""Decodes a JPEG on the host, and refuses one that has lost pixels or would take far too long."""

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import simplejpeg

from matchserve_runtime.arrays import Array
from matchserve_runtime.errors import BadInput
from matchserve_runtime.imaging.image_file import decode_with_opencv

# libjpeg passes over the whole image for each scan, however short. Encoders write about 10.
MAX_SCANS = 100
MAX_SEGMENTS = 10_000

START, END = b"\xff\xd8", b"\xff\xd9"
END_OF_IMAGE, START_OF_SCAN, APP0 = 0xD9, 0xDA, 0xE0
SEQUENTIAL_FRAMES, PROGRESSIVE_FRAME = (0xC0, 0xC1), 0xC2
# Neither a stuffed zero, a restart, padding nor another marker that has no length.
MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
COEFFICIENTS = 64

NO_END = re.compile("premature end of JPEG file", re.IGNORECASE)
LOST_DATA = re.compile("premature end|bad Huffman code|instead of RST", re.IGNORECASE)


class Segment(NamedTuple):
    marker: int
    # From the marker on.
    whole: bytes
    end: int

    @property
    def content(self) -> bytes:
        return self.whole[4:]


def split_header(encoded: bytes) -> tuple[bytes, int]:
    """The header without the harmless flaws that cameras leave in it, and where the first scan's data starts."""
    kept, is_sequential = [START], False
    for marker, whole, end in _segments(encoded):
        is_sequential |= marker in SEQUENTIAL_FRAMES
        if marker == START_OF_SCAN:
            # A sequential scan holds every coefficient, whatever its last three bytes say.
            return b"".join([*kept, whole[:-3] + bytes((0, COEFFICIENTS - 1, 0)) if is_sequential else whole]), end
        # JFIF has only ever had a version 1.
        kept.append(whole[:9] + b"\x01" + whole[10:] if marker == APP0 and whole[4:-1].startswith(b"JFIF\0") else whole)
    raise OSError("it ends within its header")


def decode_jpeg(encoded: bytes, channels: int, colour: bool) -> Array:
    """The same pixels as OpenCV's, which makes up whatever is missing from the middle of a file and says nothing."""
    colour = colour and channels > 1
    is_complete = has_all_scans(encoded, channels)

    def strictly(content: bytes) -> Array:
        pixels = np.asarray(simplejpeg.decode_jpeg(content, "RGB" if colour else "GRAY", strict=True))
        if channels == 4:
            # simplejpeg has its own way with CMYK, which it has read only to find damage.
            return decode_with_opencv(content, colour)
        return pixels if colour else pixels[:, :, 0]

    with contextlib.suppress(ValueError):
        return strictly(encoded)
    # libjpeg stops at its first complaint, so a flaw in the header would hide a loss further on.
    header, start = split_header(encoded)
    tidied = header + encoded[start:]
    try:
        return strictly(tidied)
    except ValueError as complaint:
        if is_complete and NO_END.search(str(complaint)):
            # Some cameras leave out the last marker. If more is missing, libjpeg complains of that now.
            return strictly(tidied + END)
        # Cameras earn libjpeg's other warnings with sound photos.
        if LOST_DATA.search(str(complaint)):
            raise
    return decode_with_opencv(encoded, colour)


def _segments(encoded: bytes) -> Iterator[Segment]:
    position = len(START)
    for _ in range(MAX_SEGMENTS + 1):
        found = MARKER.search(encoded, position)
        if not found or found[0][1] == END_OF_IMAGE:
            return
        position = found.end() + max(2, int.from_bytes(encoded[found.end() : found.end() + 2], "big"))
        yield Segment(found[0][1], encoded[found.start() : position], position)
    raise BadInput(f"is a JPEG of more than {MAX_SEGMENTS:,} segments, which is over the limit; save it again")


def has_all_scans(encoded: bytes, channels: int) -> bool:
    """Whether each coefficient of each channel has its last bit. A file cut between scans would decode, blurred."""
    frame, scans = None, 0
    finished: set[tuple[int, int]] = set()
    for segment in _segments(encoded):
        content = segment.content
        if segment.marker in (*SEQUENTIAL_FRAMES, PROGRESSIVE_FRAME):
            frame = segment.marker
        if segment.marker != START_OF_SCAN or len(content) < 6:
            continue
        if (scans := scans + 1) > MAX_SCANS:
            raise BadInput(f"is a JPEG of more than {MAX_SCANS} scans, which is over the limit; save it again")
        components, (first, last, bits) = content[1:-3:2], content[-3:]
        if frame in SEQUENTIAL_FRAMES:
            if scans == 1 and len(components) == channels:
                # libjpeg reads no second scan of such a file, which is the usual kind.
                return True
            first, last, bits = 0, COEFFICIENTS - 1, 0
        if bits & 0x0F == 0:
            finished.update((component, index) for component in components[:4] for index in range(first, last + 1))
    # libjpeg does not notice that arithmetic coding, the other kind of frame, ends early.
    return frame is not None and len(finished) == channels * COEFFICIENTS
