"""SuperGlue or LightGlue: a plan embeds the keypoints, and kernels run the layers and the assignment."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from matchserve_plugins.fused.assignment import Assignment
from matchserve_plugins.fused.operands import MATRIX, SINGLE
from matchserve_plugins.fused.padding import pad_descriptors
from matchserve_plugins.fused.transformer import Transformer
from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.batching import filled_size
from matchserve_runtime.engines.tensorrt import Lengths, Session
from matchserve_runtime.features import Features
from matchserve_runtime.fused.descriptors import Uploader
from matchserve_runtime.fused.runner import FusedRunner
from matchserve_runtime.matcher import Matcher
from matchserve_runtime.padding import Pair, bucket_for, unpad, unstack
from matchserve_runtime.store.manifest import Manifest, TensorSpec

# Of one batch. It bounds their memory, and a GPU is busy well before.
LARGEST_SIMILARITIES = 4096**2


class _Runner(FusedRunner):
    def load(self, weights: dict[str, Array]) -> None:
        self._transformer, self._assignment = Transformer(weights, self.hold), Assignment(weights)
        (self._width,) = (int(spec.shape[2]) for spec in self.uploaded if spec.name == "descriptors")
        sources = TensorSpec("sources", MATRIX, ["batch", 2])  # type: ignore[arg-type]
        self.uploaded = [sources if spec.name == "descriptors" else spec for spec in self.uploaded]

    def extra_sizes(self, lengths: Lengths) -> dict[str, int]:
        pairs, bucket = lengths["batch"], lengths["bucket"]
        return self._transformer.sizes(2 * pairs, bucket) | self._assignment.sizes(pairs, bucket)

    def enqueue(self, session: Session, at: Mapping[str, int]) -> None:
        pairs, bucket, stream = session.lengths["batch"], session.lengths["bucket"], self.stream.handle
        self._assignment.prepare(at, pairs, bucket, stream)
        pad_descriptors(at, 2 * pairs, self._width, bucket, stream)
        super().enqueue(session, at)
        self._transformer.enqueue(at, 2 * pairs, bucket, stream)
        self._assignment.enqueue(at, pairs, bucket, stream)


class FusedMatcher(Matcher):
    """The kernels skip padding, so pairs of any counts share a batch, and its empty places cost next to nothing."""

    _runner: _Runner

    def __init__(self, manifest: Manifest, folder: Path, device: int) -> None:
        super().__init__(manifest, _Runner(manifest, "matcher", folder, device))
        largest = max(self._largest(bucket) * bucket for bucket in self.buckets)
        self._uploader = Uploader(self._runner.stream, 2 * largest * manifest.descriptor_width * SINGLE)

    def keep(self, features: Features) -> Features:
        descriptors = self._uploader.start(features.descriptors, lasting=True).as_array()
        self._uploader.finish()
        return Features(features.keypoints.copy(), features.scores.copy(), descriptors, features.image_size)

    def match(self, pairs: Sequence[Pair]) -> list[Tensors]:
        matched = self._match(pairs, [pair.longest for pair in pairs])
        return [unpad(result, (len(pair.first), len(pair.second))) for result, pair in zip(matched, pairs, strict=True)]

    def match_padded(self, pairs: Sequence[Tensors]) -> list[Tensors]:
        sizes = [pair["scores"].shape[-1] for pair in pairs]
        matched = self._match(
            [Pair(_side(pair, 0), _side(pair, 1), pair["match_threshold"].item()) for pair in pairs], sizes
        )
        return [{name: x[..., :size] for name, x in one.items()} for one, size in zip(matched, sizes, strict=True)]

    def _match(self, pairs: Sequence[Pair], sizes: Sequence[int]) -> list[Tensors]:
        """Each result is padded to at least its size."""
        waiting, results = sorted(range(len(pairs)), key=lambda index: -sizes[index]), dict[int, Tensors]()
        while waiting:
            bucket = bucket_for(sizes[waiting[0]], self.buckets)
            batch, waiting = waiting[: self._largest(bucket)], waiting[self._largest(bucket) :]
            results.update(zip(batch, self._run([pairs[index] for index in batch], bucket), strict=False))
        return [results[index] for index in range(len(pairs))]

    def _run(self, pairs: list[Pair], bucket: int) -> list[Tensors]:
        session = self._runner.ready({"batch": filled_size(len(pairs)), "bucket": bucket})
        given, held = session.on_host, []
        given["counts"][...] = 0
        for row, pair in enumerate(pairs):
            given["match_threshold"][row] = pair.match_threshold
            # The kernels take a pair with an empty side as having two.
            for side, features in enumerate((pair.first, pair.second) if pair.first and pair.second else ()):
                held.append(self._uploader.start(features.descriptors))
                given["sources"][row, side], given["counts"][row, side] = held[-1].matrix, len(features)
                given["keypoints"][row, side, : len(features)] = features.keypoints
                given["scores"][row, side, : len(features)] = features.scores
                given["image_sizes"][row, side] = features.image_size
        matched = self._runner.replay(session)
        self._uploader.finish()
        return unstack(matched)

    def _largest(self, bucket: int) -> int:
        return min(self._batch_limit, LARGEST_SIMILARITIES // bucket**2)


def _side(padded: Tensors, side: int) -> Features:
    keypoints, scores, descriptors = (padded[name][0, side] for name in ("keypoints", "scores", "descriptors"))
    unpadded = Features(keypoints, scores, descriptors, tuple(padded["image_sizes"][0, side]))[
        : padded["counts"][0, side]
    ]
    # Left padded, they need no copy on the host.
    return dataclasses.replace(unpadded, descriptors=descriptors)
