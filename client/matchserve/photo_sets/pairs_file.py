"""Reads a list of pairs: hloc's two columns, or SuperGlue's 38 fields, however it was typed or saved."""

import csv
import io
import json
import math
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path

from matchserve.errors import InputError
from matchserve.photo_sets.folder import SUFFIXES
from matchserve.photo_sets.progress import Progress

# After the names: two rotations, two 3x3 camera matrices, and a 4x4 pose.
TRUTH_FIELDS = 36
# Retrieval tools add a score or a label. More than this is ground truth with something missing.
MOST_IGNORED_FIELDS = 4
# Past these a file is no list of pairs, and may be gigabytes of something else.
LONGEST_LINE, MOST_HEADERS = 1_000_000, 100
QUARTER_TURNS, DEGREES = {"0", "1", "2", "3"}, {"90", "180", "270", "-90"}
PHOTO_SUFFIX = "(?i:" + "|".join(map(re.escape, SUFFIXES)) + ")"
SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
ZERO_WIDTH = "\ufeff\u200b"
QUOTES = "\"'\u2018\u2019\u201c\u201d"
NAME_END = re.compile(rf"{PHOTO_SUFFIX}[{QUOTES}]?(?=[\s,;]|$)")


@dataclass(frozen=True, slots=True)
class ListedPair:
    line: int
    names: tuple[str, str]
    # The quarter turns anticlockwise that stand each photo upright, where the file gives any.
    turns: tuple[int, int] = (0, 0)
    # Both camera matrices and the pose, row by row, where the file gives them.
    truth: tuple[float, ...] = ()


def read_pairs(path: Path, folder: Path, progress: Progress) -> list[ListedPair]:
    """Photos that the list names and the folder lacks are reported as skipped."""
    find = cache(partial(_find, folder))
    pairs: list[ListedPair] = []
    headers: dict[str, int] = {}
    # For each pair that has further columns and no ground truth, its index and the first two of them.
    columns: list[tuple[int, list[str]]] = []
    for number, line in enumerate(_lines(path), 1):
        if not line.strip(' \t,;"') or line in headers:
            continue
        reading = None
        for fields in _readings(line):
            if len(fields) >= 2 and find(fields[0]) and find(fields[1]):
                reading = fields
                break
            if len(fields) >= 2 and all(find(field) or _is_photo(field) for field in fields[:2]):
                # Where a photo is missing, the reading that finds the other one names it best.
                reading = max(reading or fields, fields, key=lambda one: any(map(find, one[:2])))
        if line.startswith("#") and not (reading and find(reading[0])):
            continue
        if reading is None and not pairs and not re.search(PHOTO_SUFFIX, line):
            headers[line] = number
            if len(headers) > MOST_HEADERS:
                break
            continue
        try:
            if reading is None:
                raise InputError(f"does not start with two photos' names: {line[:100]!r}; give one pair to a line")
            names = [find(field) or _relative(folder, field) for field in reading[:2]]
            if outside := [name for name in names if name.startswith(("/", "../"))]:
                raise InputError(f"names {outside[0]}, which is outside {folder}; give a folder that holds every photo")
            if 0 < len(reading[2:]) <= MOST_IGNORED_FIELDS:
                columns.append((len(pairs), reading[2:4]))
            pairs.append(ListedPair(number, (names[0], names[1]), *_after_names(reading[2:])))
        except InputError as error:
            raise InputError(f"{path}, line {number} {error}") from error

    if not pairs:
        first = next((f" (line {number} is {line[:100]!r})" for line, number in headers.items()), "")
        raise InputError(f"{path} holds no pairs{first}; give two photos' file names on each line")
    if not any(all(map(find, pair.names)) for pair in pairs):
        missing = next(name for name in pairs[0].names if not find(name))
        raise InputError(
            f"{path}, line {pairs[0].line} names {missing}, which is not in {folder}, and no other pair is there "
            "either; give the folder that the names start from"
        )
    if _are_rotations([fields for _, fields in columns if len(fields) == 2]):
        for index, fields in columns:
            try:
                pairs[index] = replace(pairs[index], turns=_turns(fields))
            except InputError as error:
                raise InputError(f"{path}, line {pairs[index].line} {error}") from error
    for line, number in headers.items():
        progress.note(f"Taking line {number} of {path} for a header: {line[:60]!r}")
    for pair in pairs:
        for name in pair.names:
            if not find(name):
                progress.skip(name, f"is named on line {pair.line} and does not exist; check its name")
    return pairs


def turns_by_photo(pairs: Sequence[ListedPair], path: Path) -> dict[str, int]:
    """Every photo of the list, in order."""
    turns: dict[str, int] = {}
    for pair in pairs:
        for name, turn in zip(pair.names, pair.turns, strict=True):
            if turns.setdefault(name, turn) != turn:
                raise InputError(f"{path}, line {pair.line} turns {name} otherwise than before; give it one rotation")
    return turns


def _lines(path: Path) -> Iterator[str]:
    number = 0
    try:
        with path.open("rb") as file:
            # This tells UTF-8 from the UTF-16 that PowerShell and Excel write.
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "surrogateescape")
            for number, line in enumerate(iter(partial(text.readline, LONGEST_LINE + 1), ""), 1):
                if len(line) > LONGEST_LINE:
                    raise InputError(
                        f"{path}, line {number} is over the limit of {LONGEST_LINE:,} characters; "
                        "give a text file with a pair on each line"
                    )
                # The bytes that could not be decoded fail here, on their own line.
                line.encode()
                yield line.strip().strip(f"{ZERO_WIDTH}\x1a").strip()
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}); give a text file with a pair on each line") from error
    except UnicodeError as error:
        raise InputError(f"{path}, line {max(number, 1)} is not UTF-8; save the file as UTF-8 text") from error


def _readings(line: str) -> Iterator[list[str]]:
    """Ways to split a line into fields. Names may hold spaces, commas and #, so the folder decides between them."""
    yield _tidied(line.split())
    texts = dict.fromkeys([line, re.sub(r"\s#.*", "", line).rstrip()])
    # pandas and R start each row with its number.
    rows = [text[found.end() :] for text in texts if (found := re.match(r'"?\d+"?[\t,;| ]', text))]
    for text in *texts, *rows:
        yield from _delimited(text)
        yield from _split_at_suffixes(text)


def _delimited(text: str) -> Iterator[list[str]]:
    for delimiter in "\t,;| ":
        try:
            yield _tidied(next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), []))
        except csv.Error:
            continue


def _split_at_suffixes(text: str) -> Iterator[list[str]]:
    ends = [found.end() for found in islice(NAME_END.finditer(text), 2)]
    if len(ends) == 2:
        second = re.sub(r"^[\s,;]+", "", text[ends[0] : ends[1]])
        yield _tidied([text[: ends[0]], second, *re.split(r"[\s,;]+", text[ends[1] :])])


def _tidied(fields: Sequence[str]) -> list[str]:
    kept = [text for field in fields if (text := field.strip().strip(ZERO_WIDTH))]
    kept = [text[1:-1] if text[0] in QUOTES and text[-1] in QUOTES else text for text in kept]
    for index, text in enumerate(kept[2:], 2):
        if "#" in text and not SPREADSHEET_ERROR.fullmatch(text):
            return [*kept[:index], *text.partition("#")[0].split()]
    return kept


def _is_photo(field: str) -> bool:
    """By its look alone. A suffix in the middle, or a row's number in front, means that it was split wrongly."""
    return field.lower().endswith(SUFFIXES) and not re.search(rf'{PHOTO_SUFFIX}[\s,;|]|^"?\d+"?[\t,;|]', field)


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


def _after_names(fields: Sequence[str]) -> tuple[tuple[int, int], tuple[float, ...]]:
    if any(map(_is_photo, fields)):
        raise InputError("names more than two photos; give one pair to a line")
    if len(fields) <= MOST_IGNORED_FIELDS:
        return (0, 0), ()
    if len(fields) != TRUTH_FIELDS:
        raise InputError(
            f"has {len(fields) + 2} fields; give two names, or the 38 fields name0 name1 rot0 rot1 K0 K1 T_0to1"
        )
    decimal_commas = not any("." in field for field in fields)
    return _turns(fields), tuple(_number(field, index, decimal_commas) for index, field in enumerate(fields[2:], 5))


def _are_rotations(columns: Sequence[Sequence[str]]) -> bool:
    """The same columns may hold a retrieval tool's scores, so the whole list decides."""
    whole = [re.fullmatch(r"[0-3]([.,]0*)?([eE][+-]?0+)?", field) for fields in columns for field in fields]
    return any(set(fields) <= QUARTER_TURNS | DEGREES for fields in columns) or (bool(whole) and all(whole))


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
