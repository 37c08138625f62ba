"""RootSIFT (Arandjelovic and Zisserman, 2012) from OpenCV's SIFT."""

import cv2
import numpy as np

from matchserve_runtime import memory
from matchserve_runtime.arrays import Array
from matchserve_runtime.errors import BadInput
from matchserve_runtime.features import Features, inside_mask
from matchserve_runtime.settings import Settings

DESCRIPTOR_WIDTH = 128
# OpenCV doubles the image, and holds its whole scale space in floats.
BYTES_PER_PIXEL = 250


class RootSift:
    def extract(self, image: Array, settings: Settings, mask: Array | None = None) -> Features:
        return _extract(image, settings, mask)


def _extract(pixels: Array, settings: Settings, mask: Array | None) -> Features:
    size = pixels.shape[1], pixels.shape[0]
    needed = pixels.size * BYTES_PER_PIXEL
    if needed > memory.free_bytes():
        raise BadInput(
            f"SIFT at {size[0]}x{size[1]} needs about {needed / 1e9:.0f} GB, more than the server has free; "
            "ask for a smaller resize"
        )
    detector = cv2.SIFT.create(
        nfeatures=settings.max_keypoints if mask is None else 0, contrastThreshold=settings.keypoint_threshold
    )
    points, descriptors = detector.detectAndCompute(pixels, None)  # type: ignore[call-overload, unused-ignore]
    if not points:
        return Features.none(DESCRIPTOR_WIDTH, size)
    x, y, angle, scores = np.array([(*point.pt, point.angle, point.response) for point in points], np.float32).T
    roots = np.sqrt(descriptors / (descriptors.sum(axis=1, keepdims=True) + np.float32(1e-7)))
    # OpenCV exceeds the limit when scores tie, and its order is not specified.
    best = np.lexsort((angle, x, y, -scores))
    # OpenCV doubles the image about pixel centres, and halves positions about the corner, which adds a quarter pixel.
    # Its enable_precise_upscale has no such offset, but finds fewer matches.
    found = Features(np.stack([x, y], axis=1) - np.float32(0.25), scores, roots.T, size)[best]
    return found[inside_mask(found.keypoints, mask)][: settings.max_keypoints]
