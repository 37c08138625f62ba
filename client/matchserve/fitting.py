"""Fits a caller's features to what a model takes, and its matches back to the arrays that the caller gave."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from matchserve.errors import InputError
from matchserve.model_info import ModelInfo
from matchserve.results import Features, Matches

# Every build takes this many keypoints, so up to here the model need not be asked.
LOWEST_LIMIT = 4096


class Fitted(NamedTuple):
    given: Features
    sent: Features
    # Where each keypoint that is sent stands among those given, if any were left out.
    kept: NDArray[np.intp] | None = None


class Fitter:
    """Features that it has cut once give the same object again, so that a cache knows them."""

    def __init__(self, describe: Callable[[], ModelInfo]) -> None:
        self._describe = describe
        self._cut: WeakKeyDictionary[Features, tuple[Features, NDArray[np.intp]]] = WeakKeyDictionary()

    def fit(self, features: Features, side: int) -> Fitted:
        if features.has_scores and len(features) <= LOWEST_LIMIT:
            return Fitted(features, features)
        model = self._describe()
        if model.reads_scores and not features.has_scores:
            raise InputError(f"features{side} has no scores, and {model.name} reads them; give the detector's scores")
        if len(features) <= model.keypoint_limit:
            return Fitted(features, features)
        if features not in self._cut:
            self._cut[features] = _best(features, side, model)
        return Fitted(features, *self._cut[features])


def _best(features: Features, side: int, model: ModelInfo) -> tuple[Features, NDArray[np.intp]]:
    if not np.isfinite(features.scores).all():
        raise InputError(f"scores{side} holds NaN or infinite values; remove those keypoints")
    limit = model.keypoint_limit
    which = f"the {limit} with the best scores" if features.has_scores else f"the first {limit}, as it has no scores"
    # The words stay the same from image to image, so that Python shows them once.
    warnings.warn(f"an image has more keypoints than {model.name} takes; matching {which}", stacklevel=4)
    kept = np.sort(np.argsort(-features.scores, kind="stable")[:limit])
    return features[kept], kept


def restored(matches: Matches, first: Fitted, second: Fitted) -> Matches:
    """The matches of what was sent, as those of what was given. A keypoint that was left out has no partner."""
    if first.kept is None and second.kept is None:
        return matches
    fields: dict[str, Any] = {}
    for side, (own, other) in enumerate([(first, second), (second, first)]):
        partners, places = getattr(matches, f"matches{side}"), slice(None) if own.kept is None else own.kept
        everyone, confidence = np.full(len(own.given), -1, np.int32), np.zeros(len(own.given), np.float32)
        everyone[places] = partners if other.kept is None else np.where(partners >= 0, other.kept[partners], -1)
        confidence[places] = getattr(matches, f"matching_scores{side}")
        fields |= {f"matches{side}": everyone, f"matching_scores{side}": confidence}
        fields |= {f"keypoints{side}": own.given.keypoints, f"scores{side}": own.given.scores}
    return replace(matches, **fields)
