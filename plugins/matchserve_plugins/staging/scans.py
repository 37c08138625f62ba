"""What the JPEG kernels need to know of a file, from its header."""

from collections.abc import Sequence
from typing import NamedTuple

CODE_BYTES, STEPS = 16 + 256, 64
TABLE_BYTES = 3 * STEPS + 6 * CODE_BYTES
# Bits and coefficients are counted in 32 bits. libjpeg treats the narrowest images' chroma in a way of its own.
MOST_BYTES, MOST_PIXELS, SHORTEST_SIDE = 2**27, 2**27, 5

BASELINE, CODES, QUANTISATION, RESTARTS, ADOBE = 0xFFC0, 0xFFC4, 0xFFDB, 0xFFDD, 0xFFEE
ADOBE_YCBCR = b"\1"
# Luma's blocks across and down in a unit, by the byte that gives them.
SAMPLINGS = {0x11: (1, 1), 0x21: (2, 1), 0x12: (1, 2), 0x22: (2, 2)}
COMPONENT_NAMES = (b"\0", b"\1", b"\0\1\2", b"\1\2\3")
EVERY_COEFFICIENT, SIZES = bytes([0, 63, 0]), bytes(range(16))
CODE_NAMES = frozenset((0, 1, 2, 3, 16, 17, 18, 19))


class Scan(NamedTuple):
    # From the first coded byte to the end of the file. The kernels find where the image ends.
    data: memoryview
    width: int
    height: int
    components: int
    # Luma's blocks in a unit.
    across: int
    down: int
    # The units between restarts, or 0.
    interval: int
    # Each component's quantisation steps, and then its two Huffman codes.
    tables: bytes

    @property
    def units(self) -> int:
        return -(-self.width // (8 * self.across)) * -(-self.height // (8 * self.down))


def read_scan(encoded: memoryview, segments: Sequence[tuple[int, int, int]]) -> Scan | None:
    """None unless the kernels take this kind of file: baseline, grey or YCbCr, and in one scan.

    A segment is a marker, and where its content starts and stops. The last is the scan's header.
    """
    frame, interval, codes, steps = b"", 0, dict[int, bytes](), dict[int, bytes]()
    for marker, start, stop in segments:
        if marker not in (BASELINE, CODES, QUANTISATION, RESTARTS, ADOBE):
            continue
        content = bytes(encoded[start:stop])
        if marker == BASELINE:
            frame, content = content, b""
        elif marker == RESTARTS and len(content) == 2:
            interval, content = int.from_bytes(content, "big"), b""
        elif marker == ADOBE and content[11:12] == ADOBE_YCBCR:
            content = b""
        while marker == CODES and content and content[0] in CODE_NAMES:
            end = 17 + sum(content[1:17])
            if end > min(len(content), 1 + CODE_BYTES):
                return None
            codes[content[0]], content = content[1:end].ljust(CODE_BYTES, b"\0"), content[end:]
        while marker == QUANTISATION and len(content) > STEPS and content[0] < 4:
            steps[content[0]], content = content[1 : 1 + STEPS], content[1 + STEPS :]
        if content:
            return None

    header, data, components = bytes(encoded[start:stop]), encoded[stop:], frame[5:]
    height, width, names = int.from_bytes(frame[1:3], "big"), int.from_bytes(frame[3:5], "big"), components[1::3]
    if not (0 < len(data) <= MOST_BYTES and width * height <= MOST_PIXELS and min(width, height) >= SHORTEST_SIDE):
        return None
    if names not in COMPONENT_NAMES or components[0] != len(names) or len(components) != 1 + 3 * len(names):
        return None
    if header[:1] + header[1:-3:2] + header[-3:] != components[:1] + names + EVERY_COEFFICIENT:
        return None
    if len(header) != 4 + 2 * len(names) or components[5::3].strip(b"\x11"):
        return None
    try:
        sampling = SAMPLINGS[components[2]]
        chosen = [codes[name] for choice in header[2:-3:2] for name in (choice >> 4, 16 + choice % 16)]
        tables = b"".join(steps[name] for name in components[3::3]).ljust(3 * STEPS, b"\0") + b"".join(chosen)
    except LookupError:
        return None
    # A first coefficient's symbol is only a size.
    if any(table[16:].translate(None, SIZES) for table in chosen[::2]):
        return None
    # A lone component has a block to a unit, whatever it declares.
    across, down = sampling if len(names) > 1 else (1, 1)
    return Scan(data, width, height, len(names), across, down, interval, tables.ljust(TABLE_BYTES, b"\0"))
