"""Runs a matcher network on padded pairs, a bucket at a time."""

from collections.abc import Sequence

from matchserve_runtime.arrays import Tensors
from matchserve_runtime.batching import batch_sizes, run_by_shape
from matchserve_runtime.engines import Runner
from matchserve_runtime.feature_cache import copied
from matchserve_runtime.features import Features
from matchserve_runtime.padding import Pair, bucket_for, pad, stack, unpad, unstack
from matchserve_runtime.store.manifest import ONNX_RUNTIME, Manifest

# A GPU is busy by this many keypoints a side in one batch; more would only take memory.
GPU_BATCH_KEYPOINTS = 8192
# On a CPU, batching pays only while a pair is small.
CPU_BATCH_KEYPOINTS = 1024


class Matcher:
    def __init__(self, manifest: Manifest, runner: Runner) -> None:
        self.buckets = manifest.buckets
        self._runner = runner
        self._on_cpu = manifest.engine == ONNX_RUNTIME
        self._batch_limit = manifest.networks["matcher"].planned.ranges["batch"][-1]

    def warm_up(self) -> None:
        self._runner.prepare(
            [{"batch": n, "bucket": bucket} for bucket in self.buckets for n in batch_sizes(self._largest(bucket))]
        )

    def keep(self, features: Features) -> Features:
        """A copy in the form that is quickest to match again and again."""
        return copied(features)

    def match(self, pairs: Sequence[Pair]) -> list[Tensors]:
        matched = self.match_padded([pad(pair, self._size_for(pair.longest)) for pair in pairs])
        return [unpad(result, (len(pair.first), len(pair.second))) for result, pair in zip(matched, pairs, strict=True)]

    def match_padded(self, pairs: Sequence[Tensors]) -> list[Tensors]:
        """Each pair is a batch of one."""
        return run_by_shape(
            pairs,
            shape_of=lambda pair: int(pair["scores"].shape[-1]),
            largest_batch=self._largest,
            run=lambda _, batch: unstack(self._runner.run(stack(batch))),
        )

    def _size_for(self, count: int) -> int:
        # A CPU runs any size as well as any other. The ratio test needs room for a second-best partner.
        return max(count, 2) if self._on_cpu else bucket_for(count, self.buckets)

    def _largest(self, bucket: int) -> int:
        budget = CPU_BATCH_KEYPOINTS if self._on_cpu else GPU_BATCH_KEYPOINTS
        return max(1, min(self._batch_limit, budget // bucket))
