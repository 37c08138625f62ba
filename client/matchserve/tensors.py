"""Features, arrays and numbers as callers have them, to a model's tensors, and its answer to matches."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from matchserve.errors import InputError
from matchserve.results import Features, Matches
from matchserve.wire import Tensors


def feature_tensors(features: Features, side: int) -> Tensors:
    """A batch of one."""
    if not isinstance(features, Features):
        raise InputError(f"features{side} is a {type(features).__name__}; give a matchserve.Features")
    view = features.view
    return {
        f"keypoints{side}": (view.from_image(features.keypoints) if view else features.keypoints)[None],
        f"scores{side}": features.scores[None],
        f"descriptors{side}": features.descriptors[None],
        f"image_size{side}": np.array([view.size if view else features.image_size], np.int32),
    }


def matches_between(features0: Features, features1: Features, model: str, answer: Tensors, row: int = 0) -> Matches:
    """Copies of one row without its padding, so that a result that is kept does not keep its whole batch."""
    count0, count1 = len(features0), len(features1)
    return Matches(
        keypoints0=features0.keypoints,
        keypoints1=features1.keypoints,
        scores0=features0.scores,
        scores1=features1.scores,
        matches0=answer["matches0"][row, :count0].copy(),
        matches1=answer["matches1"][row, :count1].copy(),
        matching_scores0=answer["matching_scores0"][row, :count0].copy(),
        matching_scores1=answer["matching_scores1"][row, :count1].copy(),
        image_size0=features0.image_size,
        image_size1=features1.image_size,
        model=model,
        computed_by=answer["computed_by"][row, 0].decode(),
    )


def as_inputs(given: Mapping[str, ArrayLike], types: Mapping[str, np.dtype[Any]], model: str) -> Tensors:
    if set(given) != set(types):
        raise InputError(f"{model} takes {', '.join(types)}, and was given {', '.join(given) or 'nothing'}")
    # Triton takes no input of rank 0. The model removes the axis again.
    return {name: np.atleast_1d(_cast(name, given[name], dtype)) for name, dtype in types.items()}


def _cast(name: str, value: ArrayLike, dtype: np.dtype[Any]) -> NDArray[Any]:
    try:
        array = np.asarray(value)
        with np.errstate(all="ignore"):
            cast = array.astype(dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{name} is not an array of numbers ({error}); give a NumPy array") from error
    if dtype.kind != "f" and not np.array_equal(cast, array):
        raise InputError(f"{name} has values that {dtype} cannot hold; give {dtype}")
    return cast
