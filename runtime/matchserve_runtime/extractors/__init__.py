"""Keypoints and descriptors from images."""

from collections.abc import Sequence
from typing import Protocol

from matchserve_runtime.arrays import Array
from matchserve_runtime.features import Features
from matchserve_runtime.imaging.images import View
from matchserve_runtime.settings import Settings


class Extractor(Protocol):
    def warm_up(self) -> None: ...

    def extract(self, images: Sequence[tuple[Array, Settings]]) -> list[Features]:
        """The features of each 8-bit image, grey or RGB, in its own pixels, by falling score."""


class DecodingExtractor:
    """An extractor that can decode some files itself."""

    def view_of(self, encoded: bytes, resize: tuple[int, ...], label: str) -> View | None:
        """A view whose pixels only stand for the file's until `extract` gets them, or None to decode it as usual."""
        raise NotImplementedError
