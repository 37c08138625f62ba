"""A file for each pair, as SuperGlue's own script writes, and an index of them."""

import contextlib
import csv
import hashlib
import io
import os
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, islice

from matchserve.ordered import in_order
from matchserve.photo_sets.formats import Format, MatchedPair, Photos
from matchserve.photo_sets.output.folder import OutputFolder
from matchserve.photo_sets.pairing.orders import NamePair
from matchserve.photo_sets.progress import Progress
from matchserve.results import npz_bytes

INDEX, ENDING = "index.csv", "_matches.npz"
OF_TWO_FRAMES = re.compile(rf"\d{{6,}}_\d{{6,}}{re.escape(ENDING)}")
# A spreadsheet runs a cell that starts like this.
FORMULA = re.compile(r"\s*[=+@-]|\s")
COLUMNS = ("image0", "image1", "file", "matches")
# Making a file is mostly waiting, above all on a network drive.
GROUPS_AT_ONCE, FILES_IN_A_GROUP = 4, 16
# With a digest and the ending, this stays within the 255 bytes that file systems allow.
LONGEST_STEM_BYTES = 220

# A file is its name, its content and its row in the index.
_File = tuple[str, bytes, list[str]]


class Npz(Format):
    name = "npz"
    files = (INDEX,)

    def check(self, names: Sequence[str]) -> None:
        """Any name will do."""

    def owns(self, file: str) -> bool:
        return file == INDEX or file.endswith(ENDING)

    def pair_files(self, output: OutputFolder, names: Sequence[str] | None, pairs: Iterable[NamePair]) -> Iterable[str]:
        present = {path.name for path in output.folder.glob(f"*{ENDING}")}
        if names is None or not present:
            return filter(OF_TWO_FRAMES.fullmatch, present)
        return present.intersection(map(FileNames(names).of, pairs))

    def write(self, photos: Photos, pairs: Iterable[MatchedPair], output: OutputFolder, progress: Progress) -> None:
        file_names = FileNames(photos.names)

        def prepared(pair: MatchedPair) -> _File:
            file, (first, second) = file_names.of(pair.names), map(photos.keypoints, pair.names)
            content = npz_bytes(first, second, pair.matches0, pair.matching_scores0)
            return file, content, [*map(_cell, (*pair.names, file)), str(pair.count)]

        def save(files: list[_File]) -> list[list[str]]:
            for file, content, _ in files:
                output.write(file, content)
            return [row for *_, row in files]

        files = map(prepared, pairs)
        groups = iter(lambda: list(islice(files, FILES_IN_A_GROUP)), [])
        with output.writing(INDEX) as index, contextlib.closing(in_order(save, groups, GROUPS_AT_ONCE)) as rows:
            output.remove([INDEX])
            index.writelines(map(_line, chain([COLUMNS], chain.from_iterable(rows))))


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
        return joined + ENDING


def _cell(name: str) -> str:
    """With ./ in front it is no formula, and still the same path."""
    return f"./{name}" if FORMULA.match(name) else name


def _line(row: Sequence[str]) -> bytes:
    line = io.StringIO()
    # The writer quotes only the characters of its own line ending, so it is given both.
    csv.writer(line, lineterminator="\r\n").writerow(row)
    return line.getvalue()[:-2].encode(errors="surrogateescape") + b"\n"


def _stem(name: str) -> str:
    return posixpath.splitext(name)[0].replace("/", "-")


def _folded(text: str) -> str:
    """As a file system that ignores case sees it."""
    return unicodedata.normalize("NFD", text).casefold()
