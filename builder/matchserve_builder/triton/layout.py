"""What a model may be called, and which files go in the folder of each of its Triton models."""

import re
from pathlib import Path

from matchserve_builder.triton.configs import config_text, converted_config, networks_of, runs_python
from matchserve_runtime.checks import agreement, samples
from matchserve_runtime.errors import BadInput
from matchserve_runtime.store import conversion, manifest
from matchserve_runtime.store.conversion import Conversion
from matchserve_runtime.store.manifest import ONNX_RUNTIME, PYTHON_BACKEND, Manifest
from matchserve_runtime.store.repository import CONFIG, RESERVED_SUFFIXES, VERSION, roles_of
from matchserve_runtime.store.stored import Description

# Contents by path within a repository.
Files = dict[Path, bytes]

MODEL_PY = b'from matchserve_server.triton_model import TritonPythonModel\n\n__all__ = ["TritonPythonModel"]\n'


def name_from(file: Path) -> str:
    """A usable name for the model in a file."""
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", file.stem).strip("._-")[:100] or "model"
    return "-".join(name.rsplit("_", 1)) if name.endswith(RESERVED_SUFFIXES) else name


def require_usable_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", name):
        raise BadInput(f"{name!r} cannot name a model; use up to 100 letters, digits, dots, dashes and underscores")
    if name.endswith(RESERVED_SUFFIXES):
        raise BadInput(
            f"{name!r} ends like the parts of a model ({', '.join(RESERVED_SUFFIXES)}); choose another --name"
        )


def public_names(built: Description) -> str:
    """The Triton models that users call, as a phrase."""
    if isinstance(built, Conversion):
        return built.name
    features = f"{built.name}_features"
    return f"{built.name}, {built.name}_extract and {features}" if built.detector else features


def matching_files(built: Manifest, contents: dict[str, bytes]) -> Files:
    """Each folder is complete in itself. `contents` holds the networks' files and the reference, by name."""
    files = {}
    for role in roles_of(built):
        folder = Path(role.model_name(built.name), VERSION)
        files[folder.parent / CONFIG] = config_text(built, role).encode()
        files[folder / manifest.FILE_NAME] = built.to_json().encode()
        if runs_python(built, role):
            files[folder / "model.py"] = MODEL_PY
        names = [name for network in networks_of(built, role) for name in built.networks[network].files]
        if names and built.engine != ONNX_RUNTIME:
            names.append(agreement.FILE_NAME)
        files |= {folder / name: contents[name] for name in names}
    return files


def converted_files(built: Conversion, contents: dict[str, bytes], stored: list[samples.Sample]) -> Files:
    """`contents` holds the program's files by name, and `stored` the samples for the check at each load."""
    folder = Path(built.name, VERSION)
    config = converted_config(built, stored[0].inputs if stored else None)
    files = {folder.parent / name: content for name, content in config.items()}
    files[folder / conversion.FILE_NAME] = built.to_json().encode()
    files[folder / samples.FILE_NAME] = samples.to_bytes(stored, built)
    if built.backend == PYTHON_BACKEND:
        files[folder / "model.py"] = MODEL_PY
    return files | {folder / name: content for name, content in contents.items()}
