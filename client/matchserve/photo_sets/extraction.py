"""The features of one photo of a set."""

import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matchserve.client import Client
from matchserve.errors import BadImage
from matchserve.images import MAX_IMAGE_BYTES
from matchserve.photo_sets.turning import extract_turned
from matchserve.results import Features


def split_settings(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings of `Client.extract`, and those of `Client.match_features`."""
    matching = {name: value for name, value in settings.items() if name == "match_threshold"}
    return {name: value for name, value in settings.items() if name not in matching}, matching


def read_photo(path: Path) -> bytes:
    try:
        status = path.stat()
        # A pipe or a device might never end.
        if not stat.S_ISREG(status.st_mode):
            raise BadImage(str(path), "is not a regular file; give a photo")
        if status.st_size > MAX_IMAGE_BYTES:
            limit = f"has {status.st_size:,} bytes, over the limit of {MAX_IMAGE_BYTES:,}"
            raise BadImage(str(path), f"{limit}; compress or shrink it")
        return path.read_bytes()
    except OSError as error:
        raise BadImage(str(path), f"cannot be read ({error.strerror}); check the file") from error


def extract(client: Client, content: bytes, turns: int, model: str, settings: Mapping[str, Any]) -> Features:
    """The detector sees the stored pixels after `turns` quarter turns anticlockwise, or else as their EXIF says."""
    if turns:
        return extract_turned(lambda image: client.extract(image, model, **settings), content, turns)
    return client.extract(content, model, **settings)
