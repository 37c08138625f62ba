"""The photos of one run. A photo's name is its path from the folder, with forward slashes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Orientation(NamedTuple):
    """How the detector sees a photo, in quarter turns anticlockwise."""

    # A pairs file's `rot` counts from the stored pixels. Unless it is 0, it takes the place of the EXIF orientation.
    rot: int = 0
    # These come on top.
    turns: int = 0
    # And so do these degrees, from -45 to 44.
    tilt: int = 0

    @property
    def degrees(self) -> int:
        return (90 * (self.rot + self.turns) + self.tilt) % 360

    def rotated(self, degrees: int) -> "Orientation":
        turns, tilt = divmod(90 * self.turns + self.tilt + degrees + 45, 90)
        return Orientation(self.rot, turns % 4, tilt - 45)


@dataclass(frozen=True)
class PhotoSet:
    folder: Path
    # The queries come last.
    names: Sequence[str]
    # A query is matched with the other photos only, and its file may be anywhere.
    queries: Mapping[str, Path] = field(default_factory=dict)
    # A pairs file with rotations has the last word on its photos.
    orientations: Mapping[str, Orientation] = field(default_factory=dict)
    masks: Mapping[str, Path] = field(default_factory=dict)

    def path(self, name: str) -> Path:
        return self.queries.get(name) or self.folder / name
