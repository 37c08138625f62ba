"""One image's features, and the checks that keep bad ones away from a batch."""

from dataclasses import dataclass

import numpy as np

from matchserve_runtime.arrays import Array
from matchserve_runtime.errors import BadInput
from matchserve_runtime.settings import MAX_KEYPOINTS


@dataclass(frozen=True)
class Features:
    keypoints: Array  # (N, 2)
    scores: Array  # (N,)
    descriptors: Array  # (D, N)
    image_size: tuple[int, int]  # width, height

    def __len__(self) -> int:
        return len(self.keypoints)

    def __getitem__(self, chosen: slice | Array) -> "Features":
        return Features(self.keypoints[chosen], self.scores[chosen], self.descriptors[:, chosen], self.image_size)

    @classmethod
    def none(cls, descriptor_width: int, image_size: tuple[int, int]) -> "Features":
        shapes = (0, 2), (0,), (descriptor_width, 0)
        keypoints, scores, descriptors = (np.zeros(shape, np.float32) for shape in shapes)
        return cls(keypoints, scores, descriptors, image_size)

    def validate(self, side: int) -> None:
        """Triton has already held the fixed dimensions to the model's config."""
        count = len(self)
        if count > MAX_KEYPOINTS:
            raise BadInput(f"keypoints{side} has {count} keypoints, over the limit of {MAX_KEYPOINTS}; keep the best")
        if len(self.scores) != count or self.descriptors.shape[1] != count:
            raise BadInput(
                f"image {side} has {count} keypoints, {len(self.scores)} scores and {self.descriptors.shape[1]} "
                "descriptors; give one of each for every keypoint"
            )
        for name, array in ("keypoints", self.keypoints), ("scores", self.scores), ("descriptors", self.descriptors):
            if not np.isfinite(array).all():
                raise BadInput(f"{name}{side} holds NaN or infinite values; remove those keypoints")
        if min(self.image_size) < 1:
            raise BadInput(f"image_size{side} is {self.image_size}; give the image's width and height in pixels")
