"""The soak's requests. Each good one shows another part of a stereo pair, so no two have the same answer."""

import itertools

import cv2
import numpy as np

from matchserve_builder.reference import sample_photos
from matchserve_runtime.settings import MAX_KEYPOINTS
from support.plain import file_tensor
from support.soak_clients import Case, send

FEATURE_TENSORS = ("keypoints", "scores", "descriptors", "image_size")
SIZES = [(160, 120), (128, 176), (200, 152), (173, 131)]
IMAGE_SETTINGS = [{}, {"max_keypoints": 100}, {"resize": 192}, {"resize": "176x144", "max_keypoints": 256}]
COUNTS = [(120, 120), (60, 200), (256, 90), (257, 255), (150, 64), (90, 300)]
LARGE_SETTINGS = [{"resize": "640x480"}, {"resize": -1, "max_keypoints": 2048}, {"resize": 1600, "max_keypoints": 4096}]
LARGE_COUNTS = [(1024, 1000), (700, 2048), (4096, 3000)]
OVER = MAX_KEYPOINTS + 1


class Cases:
    """Asks the server for the features that the requests need."""

    def __init__(self, client, model):
        self._client, self._model = client, model
        self._photos = [cv2.imread(str(path)) for path in sample_photos()]
        self._random = np.random.default_rng(0)
        self._formats = itertools.cycle([".jpg", ".jpg", ".png", ".jpg", ".webp"])

    def good(self, variety, with_large):
        for index in range(variety):
            size, settings = SIZES[index % len(SIZES)], IMAGE_SETTINGS[index // 2 % len(IMAGE_SETTINGS)]
            threshold = {"match_threshold": "0.3"} if index % 3 == 0 else {}
            yield from self._of_images(size, settings, threshold, is_large=False)
            yield from self._of_features((320, 240), {}, COUNTS[index % len(COUNTS)], threshold, is_large=False)
        for settings, counts in zip(LARGE_SETTINGS, LARGE_COUNTS, strict=True) if with_large else ():
            yield from self._of_images((700, 470), settings, {}, is_large=True)
            dense = {"resize": 1200, "keypoint_threshold": 0}
            yield from self._of_features((700, 470), dense, counts, {}, is_large=True)
        nothing = self._features((320, 240), {}, (0, 40))
        yield Case("features", f"{self._model}_features", nothing)
        twice = {name: array.repeat(2, axis=0) for name, array in self._features((320, 240), {}, (80, 70)).items()}
        yield Case("features", f"{self._model}_features", twice)

    def bad(self):
        images, features = self._images((160, 120), ".jpg"), self._features((320, 240), {}, (50, 40))
        jpeg, png = images["image0"].item(), self._images((160, 120), ".png")["image0"].item()
        descriptors = features["descriptors1"]
        files = {
            b"": "is empty",
            b"<html>": "is not an image",
            jpeg[: len(jpeg) // 2]: "is truncated",
            png[: len(png) // 2]: "is truncated",
            b"P5 50000 40000 255 ": "is 50000x40000, over the limit",
        }
        for (content, cause), name in zip(files.items(), itertools.cycle(images)):
            yield Case("bad", self._model, images | {name: file_tensor(content)}, cause=f"{name} {cause}")
            yield Case("bad", f"{self._model}_extract", {"image": file_tensor(content)}, cause=f"image {cause}")
        for name, value in ("max_keypoints", OVER), ("resize", "wide"), ("match_threshold", "1.5"), ("threshold", 1):
            yield Case("bad", self._model, images, {name: value}, cause=name)
        yield Case("bad", self._model, images, {"resize": "30000x30000"}, cause="would be resized")
        yield Case("bad", self._model, {name: x.repeat(2, axis=0) for name, x in images.items()}, cause="batch of 2")
        yield Case("bad", self._model, {"image0": images["image0"]}, cause="expected 2 inputs")
        yield Case("bad", f"{self._model}_absent", images, cause="unknown model")
        changes = {
            "descriptors1 holds NaN": {"descriptors1": descriptors * np.nan},
            "overflow": {"descriptors0": np.full_like(features["descriptors0"], 3e38), "descriptors1": descriptors + 9},
            "3 scores": {"scores0": features["scores0"][:, :3]},
            f"{OVER} keypoints, over the limit": {"keypoints1": np.zeros((1, OVER, 2), np.float32)},
            "image_size0 is": {"image_size0": np.zeros((1, 2), np.int32)},
            "unexpected shape for input 'descriptors1'": {"descriptors1": descriptors[:, :7]},
            "FP64": {"scores1": features["scores1"].astype(np.float64)},
        }
        for cause, change in changes.items():
            yield Case("bad", f"{self._model}_features", features | change, cause=cause)
        for keys, cause in ([b"0" * 64] * 2, "NOT_FOUND.*not in the cache"), ([b""] * 2, "no key and no keypoints0"):
            yield Case("bad", f"{self._model}_cached", {"keys": np.array([keys], object)}, cause=cause)

    def _of_images(self, size, settings, threshold, is_large):
        yield Case("images", self._model, self._images(size), settings | threshold, is_large=is_large)
        image = {"image": self._images(size)["image0"]}
        yield Case("extract", f"{self._model}_extract", image, settings, is_large=is_large)

    def _of_features(self, size, settings, counts, threshold, is_large):
        features = self._features(size, settings, counts)
        yield Case("features", f"{self._model}_features", features, threshold, is_large=is_large)
        in_full = self._features(size, settings, counts) | {"keys": np.array([[b"", b""]], object)}
        case = Case("cached", f"{self._model}_cached", {}, threshold, is_large=is_large, in_full=in_full)
        case.tensors["keys"] = self._answer(case, in_full)["cached_keys"]
        yield case

    def _images(self, size, suffix=None):
        """The same part of both photos, so that a true match joins two points in one row."""
        height, width = self._photos[0].shape[:2]
        zoom = self._random.uniform(1, min(width / size[0], height / size[1], 2.5))
        across, down = (int(side * zoom) for side in size)
        x, y = self._random.integers(0, (width - across + 1, height - down + 1))
        parts = [
            cv2.resize(photo[y : y + down, x : x + across], size, interpolation=cv2.INTER_AREA)
            for photo in self._photos
        ]
        suffix = suffix or next(self._formats)
        return {f"image{side}": file_tensor(cv2.imencode(suffix, part)[1].tobytes()) for side, part in enumerate(parts)}

    def _features(self, size, settings, counts):
        tensors = {}
        for side, (image, count) in enumerate(zip(self._images(size, ".png").values(), counts, strict=True)):
            case = Case("extract", f"{self._model}_extract", {"image": image}, settings | {"max_keypoints": count or 1})
            keypoints, scores, descriptors, image_size = map(self._answer(case, case.tensors).get, FEATURE_TENSORS)
            arrays = keypoints[:, :count], scores[:, :count], descriptors[:, :, :count], image_size
            tensors |= {f"{name}{side}": array for name, array in zip(FEATURE_TENSORS, arrays, strict=True)}
        return tensors

    def _answer(self, case, tensors):
        answer = send(self._client, case, tensors)
        assert isinstance(answer, dict), answer
        return answer


def row_errors(case):
    """How far each match that a good request got alone is from the truth, in pixels."""
    given = (case.in_full or case.tensors) | case.alone
    matched = given["matches0"][0] >= 0
    return np.abs(given["keypoints0"][0, matched, 1] - given["keypoints1"][0, given["matches0"][0, matched], 1])
