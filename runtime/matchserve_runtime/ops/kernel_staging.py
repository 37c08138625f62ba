"""Staging by kernels: JPEG files are decoded, turned and shrunk on the device, and features never leave it."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from matchserve_plugins.staging import canvas, foreign, jpeg, slots
from matchserve_plugins.staging.launching import Launcher
from matchserve_plugins.staging.scans import read_scan
from matchserve_runtime.arrays import Array
from matchserve_runtime.devices import Lane, Memory, OnDevice, Spec, Tensor, laid_out
from matchserve_runtime.devices.foreign import Foreign
from matchserve_runtime.imaging.photos import Photo
from matchserve_runtime.imaging.views import View
from matchserve_runtime.ops.staging import Loaded, Picture, Placing, Scanned, Source, image_of, threshold_of, window_of
from matchserve_runtime.slots import Slot

# A feeder keeps this much between batches: enough for a photo of 24 megapixels in colour.
LASTING_SCRATCH_BYTES = 320 << 20
SCRATCH_STEP = 16 << 20


class KernelLane(Lane, Launcher, Protocol):
    pass


class KernelStaging:
    def __init__(self, compute: KernelLane, feeders: Sequence[KernelLane], allocate: Callable[[int], Memory]) -> None:
        self._compute, self._feeders, self._allocate = compute, feeders, allocate
        self._scratch: dict[int, Memory] = {}

    @property
    def scratch_bytes(self) -> int:
        return sum(memory.size for memory in self._scratch.values())

    def scan(self, photo: Photo) -> Scanned | Foreign | None:
        if isinstance(photo.source, Foreign):
            return photo.source
        if not (photo.jpeg and isinstance(photo.source, memoryview) and self.renders(photo.view)):
            return None
        scan = read_scan(photo.source, photo.jpeg.segments)
        return Scanned(scan) if scan else None

    @staticmethod
    def renders(view: View) -> bool:
        stored, seen = math.prod(view.image_size), math.prod(view.size)
        fits = max(*view.image_size, *view.size) <= canvas.LONGEST_SIDE and stored <= canvas.MOST_PIXELS_IN_ONE * seen
        return fits or view.size == view.upright_size

    def load(self, feeder: int, sources: Sequence[Source], channels: int) -> Loaded:
        lane, scans = self._feeders[feeder], [x.scan for x, *_ in sources if isinstance(x, Scanned)]
        decoding = jpeg.Decoding(scans, channels)
        arrays = {str(index): np.atleast_3d(x) for index, (x, *_) in enumerate(sources) if isinstance(x, np.ndarray)}
        theirs = {str(index): x for index, (x, *_) in enumerate(sources) if isinstance(x, Foreign)}
        arrays |= {f"mask{index}": x.mask for index, x in enumerate(sources) if x.mask is not None}
        specs = {"files": Spec((decoding.size,), "uint8"), "varied": Spec((len(sources), 1), "int32")}
        specs |= {name: Spec(array.shape, "uint8") for name, array in arrays.items()}
        specs |= {name: Spec((*x.shape[:2], min(x.shape[2], channels)), "uint8") for name, x in theirs.items()}
        offsets, size = laid_out(specs | {"census": Spec((foreign.CENSUS_BYTES,), "uint8")})
        scratch = self._scratch_for(feeder, size)
        at = {name: Tensor(scratch, offsets[name], spec) for name, spec in specs.items()}

        lane.clear(at["varied"].address, at["varied"].spec.nbytes)
        for name, array in arrays.items():
            lane.upload(scratch, offsets[name], array)
        if theirs and feeder:
            lane.after(self._feeders[0].mark())
        for name, image in theirs.items():
            census = scratch.address + offsets["census"]
            foreign.to_pixels(lane, _strided(image), at[name].address, specs[name].shape[2], census)
        if scans:
            lane.upload(scratch, 0, np.frombuffer(decoding.descriptions(scratch.address), np.uint8))
            for scan, offset in zip(scans, decoding.scan_offsets, strict=True):
                lane.upload(scratch, offset, np.frombuffer(scan.data, np.uint8))
            names = (str(index) for index, (x, *_) in enumerate(sources) if isinstance(x, Scanned))
            for name, pixels in zip(names, decoding.enqueue(lane, scratch.address), strict=True):
                spec = Spec((pixels.height, pixels.stride, pixels.channels), "uint8")
                at[name] = Tensor(scratch, pixels.address - scratch.address, spec)
        pictures = [
            Picture(at[str(index)], source.view, at["varied"].row(index), at.get(f"mask{index}"))
            for index, source in enumerate(sources)
        ]
        verdicts = Tensor(scratch, decoding.verdict_offset, Spec((len(scans), jpeg.VERDICT_FIELDS), "int32"))
        return Loaded(pictures, verdicts if scans else None)

    def _scratch_for(self, feeder: int, size: int) -> Memory:
        if feeder not in self._scratch or self._scratch[feeder].size < size:
            # The feeder has been told to wait for the last reader of the old one.
            self._feeders[feeder].wait()
            self._scratch.pop(feeder, None)
            self._scratch[feeder] = self._allocate(size + -size % SCRATCH_STEP)
        return self._scratch[feeder]

    def decoded(self, verdict: Array) -> bool:
        return jpeg.succeeded(verdict.tolist())

    def place(self, jobs: Sequence[Placing], at: OnDevice) -> None:
        rows = []
        for tile, picture, settings, *_ in jobs:
            view, (_, stride, channels) = picture.view, picture.pixels.spec.shape
            pixels = canvas.Pixels(picture.pixels.address, *view.image_size, stride, channels)
            seen = (
                picture.varied.address,
                picture.mask.address if picture.mask else 0,
                view.turn,
                view.by_area,
                view.size,
            )
            part = (tile.x.start, tile.y.start, tile.x.length, tile.y.length), window_of(tile)
            rows.append(canvas.Placing(pixels, *seen, *part, settings.max_keypoints, threshold_of(settings)))
        image, inputs = image_of(at), {name: at[name].address for name in canvas.TILE_INPUTS}
        canvas.place(self._compute, rows, image.address, image.spec.shape, inputs)

    def keep(self, jobs: Sequence[Placing], at: OnDevice) -> None:
        rows = [
            slots.Keeping(
                _outputs(at, row),
                _stored(earlier) if earlier else slots.Stored(),
                _stored(target),
                picture.varied.address if tile.is_last else 0,
                settings.max_keypoints,
                threshold_of(settings),
            )
            for row, (tile, picture, settings, earlier, target) in enumerate(jobs)
        ]
        slots.keep_best(self._compute, rows, at["descriptors"].spec.shape[1])

    def gather(self, pairs: Sequence[tuple[Slot, Slot, float]], at: OnDevice) -> None:
        sides = [slots.Side(_stored(slot), slot.view_size, pair[2]) for pair in pairs for slot in pair[:2]]
        batch, _, width, _ = at["descriptors"].spec.shape
        padded = _outputs(at, 0)._replace(count_at=at["counts"].address)
        others = {name: at[name].address for name in ("lengths", "image_sizes", "match_threshold")}
        slots.gather(self._compute, sides, padded, batch, width, others)

    def copy_descriptors(self, given: Foreign, slot: Slot) -> Array:
        """Waits for the copy. Returns each descriptor's length, negated if it has a negative value."""
        lane, at = self._feeders[0], slot.tensors
        # The slot's scores are free until the caller fills them.
        foreign.to_descriptors(lane, _strided(given), at["descriptors"].address, at["scores"].address)
        return lane.download({"lengths": at["scores"]}).result()["lengths"]

    def trim(self) -> None:
        self._scratch = {feeder: own for feeder, own in self._scratch.items() if own.size <= LASTING_SCRATCH_BYTES}


def _strided(tensor: Foreign) -> foreign.Strided:
    return foreign.Strided(tensor.address, tensor.shape, tensor.steps, tensor.dtype)


def _columns(descriptors: Spec) -> tuple[int, int]:
    return descriptors.shape[-1], 2 if descriptors.dtype == "float16" else 4


def _stored(slot: Slot) -> slots.Stored:
    start, (_, keypoints, scores, descriptors) = slot.memory.address, slot.offsets
    return slots.Stored(start, start + keypoints, start + scores, start + descriptors, *_columns(slot.descriptors))


def _outputs(at: OnDevice, row: int) -> slots.Stored:
    keypoints, scores, descriptors = (at[name].row(row).address for name in ("keypoints", "scores", "descriptors"))
    return slots.Stored(0, keypoints, scores, descriptors, *_columns(at["descriptors"].spec))
