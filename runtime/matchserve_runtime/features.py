"""One image's features, and the checks that keep bad ones away from a batch."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import DTypeLike

from matchserve_runtime.arrays import Array
from matchserve_runtime.errors import BadInput
from matchserve_runtime.settings import MAX_KEYPOINTS
from matchserve_runtime.store.manifest import Manifest

# Undistorting takes keypoints a little outside their image, and storing descriptors in 8 bits changes their length.
OUTSIDE_SHARE, LENGTH_TOLERANCE = 0.15, 0.1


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

    def validate(self, side: int, manifest: Manifest) -> None:
        count, width = len(self), manifest.descriptor_width
        if count > manifest.buckets[-1]:
            raise over_the_limit(f"keypoints{side} has {count} keypoints", "keep the best", manifest)
        if len(self.descriptors) != width:
            raise BadInput(
                f"descriptors{side} has width {len(self.descriptors)}, and {manifest.name} takes descriptors of width "
                f"{width}; give features from the same kind of extractor"
            )
        if (self.keypoints.shape, self.scores.shape, self.descriptors.shape) != ((count, 2), (count,), (width, count)):
            raise BadInput(
                f"image {side} has {count} keypoints, {len(self.scores)} scores and {self.descriptors.shape[-1]} "
                "descriptors; give one of each for every keypoint"
            )
        descriptors = converted(self.descriptors, np.float32)
        squares = np.einsum("dn,dn->n", descriptors, descriptors)
        for name, array in ("keypoints", self.keypoints), ("scores", self.scores), ("descriptors", descriptors):
            # Finite lengths save a second pass over the descriptors.
            if not (array is descriptors and np.isfinite(squares).all()) and not np.isfinite(array).all():
                raise BadInput(f"{name}{side} holds NaN or infinite values; remove those keypoints")
        if not np.isfinite(squares).all():
            raise BadInput(f"descriptors{side} would overflow the matcher; give descriptors of unit length")
        if min(self.image_size) < 1:
            raise BadInput(f"image_size{side} is {self.image_size}; give the image's width and height in pixels")
        # A learned matcher would answer these with few matches or none. Of one that runs as exported, less is known.
        if count and "matcher" in manifest.sources:
            self._require_inside(side)
            if not manifest.networks["matcher"].parts:
                _require_learned(descriptors, squares, side, manifest.name)

    def _require_inside(self, side: int) -> None:
        for axis, length in zip(self.keypoints.T, self.image_size, strict=True):
            low, high, margin = axis.min(), axis.max(), OUTSIDE_SHARE * max(self.image_size) + 1
            if low < -margin or high > length + margin:
                raise BadInput(
                    f"keypoints{side} reach {low if low < -margin else high:.0f}, far outside image_size{side} "
                    f"{self.image_size}; give (x, y) keypoints, and the (width, height) of the image that they are in"
                )


def inside_mask(keypoints: Array, mask: Array | None) -> Array:
    """Whether each (x, y) lies in a pixel where the mask, if there is one, is not zero."""
    if mask is None:
        return np.ones(len(keypoints), bool)
    x, y = np.clip(np.rint(keypoints), 0, np.subtract(mask.shape[::-1], 1)).astype(int).T
    return np.asarray(mask[y, x] != 0)


def over_the_limit(fault: str, remedy: str, manifest: Manifest) -> BadInput:
    """The error for more keypoints than a model was built for."""
    if (limit := manifest.buckets[-1]) < MAX_KEYPOINTS:
        remedy += f", or raise the limit to {MAX_KEYPOINTS} with `{manifest.rebuild_command}`"
    return BadInput(f"{fault}, over the limit of {limit}; {remedy}")


def _require_learned(descriptors: Array, squares: Array, side: int, model: str) -> None:
    lengths = np.sqrt(squares[squares > 0])
    if len(lengths) and max(lengths.max() - 1, 1 - lengths.min()) > LENGTH_TOLERANCE:
        turned = "; with as many keypoints as their width, they may need transposing" * (
            len(descriptors) == len(squares)
        )
        raise BadInput(
            f"descriptors{side} has columns of length {lengths.min():.3g} to {lengths.max():.3g}, and {model} was "
            f"trained on length 1; divide each keypoint's descriptor by its length{turned}"
        )
    if len(lengths) and descriptors[:, 0].min() >= 0 and descriptors.min() >= 0:
        raise BadInput(
            f"descriptors{side} has no negative value, as SIFT's have none, and {model} was trained on others; "
            "give features from its own extractor, or match these with sift"
        )


def converted(array: Array, dtype: DTypeLike) -> Array:
    """Between float16 and float32, NumPy 1 rounds as OpenCV does but takes fifteen times as long."""
    if array.dtype == dtype or array.size < 2**12 or not hasattr(cv2, "convertFp16"):
        return np.asarray(array, dtype)
    return np.asarray(cv2.convertFp16(array.view(np.int16) if array.dtype == np.float16 else array)).view(dtype)
