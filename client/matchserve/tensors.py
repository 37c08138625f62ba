"""Features, arrays and numbers as callers have them, to a model's tensors, and its answer to matches."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from matchserve.errors import InputError
from matchserve.images import as_array
from matchserve.results import Features, Matches, View, frozen
from matchserve.transport.protocol import Tensors


def as_parameters(
    resize: object = None,
    resize_filter: object = None,
    max_keypoints: object = None,
    keypoint_threshold: object = None,
    match_threshold: object = None,
    rotation: object = None,
    turns: object = None,
    ignore_exif: object = None,
) -> dict[str, str]:
    """The settings as text. The server reads and checks them, so that plain Triton clients get the same messages."""
    return {name: _text(value) for name, value in locals().items() if value is not None}


def _text(setting: object) -> str:
    if isinstance(setting, Sequence | np.ndarray) and not isinstance(setting, str):
        return "x".join(map(str, setting))
    return str(setting)


def as_matched(features: Features) -> tuple[NDArray[np.float32], tuple[int, int]]:
    """The keypoints and the size that a matcher is given, which are those of the view where there is one."""
    view = features.view
    return (view.from_image(features.keypoints), view.size) if view else (features.keypoints, features.image_size)


def feature_tensors(features: Features, side: int) -> Tensors:
    """The inputs for one side of a batch of one pair."""
    keypoints, size = as_matched(features)
    return {
        f"keypoints{side}": keypoints[None],
        f"scores{side}": features.scores[None],
        f"descriptors{side}": features.descriptors[None],
        f"image_size{side}": np.array([size], np.int32),
    }


def origin_of(answer: Tensors, row: int = 0) -> dict[str, Any]:
    """`computed_by` and `fingerprint`. A repository with no output for the second gives it as a line of the first."""
    computed_by, fingerprint = (answer["computed_by"][row, 0].decode() + "\n").split("\n")[:2]
    fingerprint = answer["fingerprint"][row, 0].decode() if "fingerprint" in answer else fingerprint
    return {"computed_by": computed_by, "fingerprint": fingerprint}


def notes_of(answer: Tensors) -> dict[str, Any]:
    """What the model has no output for. It is a third line of `computed_by`, in JSON."""
    lines = answer["computed_by"][0, 0].split(b"\n")
    return dict(json.loads(lines[2])) if len(lines) > 2 else {}


def features_from(model: str, answer: Tensors) -> Features:
    arrays = answer["keypoints"][0], answer["scores"][0], answer["descriptors"][0]
    view = View(_size(answer["view_size"]), frozen(answer["view_to_image"][0]))
    return Features(*arrays, _size(answer["image_size"]), view=view, model=model, **origin_of(answer))


def matches_from(model: str, answer: Tensors) -> Matches:
    names = "keypoints", "scores", "matches", "matching_scores"
    fields: dict[str, Any] = {f"{name}{side}": answer[f"{name}{side}"][0] for name in names for side in (0, 1)}
    fields |= {name: _size(answer[name]) for name in ("image_size0", "image_size1")}
    if "view_size0" in answer:
        sides = [(fields[f"image_size{side}"], _size(answer[f"view_size{side}"])) for side in (0, 1)]
        fields["pixel_size"] = max(_pixel_size(*side) for side in sides)
    turns = answer["turns"].item() if "turns" in answer else notes_of(answer).get("turns", 0)
    return Matches(**fields, turns=turns, model=model, **origin_of(answer))


def matches_between(features0: Features, features1: Features, model: str, answer: Tensors, row: int = 0) -> Matches:
    """The matches in one row of an answer, without its padding."""
    count0, count1, view0, view1 = len(features0), len(features1), features0.view, features1.view
    sides = [(features0.image_size, view0.size), (features1.image_size, view1.size)] if view0 and view1 else []
    return Matches(
        keypoints0=features0.keypoints,
        keypoints1=features1.keypoints,
        scores0=features0.scores,
        scores1=features1.scores,
        matches0=_detached(answer["matches0"][row, :count0]),
        matches1=_detached(answer["matches1"][row, :count1]),
        matching_scores0=_detached(answer["matching_scores0"][row, :count0]),
        matching_scores1=_detached(answer["matching_scores1"][row, :count1]),
        image_size0=features0.image_size,
        image_size1=features1.image_size,
        model=model,
        pixel_size=max((_pixel_size(*side) for side in sides), default=None),
        **origin_of(answer, row),
    )


def _detached(row: NDArray[Any]) -> NDArray[Any]:
    """A read-only copy, so that a result that is kept does not keep its whole batch."""
    return np.frombuffer(row.tobytes(), row.dtype)


def _size(array: NDArray[Any]) -> tuple[int, int]:
    width, height = array[0].tolist()
    return width, height


def _pixel_size(image_size: tuple[int, int], view_size: tuple[int, int]) -> float:
    """The long sides are compared with each other, since the view may be turned."""
    return max(stored / seen for stored, seen in zip(sorted(image_size), sorted(view_size), strict=True))


def as_inputs(given: Mapping[str, ArrayLike], types: Mapping[str, np.dtype[Any]], model: str) -> Tensors:
    if set(given) != set(types):
        raise InputError(f"{model} takes {', '.join(types)}, and was given {', '.join(given) or 'nothing'}")
    # Triton takes no input of rank 0. The model removes the axis again.
    return {name: np.atleast_1d(_cast(name, given[name], dtype)) for name, dtype in types.items()}


def _cast(name: str, value: ArrayLike, dtype: np.dtype[Any]) -> NDArray[Any]:
    try:
        array = as_array(value)
        with np.errstate(all="ignore"):
            cast = array.astype(dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{name} is not an array of numbers ({error}); give a NumPy array") from error
    overflows = dtype.kind == "f" and array.dtype.kind in "fiu" and (np.isinf(cast) & ~np.isinf(array)).any()
    if overflows or (dtype.kind != "f" and not np.array_equal(cast, array)):
        raise InputError(f"{name} has values that {dtype} cannot hold; give {dtype}")
    return cast
