"""A file for each pair, as SuperGlue's own script writes, and an index of them."""

import contextlib
import csv
import hashlib
import os
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain, islice

from matchserve.ordered import in_order
from matchserve.photo_sets.formats import Format, MatchedPair, Photos
from matchserve.photo_sets.output import Output
from matchserve.photo_sets.pairing import LARGEST_BLOCK, NamePair
from matchserve.photo_sets.progress import Progress
from matchserve.results import npz_bytes

INDEX = "index.csv"
COLUMNS = ("image0", "image1", "file", "matches")
# Making a file is mostly waiting, above all on a network drive.
GROUPS_AT_ONCE, FILES_IN_A_GROUP = 4, 16
# With a digest and the ending, this stays within the 255 bytes that file systems allow.
LONGEST_STEM_BYTES = 220

# Its name, its content and its row in the index.
_File = tuple[str, bytes, list[object]]


class Npz(Format):
    name = "npz"
    files = (INDEX,)

    def check(self, names: Sequence[str]) -> None:
        """Any name will do."""

    def write(self, photos: Photos, pairs: Iterable[MatchedPair], output: Output, progress: Progress) -> None:
        file_names = FileNames(photos.names)

        # Each is written many times over.
        keypoints_of = lru_cache(2 * LARGEST_BLOCK)(photos.keypoints)

        def prepared(pair: MatchedPair) -> _File:
            file, (first, second) = file_names.of(pair.names), map(keypoints_of, pair.names)
            content = npz_bytes(first, second, pair.matches0, pair.matching_scores0)
            return file, content, [*pair.names, file, pair.count]

        def save(files: list[_File]) -> list[list[object]]:
            for file, content, _ in files:
                output.write(file, content)
            return [row for *_, row in files]

        files = map(prepared, pairs)
        groups = iter(lambda: list(islice(files, FILES_IN_A_GROUP)), [])
        output.remove(self.files)
        with (
            (output.scratch / INDEX).open("w", encoding="utf-8", errors="surrogateescape", newline="") as index,
            contextlib.closing(in_order(save, groups, GROUPS_AT_ONCE)) as rows,
        ):
            csv.writer(index, lineterminator="\n").writerows(chain([COLUMNS], chain.from_iterable(rows)))
        output.install(self.files)


class FileNames:
    """SuperGlue's STEM0_STEM1_matches.npz, with folders in the stems, and a digest where that could mean two pairs."""

    def __init__(self, names: Iterable[str]) -> None:
        self._stem_of = {name: _stem(name) for name in names}
        self._stems = Counter(map(_folded, self._stem_of.values()))

    def of(self, pair: NamePair) -> str:
        joined = f"{self._stem_of[pair[0]]}_{self._stem_of[pair[1]]}"
        folded = _folded(joined)
        cuts = (found.start() for found in re.finditer("_", folded))
        meanings = sum(self._stems[folded[:cut]] * self._stems[folded[cut + 1 :]] for cut in cuts)
        if meanings > 1 or len(os.fsencode(joined)) > LONGEST_STEM_BYTES:
            digest = hashlib.sha256(os.fsencode("\0".join(pair))).hexdigest()[:16]
            joined = f"{os.fsencode(joined)[:LONGEST_STEM_BYTES].decode(errors='ignore')}_{digest}"
        return f"{joined}_matches.npz"


def _stem(name: str) -> str:
    return posixpath.splitext(name)[0].replace("/", "-")


def _folded(text: str) -> str:
    """As a file system that ignores case sees it."""
    return unicodedata.normalize("NFD", text).casefold()
