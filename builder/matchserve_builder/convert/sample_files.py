"""Reads a sample of `--inputs`: an .npz file with an array for each input, or an .npy file for the only one."""

import math
import zipfile
import zlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import onnx

from matchserve_builder.convert.reading import spec_of
from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.errors import BadInput
from matchserve_runtime.store.manifest import TensorSpec

MAX_SAMPLE_BYTES = 2 << 30

Opener = Callable[[], IO[bytes]]


def read_inputs(path: Path, model: onnx.ModelProto) -> Tensors:
    specs = [spec_of(tensor) for tensor in model.graph.input]
    try:
        with ExitStack() as stack:
            arrays: dict[str, Opener] = {specs[0].name: lambda: path.open("rb")}
            if zipfile.is_zipfile(path):
                archive = stack.enter_context(zipfile.ZipFile(path))
                arrays = {name.removesuffix(".npy"): partial(archive.open, name) for name in archive.namelist()}
            if len(specs) == len(arrays) == 1:
                arrays = {specs[0].name: next(iter(arrays.values()))}
            if missing := [spec.name for spec in specs if spec.name not in arrays]:
                raise BadInput(
                    f"{path} holds {', '.join(arrays)} and lacks {', '.join(missing)}; name an array for each input"
                )
            _require_small(path, specs, arrays)
            return {spec.name: _read(path, spec, arrays[spec.name]) for spec in specs}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise BadInput(f"cannot read arrays from {path} ({error}); write it with numpy.savez") from error
    except MemoryError as error:
        raise BadInput(f"{path} does not fit in memory ({error}); give a smaller sample") from error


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
