"""Staging in NumPy. It is what a CPU runs, and the twin that the kernels are tested against."""

from collections.abc import Sequence

import numpy as np

from matchserve_runtime.arrays import Array
from matchserve_runtime.devices import OnDevice, Spec, Tensor
from matchserve_runtime.devices.host import HostMemory, array_of
from matchserve_runtime.features import Features
from matchserve_runtime.imaging.photos import Photo
from matchserve_runtime.imaging.views import View
from matchserve_runtime.ops.staging import Loaded, Picture, Placing, Source, image_of, threshold_of, window_of
from matchserve_runtime.slots import Slot


class HostStaging:
    def scan(self, photo: Photo) -> None:
        return None

    def renders(self, view: View) -> bool:
        return view.is_as_stored

    def load(self, feeder: int, sources: Sequence[Source], channels: int) -> Loaded:
        pictures = []
        for pixels, view, mask in sources:
            assert isinstance(pixels, np.ndarray)
            varied, allowed = _wrapped(np.zeros(1, np.int32)), None if mask is None else _wrapped(mask)
            pictures.append(Picture(_wrapped(np.atleast_3d(pixels)), view, varied, allowed))
        return Loaded(pictures)

    def decoded(self, verdict: Array) -> bool:
        return False

    def place(self, jobs: Sequence[Placing], at: OnDevice) -> None:
        canvas, masks = array_of(image_of(at)), array_of(at["mask"])
        canvas[...] = masks[...] = 0
        for row, (tile, picture, settings, *_) in enumerate(jobs):
            pixels, x, y = array_of(picture.pixels), tile.x, tile.y
            canvas[row, : y.length, : x.length] = part = pixels[y.start : y.stop, x.start : x.stop]
            array_of(picture.varied)[...] |= (part[0] != pixels[0, 0]).any() or (part != pixels[0, 0]).any()
            allowed = array_of(picture.mask)[y.start : y.stop, x.start : x.stop] if picture.mask else 1
            masks[row, : y.length, : x.length] = allowed
            given = {
                "extent": (x.length, y.length),
                "window": window_of(tile),
                "placement": (x.start, y.start, *picture.view.size),
                "max_keypoints": settings.max_keypoints,
                "keypoint_threshold": threshold_of(settings),
            }
            for name, value in given.items():
                array_of(at[name])[row] = value

    def keep(self, jobs: Sequence[Placing], at: OnDevice) -> None:
        for row, (tile, picture, settings, earlier, target) in enumerate(jobs):
            keypoints, scores, descriptors = (
                array_of(at[name])[row] for name in ("keypoints", "scores", "descriptors")
            )
            count = min(settings.max_keypoints, np.count_nonzero(scores > threshold_of(settings)))
            best = Features(keypoints, scores, descriptors, target.view_size)[:count]
            if earlier:
                both = _read(earlier), best
                scores = np.concatenate([part.scores for part in both])
                keypoints = np.concatenate([part.keypoints for part in both])
                descriptors = np.concatenate([part.descriptors for part in both], axis=1)
                order = np.argsort(-scores, kind="stable")[: settings.max_keypoints]
                best = Features(keypoints, scores, descriptors, target.view_size)[order]
            _write(best[:0] if tile.is_last and not array_of(picture.varied)[0] else best, target)

    def gather(self, pairs: Sequence[tuple[Slot, Slot, float]], at: OnDevice) -> None:
        names = "keypoints", "scores", "descriptors", "image_sizes", "lengths", "counts", "match_threshold"
        keypoints, scores, descriptors, sizes, lengths, counts, thresholds = arrays = [array_of(at[x]) for x in names]
        for array in arrays:
            array[...] = 0
        for row, (first, second, thresholds[row]) in enumerate(pairs):
            for side, features in enumerate((_read(first), _read(second))):
                lengths[row, side], sizes[row, side] = (count := len(features)), features.image_size
                keypoints[row, side, :count], scores[row, side, :count] = features.keypoints, features.scores
                descriptors[row, side, :, :count] = features.descriptors
            counts[row] = lengths[row] * lengths[row].all()

    def trim(self) -> None:
        """Pictures are the decoder's own arrays, and go with their batch."""


def _wrapped(array: Array) -> Tensor:
    return Tensor(HostMemory(array), 0, Spec(array.shape, array.dtype.name))


def _read(slot: Slot) -> Features:
    count, keypoints, scores, descriptors = map(array_of, slot.tensors.values())
    return Features(keypoints, scores, descriptors, slot.view_size)[: count[0]]


def _write(features: Features, slot: Slot) -> None:
    count, keypoints, scores, descriptors = map(array_of, slot.tensors.values())
    count[0] = length = len(features)
    keypoints[:length], scores[:length] = features.keypoints, features.scores
    descriptors[:, :length] = features.descriptors
