"""A user's own matcher behind the padded tensors of ours. Padding reaches it only if it has masks."""

from collections.abc import Callable, Sequence

import numpy as np

from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.errors import BadInput
from matchserve_runtime.exports.wiring import KEYPOINT_FRAMES, PER_AXIS, Wiring
from matchserve_runtime.padding import stack, unstack
from matchserve_runtime.store.manifest import TensorSpec

# The axis of each kind of input that counts keypoints, from the end.
COUNT_AXES = {"keypoints": -2, "scores": -1, "descriptor_rows": -2, "descriptor_columns": -1}


def fixed_counts(inputs: Sequence[TensorSpec], wiring: Wiring) -> list[int | None]:
    """For each side, the count that the model was exported at, unless it takes any."""
    counts: list[int | None] = [None, None]
    for spec in inputs:
        kind, side = wiring.roles[spec.name][:-1], int(wiring.roles[spec.name][-1])
        if kind in COUNT_AXES and isinstance(length := spec.shape[COUNT_AXES[kind]], int):
            counts[side] = length
    return counts


class ExportedMatcher:
    """Runs a user's matcher on the tensors that every matcher takes."""

    def __init__(self, run: Callable[[Tensors], Tensors], inputs: Sequence[TensorSpec], wiring: Wiring) -> None:
        self._run, self._inputs, self._wiring = run, inputs, wiring
        self._fixed = fixed_counts(inputs, wiring)
        self.is_masked = {"mask0", "mask1"} <= set(wiring.roles.values())

    def run(self, inputs: Tensors) -> Tensors:
        return stack([self._match({name: array[0] for name, array in pair.items()}) for pair in unstack(inputs)])

    def model_inputs(self, pair: Tensors) -> Tensors:
        """The inputs of the user's model for one padded pair, which has no batch axis."""
        fewest, most = sorted(pair["counts"])
        if most > (limit := self._wiring.most_keypoints or most):
            raise BadInput(
                f"an image has {most} keypoints, and a matcher that runs as exported takes {limit}; keep the best"
            )
        if self._wiring.equal_counts and fewest != most and not any(self._fixed):
            raise BadInput(
                f"the images have {fewest} and {most} keypoints, and this matcher takes both in one tensor. It has no "
                f"masks, so dummy keypoints would change its matches; keep the best {fewest} of each"
            )
        for side, (count, fixed) in enumerate(zip(pair["counts"], self._fixed, strict=True)):
            if fixed is not None and self.is_masked and count > fixed:
                raise BadInput(f"image {side} has {count} keypoints, and this matcher holds {fixed}; keep the best")
            if fixed is not None and not self.is_masked and count != fixed:
                raise BadInput(
                    f"image {side} has {count} keypoints, and this matcher was exported for exactly {fixed}. It has no "
                    f"masks, so dummy keypoints would change its matches; give {fixed}, or export it with dynamic axes"
                )
        return {spec.name: self._input(spec, pair) for spec in self._inputs}

    def _match(self, pair: Tensors) -> Tensors:
        size, counts = pair["scores"].shape[-1], pair["counts"]
        matches, scores = np.full((1, 2, size), -1, np.int32), np.zeros((1, 2, size), np.float32)
        if counts.all():
            found = self._run(self.model_inputs(pair))
            by_role = {role: found[name] for name, role in self._wiring.roles.items() if name in found}
            sizes = [fixed or count for fixed, count in zip(self._fixed, counts, strict=True)]
            partners, confidence = (array[: counts[0]] for array in _side0(by_role, sizes))
            scores[0, 0, : counts[0]] = confidence
            # A threshold of 0 keeps whatever the model matched.
            confident = (confidence > pair["match_threshold"]) | (pair["match_threshold"] == 0)
            (kept,) = np.nonzero((partners >= 0) & (partners < counts[1]) & confident)
            matches[0, 0, kept], matches[0, 1, partners[kept]] = partners[kept], kept
            scores[0, 1, partners[kept]] = confidence[kept]
            if "matching_scores1" in by_role:
                scores[0, 1, : counts[1]] = by_role["matching_scores1"].ravel()[: counts[1]]
        return {"matches": matches, "matching_scores": scores}

    def _input(self, spec: TensorSpec, pair: Tensors) -> Array:
        role = self._wiring.roles[spec.name]
        kind, side = role[:-1], int(role[-1])
        count, (width, height) = pair["counts"][side], pair["image_sizes"][side]
        length = self._fixed[side] or count
        declared = [1 if isinstance(axis, str) else axis for axis in spec.shape]
        if kind == "width_height":
            array = np.array([width, height]).reshape(declared)
        elif kind == "height_width":
            array = np.r_[np.ones(int(np.prod(declared)) - 2), height, width].reshape(declared)
        elif kind == "image":
            # Only its shape is read.
            varying = [isinstance(axis, str) for axis in spec.shape[-2:]]
            array = np.zeros(declared[:-2] + np.where(varying, [height, width], declared[-2:]).astype(int).tolist())
        elif kind == "mask":
            array = (np.arange(length) < count).reshape(_with_count(spec.shape))
        else:
            array = _fitted(self._per_keypoint(kind, side, pair), length)
            array = array.T if kind == "descriptor_columns" else array
            array = array.reshape((1,) * (len(declared) - array.ndim) + array.shape)
        return np.asarray(array, spec.dtype, order="C")

    def _per_keypoint(self, kind: str, side: int, pair: Tensors) -> Array:
        if kind.startswith("descriptor"):
            return np.asarray(pair["descriptors"][side].T)
        if kind == "keypoints":
            return in_frame(pair["keypoints"][side], pair["image_sizes"][side], self._wiring.keypoint_frame)
        return np.asarray(pair[kind][side])


def in_frame(keypoints: Array, size: Array, frame: str) -> Array:
    if (scale := KEYPOINT_FRAMES[frame]) is None:
        return keypoints
    return np.asarray((keypoints - size / 2) / ((size if frame == PER_AXIS else size.max()) * scale))


def _with_count(mask_shape: Sequence[int | str]) -> list[int]:
    """A mask may have axes of length 1 on either side of the one that counts keypoints."""
    counted = max(axis for axis, length in enumerate(mask_shape) if length != 1)
    return [-1 if axis == counted else 1 for axis in range(len(mask_shape))]


def _fitted(rows: Array, length: int) -> Array:
    return np.pad(rows[:length], [(0, max(0, length - len(rows)))] + [(0, 0)] * (rows.ndim - 1))


def _side0(outputs: Tensors, sizes: Sequence[int]) -> tuple[Array, Array]:
    """For each keypoint of image 0, its partner or -1, and the confidence."""
    if "matches0" in outputs:
        partners = outputs["matches0"].ravel().astype(np.int64)
        return partners, outputs.get("matching_scores0", partners >= 0).ravel()
    partners, confidence = np.full(sizes[0], -1), np.zeros(sizes[0], np.float32)
    if "pairs" in outputs:
        *_, first, second = outputs["pairs"].reshape(-1, outputs["pairs"].shape[-1]).astype(np.int64).T
        # A list of fixed length is padded with -1.
        scores, real = outputs.get("pair_scores", np.ones(len(first))).ravel(), first >= 0
        partners[first[real]], confidence[first[real]] = second[real], scores[real]
        return partners, confidence
    scores = outputs["log_assignment"].reshape(outputs["log_assignment"].shape[-2:])[: sizes[0], : sizes[1]]
    best = scores.argmax(axis=1)
    mutual = scores.argmax(axis=0)[best] == np.arange(sizes[0])
    partners[mutual], confidence[mutual] = best[mutual], np.exp(scores.max(axis=1)[mutual])
    return partners, confidence
