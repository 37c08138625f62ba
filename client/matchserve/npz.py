"""Writes what `numpy.savez` does, for small arrays of numbers. That takes longer than a GPU takes to match a pair."""

import io
import struct
import zlib
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

# From the zip format: what a file's own header shares with its entry in the directory, and the directory's end.
SHARED, ENTRY_ONLY, END = struct.Struct("<5H3I2H"), struct.Struct("<3H2I"), struct.Struct("<4s4H2IH")
VERSION, FIRST_OF_JANUARY_1980 = 20, 33


def archive(arrays: Mapping[str, ArrayLike]) -> bytes:
    files: list[Any] = []
    directory, offset = [], 0
    for key, value in arrays.items():
        name, array = f"{key}.npy".encode(), np.asarray(value, order="C")
        header = _header(array.dtype, array.shape)
        checksum, size = zlib.crc32(array.data, zlib.crc32(header)), len(header) + array.nbytes
        shared = SHARED.pack(VERSION, 0, 0, 0, FIRST_OF_JANUARY_1980, checksum, size, size, len(name), 0)
        files += b"PK\3\4", shared, name, header, array
        directory.append(b"PK\1\2%c\0%b%b%b" % (VERSION, shared, ENTRY_ONLY.pack(0, 0, 0, 0, offset), name))
        offset += 4 + SHARED.size + len(name) + size
    end = END.pack(b"PK\5\6", 0, 0, len(arrays), len(arrays), sum(map(len, directory)), offset, 0)
    return b"".join([*files, *directory, end])


@lru_cache(1024)
def _header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    fields = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)  # type: ignore[no-untyped-call, unused-ignore]
    return header.getvalue()
