"""Inputs with the outputs that the original model gave, and how far a converted model's are from those."""

import math
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.errors import Failure
from matchserve_runtime.store.conversion import Conversion

FILE_NAME = "reference.npz"


class Sample(NamedTuple):
    inputs: Tensors
    outputs: Tensors


def error_of(found: Array, expected: Array) -> float:
    """For floats, the norm of the difference over the norm of `expected`. Otherwise, the share that differs."""
    if found.shape != expected.shape:
        return math.inf
    if expected.dtype.kind != "f":
        return float(np.mean(found != expected)) if expected.size else 0.0
    finite = np.isfinite(expected)
    if not np.isfinite(found[finite]).all() or not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return math.inf
    found, expected = found[finite].astype(np.float64), expected[finite].astype(np.float64)
    return float(np.linalg.norm(found - expected) / (np.linalg.norm(expected) or 1))


def errors_on(sample: Sample, run: Callable[[Tensors], Tensors]) -> dict[str, float]:
    found = run(sample.inputs)
    return {name: error_of(found[name], expected) for name, expected in sample.outputs.items()}


def save_samples(samples: Sequence[Sample], conversion: Conversion, folder: Path) -> None:
    """Arrays are stored by position, since a tensor's name can be anything."""
    program = conversion.program
    arrays = []
    for sample in samples:
        arrays += [sample.inputs[spec.name] for spec in program.inputs]
        arrays += [sample.outputs[spec.name] for spec in program.outputs]
    np.savez(folder / FILE_NAME, *arrays)


def read_samples(conversion: Conversion, folder: Path) -> list[Sample]:
    sides = conversion.program.inputs, conversion.program.outputs
    try:
        with np.load(folder / FILE_NAME) as stored:
            arrays = iter([stored[f"arr_{index}"] for index in range(len(stored))])
            count = max(1, len(stored) // sum(map(len, sides)))
        return [Sample(*[{spec.name: next(arrays) for spec in side} for side in sides]) for _ in range(count)]
    except (OSError, ValueError, KeyError, EOFError, StopIteration, zipfile.BadZipFile) as error:
        remedy = f"rebuild it with `{conversion.rebuild_command}`"
        raise Failure(f"{folder / FILE_NAME} is missing or damaged; {remedy}") from error
