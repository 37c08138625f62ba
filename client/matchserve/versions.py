"""A model's name may carry a version, as in sift~v2. Each version of a build is a set of Triton models so named."""

import re
from typing import overload

import numpy as np

from matchserve.errors import InputError

MARK = "~v"
NUMBER = re.compile(rf"{MARK}([1-9][0-9]*)")
Version = int | str | None


@overload
def pinned(model: str, version: Version) -> str: ...
@overload
def pinned(model: str | None, version: Version) -> str | None: ...
def pinned(model: str | None, version: Version) -> str | None:
    """Without a model, the result is a version of the only one. As in tritonclient, "" stands for the default."""
    if version is None or version == "":
        return model
    if not (isinstance(version, int | str | np.integer) and NUMBER.fullmatch(suffix := f"{MARK}{version}")):
        raise InputError(f"model_version is {version!r}; give a whole number from 1 up")
    name, own = split(model or "")
    if own not in ("", str(version)):
        raise InputError(f"{model} names a version, and model_version is {version}; give one of the two")
    return name + suffix


def split(model: str) -> tuple[str, str]:
    """The name without its version, and the version, which is empty where there is none."""
    found = NUMBER.search(model)
    return (NUMBER.sub("", model), found[1]) if found else (model, "")
