"""Reads `--inputs`: .npz files with an array for each input, .npy files for the only one, JSON or photos."""

import base64
import codecs
import io
import json
import math
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import onnx

from matchserve_builder.convert.photo_samples import photo_samples
from matchserve_builder.convert.profiles import find_profile
from matchserve_builder.convert.reading import spec_of
from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.errors import BadInput
from matchserve_runtime.store.manifest import TensorSpec

MAX_SAMPLE_BYTES = 2 << 30

Opener = Callable[[], IO[bytes]]


def read_samples(
    paths: Sequence[Path], model: onnx.ModelProto, shapes: Sequence[str] = (), values: Sequence[str] = ()
) -> list[Tensors]:
    """The samples in these files, those of photos last. Photos are resized to fit `shapes`."""
    specs = [spec_of(tensor) for tensor in model.graph.input]
    samples, photos = [], []
    for path in paths:
        try:
            with path.open("rb") as file:
                start = file.read(100)
            if start.removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"[", b"{")):
                samples += [_sample(path, specs, arrays) for arrays in _in_json(path)]
            elif start.startswith((b"PK", b"\x93NUMPY")) or path.suffix.lower() in (".npy", ".npz"):
                samples.append(_in_numpy_file(path, specs))
            else:
                photos.append(path)
        except (OSError, ValueError, EOFError, RecursionError, zipfile.BadZipFile, zlib.error) as error:
            raise BadInput(
                f"cannot read arrays from {path} ({error}); write it with numpy.savez, or Polygraphy's --save-inputs"
            ) from error
        except MemoryError as error:
            raise BadInput(f"{path} does not fit in memory ({error}); give a smaller sample") from error
    limits = find_profile(model, shapes, values, samples).shapes if photos and shapes else {}
    return samples + photo_samples(photos, specs, limits)


def _in_numpy_file(path: Path, specs: list[TensorSpec]) -> Tensors:
    if not zipfile.is_zipfile(path):
        return _sample(path, specs, {specs[0].name: lambda: path.open("rb")})
    with zipfile.ZipFile(path) as archive:
        arrays = {name.removesuffix(".npy"): partial(archive.open, name) for name in archive.namelist()}
        return _sample(path, specs, arrays)


def _in_json(path: Path) -> list[dict[str, Opener]]:
    """Polygraphy saves a list of samples, in which each array is an .npy file in base64."""
    if path.stat().st_size > 2 * MAX_SAMPLE_BYTES:
        raise BadInput(f"{path} is over the limit of {MAX_SAMPLE_BYTES >> 29} GiB for JSON; give fewer samples")
    stored = json.loads(path.read_bytes())
    samples = stored if isinstance(stored, list) else [stored]
    if not samples or not all(isinstance(sample, dict) for sample in samples):
        raise ValueError("it is not a list of samples")

    def opener(name: str, entry: object) -> Opener:
        if not (isinstance(entry, dict) and isinstance(entry.get("array"), str)):
            raise ValueError(f"{name} is not a NumPy array as Polygraphy encodes it")
        return partial(io.BytesIO, base64.b64decode(entry["array"], validate=True))

    return [{name: opener(name, entry) for name, entry in sample.items()} for sample in samples]


def _sample(path: Path, specs: list[TensorSpec], arrays: Mapping[str, Opener]) -> Tensors:
    if len(specs) == len(arrays) == 1:
        arrays = {specs[0].name: next(iter(arrays.values()))}
    if missing := [spec.name for spec in specs if spec.name not in arrays]:
        raise BadInput(f"{path} holds {', '.join(arrays)} and lacks {', '.join(missing)}; name an array for each input")
    _require_small(path, specs, arrays)
    return {spec.name: _read(path, spec, arrays[spec.name]) for spec in specs}


def _require_small(path: Path, specs: list[TensorSpec], arrays: Mapping[str, Opener]) -> None:
    """Judge the size from the headers, since NumPy allocates what one declares before it reads any data."""
    total, formats = 0, np.lib.format
    for spec in specs:
        with arrays[spec.name]() as stream:
            is_first = formats.read_magic(stream) == (1, 0)  # type: ignore[no-untyped-call, unused-ignore]
            read_header = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
            shape, _, dtype = read_header(stream)  # type: ignore[no-untyped-call, unused-ignore]
        total += math.prod(shape) * max(dtype.itemsize, np.dtype(spec.dtype).itemsize)
        if total > MAX_SAMPLE_BYTES:
            raise BadInput(
                f"{path} declares {spec.name} as {'x'.join(map(str, shape))}, which takes the sample over the limit "
                f"of {MAX_SAMPLE_BYTES >> 30} GiB; give a smaller one"
            )


def _read(path: Path, spec: TensorSpec, opener: Opener) -> Array:
    with opener() as stream:
        stored = np.lib.format.read_array(stream)  # type: ignore[no-untyped-call, unused-ignore]
    if stored.dtype.kind not in "biuf":
        raise BadInput(f"{path} has {spec.name} as {stored.dtype}; give real numbers")
    with np.errstate(all="ignore"):
        array = np.asarray(stored, spec.dtype, order="C")
    kept = np.isfinite(array) == np.isfinite(stored) if array.dtype.kind == "f" else array == stored
    if not kept.all():
        raise BadInput(
            f"{path} has values of {spec.name} that the model's {spec.dtype} cannot hold; give ones that fit"
        )
    return array
