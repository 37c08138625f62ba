"""Holds what was read from JSON to its dataclass's annotations, so that a wrong field fails at once, by name."""

import dataclasses
import reprlib
import types
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

Record = TypeVar("Record")


def checked(record: Record) -> Record:
    _require(record, type(record), "")
    return record


def _require(value: Any, kind: Any, place: str) -> None:
    outer, inner = get_origin(kind) or kind, get_args(kind)
    if kind is Any:
        return
    if outer is types.UnionType:
        _require(value, next((one for one in inner if type(value) is (get_origin(one) or one)), inner[0]), place)
    elif type(value) is not outer and (type(value), outer) != (int, float):
        raise TypeError(f"{place} is {reprlib.repr(value)}, where it takes {outer.__name__}")
    elif dataclasses.is_dataclass(value):
        for name, hint in get_type_hints(outer).items():
            _require(getattr(value, name), hint, f"{place}.{name}".lstrip("."))
    elif inner:
        for key, item in value.items() if outer is dict else enumerate(value):
            _require(item, inner[outer is dict], f"{place}[{key!r}]")
