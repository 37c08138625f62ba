"""A stored model, opened on a device. This is the one place that knows its variants."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import safetensors.numpy

from matchserve_runtime.arrays import Tensors
from matchserve_runtime.devices import Device, Network
from matchserve_runtime.devices.host import HostDevice
from matchserve_runtime.engines.onnx_runtime import Session
from matchserve_runtime.engines.program import ProgramRunner
from matchserve_runtime.engines.requirements import require_engine
from matchserve_runtime.errors import Failure
from matchserve_runtime.exports import wiring
from matchserve_runtime.exports.extractor import ExportedExtractor
from matchserve_runtime.exports.matcher import ExportedMatcher
from matchserve_runtime.extractors import Extractor
from matchserve_runtime.extractors.sift import DETECTORS as SIFT_DETECTORS
from matchserve_runtime.ops.functions import Function
from matchserve_runtime.ops.host_staging import HostStaging
from matchserve_runtime.ops.staging import Staging, pair_inputs, tile_inputs
from matchserve_runtime.plan import Canvas, ImageShapes, PairShapes
from matchserve_runtime.store.manifest import ONNX_RUNTIME, Manifest, StoredModel, TensorSpec, read_intact
from matchserve_runtime.store.program import Program

# The detectors that a manifest can name, beside users' own. The last two are networks, as ops/staging.py has them.
SUPERPOINT, WHOLE_IMAGE = "superpoint", "whole-image"
EXPORTED_DETECTORS = wiring.EXPORTED_DETECTOR, wiring.EXPORTED_COLOUR_DETECTOR
ROLES = "extractor", "matcher"
GIVEN = {"extractor": tile_inputs, "matcher": pair_inputs}

# A stored file's content, from its name and its SHA-256.
Reader = Callable[[str, str], bytes]


@dataclass(frozen=True)
class Model:
    manifest: Manifest
    device: Device
    staging: Staging
    # By role, those that were opened.
    networks: dict[str, Network]
    # In place of an extractor network.
    host_detector: Extractor | None = None

    @property
    def on_cpu(self) -> bool:
        return isinstance(self.staging, HostStaging)

    @property
    def image_shapes(self) -> ImageShapes:
        network = self.manifest.networks["extractor"]
        longest = min(network.ranges["width"][-1], network.ranges["height"][-1])
        canvases = tuple(Canvas(*canvas) for canvas in self.manifest.canvases)
        whole_up_to = longest if self.manifest.detector == WHOLE_IMAGE else None
        return ImageShapes(canvases, whole_up_to, bool(network.kernels), tuple(self.manifest.buckets))

    @property
    def pair_shapes(self) -> PairShapes:
        network = self.manifest.networks["matcher"]
        # A user's own matcher runs one pair at a time, and one that it refuses must not take others with it.
        limit = 1 if network.parts else network.planned.ranges["batch"][-1]
        return PairShapes(tuple(self.manifest.buckets), limit, self.on_cpu, bool(network.kernels))

    def prepared(self) -> "Model":
        shapes = {"extractor": lambda: self.image_shapes.every(), "matcher": lambda: self.pair_shapes.every()}
        self.device.prepare([(own, lengths) for role, own in self.networks.items() for lengths in shapes[role]()])
        return self


def takes_colour(manifest: Manifest) -> bool:
    """Whether the detector is given RGB pixels instead of grey ones."""
    if manifest.detector == WHOLE_IMAGE:
        return any(spec.name == "canvas" and spec.shape[-1] == 3 for spec in manifest.networks["extractor"].inputs)
    return manifest.detector == wiring.EXPORTED_COLOUR_DETECTOR


def open_model(manifest: Manifest, folder: Path, roles: Collection[str] = ROLES, gpu: int = 0) -> Model:
    """Loads and warms up the networks of `roles` that the model in `folder` has, on GPU number `gpu` if any."""
    return model_from(manifest, _reader(manifest, folder), roles, gpu)


def model_from(
    manifest: Manifest, read: Reader, roles: Collection[str] = ROLES, gpu: int = 0, *, lazy: bool = False
) -> Model:
    """A `lazy` model prepares each shape at its first use. A server prepares all, so that no request waits."""
    require_engine(manifest)
    detector = _host_detector(manifest, read, gpu) if "extractor" in roles else None
    roles = [
        role for role in ROLES if role in roles and role in manifest.networks and (role == "matcher" or not detector)
    ]
    if manifest.engine != ONNX_RUNTIME and not all(manifest.networks[role].parts for role in roles):
        model = _on_gpu(manifest, read, roles, gpu, detector)
    else:
        device = HostDevice()
        networks = {role: function_network(manifest, read, role, device, gpu) for role in roles}
        model = Model(manifest, device, HostStaging(), networks, detector)
    return model if lazy else model.prepared()


def _on_gpu(manifest: Manifest, read: Reader, roles: Collection[str], gpu: int, detector: Extractor | None) -> Model:
    # These need CUDA's bindings, which a machine without a GPU may lack.
    from matchserve_runtime.devices.gpu import GpuDevice
    from matchserve_runtime.ops import fused
    from matchserve_runtime.ops.kernel_staging import KernelStaging
    from matchserve_runtime.ops.plans import PlanOp

    device, networks = GpuDevice(gpu), {}
    around_extractor = partial(fused.around_extractor, slots=manifest.buckets[-1])
    for role in roles:
        stored = manifest.networks[role]
        if stored.parts:
            networks[role] = function_network(manifest, read, role, device, gpu)
            continue
        plan = PlanOp(device, manifest, role, read(stored.file, stored.sha256))
        device.after_preparing.append(plan.plan.save_kernels)
        if stored.kernels:
            around = around_extractor if role == "extractor" else fused.around_matcher
            weights = safetensors.numpy.load(read(stored.kernels.file, stored.kernels.sha256))
        networks[role] = Network(around(device, plan, weights) if stored.kernels else [plan], GIVEN[role])
    staging = KernelStaging(device.compute, device.feeders, device.allocate)
    return Model(manifest, device, staging, networks, detector)


def function_network(manifest: Manifest, read: Reader, role: str, device: Device, gpu: int = 0) -> Network:
    """An ONNX graph, or a user's own matcher."""
    stored = manifest.networks[role]
    if stored.parts:
        run = ExportedMatcher(*_own(manifest, read, role, gpu)).run
    else:
        run = Session(read(stored.file, stored.sha256), flush_denormals=True).run
    return Network([Function(device.compute, run, stored.inputs, stored.outputs)], GIVEN[role], not stored.parts)


def _host_detector(manifest: Manifest, read: Reader, gpu: int) -> Extractor | None:
    if manifest.detector in EXPORTED_DETECTORS:
        return ExportedExtractor(*_own(manifest, read, "extractor", gpu), manifest.descriptor_width)
    if manifest.detector not in (None, *SIFT_DETECTORS, SUPERPOINT, WHOLE_IMAGE):
        raise Failure(f"{manifest.name} has a detector, {manifest.detector}, from a later matchserve; upgrade it")
    return SIFT_DETECTORS.get(manifest.detector or "")


def _own(
    manifest: Manifest, read: Reader, role: str, gpu: int
) -> tuple[Callable[[Tensors], Tensors], list[TensorSpec], wiring.Wiring]:
    program, wired = wiring.from_json(read(manifest.networks[role].file, manifest.networks[role].sha256))
    return _runner(manifest, program, read, gpu).run, program.inputs, wired


def open_program(built: StoredModel, program: Program, folder: Path, gpu: int = 0) -> ProgramRunner:
    require_engine(built)
    return _runner(built, program, _reader(built, folder), gpu)


def _runner(built: StoredModel, program: Program, read: Reader, gpu: int) -> ProgramRunner:
    return ProgramRunner(built, program, {file: read(file, sha256) for file, sha256 in program.files.items()}, gpu)


def _reader(built: StoredModel, folder: Path) -> Reader:
    return lambda file, sha256: read_intact(folder / file, sha256, built.rebuild_command)
