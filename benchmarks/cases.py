"""What is matched: two files from a drone's camera, and one stereo pair at several sizes and keypoint counts."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FEATURE_ARRAYS = ("keypoints", "scores", "descriptors")


class Case(NamedTuple):
    width: int
    height: int
    keypoints: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}, {self.keypoints}"

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def settings(self) -> dict[str, Any]:
        """The drone's are the defaults. The others have no threshold, so that the count is reached."""
        return {} if self == DRONE else {"max_keypoints": self.keypoints, "keypoint_threshold": 0}

    def photos(self, folder: Path) -> list[Path]:
        return [folder / f"{self.width}x{self.height}-{side}.jpg" for side in (0, 1)]

    def reference_file(self, folder: Path) -> Path:
        return folder / f"{self.width}x{self.height}-{self.keypoints}.npz"

    def reference(self, folder: Path) -> dict[str, NDArray[Any]]:
        """The authors' features of both sides, and their `matches0`."""
        with np.load(self.reference_file(folder)) as stored:
            return dict(stored)


DRONE, MAIN = Case(4000, 2250, 1024), Case(640, 480, 1024)
# What the detectors see of the drone's photos.
DRONE_VIEW = 1600, 900
# In 640x480 pixels, most of 4096 keypoints would be noise.
COUNTS = (Case(640, 480, 256), MAIN, Case(640, 480, 2048), Case(1600, 1200, 4096))
CASES = (DRONE, *COUNTS, Case(1600, 1200, 1024))
