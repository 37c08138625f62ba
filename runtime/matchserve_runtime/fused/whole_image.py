"""A detector that is one plan, such as DISK, with JPEG decoded before it and its descriptors left on the GPU."""

from collections.abc import Mapping
from pathlib import Path
from typing import cast

import numpy as np

from matchserve_plugins.fused import jpeg
from matchserve_plugins.fused.operands import SINGLE
from matchserve_runtime.arrays import Array
from matchserve_runtime.engines import cuda
from matchserve_runtime.engines.tensorrt import Lengths, Session
from matchserve_runtime.extractors import DecodingExtractor
from matchserve_runtime.extractors.superpoint import Canvas
from matchserve_runtime.extractors.whole_image import CELL, WholeImage, best_slots, size_of
from matchserve_runtime.features import Features
from matchserve_runtime.fused.arena import Arena
from matchserve_runtime.fused.descriptors import BATCH_BYTES, GpuDescriptors
from matchserve_runtime.fused.jpeg import TO_DECODER, VERDICTS, Undecoded, undecoded_view
from matchserve_runtime.fused.runner import FusedRunner, image_shape
from matchserve_runtime.imaging.images import View
from matchserve_runtime.settings import Settings
from matchserve_runtime.store.manifest import Manifest


class _Runner(FusedRunner):
    def load(self, weights: dict[str, Array]) -> None:
        self._decoder = jpeg.Decoder(channels=3)
        self.uploaded = [*self.uploaded, TO_DECODER]
        self.downloaded = [*(spec for spec in self.downloaded if spec.name != "descriptors"), VERDICTS]

    def extra_sizes(self, lengths: Lengths) -> dict[str, int]:
        return self._decoder.sizes(*image_shape(lengths))

    def enqueue(self, session: Session, at: Mapping[str, int]) -> None:
        self._decoder.enqueue({**at, "tile": at["canvas"]}, *image_shape(session.lengths), self.stream.handle)
        super().enqueue(session, at)


class FusedWholeImage(WholeImage, DecodingExtractor):
    _runner: _Runner

    def __init__(self, manifest: Manifest, folder: Path, device: int) -> None:
        super().__init__(manifest, _Runner(manifest, "extractor", folder, device))
        self._arena = Arena(cuda.DeviceMemory, BATCH_BYTES)

    def view_of(self, encoded: bytes, resize: tuple[int, ...], label: str) -> View | None:
        view = undecoded_view(encoded, resize, label, colour=True)
        if view is None or not CELL <= min(view.image_size) <= max(view.image_size) <= self._longest_side:
            return None
        canvas = self._canvas_for(view.pixels)
        return view if jpeg.fits(cast(Undecoded, view.pixels).scan, canvas.height, canvas.width) else None

    def _run(self, canvas: Canvas, slots: int, jobs: list[tuple[Array, Settings]]) -> list[Features]:
        runner, shape = self._runner, (self._manifest.descriptor_width, slots)
        session = runner.ready({"batch": len(jobs), "width": canvas.width, "height": canvas.height, "count": slots})
        given = session.on_host
        for row, (image, _) in enumerate(jobs):
            width, height = given["extent"][row] = size_of(image)
            if isinstance(image, Undecoded):
                image.place(given["jpegs"][row], given["canvas"][row])
            else:
                given["jpegs"][row] = given["canvas"][row, height:] = given["canvas"][row, :height, width:] = 0
                given["canvas"][row, :height, :width] = np.atleast_3d(image)
        found, size = runner.replay(session), shape[0] * slots * SINGLE
        loans = [self._arena.lend(size) for _ in jobs]
        for row, loan in enumerate(loans):
            runner.stream.copy(loan.address, runner.address_of(session, "descriptors") + row * size, size)
        runner.stream.wait()

        results = []
        for row, (image, settings) in enumerate(jobs):
            if isinstance(image, Undecoded) and not jpeg.succeeded(found["verdicts"][row]):
                results += self.extract([(np.asarray(image), settings)])
            else:
                descriptors = GpuDescriptors(runner.stream, loans[row], shape, np.float32).as_array()
                every_slot = Features(found["keypoints"][row], found["scores"][row], descriptors, size_of(image))
                results.append(best_slots(every_slot, settings))
        return results
