"""The steps of NAME_features and NAME_cached. A request may hold several pairs."""

from collections.abc import Sequence
from itertools import islice

from matchserve_runtime.arrays import Tensors
from matchserve_runtime.errors import BadInput
from matchserve_runtime.feature_cache import FeatureCache
from matchserve_runtime.padding import Pair, bucket_for, narrowed, pack, pad_all, unpad, unstack
from matchserve_runtime.store.manifest import ONNX_RUNTIME
from matchserve_server.pair_requests import pairs_of
from matchserve_server.steps.base import Request, Step

# The pairs of a request, and what goes back beside their matches.
_PadJob = tuple[list[Pair], Tensors]


class PadStep(Step[_PadJob]):
    def load(self) -> None:
        self._cache = FeatureCache.from_environment(on_cpu=self.manifest.engine == ONNX_RUNTIME)
        (self._type,) = (spec.dtype for spec in self.manifest.networks["matcher"].inputs if spec.name == "descriptors")

    def prepare(self, request: Request) -> _PadJob:
        return pairs_of(request, self.manifest, self._cache)

    def run(self, jobs: Sequence[_PadJob]) -> list[Tensors]:
        return [
            pad_all(pairs, bucket_for(max(pair.longest for pair in pairs), self.manifest.buckets), self._type) | keys
            for pairs, keys in jobs
        ]


class MatcherStep(Step[list[Tensors]]):
    def load(self) -> None:
        self._matcher = self.open_matcher()

    def prepare(self, request: Request) -> list[Tensors]:
        tensors = request.tensors
        sizes = {tensors["keypoints"].shape[2], tensors["scores"].shape[2], tensors["descriptors"].shape[3]}
        if len(sizes) != 1 or not sizes <= set(self.manifest.buckets):
            raise BadInput(
                f"this model takes features padded to one of {self.manifest.buckets}; "
                f"call {self.manifest.name}_features, which pads them"
            )
        # Each in its own bucket, so that a long neighbour changes neither a pair's cost nor its rounding.
        (size,), buckets = sizes, self.manifest.buckets
        return [narrowed(pair, bucket_for(min(pair["counts"].max(), size), buckets)) for pair in unstack(tensors)]

    def run(self, jobs: Sequence[list[Tensors]]) -> list[Tensors]:
        matched = iter(self._matcher.match_padded([pair for pairs in jobs for pair in pairs]))
        return [pack(list(islice(matched, len(pairs)))) for pairs in jobs]


class CachedStep(Step[_PadJob]):
    """NAME_cached in one process, whose matcher holds the descriptors where it needs them."""

    def load(self) -> None:
        self._matcher = self.open_matcher()
        self._cache = FeatureCache.from_environment(on_cpu=False, hold=self._matcher.keep)

    def prepare(self, request: Request) -> _PadJob:
        return pairs_of(request, self.manifest, self._cache)

    def run(self, jobs: Sequence[_PadJob]) -> list[Tensors]:
        matched = iter(self._matcher.match([pair for pairs, _ in jobs for pair in pairs]))
        return [
            pack(list(islice(matched, len(pairs)))) | keys | {"computed_by": self.computed_by.repeat(len(pairs), 0)}
            for pairs, keys in jobs
        ]


class UnpadStep(Step[Tensors]):
    def prepare(self, request: Request) -> Tensors:
        counts = request.tensors["counts"]
        return unpad(request.tensors, counts) | {"computed_by": self.computed_by.repeat(len(counts), axis=0)}

    def run(self, jobs: Sequence[Tensors]) -> list[Tensors]:
        return list(jobs)
