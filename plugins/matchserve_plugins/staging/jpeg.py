"""Decodes baseline JPEG files to grey or RGB, in one block of scratch memory."""

import struct
from collections.abc import Sequence

from matchserve_plugins.kernels import BLOCK_THREADS
from matchserve_plugins.staging.canvas import Pixels
from matchserve_plugins.staging.launching import Launcher, blocks, kernel
from matchserve_plugins.staging.scans import TABLE_BYTES, Scan

PIECE_BITS, SPAN_PIECES, CHUNK_BYTES = 512, 192, 16 * BLOCK_THREADS
# `Jpeg` and `Verdict` in jpeg.cu.
DESCRIPTION, VERDICT_FIELDS = struct.Struct(f"<10Q8i{TABLE_BYTES}s"), 4
# The kernels read this far ahead.
SPARE_BYTES, ALIGNMENT = 16, 256


def succeeded(verdict: Sequence[int]) -> bool:
    """Otherwise the pixels mean nothing, and libjpeg must judge the file."""
    return bool(verdict[1] and not verdict[0])


class Decoding:
    """Of a few files at once. The scratch memory starts with what is uploaded, and the verdicts follow."""

    def __init__(self, scans: Sequence[Scan], channels: int) -> None:
        self._scans, self._channels, self.size = scans, channels, 0
        self._take(len(scans) * DESCRIPTION.size)
        self.scan_offsets = [self._take(len(scan.data) + SPARE_BYTES) for scan in scans]
        self.verdict_offset = self._take(4 * VERDICT_FIELDS * len(scans))
        kept = [scan.across * scan.down + min(scan.components, channels) - 1 for scan in scans]
        coefficients = [self._take(128 * scan.units * each) for scan, each in zip(scans, kept, strict=True)]
        self._cleared_bytes = self.size - self.verdict_offset
        self._offsets = [
            (self.scan_offsets[index], self.verdict_offset + 4 * VERDICT_FIELDS * index, coefficients[index], *rest)
            for index, rest in enumerate(map(self._working_memory, scans))
        ]

    def _take(self, size: int) -> int:
        offset, self.size = self.size, self.size + size + -size % ALIGNMENT
        return offset

    def _working_memory(self, scan: Scan) -> list[int]:
        """In the order of `Jpeg`'s pointers. Grey pixels are the first plane."""
        length, record, planes = len(scan.data), 4 * (3 + self._channels), min(scan.components, self._channels)
        pieces, area = blocks(8 * length, PIECE_BITS), _stride(scan) * blocks(scan.height, 8) * 8
        restarts = scan.units // (scan.interval or scan.units)
        sizes = [8 * blocks(length, CHUNK_BYTES), length + SPARE_BYTES, 4 * restarts, record * pieces]
        offsets = list(map(self._take, [*sizes, record * blocks(pieces, SPAN_PIECES), planes * area]))
        return [*offsets, self._take(planes * area) if planes > 1 else offsets[-1]]

    def descriptions(self, address: int) -> bytes:
        """What goes at the start of scratch memory that lies at `address`."""
        return b"".join(
            DESCRIPTION.pack(
                *(address + offset for offset in offsets),
                *(len(scan.data), scan.width, scan.height, _stride(scan), scan.components, scan.across, scan.down),
                min(scan.interval or scan.units, scan.units),
                scan.tables,
            )
            for scan, offsets in zip(self._scans, self._offsets, strict=True)
        )

    def enqueue(self, launcher: Launcher, address: int) -> list[Pixels]:
        def launch(name: str, count: int, planes: int = 1) -> None:
            one = kernel("jpeg.cu", name, CHANNELS=self._channels, PIECE_BITS=PIECE_BITS, SPAN_PIECES=SPAN_PIECES)
            launcher.launch(one, (count, len(self._scans), planes), address)

        length = max(len(scan.data) for scan in self._scans)
        area = max(_stride(scan) * blocks(scan.height, 8) * 8 for scan in self._scans)
        chunks, spans = blocks(length, CHUNK_BYTES), blocks(8 * length, SPAN_PIECES * PIECE_BITS)
        launcher.clear(address + self.verdict_offset, self._cleared_bytes)
        launch("survey", chunks)
        launch("unstuff", chunks)
        launch("settle", spans)
        launch("mend", 1)
        launch("read_coefficients", spans)
        launch("write_planes", blocks(area, 8 * BLOCK_THREADS), self._channels)
        if self._channels > 1:
            launch("write_colours", blocks(area, 4 * BLOCK_THREADS))
        return [
            Pixels(address + offsets[-1], scan.width, scan.height, _stride(scan), min(scan.components, self._channels))
            for scan, offsets in zip(self._scans, self._offsets, strict=True)
        ]


def _stride(scan: Scan) -> int:
    return blocks(scan.width, 8) * 8
