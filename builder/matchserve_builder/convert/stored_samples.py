"""The samples that a converted model is stored with, on which the server repeats the check at every load."""

import contextlib
from pathlib import Path

import numpy as np

from matchserve_builder.convert.original import LARGEST, SMALLEST, USUAL, Original
from matchserve_builder.convert.profiles import Profile
from matchserve_runtime.checks.samples import Sample, errors_on, read_samples
from matchserve_runtime.engines.program import ProgramRunner
from matchserve_runtime.errors import BadInput, Failure
from matchserve_runtime.store.conversion import Conversion

# The first sample is stored whatever its size.
STORED_SAMPLE_BYTES = 32 << 20
# Two runs of one model on different machines may differ by this much.
ROUNDING = 1e-5


def within_size(samples: list[Sample]) -> list[Sample]:
    sizes = [sum(array.nbytes for side in sample for array in side.values()) for sample in samples]
    return [sample for sample, size in zip(samples, sizes, strict=True) if size <= max(STORED_SAMPLE_BYTES, sizes[0])]


def made_up(original: Original, result: Conversion, runner: ProgramRunner | None) -> list[Sample]:
    """Random samples, which take only their shapes from the user's. `runner` is None for plans that cannot run here.

    People give their own inputs where random ones do not suit a model, so any that do not are left out.
    """
    profile, samples = Profile(result.program.shapes, result.program.values), []
    for end in USUAL, SMALLEST, LARGEST:
        with contextlib.suppress(BadInput):
            sample = original.random_sample(profile, end)
            errors = errors_on(sample, runner.run).values() if runner else []
            has_numbers = any(np.isfinite(output).any() for output in sample.outputs.values())
            if has_numbers and all(error <= result.tolerance for error in errors):
                samples.append(sample)
    if not samples and runner is None:
        raise BadInput(
            "there is no GPU to check the plans on, and the model gives no result on random inputs, so the server "
            "could not check them either; convert on a GPU, or add --keep-inputs to store your samples with it"
        )
    return samples


def are_of(original: Original, stored: Conversion, folder: Path) -> bool:
    """Whether a model gives the outputs that are stored with a conversion."""
    try:
        errors = [errors_on(sample, original.run, by_channel=False) for sample in read_samples(stored, folder)]
    except (Failure, KeyError):
        return False
    return all(error <= ROUNDING for by_output in errors for error in by_output.values())
