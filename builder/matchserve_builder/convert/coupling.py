"""Fits the range of an axis whose length is a sum of others, as that of a mask over past and new tokens is.

TensorRT needs the smallest shapes to suit one another, and the usual and the largest too. The ends of the ranges that
samples span, or that people give, often do not.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace

import numpy as np

from matchserve_builder.convert.original import LARGEST, SMALLEST, USUAL, CannotLoad, Original
from matchserve_builder.convert.profiles import Profile, has_end
from matchserve_runtime.arrays import Tensors
from matchserve_runtime.errors import BadInput

MOST_TRIALS = 40

# An input's name, and one of its axes.
Axis = tuple[str, int]


def fit_coupled(original: Original, profile: Profile, samples: Sequence[Tensors]) -> tuple[Profile, str | None]:
    """The profile, changed only if its ends do not run and a sum makes them, and what changed."""
    candidates = list(itertools.islice(_candidates(original, profile, samples), MOST_TRIALS))
    if not candidates or _runs(original, profile, samples):
        return profile, None
    return next((one for one in candidates if _runs(original, one[0], samples)), (profile, None))


def _runs(original: Original, profile: Profile, samples: Sequence[Tensors]) -> bool:
    try:
        for end in SMALLEST, USUAL, LARGEST:
            if not has_end(profile, end, samples):
                original.random_sample(profile, end, samples)
    except CannotLoad:
        raise
    except BadInput:
        return False
    return True


def _candidates(original: Original, profile: Profile, samples: Sequence[Tensors]) -> Iterator[tuple[Profile, str]]:
    # Each layer has a cache of its own, so axes that have the same lengths throughout are taken together.
    alike: dict[tuple[int, ...], list[Axis]] = defaultdict(list)
    for spec in original.inputs:
        for axis in (axis for axis, length in enumerate(spec.shape) if isinstance(length, str)):
            seen = [*profile.shapes[spec.name], *(sample[spec.name].shape for sample in samples)]
            alike[tuple(shape[axis] for shape in seen)].append((spec.name, axis))
    if len({name for axes in alike.values() for name, _ in axes}) < 2:
        return
    sums = [(np.add(*terms), terms) for terms in itertools.combinations_with_replacement(alike, 2)]
    found = []
    for lengths, axes in alike.items():
        # A model that takes one new token at a time has no axis for that.
        shifted = [
            (np.add(other, lengths[USUAL] - other[USUAL]), (other,))
            for other in alike
            if other[USUAL] <= lengths[USUAL]
        ]
        for group in [axes, *([one] for one in axes if len(axes) > 1)]:
            for total, terms in [*sums, *shifted]:
                others = [[one for one in alike[term] if one not in group] for term in terms]
                fits_samples = tuple(total[3:]) == lengths[3:]
                if all(others) and fits_samples and tuple(total) != lengths and total.min() >= 0:
                    parts = [
                        _named(one[-1 if position and terms[0] == terms[1] else 0])
                        for position, one in enumerate(others)
                    ]
                    parts += [str(total[USUAL] - terms[0][USUAL])] * (len(terms) == 1)
                    found.append((total[USUAL] != lengths[USUAL], group, total[:3].tolist(), " + ".join(parts)))
    for _, group, ends, formula in sorted(found, key=lambda one: one[0]):
        shapes = deepcopy(profile.shapes)
        for name, axis in group:
            shapes[name] = [
                [*shape[:axis], end, *shape[axis + 1 :]] for shape, end in zip(shapes[name], ends, strict=True)
            ]
        pinned = {name: flag for name, flag in profile.pinned.items() if name not in dict(group)}
        note = f"shapes: {_named(group[0])} = {formula}, so it now goes from {ends[0]} to {ends[2]}"
        yield replace(profile, shapes=shapes, pinned=pinned), note


def _named(axis: Axis) -> str:
    return f"axis {axis[1]} of {axis[0]}"
