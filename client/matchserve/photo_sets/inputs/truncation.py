"""Whether a video file has all the bytes that its container declares.

A count of frames cannot tell: the header's is too high for a trimmed clip, a varying rate or a longer sound track.
"""

import os
import uuid
from pathlib import Path
from typing import BinaryIO

MP4_FIRST_BOXES, MP4_DATA_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free"), (b"mdat", b"moov", b"moof")
MATROSKA = b"\x1a\x45\xdf\xa3"
# The object with this id in a WMV's header has the file's size at this place.
ASF_PROPERTIES, ASF_SIZE = uuid.UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le, slice(24, 32)
# A transport stream's packets have one of these sizes, with the sync byte at this offset.
PACKETS, SYNC = ((188, 0), (192, 4)), b"G"
HEAD_BYTES = TAIL_BYTES = 4096


def is_truncated(video: Path) -> bool | None:
    """None where the file cannot tell."""
    with video.open("rb") as file:
        head, size = file.read(HEAD_BYTES), file.seek(0, os.SEEK_END)
        if head[4:8] in MP4_FIRST_BOXES:
            declared = _mp4_size(file, size)
        elif head.startswith(b"RIFF"):
            declared = _riff_size(file)
        elif head.startswith(MATROSKA):
            declared = _matroska_size(head)
        elif ASF_PROPERTIES in head:
            declared = int.from_bytes(head.partition(ASF_PROPERTIES)[2][ASF_SIZE], "little") or None
        else:
            declared = next(
                (size + -size % length for length, at in PACKETS if head[at::length].startswith(4 * SYNC)), None
            )
        if declared is not None and declared > size:
            return True
        # A download that reserved its space and then failed leaves zeros, but so does padding.
        file.seek(max(0, size - TAIL_BYTES))
        return False if declared is not None and any(file.read()) else None


def _mp4_size(file: BinaryIO, size: int) -> int | None:
    end = 0
    while end < size:
        file.seek(end)
        box = file.read(16)
        length = int.from_bytes(box[:4], "big")
        length = int.from_bytes(box[8:], "big") if length == 1 else length
        if length < 8:
            return None
        # Some cameras append data that is no box.
        if end + length > size and box[4:8] not in MP4_DATA_BOXES:
            break
        end += length
    return end


def _riff_size(file: BinaryIO) -> int | None:
    """A large AVI is several RIFF chunks in a row."""
    end = file.seek(0)
    while (chunk := file.read(8)).startswith(b"RIFF"):
        length = int.from_bytes(chunk[4:], "little")
        # A writer that cannot seek leaves one of these.
        if length in (0, 2**32 - 1):
            return None
        end = file.seek(end + 8 + length)
    return end


def _matroska_size(head: bytes) -> int | None:
    """The end of the second element, which holds everything."""
    end = 0
    for _ in range(2):
        start = end + len(MATROSKA)
        if start >= len(head):
            return None
        # The first set bit tells how many bytes the length has, and a length of all ones is unknown.
        width = 9 - head[start].bit_length()
        unknown = 2 ** (7 * width) - 1
        length = int.from_bytes(head[start : start + width], "big") & unknown
        if length == unknown:
            return None
        end = start + width + length
    return end
