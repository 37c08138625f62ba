"""Reads a list of pairs: hloc's two columns, or SuperGlue's 4 or 38 fields.

Every line has one grammar, `ROW`. A name ends at its suffix or its closing quote, so it may hold spaces and commas.
"""

import math
import os
import posixpath
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from matchserve.errors import InputError
from matchserve.photo_sets.inputs.folder import SUFFIXES
from matchserve.photo_sets.inputs.text import text_lines
from matchserve.photo_sets.progress import Progress

# After the names come two rotations, two 3x3 camera matrices, and a 4x4 pose.
TRUTH_FIELDS = 36
# Retrieval tools add a score or a label. More than this is ground truth with something missing.
MOST_IGNORED_FIELDS = 4
# Past this a file is no list of pairs, and may be gigabytes of something else.
MOST_HEADERS = 100
TURN = re.compile(r"[0-3]([.,]0*)?([eE][+-]?0+)?")
TURN_OR_DEGREES = re.compile(r"[0-3]|-?90|180|270")
QUOTES, SEPARATOR = "\"'\u2018\u2019\u201c\u201d", r"\s,;|"
SUFFIX = "(?i:" + "|".join(map(re.escape, SUFFIXES)) + ")"
# With a suffix that is not a usual one for photos, a name cannot hold separators.
NAME = rf'"[^"]*{SUFFIX}\s*"|[^{SEPARATOR}].*?{SUFFIX}[{QUOTES}]?|(?:\d+ +)?[^{SEPARATOR}]+\.[a-zA-Z]\w{{1,3}}"?'
ROW = re.compile(rf"[{SEPARATOR}]*({NAME})([{SEPARATOR}]+)({NAME})(?![^{SEPARATOR}#])(.*)")
# pandas and R start each row with its number.
ROW_NUMBER = re.compile(rf'"?\d+"?[{SEPARATOR}]+')
# A spreadsheet's error, such as #DIV/0!, is a field and not a comment.
COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*")


@dataclass(frozen=True, slots=True)
class ListedPair:
    line: int
    names: tuple[str, str]
    # These quarter turns anticlockwise stand each photo upright.
    turns: tuple[int, int]
    # Both camera matrices and the pose are here, row by row, if the file gives them.
    truth: tuple[float, ...]
    has_turns: bool


def read_pairs(path: Path, folder: Path, progress: Progress, queries: Mapping[str, str] = {}) -> list[ListedPair]:
    """Photos that the list names and the folder lacks are reported as skipped. `queries` has their spellings."""
    find = cache(lambda field: _find(folder, field) or queries.get(_relative(folder, field)))
    rows: dict[int, list[str]] = {}
    headers: dict[str, int] = {}
    for number, line in enumerate(text_lines(path, "a pair"), 1):
        row = _split(line)
        # A photo's name may start with #.
        if not line.strip(' \t,;"') or line in headers or (line.startswith("#") and not (row and find(row[0]))):
            continue
        if row:
            rows[number] = row
        elif rows or re.search(SUFFIX, line):
            raise InputError(
                f"{path}, line {number} does not start with two photos' names: {line[:100]!r}; give one pair to a line"
            )
        elif len(headers) < MOST_HEADERS:
            headers[line] = number
        else:
            break
    if not rows:
        first = next((f" (line {number} is {line[:100]!r})" for line, number in headers.items()), "")
        raise InputError(f"{path} holds no pairs{first}; give two photos' file names on each line")

    # The file as a whole says whether its rows are numbered, and whether they have rotations or retrieval scores.
    firsts, seconds = ([ROW_NUMBER.match(row[side]) for row in rows.values()] for side in (0, 1))
    is_numbered = all(firsts) and not (any(seconds) and all(found and found[0][-1] == " " for found in firsts))
    has_turns = _are_rotations([row[2:4] for row in rows.values() if len(row) >= 4])
    pairs = []
    for number, (first, second, *rest) in rows.items():
        typed = ROW_NUMBER.sub("", first, 1) if is_numbered else first, second
        first, second = (find(name) or _relative(folder, name) for name in map(_unquoted, typed))
        try:
            if outside := [name for name in (first, second) if name.startswith(("/", "../"))]:
                raise InputError(f"names {outside[0]}, which is outside {folder}; give a folder that holds every photo")
            turns, truth = _after_names(rest, has_turns)
            pairs.append(ListedPair(number, (first, second), turns, truth, bool(truth or (has_turns and rest))))
        except InputError as error:
            raise InputError(f"{path}, line {number} {error}") from error

    if not any(all(map(find, pair.names)) for pair in pairs):
        missing = next(name for name in pairs[0].names if not find(name))
        raise InputError(
            f"{path}, line {pairs[0].line} names {missing}, which is not in {folder}, and no other pair is there "
            "either; give the folder that the names start from"
        )
    for line, number in headers.items():
        progress.note(f"Taking line {number} of {path} for a header: {line[:60]!r}")
    for pair in pairs:
        for name in pair.names:
            if not find(name):
                progress.skip(name, f"is named on line {pair.line} and does not exist; check its name")
    return pairs


def turns_by_photo(pairs: Sequence[ListedPair], path: Path) -> dict[str, int]:
    """The `rot` of each photo that has one."""
    turns: dict[str, int] = {}
    for pair in pairs:
        for name, turn in zip(pair.names, pair.turns, strict=True):
            if pair.has_turns and turns.setdefault(name, turn) != turn:
                raise InputError(f"{path}, line {pair.line} turns {name} otherwise than before; give it one rotation")
    return turns


def _split(line: str) -> list[str]:
    """Both names as they were typed, and the fields after them. It is empty if the line is no pair."""
    if not (row := ROW.fullmatch(line)):
        return []
    # A comma separates fields if it separates the names. Otherwise it belongs to a number.
    field = r'"[^"]*"|[^\s;|,]+' if "," in row[2] else r'"[^"]*"|[^\s;|]+'
    return [row[1], row[3], *filter(None, map(_unquoted, re.findall(field, COMMENT.sub("", row[4]))))]


def _unquoted(field: str) -> str:
    return field[1:-1].replace('""', '"').strip() if field[0] in QUOTES and field[-1] in QUOTES else field


def _relative(folder: Path, field: str, *, backslashes: bool = True) -> str:
    name = posixpath.normpath(field.replace("\\", "/") if backslashes else field)
    if posixpath.isabs(name):
        for base in folder.absolute(), folder.resolve():
            if Path(name).is_relative_to(base):
                return Path(name).relative_to(base).as_posix()
    return name


def _find(folder: Path, field: str) -> str | None:
    """The name of the photo that a field stands for, as the folder spells it."""
    name = _relative(folder, field)
    # macOS stores an accent apart from its letter, and people type them as one.
    forms = unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)
    spellings = name, *forms, _relative(folder, field, backslashes=False)
    return next((name for name in spellings if os.path.isfile(folder / name)), None)  # noqa: PTH113 - Path's raises


def _after_names(fields: Sequence[str], has_turns: bool) -> tuple[tuple[int, int], tuple[float, ...]]:
    if any(field.lower().endswith(SUFFIXES) for field in fields):
        raise InputError("names more than two photos; give one pair to a line, and quote a name with two suffixes")
    # The words of a label do not count.
    if sum(not field.isalpha() for field in fields) <= MOST_IGNORED_FIELDS:
        return _turns(fields) if has_turns and fields else (0, 0), ()
    if len(fields) != TRUTH_FIELDS:
        raise InputError(
            f"has {len(fields) + 2} fields; give two names, or the 38 fields name0 name1 rot0 rot1 K0 K1 T_0to1"
        )
    decimal_commas = not any("." in field for field in fields)
    return _turns(fields), tuple(_number(field, index, decimal_commas) for index, field in enumerate(fields[2:], 5))


def _are_rotations(columns: Sequence[Sequence[str]]) -> bool:
    plain = any(all(map(TURN_OR_DEGREES.fullmatch, fields)) for fields in columns)
    return plain or (bool(columns) and all(TURN.fullmatch(field) for fields in columns for field in fields))


def _turns(fields: Sequence[str]) -> tuple[int, int]:
    if len(fields) < 2:
        raise InputError("has one rotation, where other lines have two; give both, with 0 for a photo that is upright")
    turn0, turn1 = (_number(field, index, decimal_commas=True) for index, field in enumerate(fields[:2], 3))
    if not {turn0, turn1} <= {0, 1, 2, 3}:
        raise InputError(
            f"has rotations {fields[0]} and {fields[1]}; give 0 to 3 quarter turns anticlockwise, "
            "or remove these columns if they are not rotations"
        )
    return int(turn0), int(turn1)


def _number(field: str, position: int, decimal_commas: bool) -> float:
    # Beside numbers with points, the comma of 1,163 may mark thousands.
    text = field.replace(",", ".") if decimal_commas or not re.search(r",\d{3}$", field) else field
    try:
        number = float(text.replace("\u2212", "-"))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"has {field!r} in field {position}; give a plain number, such as 1163.45")
    return number
