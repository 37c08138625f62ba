"""The angle between two photos by OpenCV's SIFT, on this machine.

Bare ground has only fine texture, which a preview loses. SIFT finds the angle there in one try, where a network would
need four at the full size.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from PIL import Image

from matchserve.errors import MatchserveError
from matchserve.images import for_display, mask_pixels
from matchserve.ordered import in_order
from matchserve.photo_sets.inputs.photo_set import PhotoSet
from matchserve.photo_sets.pairing.orders import NamePair
from matchserve.photo_sets.rotation.angles import Angle, fit_angle
from matchserve.results import Floats, View

LONG_SIDE, KEYPOINTS, LEAST_CONTRAST, DISTANCE_RATIO = 1280, 4096, 0.01, 0.8
# A photo's scale space takes 300 MB, and its features 2 MB.
PHOTOS_AT_ONCE, PAIRS_IN_A_BATCH, KEPT_PHOTOS = 4, 16, 64
# It is far slower than a GPU, so among photos that do not overlap it soon gives up.
FREE_TRIES, PHOTOS_FOR_A_TRY, TRIES_FOR_A_SUCCESS = 32, 50, 5


class _Sketch(NamedTuple):
    """The points are in the photo's view, and each descriptor is a row of length 1."""

    points: Floats
    descriptors: Floats


NOTHING = _Sketch(np.zeros((0, 2), np.float32), np.zeros((0, 128), np.float32))


class SiftAngles:
    def __init__(self, photo_set: PhotoSet) -> None:
        self._photo_set = photo_set
        self._sketches: LRUCache[str, _Sketch] = LRUCache(KEPT_PHOTOS)
        self._tries_left = FREE_TRIES + len(photo_set.names) // PHOTOS_FOR_A_TRY

    def between(self, pairs: Sequence[NamePair], views: Mapping[str, View]) -> Iterator[tuple[NamePair, Angle]]:
        """A photo's view says which way up it stands, and must be the same in every call."""
        # In a random order, so that a run of useless photos at the start does not use up the tries.
        for start in np.random.default_rng(0).permutation(range(0, len(pairs), PAIRS_IN_A_BATCH)):
            if self._tries_left <= 0:
                return
            batch = pairs[start : start + PAIRS_IN_A_BATCH]
            sketches = self._sketches_of({name: views[name] for pair in batch for name in pair})
            for first, second in batch:
                angle = fit_angle(*_matched(sketches[first], sketches[second]), max(views[second].size))
                self._tries_left += TRIES_FOR_A_SUCCESS * angle.is_sure - 1
                yield (first, second), angle

    def _sketches_of(self, views: Mapping[str, View]) -> dict[str, _Sketch]:
        found = {name: self._sketches[name] for name in views if name in self._sketches}
        new = [name for name in views if name not in found]
        made = in_order(lambda name: self._sketch(name, views[name]), new, PHOTOS_AT_ONCE)
        found.update(zip(new, made, strict=True))
        self._sketches.update(found)
        return found

    def _sketch(self, name: str, view: View) -> _Sketch:
        import cv2

        path, mask = self._photo_set.path(name), self._photo_set.masks.get(name)
        try:
            grey = for_display(path, str(path))[0].convert("L")
            allowed = Image.fromarray(mask_pixels(mask, str(mask))) if mask else Image.new("1", (1, 1), 1)
        except MatchserveError:
            # Only the server can read it.
            return NOTHING
        size = grey.size
        grey.thumbnail((LONG_SIDE, LONG_SIDE), Image.Resampling.BOX)
        sift = cv2.SIFT.create(contrastThreshold=LEAST_CONTRAST)
        found, descriptors = sift.detectAndCompute(np.asarray(grey), np.asarray(allowed.resize(grey.size).convert("L")))
        if not found:
            return NOTHING
        # By contrast alone, a hedge would take every place from the field beside it.
        best = np.argsort([-point.response * point.size**2 for point in found], kind="stable")[:KEYPOINTS]
        points = np.array([found[index].pt for index in best]) * np.divide(size, grey.size)
        kept = np.asarray(descriptors)[best]
        return _Sketch(view.from_image(points), np.sqrt(kept / np.maximum(kept.sum(axis=1, keepdims=True), 1)))


def _matched(first: _Sketch, second: _Sketch) -> tuple[Floats, Floats]:
    """Mutual nearest neighbours that pass Lowe's test."""
    if min(len(first.points), len(second.points)) < 2:
        return NOTHING.points, NOTHING.points
    similarity, rows = first.descriptors @ second.descriptors.T, np.arange(len(first.points))
    nearest = similarity.argmax(axis=1)
    best = similarity[rows, nearest]
    is_mutual = best >= similarity.max(axis=0)[nearest]
    similarity[rows, nearest] = -1
    is_kept = is_mutual & (1 - best < DISTANCE_RATIO**2 * (1 - similarity.max(axis=1)))
    return first.points[is_kept], second.points[nearest[is_kept]]
