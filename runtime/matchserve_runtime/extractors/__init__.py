"""Detectors that work on the host's arrays, where a network would work on a device's canvas."""

from collections.abc import Sequence
from typing import Protocol

from matchserve_runtime.arrays import Array
from matchserve_runtime.features import Features
from matchserve_runtime.settings import Settings


class Extractor(Protocol):
    def extract(self, images: Sequence[tuple[Array, Settings]]) -> list[Features]:
        """The features of each 8-bit image, grey or RGB, in its own pixels, by falling score."""
