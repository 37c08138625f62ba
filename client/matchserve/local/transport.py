"""The `Transport` of a model in this process. Callers' threads read and check their inputs, and a worker runs them."""

import contextlib
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from matchserve import gpu_tensors, images
from matchserve.errors import InputError, MatchserveError, UnknownModel
from matchserve.images import ImageLike
from matchserve.local.cache import CachedPreset
from matchserve.local.devices import AUTO, CPU, Target
from matchserve.local.runners import ConvertedRunner, FeaturePair, Keyed, MatchingRunner
from matchserve.local.worker import Runner, Worker, as_client_error
from matchserve.results import Features, held_descriptors
from matchserve.streaming.server_cache import Outcome, Side, Sides
from matchserve.tensors import as_matched, matches_between
from matchserve.transport.protocol import FeatureCache, Parameters, Tensors
from matchserve.transport.retries import Deadline
from matchserve.versions import split
from matchserve_runtime import features as runtime_features
from matchserve_runtime.calls import File, Opener, image_call
from matchserve_runtime.description import describe
from matchserve_runtime.devices.foreign import Foreign
from matchserve_runtime.errors import THREAD_REPOSITORY, Failure
from matchserve_runtime.imaging.photos import Photo, open_pixels
from matchserve_runtime.imaging.views import View
from matchserve_runtime.opening import open_converted, open_matching, stored_model
from matchserve_runtime.pipeline import BATCH_JOBS
from matchserve_runtime.settings import MATCHING, Settings
from matchserve_runtime.store.manifest import ONNX_RUNTIME, Manifest
from matchserve_runtime.store.stored import Description

if TYPE_CHECKING:
    from matchserve_runtime.engines.cuda import Stream


@dataclass
class Opened:
    """What callers' threads know of the model. Nothing here keeps its memory."""

    built: Description
    # None on the CPU.
    gpu: int | None
    description: Mapping[str, Any] = field(default_factory=dict)
    # The CUDA stream that takes other libraries' tensors, where there is one. A caller may be using it at `close`.
    stream: "Stream | None" = None
    # Whether the device turns and resizes so. It is None where the extractor runs on the host.
    renders: Callable[[View], bool] | None = None
    forgotten: deque[bytes] = field(default_factory=deque)
    # This is the version of a model that was built with no number.
    folder_version: str = "1"


@dataclass(frozen=True)
class _DeviceImage:
    """Pixels on the model's GPU, and the caller's tensor that holds them."""

    pixels: Foreign
    tensor: Any


def open_stored(repository: Path, name: str, device: int | str) -> "LocalTransport":
    return LocalTransport(Worker(partial(_open, repository, name, device)))


def open_preset(preset: str, weights: Path | None, target: Target) -> "LocalTransport":
    cached = CachedPreset(preset, weights, target)
    opening = partial(open_stored, cached.repository, preset, CPU if target.gpu is None else target.gpu)
    # Damaged files, or plans from another version of TensorRT, are for the builder to mend.
    if seemed_built := cached.is_built():
        with contextlib.suppress(MatchserveError):
            return opening()
    with cached.locked():
        if seemed_built or not cached.is_built():
            cached.build()
        return opening()


def _open(repository: Path, name: str, device: int | str) -> tuple[Runner, Opened]:
    THREAD_REPOSITORY.set(str(repository))
    with stored_model(repository, name, UnknownModel) as (built, folders):
        on_gpu = built.engine != ONNX_RUNTIME
        if device != AUTO and on_gpu == (device == CPU):
            other = built.rebuild_with(engine=ONNX_RUNTIME if on_gpu else "tensorrt-rtx", precision="fp32")
            raise InputError(
                f"{name} in {repository} was built for {'a GPU' if on_gpu else 'the CPU'}; "
                f"leave out device=, or rebuild it with `{other}`"
            )
        index = device if isinstance(device, int) else 0
        opened = Opened(built, index if on_gpu else None, folder_version=folders[0].name)
        if not isinstance(built, Manifest):
            return ConvertedRunner(open_converted(built, folders[0], index), on_gpu=on_gpu), opened
        pipeline = open_matching(built, folders, index)
    opened.description, model = describe(built), pipeline.model
    if not model.on_cpu:
        from matchserve_runtime.devices.gpu import GpuLane
        from matchserve_runtime.ops.kernel_staging import KernelStaging

        feeder = model.device.feeders[0]
        assert isinstance(feeder, GpuLane)
        opened.stream = feeder.stream
        opened.renders = KernelStaging.renders if "extractor" in model.networks else None
    return MatchingRunner(pipeline, opened.forgotten), opened


class LocalTransport:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._opened: Opened = worker.facts
        built, gpu = self._opened.built, self._opened.gpu
        self.name, version = split(built.name)
        self.title = f"{built.name} ({built.computed_by})"
        self._version = version or self._opened.folder_version
        self.device = CPU if gpu is None else f"cuda:{gpu}"
        texts = {name: self._opened.description.get(name, "") for name in ("computed_by", "fingerprint")}
        self._origin = {name: np.array([[text.encode()]], object) for name, text in texts.items()}
        self._keyed: weakref.WeakKeyDictionary[Features, Keyed] = weakref.WeakKeyDictionary()
        self._keys = itertools.count()

    def close(self) -> None:
        self._worker.close()
        self._keyed.clear()

    def require_forkable(self) -> None:
        if self._opened.gpu is not None:
            raise MatchserveError(
                "CUDA does not work in a process that was forked after its parent used it; "
                "start processes with the 'spawn' method, or load the model only in them"
            )

    def models(self, deadline: Deadline) -> list[str]:
        self._worker.require_open()
        return [self.name] if self._opened.description.get("extractor") else []

    def describe(self, model: str | None, deadline: Deadline) -> Mapping[str, Any]:
        self._manifest(model)
        return self._opened.description

    def identify(self, model: str | None, deadline: Deadline) -> tuple[str, str]:
        return self.name, self._manifest(model).result_fingerprint

    def max_batch_size(self, model: str | None, deadline: Deadline) -> int:
        self._manifest(model)
        return 2 * BATCH_JOBS

    def send_images(
        self, model: str | None, given: Mapping[str, ImageLike], settings: Parameters, deadline: Deadline
    ) -> tuple[str, Tensors]:
        if not (manifest := self._manifest(model)).detector:
            raise UnknownModel(f"{self.name} is a matcher alone, and takes no images; give it Features")
        with _as_client_errors():
            call = image_call(manifest, {name: self._source(image, name) for name, image in given.items()}, settings)
        (answer,) = self._worker.run([call], deadline)
        if isinstance(answer, Exception):
            raise answer
        if "descriptors" in answer:
            answer["descriptors"] = runtime_features.converted(answer["descriptors"], np.float32)
        return self.name, answer | self._origin

    def send_features(
        self, model: str | None, features0: Features, features1: Features, settings: Parameters, deadline: Deadline
    ) -> tuple[str, Tensors]:
        (answer,) = self._match_features(model, [(features0, features1)], settings, deadline)
        if isinstance(answer, Exception):
            raise answer
        return self.name, answer

    def _match_features(
        self, model: str | None, pairs: Sequence[Sequence[Features]], settings: Parameters, deadline: Deadline
    ) -> list[Tensors | Exception]:
        """The answer to each pair, or its error."""
        with _as_client_errors():
            chosen = self._manifest(model).defaults.overridden(settings, MATCHING)
        requests = [FeaturePair(list(map(self._with_key, pair)), chosen) for pair in pairs]
        return [x if isinstance(x, Exception) else x | self._origin for x in self._worker.run(requests, deadline)]

    def feature_cache(self, model: str | None, settings: Parameters, deadline: Callable[[], Deadline]) -> FeatureCache:
        return _FeatureCache(self.name, lambda pairs: self._match_features(model, pairs, settings, deadline()))

    def input_types(self, model: str, deadline: Deadline) -> dict[str, np.dtype[Any]]:
        if isinstance(built := self._named(model), Manifest):
            raise UnknownModel(f"{self.name} matches photos; `infer` is for a model from `matchserve convert`")
        return {spec.name: np.dtype(spec.dtype) for spec in built.program.inputs}

    def infer(self, model: str, inputs: Tensors, parameters: Parameters, deadline: Deadline) -> Tensors:
        (outputs,) = self._worker.run([inputs], deadline)
        if isinstance(outputs, Exception):
            raise outputs
        return dict(outputs)

    def copied(self, image: Any) -> Any:
        """A tensor on the model's GPU is copied there, and ordered after this thread's stream."""
        if self._opened.renders and self._is_on_device(image):
            return self._on_device(gpu_tensors.cloned(image)) or images.copied(image)
        return images.copied(image)

    def _named(self, model: str | None) -> Description:
        self._worker.require_open()
        if model not in (None, self.name) and split(model or "") not in ((x, self._version) for x in ("", self.name)):
            raise UnknownModel(
                f"this matcher has no model {model!r} (it has {self._opened.built.name}); load that one too"
            )
        return self._opened.built

    def _manifest(self, model: str | None) -> Manifest:
        if not isinstance(built := self._named(model), Manifest):
            raise UnknownModel(f"{self.name} is from `matchserve convert`, and matches nothing; call `infer`")
        return built

    def _is_on_device(self, tensor: object) -> bool:
        return self._opened.stream is not None and gpu_tensors.gpu_of(tensor) == self._opened.gpu

    def _foreign(self, tensor: object) -> Foreign | None:
        assert self._opened.stream is not None
        return Foreign.of(gpu_tensors.exported(tensor, self._opened.stream.handle))

    def _on_device(self, tensor: object) -> _DeviceImage | None:
        pixels = (foreign := self._foreign(tensor)) and foreign.as_image()
        return _DeviceImage(pixels, tensor) if pixels else None

    def _source(self, image: Any, name: str) -> File | Opener:
        if self._opened.renders and self._is_on_device(image):
            image = self._on_device(image) or image
        if isinstance(image, _DeviceImage):
            return partial(self._open_on_device, image)
        if isinstance(image, Image.Image | images.SupportsArray):
            return partial(open_pixels, *images.pixels_of(image, name))
        return images.encode(image, name)

    def _open_on_device(self, image: _DeviceImage, settings: Settings, label: str) -> Photo:
        assert self._opened.renders
        if self._opened.renders((photo := open_pixels(image.pixels, 1, settings, label)).view):
            return photo
        return open_pixels(*images.pixels_of(image.tensor, label), settings, label)

    def _with_key(self, features: Features) -> Keyed:
        """Features cannot change, so the device keeps its copy for as long as they exist and there is room."""
        if keyed := self._keyed.get(features):
            return keyed
        keypoints, size = as_matched(features)
        held = held_descriptors(features)
        on_device = self._foreign(held.ready()) if held and self._is_on_device(held.tensor) else None
        descriptors = np.empty((0, 0), np.float32) if on_device else features.descriptors
        own = runtime_features.Features(keypoints, features.scores, descriptors, size)
        self._keyed[features] = keyed = Keyed(b"%d" % next(self._keys), own, on_device)
        weakref.finalize(keyed, self._opened.forgotten.append, keyed.key).atexit = False
        return keyed


class _FeatureCache:
    """The worker keeps features itself, so no pair has any to send, or waits for another that does."""

    largest_batch = BATCH_JOBS

    def __init__(self, model: str, match: Callable[[list[list[Features]]], list[Tensors | Exception]]) -> None:
        self._model, self._match = model, match

    def side(self, features: Features) -> Side:
        return Side(features, is_new=False)

    def match(self, pairs: Sequence[Sides]) -> list[Outcome]:
        features = [[side.features for side in pair] for pair in pairs]
        try:
            answers = self._match(features)
        except InputError as error:
            return [error] * len(pairs)
        outcomes: list[Outcome] = []
        for (first, second), answer in zip(features, answers, strict=True):
            if isinstance(answer, InputError):
                outcomes.append(answer)
            elif isinstance(answer, Exception):
                raise answer
            else:
                outcomes.append(matches_between(first, second, self._model, answer))
        return outcomes


@contextlib.contextmanager
def _as_client_errors() -> Iterator[None]:
    try:
        yield
    except Failure as error:
        raise as_client_error(error) from None
