"""What a caller may choose for one request, read from Triton's request parameters."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from matchserve_runtime.errors import BadInput

MAX_KEYPOINTS = 8192
MAX_PIXELS = 2**28
# Room for an uncompressed 50-megapixel photo in 16-bit colour. The client has the same number.
MAX_IMAGE_BYTES = 320_000_000
MAX_PARAMETER_LENGTH = 100
# Requests that may wait for each Triton model. The next is told at once that the server is busy.
MAX_QUEUE_LENGTH = 256
# For a network on a CPU, this is already a wait of half a minute or more.
CPU_QUEUE_LENGTH = 32

EXTRACTION = ("max_keypoints", "keypoint_threshold", "resize", "resize_filter")
MATCHING = ("match_threshold",)
TURNING_ONE, TURNING_A_PAIR = ("turns", "ignore_exif"), ("rotation",)
AUTO, NONE = ROTATIONS = "auto", "none"
AREA, LINEAR = RESIZE_FILTERS = "area", "linear"


@dataclass(frozen=True)
class Settings:
    max_keypoints: int
    keypoint_threshold: float
    match_threshold: float
    # () shrinks only large images, (-1,) keeps the size, (n,) sets the long side, (width, height) sets both.
    resize: tuple[int, ...] = ()
    # How an image is shrunk. Enlarging is always bilinear.
    resize_filter: str = AREA
    # The thresholds that a user's own export applies within its graph, so that lower ones would have no effect.
    lowest_keypoint_threshold: float = 0
    lowest_match_threshold: float = 0

    def overridden(self, parameters: Mapping[str, object], accepted: Collection[str]) -> "Settings":
        """Numbers may come as text, since perf_analyzer cannot send a float parameter."""
        for name, value in parameters.items():
            # Messages quote both, and gRPC drops a long one.
            if len(name) + len(str(value)) > MAX_PARAMETER_LENGTH:
                raise BadInput(
                    f"request parameter {name[:20]!r} is over the limit of {MAX_PARAMETER_LENGTH} characters; "
                    "give a number or a size"
                )
            if name not in accepted:
                raise BadInput(f"unknown request parameter {name!r}; this model takes {', '.join(accepted)}")
        own = {name: value for name, value in parameters.items() if name not in TURNING_ONE + TURNING_A_PAIR}
        return _overridden(self, **own) if own else self


@dataclass(frozen=True)
class Turning:
    """How a request's photos are turned for the detector. Unlike `Settings`, no model has defaults of its own."""

    rotation: str = NONE
    turns: int = 0
    ignore_exif: bool = False

    @classmethod
    def read(cls, parameters: Mapping[str, object]) -> "Turning":
        rotation = _word(parameters, "rotation", ROTATIONS, NONE)
        ignore_exif = _word(parameters, "ignore_exif", ("true", "false"), "false") == "true"
        if (turns := _number(given := parameters.get("turns", 0))) not in range(4):
            raise BadInput(f"turns is {given!r}; give the number of quarter turns anticlockwise, from 0 to 3")
        return cls(rotation, int(turns), ignore_exif)


def _word(parameters: Mapping[str, object], name: str, choices: Collection[str], default: str) -> str:
    if (word := str(parameters.get(name, default)).strip().lower()) not in choices:
        raise BadInput(f"{name} is {parameters[name]!r}; give {' or '.join(choices)}")
    return word


# A caller sends the same few settings again and again.
@functools.lru_cache(maxsize=256, typed=True)
def _overridden(settings: Settings, **parameters: object) -> Settings:
    readers: dict[str, Callable[[object], Any]] = {
        "max_keypoints": _keypoint_limit,
        "keypoint_threshold": _keypoint_threshold,
        "match_threshold": _match_threshold,
        "resize": _resize,
        "resize_filter": _resize_filter,
    }
    chosen = {name: readers[name](value) for name, value in parameters.items()}
    for name in chosen.keys() & {"keypoint_threshold", "match_threshold"}:
        if chosen[name] < (lowest := getattr(settings, f"lowest_{name}")):
            raise BadInput(
                f"{name} is {chosen[name]:g}, and this model's ONNX file applies {lowest:g} itself; "
                "give at least that, or export it with a lower one"
            )
    return dataclasses.replace(settings, **chosen)


def _number(value: object) -> float:
    """NaN, which lies in no range, for whatever is not a number."""
    try:
        return float(str(value))
    except ValueError:
        return float("nan")


def _keypoint_limit(value: object) -> int:
    number = _number(value)
    if not (1 <= number <= MAX_KEYPOINTS and number.is_integer()):
        raise BadInput(f"max_keypoints is {value!r}; give a whole number from 1 to {MAX_KEYPOINTS}")
    return int(number)


def _keypoint_threshold(value: object) -> float:
    """Not every detector's scores stop at 1."""
    number = _number(value)
    if not 0 <= number < math.inf:
        raise BadInput(f"keypoint_threshold is {value!r}; give a number that is 0 or more")
    return number


def _match_threshold(value: object) -> float:
    number = _number(value)
    if not 0 <= number <= 1:
        raise BadInput(f"match_threshold is {value!r}; give a number from 0 to 1")
    return number


def _resize(value: object) -> tuple[int, ...]:
    sides = [_number(side) for side in re.split(r"[xX, ]+", str(value).strip())]
    if sides != [-1] and not (len(sides) <= 2 and all(1 <= side <= MAX_PIXELS and side.is_integer() for side in sides)):
        raise BadInput(f"resize is {value!r}; give -1 to keep the size, the long side, or a width and a height")
    return tuple(map(int, sides))


def _resize_filter(value: object) -> str:
    if (name := str(value).strip().lower()) not in RESIZE_FILTERS:
        raise BadInput(f"resize_filter is {value!r}; give {' or '.join(RESIZE_FILTERS)}")
    return name
