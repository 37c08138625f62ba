"""The features of one photo of a set."""

import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from matchserve.client import Client
from matchserve.errors import InputError, UnknownModel
from matchserve.images import MAX_IMAGE_BYTES, ImageLike
from matchserve.photo_sets.turning import extract_turned
from matchserve.results import Features


class UnusablePhoto(InputError):
    """Its message continues a sentence that starts with the photo's name."""


def split_settings(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of `Client.extract`, and those of `Client.match_features`."""
    matching = {name: value for name, value in settings.items() if name == "match_threshold"}
    return {name: value for name, value in settings.items() if name not in matching}, matching


def read_photo(path: Path) -> bytes:
    try:
        status = path.stat()
        # A pipe or a device might never end.
        if not stat.S_ISREG(status.st_mode):
            raise UnusablePhoto("is not a regular file; give a photo")
        if status.st_size > MAX_IMAGE_BYTES:
            raise UnusablePhoto(
                f"has {status.st_size:,} bytes, over the limit of {MAX_IMAGE_BYTES:,}; compress or shrink it"
            )
        return path.read_bytes()
    except OSError as error:
        raise UnusablePhoto(f"cannot be read ({error.strerror}); check the file") from error


def extract(client: Client, content: bytes, turns: int, model: str, settings: Mapping[str, Any]) -> Features:
    """The detector sees the stored pixels after `turns` quarter turns anticlockwise, or else as their EXIF says."""

    def from_server(image: ImageLike) -> Features:
        return client.extract(image, model, **settings)

    try:
        return extract_turned(from_server, content, turns) if turns else from_server(content)
    except InputError as error:
        if isinstance(error, UnknownModel):
            raise
        subject, _, rest = str(error).partition(" ")
        raise UnusablePhoto(rest if subject == "image" else f"was refused: {error}") from error
    except (ConnectionError, TimeoutError):
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UnusablePhoto(f"cannot be decoded to be turned ({error}); save it upright, as JPEG or PNG") from error
