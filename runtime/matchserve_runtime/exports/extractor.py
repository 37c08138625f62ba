"""A user's own extractor, which gives either keypoints or dense maps."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.errors import BadInput
from matchserve_runtime.exports import dense
from matchserve_runtime.exports.wiring import Wiring
from matchserve_runtime.features import Features, inside_mask
from matchserve_runtime.imaging.views import view_of
from matchserve_runtime.settings import AREA, Settings
from matchserve_runtime.store.manifest import TensorSpec

# Smaller images are padded to this, which any network's pooling survives.
SMALLEST_SIDE = 64
LARGEST_SIDE = 1600


def image_axes(spec: TensorSpec, wiring: Wiring) -> tuple[int | str, int | str, int | str]:
    """Channels, height and width as the model declares them."""
    if wiring.roles[spec.name] == "image_channels_last":
        return spec.shape[-1], spec.shape[-3], spec.shape[-2]
    return spec.shape[-3] if len(spec.shape) > 2 else 1, spec.shape[-2], spec.shape[-1]


class ExportedExtractor:
    def __init__(
        self, run: Callable[[Tensors], Tensors], inputs: Sequence[TensorSpec], wiring: Wiring, descriptor_width: int
    ) -> None:
        self._run, self._wiring, self._descriptor_width = run, wiring, descriptor_width
        (self._input,) = inputs
        channels, self._height, self._width = image_axes(self._input, wiring)
        self.takes_colour = channels == 3

    def model_inputs(self, image: Array, resize_filter: str = AREA) -> Tensors:
        """An image is resized along an axis that the model fixes, and padded along the others."""
        width, height = self._size_for(image)
        if max(width, height) > LARGEST_SIDE and not isinstance(self._width, int):
            raise BadInput(f"this extractor takes images up to {LARGEST_SIDE} pixels long; ask for a smaller resize")
        pixels = view_of((image.shape[1], image.shape[0]), 1, (width, height), resize_filter).render(image)
        if (pixels.ndim == 3) != self.takes_colour:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB if self.takes_colour else cv2.COLOR_RGB2GRAY)
        margins = [(0, self._margin(*axis)) for axis in ((self._height, height), (self._width, width))]
        pixels = np.pad(np.atleast_3d(pixels), [*margins, (0, 0)])
        if self._wiring.roles[self._input.name] == "image":
            pixels = pixels.transpose(2, 0, 1)
        pixels = pixels.reshape((1, *pixels.shape)[-len(self._input.shape) :])
        is_float = self._input.dtype.startswith("float")
        scaled = pixels / np.float32(255 / self._wiring.pixel_range) if is_float else pixels
        return {self._input.name: np.asarray(scaled, self._input.dtype, order="C")}

    def _size_for(self, image: Array) -> tuple[int, int]:
        return (
            self._width if isinstance(self._width, int) else image.shape[1],
            self._height if isinstance(self._height, int) else image.shape[0],
        )

    def _margin(self, declared: int | str, length: int) -> int:
        if isinstance(declared, int):
            return 0
        return max(SMALLEST_SIDE - length, -length % self._wiring.side_multiple)

    def extract(self, image: Array, settings: Settings, mask: Array | None = None) -> Features:
        size, seen = (image.shape[1], image.shape[0]), self._size_for(image)
        if image.min() == image.max():
            return Features.none(self._descriptor_width, size)
        found = self._run(self.model_inputs(image, settings.resize_filter))
        outputs = {role: found[name].astype(np.float32) for name, role in self._wiring.roles.items() if name in found}
        if "reliability_map" in outputs:
            heat = _heat(outputs)
            keypoints, scores = dense.reliable_peaks(heat, _last(outputs["reliability_map"], 2))
        elif "descriptor_map" in outputs:
            heat = _heat(outputs)
            keypoints, scores = dense.peaks(heat)
        else:
            keypoints = outputs["keypoints"] if "keypoints" in outputs else outputs["keypoints_yx"][..., ::-1]
            keypoints = keypoints.reshape(-1, 2)
            scores = outputs.get("scores", np.ones(len(keypoints), np.float32)).ravel()

        in_image = ((keypoints + 0.5) * np.divide(size, seen) - 0.5).astype(np.float32)
        allowed = (keypoints < seen).all(axis=1) & inside_mask(in_image, mask)
        (usable,) = np.nonzero((scores > settings.keypoint_threshold) & allowed)
        best = usable[np.argsort(-scores[usable], kind="stable")][: settings.max_keypoints]
        if "reliability_map" in outputs:
            descriptors = dense.sample_bicubic(_last(outputs["descriptor_map"], 3), keypoints[best], heat.shape[::-1])
        elif "descriptor_map" in outputs:
            table = _last(outputs["descriptor_map"], 3)
            descriptors = dense.sample(table, keypoints[best], max(1, round(heat.shape[1] / table.shape[2])))
        elif "descriptor_rows" in outputs:
            descriptors = _last(outputs["descriptor_rows"], 2)[best].T
        else:
            descriptors = _last(outputs["descriptor_columns"], 2)[:, best]
        return Features(in_image[best], scores[best], descriptors, size)


def _heat(outputs: Tensors) -> Array:
    if "score_cells" in outputs:
        return dense.scores_from_cells(_last(outputs["score_cells"], 3))
    return _last(outputs["score_map"], 2)


def _last(array: Array, axes: int) -> Array:
    """The array without the axes of length 1 in front."""
    return array.reshape(array.shape[-axes:])
