"""Opens the extractor and the matcher of a stored model, warmed up."""

from collections.abc import Callable
from pathlib import Path

from matchserve_runtime.arrays import Tensors
from matchserve_runtime.engines import Runner
from matchserve_runtime.engines.onnx_runtime import OnnxRunner
from matchserve_runtime.engines.program import ProgramRunner
from matchserve_runtime.engines.requirements import require_engine
from matchserve_runtime.errors import Failure
from matchserve_runtime.extractors import Extractor, whole_image
from matchserve_runtime.extractors.table import DETECTORS, takes_colour
from matchserve_runtime.matcher import Matcher
from matchserve_runtime.own import wiring
from matchserve_runtime.own.extractor import OwnExtractor
from matchserve_runtime.own.matcher import OwnMatcher
from matchserve_runtime.store.manifest import ONNX_RUNTIME, Built, Manifest, TensorSpec, read_intact
from matchserve_runtime.store.program import Program


def open_runner(manifest: Manifest, folder: Path, role: str, device: int = 0) -> Runner:
    require_engine(manifest)
    content = manifest.read_network(folder, role)
    if manifest.engine == ONNX_RUNTIME:
        return OnnxRunner(manifest.networks[role], content)
    from matchserve_runtime.engines.tensorrt import TensorRtRunner

    return TensorRtRunner(manifest, role, content, device)


def open_program(built: Built, program: Program, folder: Path, device: int = 0) -> ProgramRunner:
    require_engine(built)
    files = {file: read_intact(folder / file, sha256, built.rebuild_command) for file, sha256 in program.files.items()}
    return ProgramRunner(built, program, files, device)


def _open_own(
    manifest: Manifest, folder: Path, role: str, device: int
) -> tuple[Callable[[Tensors], Tensors], list[TensorSpec], wiring.Wiring]:
    program, wired = wiring.from_json(manifest.read_network(folder, role))
    return open_program(manifest, program, folder, device).run, program.inputs, wired


def open_extractor(manifest: Manifest, folder: Path, device: int = 0) -> Extractor:
    if manifest.detector in (wiring.OWN_DETECTOR, wiring.OWN_COLOUR_DETECTOR):
        return OwnExtractor(*_open_own(manifest, folder, "extractor", device), manifest.descriptor_width)
    if manifest.detector not in DETECTORS:
        raise Failure(f"{manifest.name} has a detector, {manifest.detector}, from a later matchserve; upgrade it")
    extractor: Extractor
    if "extractor" in manifest.networks and manifest.networks["extractor"].kernels:
        require_engine(manifest)
        from matchserve_runtime.fused.superpoint import FusedSuperPoint

        extractor = FusedSuperPoint(manifest, folder, device)
    elif manifest.is_fused and manifest.detector == whole_image.NAME and takes_colour(manifest):
        require_engine(manifest)
        from matchserve_runtime.fused.whole_image import FusedWholeImage

        extractor = FusedWholeImage(manifest, folder, device)
    else:
        extractor = DETECTORS[manifest.detector](manifest, lambda: open_runner(manifest, folder, "extractor", device))
    extractor.warm_up()
    return extractor


def open_matcher(manifest: Manifest, folder: Path, device: int = 0) -> Matcher:
    if manifest.networks["matcher"].parts:
        return Matcher(manifest, OwnMatcher(*_open_own(manifest, folder, "matcher", device)))
    if manifest.networks["matcher"].kernels:
        require_engine(manifest)
        from matchserve_runtime.fused.matcher import FusedMatcher

        matcher: Matcher = FusedMatcher(manifest, folder, device)
    else:
        matcher = Matcher(manifest, open_runner(manifest, folder, "matcher", device))
    matcher.warm_up()
    return matcher
