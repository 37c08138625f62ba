"""SuperPoint: kernels run the large convolutions, a plan the small ones, and kernels again choose the keypoints."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import cast

import numpy as np

from matchserve_plugins.fused import jpeg
from matchserve_plugins.fused.keypoints import Keypoints
from matchserve_plugins.fused.operands import MATRIX, SINGLE
from matchserve_plugins.fused.stem import Stem
from matchserve_runtime.arrays import Array
from matchserve_runtime.batching import batch_sizes, filled_size
from matchserve_runtime.engines import cuda
from matchserve_runtime.engines.tensorrt import Lengths, Session
from matchserve_runtime.extractors import DecodingExtractor
from matchserve_runtime.extractors.superpoint import Canvas, SuperPoint, Tile, cut, place
from matchserve_runtime.extractors.tiles import SMALLEST_SIDE
from matchserve_runtime.features import Features
from matchserve_runtime.fused.arena import Arena
from matchserve_runtime.fused.descriptors import BATCH_BYTES, GpuDescriptors
from matchserve_runtime.fused.jpeg import TO_DECODER, VERDICTS, Undecoded, undecoded_view
from matchserve_runtime.fused.runner import FusedRunner, image_shape
from matchserve_runtime.imaging.images import View
from matchserve_runtime.own.dense import NMS_RADIUS, NMS_RECOVERY_ROUNDS
from matchserve_runtime.settings import MAX_KEYPOINTS, Settings
from matchserve_runtime.store.manifest import Manifest, TensorSpec


class _Runner(FusedRunner):
    def load(self, weights: dict[str, Array]) -> None:
        self._parts = (
            jpeg.Decoder(),
            Stem(weights, self.hold),
            Keypoints(NMS_RADIUS, NMS_RECOVERY_ROUNDS, MAX_KEYPOINTS),
        )
        self.uploaded = [
            *(spec for spec in self.uploaded if spec.name != "slots"),
            TensorSpec("keypoint_threshold", "float32", ["batch"]),
            TensorSpec("max_keypoints", "int32", ["batch"]),
            TO_DECODER,
            TensorSpec("targets", MATRIX, ["batch"]),  # type: ignore[arg-type]
        ]
        self.downloaded = [
            TensorSpec("keypoints", "float32", ["batch", MAX_KEYPOINTS, 2]),
            TensorSpec("scores", "float32", ["batch", MAX_KEYPOINTS]),
            TensorSpec("counts", "int32", ["batch"]),
            VERDICTS,
        ]

    def extra_sizes(self, lengths: Lengths) -> dict[str, int]:
        return {name: size for part in self._parts for name, size in part.sizes(*image_shape(lengths)).items()}

    def enqueue(self, session: Session, at: Mapping[str, int]) -> None:
        (decoder, stem, keypoints), shape = self._parts, image_shape(session.lengths)
        decoder.enqueue(at, *shape, self.stream.handle)
        stem.enqueue(at, *shape, self.stream.handle)
        super().enqueue(session, at)
        keypoints.enqueue(at, *shape, self.stream.handle)


class FusedSuperPoint(SuperPoint, DecodingExtractor):
    _runner: _Runner
    # An empty place costs less than a second batch, since the kernels skip it.
    fills_batches = True

    def __init__(self, manifest: Manifest, folder: Path, device: int) -> None:
        super().__init__(manifest, _Runner(manifest, "extractor", folder, device))
        self._arena = Arena(cuda.DeviceMemory, BATCH_BYTES)
        self._longest_side = max(max(canvas.width, canvas.height) for canvas in self._canvases)

    def warm_up(self) -> None:
        shapes = [_lengths(canvas, batch) for canvas in self._canvases for batch in batch_sizes(canvas.largest_batch)]
        self._runner.prepare(shapes)

    def _slots_for(self, settings: Settings) -> int:
        """Each image has its own limit, so all can share a batch."""
        return MAX_KEYPOINTS

    def view_of(self, encoded: bytes, resize: tuple[int, ...], label: str) -> View | None:
        view = undecoded_view(encoded, resize, label)
        if view is None or not SMALLEST_SIDE <= min(view.image_size) <= max(view.image_size) <= self._longest_side:
            return None
        (_, _, canvas), *others = cut(*view.image_size, self._canvases)
        return (
            view if not others and jpeg.fits(cast(Undecoded, view.pixels).scan, canvas.height, canvas.width) else None
        )

    def _tiles(self, image: Array, settings: Settings) -> list[Tile]:
        if isinstance(image, Undecoded):
            return [Tile(image, settings, *cut(image.shape[1], image.shape[0], self._canvases)[0])]
        return super()._tiles(image, settings)

    def _run(self, canvas: Canvas, slots: int, tiles: list[Tile]) -> list[Features]:
        session = self._runner.ready(_lengths(canvas, filled_size(len(tiles))))
        given, targets = session.on_host, []
        if len(tiles) < session.lengths["batch"]:
            for name in "extent", "jpegs":
                given[name][len(tiles) :] = 0
        for row, tile in enumerate(tiles):
            place(tile, given, row)
            if isinstance(tile.image, Undecoded):
                tile.image.place(given["jpegs"][row], given["tile"][row])
            else:
                given["jpegs"][row] = 0
                given["tile"][row, : tile.y.length, : tile.x.length] = tile.pixels
            limit, threshold = tile.settings.max_keypoints, tile.settings.keypoint_threshold
            loan = self._arena.lend(self._descriptor_width * limit * SINGLE)
            targets.append(GpuDescriptors(self._runner.stream, loan, (self._descriptor_width, limit), np.float32))
            given["targets"][row] = targets[-1].matrix
            # No score exceeds 1, and a far larger threshold would not fit.
            given["max_keypoints"][row], given["keypoint_threshold"][row] = limit, min(threshold, 1)
        found = self._runner.replay(session)

        results, verdicts = [], found["verdicts"].tolist()
        for row, (tile, count) in enumerate(zip(tiles, found["counts"].tolist(), strict=False)):
            if isinstance(tile.image, Undecoded) and not jpeg.succeeded(verdicts[row]):
                results += self.extract([(np.asarray(tile.image), tile.settings)])
            else:
                keypoints, scores = found["keypoints"][row, :count], found["scores"][row, :count]
                descriptors = targets[row][:, :count]
                if (tile.x.length, tile.y.length) != tile.image_size:
                    # Tiles are merged on the host, and need not hold the GPU's memory until then.
                    descriptors = np.array(descriptors)
                results.append(Features(keypoints, scores, descriptors, tile.image_size))
        return results

    def _best(self, parts: list[Features], image: Array, settings: Settings) -> Features:
        """The kernels have held each tile to the settings."""
        return parts[0] if len(parts) == 1 else super()._best(parts, image, settings)


@functools.cache
def _lengths(canvas: Canvas, batch: int) -> Lengths:
    """With those of the plan's tensors, which are a quarter and an eighth of the size."""
    sides = {"height": canvas.height, "width": canvas.width}
    return {"batch": batch, **sides, **{f"{name}_{by}": side // by for name, side in sides.items() for by in (4, 8)}}
