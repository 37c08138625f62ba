"""Detectors that work on the host's arrays, where a network would work on a device's canvas."""

from typing import Protocol

from matchserve_runtime.arrays import Array
from matchserve_runtime.features import Features
from matchserve_runtime.settings import Settings


class Extractor(Protocol):
    def extract(self, image: Array, settings: Settings, mask: Array | None = None) -> Features:
        """The features of an 8-bit image, grey or RGB, in its own pixels, by falling score.

        `mask` has the image's size. Keypoints where it is zero are left out before the best are chosen.
        """
