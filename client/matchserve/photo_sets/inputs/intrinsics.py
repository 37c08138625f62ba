"""Reads known cameras. Each line is NAME MODEL WIDTH HEIGHT PARAMS..., as in hloc's lists of queries."""

import math
import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from matchserve.errors import InputError
from matchserve.photo_sets.inputs.text import text_lines

LAYOUT = "NAME MODEL WIDTH HEIGHT PARAMS..."


@dataclass(frozen=True)
class Intrinsics:
    line: int
    model: str
    size: tuple[int, int]
    params: tuple[float, ...]


def read_intrinsics(path: Path, models: Mapping[str, str]) -> dict[str, Intrinsics]:
    """The cameras by NAME. `models` gives the parameters of each of COLMAP's models, between commas."""
    cameras: dict[str, Intrinsics] = {}
    for number, line in enumerate(text_lines(path, LAYOUT), 1):
        is_header = not cameras and not re.search(r"(^|[\s,;\"])\d+[\s,;\"]", line)
        if not line.strip(' \t,;"') or line.startswith("#") or is_header:
            continue
        try:
            if not (found := _split(line.replace('"', ""), models)):
                raise InputError(f"is {line[:100]!r}; give {LAYOUT}, where MODEL is one of {', '.join(models)}")
            name, model, numbers = found
            if len(numbers) != 2 + len(models[model].split(",")) or not all(map(math.isfinite, numbers)):
                raise InputError(f"does not have {model}'s numbers; give the width, the height, {models[model]}")
            if not all(side.is_integer() and side > 0 for side in numbers[:2]) or numbers[2] <= 0:
                raise InputError("has an impossible size or focal length; give them in pixels, after the model")
            if name in cameras:
                raise InputError(f"names {name} again, after line {cameras[name].line}; give it one camera")
        except InputError as error:
            raise InputError(f"{path}, line {number} {error}") from error
        cameras[name] = Intrinsics(number, model, (int(numbers[0]), int(numbers[1])), tuple(numbers[2:]))
    if not cameras:
        raise InputError(f"{path} holds no cameras; give {LAYOUT} on each line")
    return cameras


def _split(line: str, models: Iterable[str]) -> tuple[str, str, list[float]] | None:
    """A name may hold spaces, so it ends at the model."""
    words = "|".join(model.replace("_", "[_-]") for model in models)
    if not (found := re.match(rf"(.*[^\s,;])([\s,;]+)({words})[\s,;]+([^#]*)", line, re.IGNORECASE)):
        return None
    # A comma separates numbers unless it stands between digits in a line that has no points and other separators.
    has_decimal_commas = "," not in found[2] and "." not in found[4] and not re.search(r",\s|,\d+,", found[4])
    fields = re.findall(r"[^\s,;]+", found[4].replace(",", ".") if has_decimal_commas else found[4])
    try:
        numbers = [float(field.replace("\u2212", "-")) for field in fields]
    except ValueError:
        numbers = []
    return posixpath.normpath(found[1].replace("\\", "/")), found[3].upper().replace("-", "_"), numbers


def by_photo(cameras: Mapping[str, Intrinsics], names: Iterable[str]) -> dict[str, Intrinsics]:
    """A photo takes the line with its own name, or else its nearest folder's, or else the first pattern that fits."""
    patterns = [key for key in cameras if re.search(r"[*?[]", key)]
    found = {}
    for name in names:
        keys = [name, *map(str, PurePosixPath(name).parents), *(key for key in patterns if fnmatchcase(name, key))]
        if key := next(filter(cameras.__contains__, keys), None):
            found[name] = cameras[key]
    return found
