"""Decodes baseline JPEG files to grey or RGB, in place.

jpegs     uint8 (images, JPEG_BYTES)               each `Scan.description`, or zeros for an image that is pixels already
extent    int32 (images, 2)                        each image's width and height, of which neither is under 5
tile      uint8 (images, height, width, channels)  each image's `Scan.data` at first, then its pixels at the top left
verdicts  int32 (images, VERDICT_FIELDS)           unless one has `succeeded`, libjpeg must decode that image instead

In RGB, the rest of a tile is cleared.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from matchserve_plugins import kernels
from matchserve_plugins.fused.operands import Addresses, Sizes, kernel

# These mirror jpeg.cu.
COUNTS, CODE_BYTES, STEPS = struct.Struct("<4i"), 16 + 256, 64
JPEG_BYTES = COUNTS.size + 3 * STEPS + 6 * CODE_BYTES
THREADS, PIECE_BYTES, VERDICT_FIELDS = 256, 64, 4
# The decoder reads this far ahead.
SPARE_BYTES = 16

BASELINE, CODES, QUANTISATION, RESTARTS, ADOBE = 0xFFC0, 0xFFC4, 0xFFDB, 0xFFDD, 0xFFEE
END_OF_IMAGE = b"\xff\xd9"
# Luma's blocks across and down in a unit, by the byte that gives them.
SAMPLINGS = {0x11: (1, 1), 0x21: (2, 1), 0x12: (1, 2), 0x22: (2, 2)}
EVERY_COEFFICIENT, SIZES = bytes([0, 63, 0]), bytes(range(16))
CODE_NAMES = frozenset((0, 1, 2, 3, 16, 17, 18, 19))


class Scan(NamedTuple):
    description: bytes
    data: memoryview


def read_scan(encoded: bytes, segments: list[tuple[int, int, int]]) -> Scan | None:
    """None unless the kernels take this kind of file.

    A segment is a marker, and where its content starts and stops. The last is the scan's header.
    """
    if not encoded.endswith(END_OF_IMAGE):
        return None
    frame, codes, steps = b"", {}, {}
    for marker, start, stop in segments:
        if marker == BASELINE:
            frame = encoded[start + 5 : stop]
        elif marker in (RESTARTS, ADOBE):
            # The second may say that the components are not luma and chroma.
            return None
        while marker == CODES and start < stop:
            end = start + 17 + sum(encoded[start + 1 : start + 17])
            if encoded[start] in codes or end - start > 1 + CODE_BYTES:
                return None
            codes[encoded[start]], start = encoded[start + 1 : end].ljust(CODE_BYTES, b"\0"), end
        while marker == QUANTISATION and start < stop and encoded[start] < 4 and encoded[start] not in steps:
            steps[encoded[start]], start = encoded[start + 1 : start + 1 + STEPS], start + 1 + STEPS
        if marker in (CODES, QUANTISATION) and start != stop:
            return None

    header, data = encoded[start:stop], memoryview(encoded)[stop:-2]
    names = frame[1::3]
    if names not in (b"\1", b"\1\2\3") or frame[5::3].strip(b"\x11") or not data or len(frame) != 1 + 3 * len(names):
        return None
    if frame[0] != len(names) or data[-1] == 0xFF:
        return None
    if header[:1] + header[1:-3:2] + header[-3:] != frame[:1] + names + EVERY_COEFFICIENT:
        return None
    try:
        across, down = SAMPLINGS[frame[2]]
        # A lone component has a block to a unit, whatever it declares.
        counts = COUNTS.pack(len(data), len(names), *((across, down) if len(names) > 1 else (1, 1)))
        tables = [codes[name] for choice in header[2:-3:2] for name in (choice >> 4, 16 + choice % 16)]
        unused = bytes(STEPS * (3 - len(names)))
        description = b"".join([counts, *(steps[name] for name in frame[3::3]), unused, *tables])
    except LookupError:
        return None
    is_whole = len(description) == COUNTS.size + 3 * STEPS + len(tables) * CODE_BYTES
    # A first coefficient's symbol is only a size.
    is_sound = not any(table[16:].translate(None, SIZES) for table in tables[::2])
    has_known_names = codes.keys() <= CODE_NAMES
    return Scan(description.ljust(JPEG_BYTES, b"\0"), data) if is_whole and is_sound and has_known_names else None


def fits(scan: Scan, height: int, width: int) -> bool:
    return len(scan.data) + SPARE_BYTES <= height * width


def succeeded(verdict: Sequence[int]) -> bool:
    faulty, finished, varied, _ = verdict
    return bool(finished and varied and not faulty)


class Decoder:
    def __init__(self, channels: int = 1) -> None:
        self._channels = channels

    def sizes(self, images: int, height: int, width: int) -> Sizes:
        capacity = images * height * width * self._channels
        sizes = {"unstuffed": capacity, "pieces": capacity, "coefficients": 2 * images * self._room(height, width)}
        return sizes | ({"planes": capacity} if self._channels > 1 else {})

    def enqueue(self, at: Addresses, images: int, height: int, width: int, stream: int) -> None:
        def launch(name: str, each: int, *arguments: int, planes: int = 1) -> None:
            """A block takes `each` pixels, or bytes of a file. One that `fits` has no more bytes than that."""
            grid, one = (-(-height * width // each), images, planes), kernel("jpeg.cu", name, CHANNELS=self._channels)
            one.launch(grid, stream, at["jpegs"], *arguments, early=name != "unstuff")

        capacity, room = height * width * self._channels, self._room(height, width)
        unstuffed, pieces, coefficients, verdicts = at["unstuffed"], at["pieces"], at["coefficients"], at["verdicts"]
        extent, tile, planes = at["extent"], at["tile"], at["planes" if self._channels > 1 else "tile"]
        kernels.clear(verdicts, 4 * images * VERDICT_FIELDS, stream)
        kernels.clear(coefficients, 2 * images * room, stream)
        launch("unstuff", 16 * THREADS, tile, unstuffed, verdicts, capacity)
        launch("settle", PIECE_BYTES * THREADS // 2, unstuffed, pieces, verdicts, capacity)
        reading = extent, unstuffed, pieces, coefficients, verdicts, capacity, room
        launch("read_coefficients", PIECE_BYTES * THREADS, *reading)
        writing = extent, coefficients, planes, verdicts, height, width, room
        launch("write_planes", 8 * THREADS, *writing, planes=self._channels)
        if self._channels > 1:
            launch("write_colours", 4 * THREADS, extent, planes, tile, verdicts, height, width)

    def _room(self, height: int, width: int) -> int:
        """Coefficients come in whole units, of up to 16 pixels a side."""
        return (height + -height % 16) * (width + -width % 16) * self._channels
