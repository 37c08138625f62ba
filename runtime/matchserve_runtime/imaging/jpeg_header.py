"""The size and orientation of an ordinary JPEG.

Pillow holds the GIL for 0.1 to 0.2 ms to tell the same, which would cap a server at a few thousand images a second.
"""

import struct
from typing import NamedTuple

START_OF_IMAGE, START_OF_SCAN, APP1 = b"\xff\xd8", 0xFFDA, 0xFFE1
# Baseline, extended and progressive.
FRAMES = frozenset((0xFFC0, 0xFFC1, 0xFFC2))
# Tables, comments and applications' data.
SKIPPED = frozenset((0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0)))
# A phone may spread a depth map over hundreds.
MOST_SEGMENTS = 1024
EXIF = b"Exif\0\0"
ORIENTATION_TAG, SHORT = 0x0112, 3


class JpegHeader(NamedTuple):
    width: int
    height: int
    orientation: int
    channels: int
    # Each marker up to the first scan's, and where its content starts and stops.
    segments: list[tuple[int, int, int]]


def read_jpeg_header(encoded: bytes | memoryview) -> JpegHeader | None:
    """None for another format, and for whatever is unusual or damaged."""
    if encoded[:2] != START_OF_IMAGE:
        return None
    position, frames, metadata, segments = len(START_OF_IMAGE), [], [], []
    try:
        for _ in range(MOST_SEGMENTS):
            marker, length = struct.unpack_from(">HH", encoded, position)
            segments.append((marker, position + 4, position + 2 + length))
            if marker in FRAMES:
                frames.append(struct.unpack_from(">BHHB", encoded, position + 4))
            elif marker == APP1:
                metadata.append(bytes(encoded[position + 4 : position + 2 + length]))
            elif marker not in SKIPPED:
                break
            position += 2 + length
        orientation = _orientation(metadata)
    except struct.error:
        return None
    if marker != START_OF_SCAN or len(frames) != 1 or orientation is None:
        return None
    bits, height, width, channels = frames[0]
    is_ordinary = bits == 8 and channels in (1, 3) and width > 0 and height > 0
    return JpegHeader(width, height, orientation, channels, segments) if is_ordinary else None


def _orientation(metadata: list[bytes]) -> int | None:
    exif = [block.removeprefix(EXIF) for block in metadata if block.startswith(EXIF)]
    for tiff in exif[:1]:
        if not (order := {b"II*\0": "<", b"MM\0*": ">"}.get(tiff[:4])):
            return None
        (directory,) = struct.unpack_from(f"{order}I", tiff, 4)
        (entries,) = struct.unpack_from(f"{order}H", tiff, directory)
        for entry in range(entries):
            tag, kind, count, value = struct.unpack_from(f"{order}HHIH", tiff, directory + 2 + 12 * entry)
            if tag == ORIENTATION_TAG:
                return int(value) if (kind, count) == (SHORT, 1) else None
    # XMP may have one instead.
    return None if any(b"tiff:Orientation" in block for block in metadata) else 1
