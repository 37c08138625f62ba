"""RootSIFT (Arandjelovic and Zisserman, 2012) from OpenCV's SIFT."""

from dataclasses import dataclass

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
# OpenCV doubles the image about pixel centres, and halves positions about the corner, which adds a quarter pixel.
# Its enable_precise_upscale has no such offset, but finds fewer matches.
OFFSET = np.float32(0.25)
# A keypoint's octave holds its layer in the second byte, and in the first -1 for the doubled image.
IN_DOUBLED_IMAGE = 1 << 8 | 0xFF

_BUDGET = memory.MemoryBudget()


@dataclass(frozen=True)
class RootSift:
    """Keypoints are ranked by contrast or, `by_area`, by contrast times area.

    By contrast alone, fine detail such as backlit twigs takes every place, and is not found again from elsewhere. By
    size alone, as in COLMAP, faint blobs displace well-defined points.
    """

    by_area: bool = False

    def extract(self, image: Array, settings: Settings, mask: Array | None = None) -> Features:
        """Several threads may call this at once. They take turns if memory is short."""
        height, width = image.shape
        needed = image.size * BYTES_PER_PIXEL
        try:
            with _BUDGET.reserving(needed):
                return self._extract(image, settings, mask)
        except BadInput as error:
            raise BadInput(
                f"SIFT at {width}x{height} needs about {needed / 1e9:.0f} GB, more than the server has free; "
                "ask for a smaller resize"
            ) from error

    def _extract(self, image: Array, settings: Settings, mask: Array | None) -> Features:
        size = image.shape[1], image.shape[0]
        sift = cv2.SIFT.create(contrastThreshold=settings.keypoint_threshold)
        found = sift.detect(image)
        fields = [(*point.pt, point.angle, point.size, point.response) for point in found]
        x, y, angle, diameter, contrast = np.array(fields, np.float32).reshape(-1, 5).T
        keypoints = np.stack([x, y], axis=1) - OFFSET
        # The root keeps the order, and keeps scores within the float16 in which hloc stores them.
        scores = diameter * np.sqrt(contrast) if self.by_area else contrast
        # OpenCV's order is not specified, so ties are settled here.
        ranked = np.lexsort((angle, x, y, -scores))
        best = ranked[inside_mask(keypoints[ranked], mask)][: settings.max_keypoints]
        if not len(best):
            return Features.none(DESCRIPTOR_WIDTH, size)
        # OpenCV starts its scale space at the finest keypoint given. This one keeps the limit from changing that.
        finest = cv2.KeyPoint(0, 0, 2, 0, 0, IN_DOUBLED_IMAGE)
        descriptors = sift.compute(image, [finest, *(found[index] for index in best)])[1][1:]
        roots = np.sqrt(descriptors / (descriptors.sum(axis=1, keepdims=True) + np.float32(1e-7)))
        return Features(keypoints[best], scores[best], np.ascontiguousarray(roots.T), size)


BY_AREA = "sift-by-area"
# By a manifest's `detector`. A stored model keeps its ranking, so that new features agree with those stored from it.
DETECTORS = {"sift": RootSift(), BY_AREA: RootSift(by_area=True)}
