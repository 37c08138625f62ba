"""Opens a stored model whole, in a process that is not a server. Its check runs once for each GPU and driver."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from matchserve_runtime.checks import agreement, samples
from matchserve_runtime.engines.gpu import cuda_version, driver_release, gpu_name
from matchserve_runtime.engines.program import ProgramRunner
from matchserve_runtime.errors import BadInput
from matchserve_runtime.files import cache_folder, digest, write_atomically
from matchserve_runtime.model import model_from, open_program
from matchserve_runtime.pipeline import Pipeline
from matchserve_runtime.store.conversion import Conversion
from matchserve_runtime.store.manifest import ONNX_RUNTIME, Manifest, read_intact
from matchserve_runtime.store.replacement import whole_models
from matchserve_runtime.store.repository import CONFIG, Role, build_name, is_described, latest_version
from matchserve_runtime.store.stored import Description, read_description, stored_name

# The parts that a server runs come first, since it is their manifests that a user would edit.
_ROLES = Role.DIRECT, Role.MATCH, Role.EXTRACT, Role.MATCHER, Role.CACHED


@contextlib.contextmanager
def stored_model(
    repository: Path, name: str, unknown: type[Exception] = BadInput
) -> Iterator[tuple[Description, list[Path]]]:
    """A model's description and the folders of its files, which no build replaces until the block ends."""
    if (repository / CONFIG).exists():
        raise BadInput(f"{repository} is one model; give the folder above it, {repository.parent}")
    with whole_models(repository) as models:
        name = stored_name(repository, name, unknown)
        ours = {model: latest_version(folder) for model, folder in models.items()}
        ours = {model: folder for model, folder in ours.items() if is_described(folder)}
        if name not in (names := sorted(set(map(build_name, ours)))):
            raise unknown(
                f"{repository} has no model {name!r} (it has {', '.join(names) or 'none'}); "
                "choose one that it has, or add this one with `matchserve build` or `matchserve convert`"
            )
        first = [model for role in _ROLES if (model := role.model_name(name)) in ours]
        folders = [ours[model] for model in first or (model for model in ours if build_name(model) == name)]
        yield read_description(folders[0]), folders


def open_matching(manifest: Manifest, folders: Sequence[Path], gpu: int) -> Pipeline:
    """Each shape is prepared at its first use."""

    def folder_with(file: str) -> Path:
        return next((folder for folder in folders if (folder / file).exists()), folders[0])

    def read(file: str, sha256: str) -> bytes:
        return read_intact(folder_with(file) / file, sha256, manifest.rebuild_command)

    def check() -> None:
        agreement.check_networks(pipeline, agreement.Reference.read(manifest, folder_with(agreement.FILE_NAME)))

    pipeline = Pipeline(model_from(manifest, read, gpu=gpu, lazy=True))
    if manifest.engine != ONNX_RUNTIME:
        _check_once(manifest, gpu, check)
    return pipeline


def open_converted(conversion: Conversion, folder: Path, gpu: int) -> ProgramRunner:
    runner = open_program(conversion, conversion.program, folder, gpu)
    if conversion.engine != ONNX_RUNTIME:
        _check_once(conversion, gpu, lambda: samples.check_program(conversion, folder, runner.run))
        runner.stages.save_kernels()
    return runner


def _check_once(built: Description, gpu: int, check: Callable[[], None]) -> None:
    """The description holds the digest of every plan. An empty file records that they passed."""
    facts = built.to_json(), gpu_name(gpu), driver_release(), cuda_version()
    if not (receipt := cache_folder("checks") / digest(repr(facts).encode())).exists():
        check()
        with contextlib.suppress(OSError):
            write_atomically(receipt, b"")
