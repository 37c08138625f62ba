"""Finds weight files, reads them, and holds their tensors to the names and shapes that a network expects."""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path

import numpy as np
import safetensors.numpy

from matchserve_builder.weights.pth import read_pth
from matchserve_runtime.arrays import Tensors
from matchserve_runtime.errors import BadInput

# Where the files lie in a folder of their own, and in a clone of the authors' repository.
SUBFOLDERS = (".", "weights", "models/weights")

Shapes = dict[str, tuple[int, ...]]


def locate(folder: Path, choices: Sequence[Sequence[str | list[str]]]) -> list[Path]:
    """The first of `choices` whose files are all there. A list gives the names that one file goes by, usual first."""
    if not folder.is_dir():
        problem = "is a file" if folder.exists() else "does not exist"
        raise BadInput(f"{folder} {problem}; --weights takes the folder that holds the weights")
    layouts = [[[file] if isinstance(file, str) else file for file in choice] for choice in choices]
    for layout in layouts:
        for subfolder, *names in product(SUBFOLDERS, *layout):
            paths = [folder / subfolder / name for name in names]
            if all(path.is_file() for path in paths):
                return paths
    wanted = ", or ".join(" and ".join(names[0] for names in layout) for layout in layouts)
    present = sorted(path.name for path in folder.iterdir() if path.suffix in (".pth", ".safetensors"))
    raise BadInput(f"{folder} holds {', '.join(present) or 'no weights'}; it must hold {wanted}")


def read_tensors(path: Path, under: str | None = None) -> Tensors:
    """Without the count of training steps that batch normalisation stores. A .pth may keep them `under` a key."""
    content = path.read_bytes()
    if content.startswith(b"version https://git-lfs"):
        raise BadInput(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull` there")
    try:
        tensors = safetensors.numpy.load(content) if path.suffix == ".safetensors" else read_pth(content, under)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise BadInput(f"cannot read weights from {path} ({error}); download or export it again") from error
    return {name: tensor for name, tensor in tensors.items() if not name.endswith("num_batches_tracked")}


def require_exactly(tensors: Tensors, shapes: Mapping[str, tuple[int, ...]], path: Path, network: str) -> None:
    faults = {
        "lacks": [name for name in shapes if name not in tensors],
        "has unexpected": [name for name in tensors if name not in shapes],
        "has the wrong shape for": [
            f"{name} ({tensor.shape}, not {shapes[name]})"
            for name, tensor in tensors.items()
            if shapes.get(name, tensor.shape) != tensor.shape
        ],
        "has NaN or infinity in": [name for name, tensor in tensors.items() if not np.isfinite(tensor).all()],
    }
    found = [
        f"{fault} {', '.join(names[:3])}" + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        for fault, names in faults.items()
        if names
    ]
    if found:
        raise BadInput(f"{path} {', and '.join(found)}; give the weights of {network} as published or fine-tuned")


def tensors_digest(tensors: Tensors) -> str:
    """The same for the same weights, whichever file they came from."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].astype("<f4").tobytes())
    return digest.hexdigest()
