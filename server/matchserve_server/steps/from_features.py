"""The steps of NAME_features and NAME_cached. A request may hold several pairs."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from matchserve_runtime.arrays import Tensors
from matchserve_runtime.calls import matches_of
from matchserve_runtime.devices.host import HostDevice
from matchserve_runtime.errors import BadInput
from matchserve_runtime.features import Features
from matchserve_runtime.padding import Pair, bucket_for, pack, pad_all, unpad
from matchserve_runtime.pipeline import Matched, Pipeline, Side
from matchserve_runtime.settings import MATCHING, Settings
from matchserve_runtime.slots import Lease, Slots, cache_bytes
from matchserve_runtime.store.manifest import ONNX_RUNTIME
from matchserve_server.steps.base import Answer, MatchingStep, Request
from matchserve_server.steps.chained import ChainedStep
from matchserve_server.steps.pair_requests import cached_sides, from_tensors
from matchserve_server.steps.shared_cache import SharedCache


class _Job(NamedTuple):
    pairs: list[tuple[Side, Side, Settings]]
    other_outputs: Tensors


class PadStep(ChainedStep[Tensors]):
    """Without fused kernels it also holds NAME_cached's features, in the host's memory."""

    is_first = True

    def load(self) -> None:
        self._host = HostDevice()
        size = cache_bytes(on_cpu=self.manifest.engine == ONNX_RUNTIME)
        self._slots = Slots(self._host.allocate, size)
        self._shared = SharedCache.open(size)

    def is_final(self, outputs: Tensors) -> bool:
        return False

    def prepare(self, request: Request) -> Tensors:
        manifest, tensors, lane = self.manifest, request.tensors, self._host.compute
        threshold, keys = manifest.defaults.overridden(request.parameters, MATCHING).match_threshold, {}
        if "keys" in tensors:
            with contextlib.closing(Lease(self._slots)) as lease:
                keys["cached_keys"], slots = cached_sides(request, manifest, lease, lane, self.tally, self._shared)
                sides = [slot.download(lane).result() for slot in slots]
        else:
            rows = max(map(len, tensors.values()), default=1)
            sides = [from_tensors(tensors, position, manifest) for position in range(2 * rows)]
        pairs = [Pair(first, second, threshold) for first, second in zip(sides[::2], sides[1::2], strict=True)]
        return pad_all(pairs, bucket_for(max(map(len, sides)), manifest.buckets), manifest.descriptor_type) | keys


class MatcherStep(ChainedStep[tuple[_Job, int]]):
    def load(self) -> None:
        self._pipeline = self.open_pipeline("matcher")

    def is_final(self, outputs: Tensors) -> bool:
        return False

    def prepare(self, request: Request) -> tuple[_Job, int]:
        tensors = request.tensors
        sizes = {tensors["keypoints"].shape[2], tensors["scores"].shape[2], tensors["descriptors"].shape[3]}
        if len(sizes) != 1 or not sizes <= set(self.manifest.buckets):
            raise BadInput(
                f"this model takes features padded to one of {self.manifest.buckets}; "
                f"call {self.manifest.name}_features, which pads them"
            )

        def side(row: int, index: int) -> Features:
            keypoints, scores, descriptors = (tensors[x][row, index] for x in ("keypoints", "scores", "descriptors"))
            padded = Features(keypoints, scores, descriptors, tuple(tensors["image_sizes"][row, index].tolist()))
            # It runs at its true count, so that a long neighbour changes neither a pair's cost nor its rounding.
            return padded[: max(tensors["counts"][row, index], 0)]

        thresholds = enumerate(tensors["match_threshold"].ravel().tolist())
        pairs = [(side(n, 0), side(n, 1), replace(self.manifest.defaults, match_threshold=x)) for n, x in thresholds]
        return _Job(list(pairs), {}), sizes.pop()

    def run(self, jobs: Sequence[tuple[_Job, int]]) -> list[Answer]:
        outcomes = zip(_matched(self._pipeline, [job for job, _ in jobs]), jobs, strict=True)
        return [rows if isinstance(rows, Exception) else _padded(rows, size) for rows, (_, size) in outcomes]


class CachedStep(MatchingStep[_Job]):
    """NAME_cached in one process, which holds its features where the matcher needs them."""

    def load(self) -> None:
        self._pipeline = self.open_pipeline("matcher")
        self._lease, self._lane = self._pipeline.lease(), self._pipeline.model.device.compute
        self._shared = SharedCache.open(cache_bytes(on_cpu=self.manifest.engine == ONNX_RUNTIME))

    def answer(self, requests: Sequence[Request]) -> list[Answer]:
        with contextlib.closing(self._lease):
            answers = super().answer(requests)
            # A request that was refused may have begun an upload that no match waited for.
            self._lane.wait()
        return answers

    def prepare(self, request: Request) -> _Job:
        settings = self.manifest.defaults.overridden(request.parameters, MATCHING)
        keys, slots = cached_sides(request, self.manifest, self._lease, self._lane, self.tally, self._shared)
        pairs = [(first, second, settings) for first, second in zip(slots[::2], slots[1::2], strict=True)]
        return _Job(list(pairs), {"cached_keys": keys} | self.origin(request, len(keys)))

    def run(self, jobs: Sequence[_Job]) -> list[Answer]:
        return [
            rows
            if isinstance(rows, Exception)
            else self._counted(pack(list(map(matches_of, rows)))) | job.other_outputs
            for rows, job in zip(_matched(self._pipeline, jobs), jobs, strict=True)
        ]


class UnpadStep(ChainedStep[Tensors]):
    def prepare(self, request: Request) -> Tensors:
        counts = request.tensors["counts"]
        return self._counted(unpad(request.tensors, counts)) | self.origin(request, len(counts))


def _matched(pipeline: Pipeline, jobs: Sequence[_Job]) -> list[list[tuple[Matched, Matched]] | Exception]:
    """The rows of each request, or the first of their failures, since a request fails as a whole."""
    results = iter(pipeline.match([pair for job in jobs for pair in job.pairs]).result())
    requests: list[list[Any]] = [list(islice(results, len(job.pairs))) for job in jobs]
    return [next((row for row in rows if isinstance(row, Exception)), rows) for rows in requests]


def _padded(rows: Sequence[tuple[Matched, Matched]], size: int) -> Tensors:
    matches, scores = np.full((len(rows), 2, size), -1, np.int32), np.zeros((len(rows), 2, size), np.float32)
    for row, pair in enumerate(rows):
        for index, side in enumerate(pair):
            matches[row, index, : len(side.matches)] = side.matches
            scores[row, index, : len(side.matches)] = side.matching_scores
    return {"matches": matches, "matching_scores": scores}
