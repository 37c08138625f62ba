"""Pairs of any keypoint counts to a matcher's tensors, and back."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.errors import BadInput
from matchserve_runtime.features import Features, converted


@dataclass(frozen=True)
class Pair:
    first: Features
    second: Features
    match_threshold: float

    @property
    def longest(self) -> int:
        return max(len(self.first), len(self.second))


def bucket_for(count: int, buckets: Sequence[int]) -> int:
    return min(bucket for bucket in buckets if bucket >= count)


def pad(pair: Pair, size: int) -> Tensors:
    """A batch of one."""
    return pad_all([pair], size)


def pad_all(pairs: Sequence[Pair], size: int, descriptor_type: str = "float32") -> Tensors:
    """Zeros fill each side to `size`, and `counts` tells the matcher where they begin."""
    rows = [(pair.first, pair.second) for pair in pairs]
    padded: Tensors = {
        "keypoints": np.zeros((len(rows), 2, size, 2), np.float32),
        "scores": np.zeros((len(rows), 2, size), np.float32),
        "descriptors": np.zeros((len(rows), 2, len(pairs[0].first.descriptors), size), descriptor_type),
        "image_sizes": np.array([[side.image_size for side in sides] for sides in rows], np.float32),
        "counts": np.array([[len(side) for side in sides] for sides in rows], np.int32),
        "match_threshold": np.array([[pair.match_threshold] for pair in pairs], np.float32),
    }
    for row, sides in enumerate(rows):
        for index, side in enumerate(sides):
            padded["keypoints"][row, index, : len(side)] = side.keypoints
            padded["scores"][row, index, : len(side)] = side.scores
            padded["descriptors"][row, index, :, : len(side)] = converted(side.descriptors, descriptor_type)
    return padded


def unpad(matched: Tensors, counts: Sequence[int] | Array) -> Tensors:
    """Cut each side of a batch to its longest true count. `counts` has a row for each pair, or one for them all."""
    result = {}
    for side, lengths in enumerate(np.reshape(counts, (-1, 2)).T):
        longest = lengths.max()
        for name in "matches", "matching_scores":
            result[f"{name}{side}"] = cut = matched[name][:, side, :longest]
            if lengths.min() < longest:
                result[f"{name}{side}"] = np.where(np.arange(longest) < lengths[:, None], cut, _unmatched(cut))
    require_finite(result["matching_scores0"])
    return result


def require_finite(matching_scores: Array) -> None:
    if not np.isfinite(matching_scores).all():
        raise BadInput(
            "these features overflow the matcher; give descriptors of unit length, "
            "scores from 0 to 1 and keypoints inside the image"
        )


def pack(results: Sequence[Tensors]) -> Tensors:
    """The matches of single pairs as one answer, each row filled to the longest with -1 and scores of 0."""
    packed = {}
    for name, first in results[0].items():
        longest = max(result[name].shape[-1] for result in results)
        packed[name] = np.full((len(results), *first.shape[1:-1], longest), _unmatched(first))
        for row, result in zip(packed[name], results, strict=True):
            row[..., : result[name].shape[-1]] = result[name][0]
    return packed


def _unmatched(like: Array) -> Array:
    return np.array(0 if like.dtype.kind == "f" else -1, like.dtype)


def stack(batches: Sequence[Tensors]) -> Tensors:
    if len(batches) == 1:
        return batches[0]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def unstack(batch: Tensors) -> list[Tensors]:
    count = len(next(iter(batch.values())))
    return [{name: array[index : index + 1] for name, array in batch.items()} for index in range(count)]
