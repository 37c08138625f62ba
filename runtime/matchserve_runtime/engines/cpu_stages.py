"""A program's stages on the CPU. Scatters are done here because ONNX Runtime's threads race on repeated indices."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.engines.onnx_runtime import Session
from matchserve_runtime.errors import BadInput
from matchserve_runtime.store.program import Program

REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


class CpuStages:
    def __init__(self, program: Program, files: Mapping[str, bytes]) -> None:
        self._stages = program.stages
        self._sessions = {
            stage.file: Session(files[stage.file], threads=1 if stage.serial else None)
            for stage in program.stages
            if stage.file
        }

    def run(self, inputs: Tensors, wanted: Sequence[str]) -> Tensors:
        tensors = dict(inputs)
        for stage in self._stages:
            if stage.file:
                tensors |= self._sessions[stage.file].run_on_user_input({name: tensors[name] for name in stage.inputs})
            else:
                tensors[stage.outputs[0]] = scatter(*(tensors[name] for name in stage.inputs), **stage.scatter)
        return {name: tensors[name] for name in wanted}

    def save_kernels(self) -> None:
        """Nothing is compiled here."""


def scatter(data: Array, indices: Array, updates: Array, *, operator: str, reduction: str, axis: int) -> Array:
    if operator == "ScatterND":
        coordinates, expected = list(np.moveaxis(indices, -1, 0)), indices.shape[:-1] + data.shape[indices.shape[-1] :]
    else:
        coordinates, expected = list(np.indices(indices.shape)), indices.shape
        coordinates[axis] = indices
    lengths = data.shape[: len(coordinates)]
    if updates.shape != expected or len(lengths) != len(coordinates):
        raise BadInput(
            f"{operator} has data {data.shape}, indices {indices.shape} and updates {updates.shape}; "
            f"updates must have the shape {expected}"
        )
    rows = np.zeros(indices.shape[:-1] if operator == "ScatterND" else indices.shape, np.int64)
    for at, length in zip(coordinates, lengths, strict=True):
        if ((at < -length) | (at >= length)).any():
            raise BadInput(f"an index is out of range in {operator}; it must be from {-length} to {length - 1}")
        rows = rows * length + at % max(length, 1)

    width = math.prod(data.shape[len(lengths) :])
    result = data.reshape(math.prod(lengths), width).copy()
    rows, updates = rows.ravel(), updates.reshape(rows.size, width)
    if reduction == "none":
        # NumPy does not promise that the last of several assignments stays.
        targets, last = np.unique(rows[::-1], return_index=True)
        result[targets] = updates[::-1][last]
    elif reduction == "mean":
        # Python's integers cannot overflow.
        wide, divide = (np.float64, np.true_divide) if data.dtype.kind == "f" else (object, np.floor_divide)
        totals = result.astype(wide)
        np.add.at(totals, rows, updates.astype(wide))
        result[:] = divide(totals, (np.bincount(rows, minlength=len(result))[:, None] + 1).astype(wide))
    else:
        REDUCTIONS[reduction].at(result, rows, updates)
    return result.reshape(data.shape)
