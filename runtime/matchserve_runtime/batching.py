"""Runs jobs of mixed shapes as the few batches that an engine is prepared for."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")
Shape = TypeVar("Shape", bound=Hashable)


def batch_sizes(largest: int) -> list[int]:
    """Powers of two, falling. Any number of jobs is a sum of these, so no batch needs filling."""
    return [2**power for power in reversed(range(largest.bit_length()))]


def filled_size(count: int) -> int:
    """The smallest batch size that holds so many jobs."""
    return 1 << (count - 1).bit_length()


def run_by_shape(
    jobs: Sequence[Job],
    shape_of: Callable[[Job], Shape],
    largest_batch: Callable[[Shape], int],
    run: Callable[[Shape, list[Job]], Sequence[Result]],
    *,
    fills: bool = False,
) -> list[Result]:
    """The results come in the order of the jobs. A `run` that `fills` a short batch is given those as they are."""
    waiting: dict[Shape, list[int]] = defaultdict(list)
    for index, job in enumerate(jobs):
        waiting[shape_of(job)].append(index)
    results: dict[int, Result] = {}
    for shape, indices in waiting.items():
        for size in batch_sizes(largest_batch(shape)):
            while len(indices) >= (1 if fills else size):
                batch, indices = indices[:size], indices[size:]
                results.update(zip(batch, run(shape, [jobs[index] for index in batch]), strict=True))
    return [results[index] for index in range(len(jobs))]
