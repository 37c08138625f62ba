"""The first half of the pipeline: photos to features in slots. It queues its work, and waits only for host decoders."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import cycle

import cv2

from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.description import takes_masks
from matchserve_runtime.devices import Lane, Mark, Pending
from matchserve_runtime.devices.foreign import Foreign
from matchserve_runtime.errors import BadInput
from matchserve_runtime.extractors.sift import RootSift
from matchserve_runtime.features import Features, over_the_limit
from matchserve_runtime.imaging.photos import Photo
from matchserve_runtime.imaging.views import View, view_of
from matchserve_runtime.memory import usable_cores
from matchserve_runtime.model import Model, takes_colour
from matchserve_runtime.ops.staging import Picture, Placing, Scanned, Source
from matchserve_runtime.plan import runs_within
from matchserve_runtime.settings import Settings
from matchserve_runtime.slots import Lease, Slot
from matchserve_runtime.timers import DECODE, EXTRACT, FALLBACK, GPU_DECODER, HOST_DECODER, Timers

DECODING_THREADS = 8
# What one feeder decodes at once. This, and not the size of a batch, bounds the memory that decoding takes.
GROUP_PHOTOS, GROUP_PIXELS = 8, 10**7


@dataclass(eq=False)
class Task:
    """A photo on its way to a slot."""

    photo: Photo
    settings: Settings
    # A file for the device's decoder, or pixels that are on the device already.
    scanned: Scanned | Foreign | None
    decoder: str
    outcome: Slot | Exception | None = None
    # Its row of the decoder's verdicts.
    verdict: tuple[Pending[Tensors], int] | None = None

    def again(self, *, on_host: bool) -> "Task":
        if on_host:
            return Task(self.photo, self.settings, None, FALLBACK)
        fault = self.outcome if isinstance(self.outcome, Exception) else None
        return Task(self.photo, self.settings, self.scanned, self.decoder, fault)


@dataclass
class Work:
    """What a batch holds while it is in flight."""

    lease: Lease
    # Each stage's marks on a lane.
    timed: list[tuple[str, Mark, Mark]] = field(default_factory=list)

    @contextlib.contextmanager
    def timing(self, stage: str, lane: Lane) -> Iterator[None]:
        start = lane.mark()
        yield
        self.timed.append((stage, start, lane.mark()))


class Extraction:
    def __init__(self, model: Model, timers: Timers) -> None:
        self._model, self._staging, self._timers = model, model.staging, timers
        self._colour, self._network = takes_colour(model.manifest), model.networks.get("extractor")
        self._shapes = model.image_shapes if self._network else None
        # A slot holds what the matcher would round them to.
        self._descriptor_type = model.manifest.descriptor_type
        self._decoders = ThreadPoolExecutor(min(DECODING_THREADS, usable_cores()), "matchserve-decoder")
        self._feeders = cycle(range(len(model.device.feeders)))
        # By feeder, where the compute lane last reads its pictures.
        self._last_read: dict[int, Mark] = {}

    def close(self) -> None:
        self._decoders.shutdown(cancel_futures=True)

    def task(self, photo: Photo, settings: Settings) -> Task:
        scanned = self._staging.scan(photo) if self._network else None
        return Task(photo, settings, scanned, GPU_DECODER if scanned else HOST_DECODER, self._refusal(photo, settings))

    def _refusal(self, photo: Photo, settings: Settings) -> BadInput | None:
        manifest = self._model.manifest
        if settings.max_keypoints > manifest.buckets[-1]:
            return over_the_limit(f"max_keypoints is {settings.max_keypoints}", "ask for fewer", manifest)
        if photo.mask is not None and not takes_masks(manifest):
            return BadInput(
                f"this build of {manifest.name} takes no mask; rebuild it with `{manifest.rebuild_command}`"
            )
        if self._shapes and (longest := self._shapes.whole_up_to) and max(photo.view.size) > longest:
            return BadInput(
                f"{manifest.name} sees an image whole, up to {longest} pixels a side, and this one would "
                f"be {photo.view.size[0]}x{photo.view.size[1]}; ask for a resize of {longest} or less"
            )
        return None

    def host_bytes(self, task: Task) -> int:
        """What its pixels take in the host's memory until its batch has been queued."""
        view = task.photo.view
        pixels = 0 if task.scanned else math.prod(view.image_size if self._left_to_device(view) else view.size)
        return pixels * (3 if self._colour else 1)

    def was_decoded(self, task: Task) -> bool:
        """Whether the device decoded the file. Ask after the batch's wait; if it did not, the slot holds nonsense."""
        return not task.verdict or self._staging.decoded(task.verdict[0].result()["verdicts"][task.verdict[1]])

    def enqueue(self, tasks: Sequence[Task], work: Work) -> None:
        """Gives each task its outcome. The device's own files go first, while the host's threads decode the rest."""
        tasks = [task for task in tasks if not task.outcome]
        if isinstance(sift := self._model.host_detector, RootSift):
            self._detect_in_threads(sift, tasks, work)
            return
        decoding = {task: self._decoders.submit(self._decode, task.photo) for task in tasks if not task.scanned}
        on_device = ([task for task in tasks if isinstance(task.scanned, kind)] for kind in (Scanned, Foreign))
        for kind in *on_device, list(decoding):
            for group in runs_within(kind, GROUP_PHOTOS, GROUP_PIXELS, lambda x: math.prod(x.photo.view.image_size)):
                sources = {task: self._source(task, decoding.pop(task, None), work) for task in group}
                if usable := {task: source for task, source in sources.items() if source}:
                    self._extract(usable, work)

    def _detect_in_threads(self, sift: RootSift, tasks: Sequence[Task], work: Work) -> None:
        """Much of OpenCV's SIFT runs on one core, so several photos run side by side."""

        def detect(task: Task, decoding: Future[Array]) -> Features | None:
            with _failing_alone(task):
                return sift.extract(decoding.result(), task.settings, task.photo.mask)
            return None

        # The threads take their work in order, so no detection waits for a decoding that has not begun.
        decodings = [self._decoders.submit(task.photo.decode, colour=False) for task in tasks]
        detections = [self._decoders.submit(detect, *job) for job in zip(tasks, decodings, strict=True)]
        with self._timers.timing(DECODE):
            wait(decodings)
        with self._timers.timing(EXTRACT):
            for task, detection in zip(tasks, detections, strict=True):
                if (features := detection.result()) is not None:
                    task.outcome = work.lease.upload(features, self._model.device.compute)

    def _left_to_device(self, view: View) -> bool:
        return self._network is not None and self._staging.renders(view)

    def _decode(self, photo: Photo) -> tuple[Array, View]:
        if self._left_to_device(photo.view):
            return photo.decode(self._colour, rendered=False), photo.view
        return photo.decode(self._colour), view_of(photo.view.size)

    def _source(self, task: Task, decoding: Future[tuple[Array, View]] | None, work: Work) -> Source | None:
        """What the network starts from. None if the task needs no network, or has failed."""
        if decoding is None:
            assert task.scanned
            return Source(task.scanned, task.photo.view, task.photo.mask)
        with _failing_alone(task):
            with self._timers.timing(DECODE):
                pixels, view = decoding.result()
            if detector := self._model.host_detector:
                pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if self._colour and pixels.ndim == 2 else pixels
                with self._timers.timing(EXTRACT):
                    features = detector.extract(pixels, task.settings, task.photo.mask)
                task.outcome = work.lease.upload(features, self._model.device.compute)
            elif _is_blank(pixels):
                task.outcome = self._empty(task, work)
        return None if task.outcome else Source(pixels, view, task.photo.mask)

    def _extract(self, sources: dict[Task, Source], work: Work) -> None:
        device, tasks, index = self._model.device, list(sources), next(self._feeders)
        feeder, compute = device.feeders[index], device.compute
        if index in self._last_read:
            feeder.after(self._last_read[index])
        with work.timing(DECODE, feeder):
            pictures, verdicts = self._staging.load(index, list(sources.values()), 3 if self._colour else 1)
        compute.after(work.timed[-1][-1])
        if verdicts:
            pending = compute.download({"verdicts": verdicts})
            for row, task in enumerate(tasks):
                task.verdict = pending, row
        with work.timing(EXTRACT, compute):
            self._run_tiles(tasks, pictures, index, work)

    def _run_tiles(self, tasks: Sequence[Task], pictures: Sequence[Picture], feeder: int, work: Work) -> None:
        assert self._network and self._shapes
        device, width = self._model.device, self._model.manifest.descriptor_width
        # By photo, the best keypoints so far. Each further tile is merged with them into the photo's other slot.
        best: dict[int, Slot] = {}
        spare: dict[int, Slot | None] = {}
        for lengths, tiles in self._shapes.plan([(x.photo.view.size, x.settings.max_keypoints) for x in tasks]):
            jobs = []
            for tile in tiles:
                index, task = tile.photo, tasks[tile.photo]
                limit, size = task.settings.max_keypoints, task.photo.view.size
                target = spare.get(index) or work.lease.take(limit, width, self._descriptor_type, size)
                jobs.append(Placing(tile, pictures[index], task.settings, best.get(index), target))
                spare[index], best[index] = best.get(index), target
            at = device.tensors(self._network, lengths)
            self._staging.place(jobs, at)
            device.run(self._network, lengths, at)
            self._staging.keep(jobs, at)
        self._last_read[feeder] = device.compute.mark()
        for index, task in enumerate(tasks):
            task.outcome = best.get(index) or self._empty(task, work)

    def _empty(self, task: Task, work: Work) -> Slot:
        nothing = Features.none(self._model.manifest.descriptor_width, task.photo.view.size)
        return work.lease.upload(nothing, self._model.device.compute)


@contextlib.contextmanager
def _failing_alone(task: Task) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        # A new one, since its traceback would keep the pixels until every batch had been answered.
        task.outcome = type(error)(*error.args)
    except Exception as error:
        task.outcome = error


def _is_blank(image: Array) -> bool:
    """This only saves running the network, since staging would keep none of its keypoints."""
    # The first row settles it for nearly every photo.
    return bool((image[0] == image[0, 0]).all() and (image == image[0]).all())
