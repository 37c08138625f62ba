"""Inputs with the outputs that the original model gave, and how far a converted model's are from those."""

import io
import math
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.errors import Failure, SetupFailure
from matchserve_runtime.store.conversion import Conversion

FILE_NAME = "reference.npz"
# Rounding is uneven, so a part of an output may be this many times as far off as the whole.
PART_ALLOWANCE = 10
# A slice with fewer nonzero entries may be small by chance, and one under this share of the whole may be rounding.
FEWEST_ENTRIES, NEGLIGIBLE = 16, 1e-4


class Sample(NamedTuple):
    inputs: Tensors
    outputs: Tensors


def error_of(found: Array, expected: Array, *, by_channel: bool = True) -> float:
    """For floats, the norm of the difference over the norm of `expected`. Otherwise, the share that differs."""
    if found.shape != expected.shape:
        return math.inf
    if expected.dtype.kind != "f":
        return float(np.mean(found != expected)) if expected.size else 0.0
    finite = np.isfinite(expected)
    if not np.isfinite(found[finite]).all() or not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return math.inf
    found, expected = (np.where(finite, array, 0).astype(np.float64) for array in (found, expected))
    misses, sizes = np.square(found - expected), np.square(expected)
    whole = math.sqrt(misses.sum() / (sizes.sum() or 1))
    return max(whole, _worst_part(misses, sizes) / PART_ALLOWANCE) if by_channel and sizes.any() else whole


def _worst_part(misses: Array, sizes: Array) -> float:
    """The relative error of the worst slice along any axis, or of the median entry. Both arguments are squares.

    Scores beside pixel coordinates add nothing to the norm of the whole, and could all be wrong unnoticed.
    """
    floor, present = NEGLIGIBLE**2 * sizes.mean(), sizes > 0
    worst = np.median(misses[present] / np.maximum(sizes[present], floor))
    for axis in range(sizes.ndim):
        others = tuple(other for other in range(sizes.ndim) if other != axis)
        errors = misses.mean(others) / np.maximum(sizes.mean(others), floor)
        worst = errors[present.sum(others) >= FEWEST_ENTRIES].max(initial=worst)
    return math.sqrt(worst)


def errors_on(sample: Sample, run: Callable[[Tensors], Tensors], *, by_channel: bool = True) -> dict[str, float]:
    found = run(sample.inputs)
    return {name: error_of(found[name], expected, by_channel=by_channel) for name, expected in sample.outputs.items()}


def check_program(conversion: Conversion, folder: Path, run: Callable[[Tensors], Tensors]) -> None:
    """Fail unless the model in `folder` still gives the outputs that are stored beside it."""
    for sample in read_samples(conversion, folder):
        for name, error in errors_on(sample, run, by_channel=conversion.by_channel).items():
            if not error <= conversion.tolerance:
                raise Failure(
                    f"{conversion.name} failed its check: {name} is off by {error:.2g}, and "
                    f"{conversion.tolerance:g} is allowed; `{conversion.rebuild_command} --force` finds where"
                )


def to_bytes(samples: Sequence[Sample], conversion: Conversion) -> bytes:
    """Arrays are stored by position, since a tensor's name can be anything."""
    program = conversion.program
    arrays = []
    for sample in samples:
        arrays += [sample.inputs[spec.name] for spec in program.inputs]
        arrays += [sample.outputs[spec.name] for spec in program.outputs]
    np.savez(stream := io.BytesIO(), *arrays)
    return stream.getvalue()


def read_samples(conversion: Conversion, folder: Path) -> list[Sample]:
    sides = conversion.program.inputs, conversion.program.outputs
    try:
        with np.load(folder / FILE_NAME) as stored:
            arrays = iter([stored[f"arr_{index}"] for index in range(len(stored))])
            count = math.ceil(len(stored) / sum(map(len, sides)))
        return [Sample(*[{spec.name: next(arrays) for spec in side} for side in sides]) for _ in range(count)]
    except (OSError, ValueError, KeyError, EOFError, StopIteration, zipfile.BadZipFile) as error:
        remedy = f"rebuild it with `{conversion.rebuild_command}`"
        raise SetupFailure(f"{folder / FILE_NAME} is missing or damaged", remedy) from error
