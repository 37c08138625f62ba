"""SuperPoint: kernels run the large convolutions, a plan the small ones, and kernels again choose the keypoints."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from matchserve_plugins.fused.keypoints import Keypoints
from matchserve_plugins.fused.operands import MATRIX
from matchserve_plugins.fused.stem import Stem
from matchserve_server.arrays import Array
from matchserve_server.batching import batch_sizes
from matchserve_server.engines.tensorrt import Lengths, Session
from matchserve_server.extractors.superpoint import Canvas, SuperPoint, Tile, place
from matchserve_server.features import Features
from matchserve_server.fused.descriptors import GpuDescriptors
from matchserve_server.fused.runner import FusedRunner
from matchserve_server.manifest import Manifest, TensorSpec
from matchserve_server.own.dense import NMS_RADIUS, NMS_RECOVERY_ROUNDS
from matchserve_server.settings import MAX_KEYPOINTS, Settings


class _Runner(FusedRunner):
    def load(self, weights: dict[str, Array]) -> None:
        self._parts = Stem(weights, self.hold), Keypoints(NMS_RADIUS, NMS_RECOVERY_ROUNDS, MAX_KEYPOINTS)
        self.uploaded = [
            *(spec for spec in self.uploaded if spec.name != "slots"),
            TensorSpec("keypoint_threshold", "float32", ["batch"]),
            TensorSpec("max_keypoints", "int32", ["batch"]),
            TensorSpec("targets", MATRIX, ["batch"]),  # type: ignore[arg-type]
        ]
        self.downloaded = [
            TensorSpec("keypoints", "float32", ["batch", MAX_KEYPOINTS, 2]),
            TensorSpec("scores", "float32", ["batch", MAX_KEYPOINTS]),
            TensorSpec("counts", "int32", ["batch"]),
        ]

    def extra_sizes(self, lengths: Lengths) -> dict[str, int]:
        shape = lengths["batch"], lengths["height"], lengths["width"]
        return {name: size for part in self._parts for name, size in part.sizes(*shape).items()}

    def enqueue(self, session: Session, at: Mapping[str, int]) -> None:
        (stem, keypoints), lengths = self._parts, session.lengths
        stem.enqueue(at, lengths["batch"], lengths["height"], lengths["width"], self.stream.handle)
        super().enqueue(session, at)
        keypoints.enqueue(at, lengths["batch"], lengths["height"], lengths["width"], self.stream.handle)


class FusedSuperPoint(SuperPoint):
    _runner: _Runner

    def __init__(self, manifest: Manifest, folder: Path, device: int) -> None:
        super().__init__(manifest, _Runner(manifest, "extractor", folder, device))

    def warm_up(self) -> None:
        shapes = [_lengths(canvas, batch) for canvas in self._canvases for batch in batch_sizes(canvas.largest_batch)]
        self._runner.prepare(shapes)

    def _slots_for(self, settings: Settings) -> int:
        """Each image has its own limit, so all can share a batch."""
        return MAX_KEYPOINTS

    def _run(self, canvas: Canvas, slots: int, tiles: list[Tile]) -> list[Features]:
        session = self._runner.ready(_lengths(canvas, len(tiles)))
        given, targets = session.on_host, []
        place(tiles, given)
        for row, tile in enumerate(tiles):
            limit, threshold = tile.settings.max_keypoints, tile.settings.keypoint_threshold
            targets.append(GpuDescriptors.empty((self._descriptor_width, limit), np.float32, self._runner.stream))
            given["targets"][row] = targets[-1].matrix
            # No score exceeds 1, and a far larger threshold would not fit.
            given["max_keypoints"][row], given["keypoint_threshold"][row] = limit, min(threshold, 1)
        found = self._runner.replay(session)
        return [
            Features(keypoints, scores, target.as_array(), tile.image_size)[:count]
            for keypoints, scores, count, target, tile in zip(
                found["keypoints"], found["scores"], found["counts"], targets, tiles, strict=True
            )
        ]


def _lengths(canvas: Canvas, batch: int) -> Lengths:
    """With those of the plan's tensors, which are a quarter and an eighth of the size."""
    sides = {"height": canvas.height, "width": canvas.width}
    return {"batch": batch, **sides, **{f"{name}_{by}": side // by for name, side in sides.items() for by in (4, 8)}}
