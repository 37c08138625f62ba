"""Matches pairs that have ground truth, and scores the matches."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from matchserve.errors import BadImage, InputError, require_one_build
from matchserve.matcher import Matcher
from matchserve.ordered import in_order
from matchserve.photo_sets.evaluation import metrics
from matchserve.photo_sets.evaluation.metrics import Array, Truth
from matchserve.photo_sets.inputs.pairs_file import ListedPair, read_pairs
from matchserve.photo_sets.inputs.photo_file import PhotoFile, extract
from matchserve.photo_sets.inputs.photo_set import Orientation
from matchserve.photo_sets.model import split_settings
from matchserve.photo_sets.progress import Progress
from matchserve.results import Features, Matches
from matchserve_runtime.coherence import trust

FORMAT_VERSION = 1
AUC_DEGREES = (5, 10, 20)
PAIRS_IN_FLIGHT = 8
# The pose's inlier threshold is in the detector's pixels.
POSE_PIXELS = 1.0


@dataclass(frozen=True)
class Score:
    image0: str
    image1: str
    keypoints0: int
    keypoints1: int
    matches: int
    correct: int
    # This is in degrees, or None where no pose was found.
    pose_error: float | None
    # The detector saw the second photo after this many quarter turns anticlockwise.
    turns: int


def read_ground_truth(path: Path, folder: Path, progress: Progress) -> list[tuple[ListedPair, Truth]]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder; give the one that holds the photos")
    truths = []
    for pair in read_pairs(path, folder, progress):
        try:
            truths.append((pair, Truth.from_fields(pair.truth)))
        except InputError as error:
            raise InputError(f"{path}, line {pair.line} {error}") from error
    return truths


def evaluate(
    client: Matcher,
    model: str | None,
    settings: Mapping[str, Any],
    folder: Path,
    pairs: Sequence[tuple[ListedPair, Truth]],
    progress: Progress,
    *,
    rotation: str = "none",
) -> dict[str, Any]:
    """The report, ready for JSON. Its figures are percentages, each a mean over the pairs.

    With `rotation` "auto", the second photo of a pair that has no `rot` is turned as `Client.match` would turn it.
    """
    model, fingerprint = client.identify(model)
    # Published figures come from the pixels that SuperGlue's authors used.
    settings = {"resize_filter": "linear", **settings}
    extraction, matching = split_settings(settings)
    computed_by = set()

    def score(job: tuple[ListedPair, Truth]) -> Score | tuple[str, str]:
        pair, truth = job
        sides = []
        for name, turns in zip(pair.names, pair.turns, strict=True):
            try:
                sides.append(extract(client, PhotoFile(folder / name), Orientation(turns), None, model, extraction))
            except BadImage as error:
                return name, error.problem
        matches = client.match_features(sides[0], sides[1], model, **matching)
        if rotation == "auto" and pair.turns == (0, 0) and (matches.is_weak or trust(matches.confidence) < 1):
            first, second = (folder.absolute() / name for name in pair.names)
            if turns := client.match(first, second, model, rotation="auto", **settings).turns:
                pair, sides[1] = (
                    replace(pair, turns=(0, turns)),
                    client.extract(second, model, turns=turns, **extraction),
                )
                matches = client.match_features(sides[0], sides[1], model, **matching)
        require_one_build(model, fingerprint, matches.fingerprint, *(side.fingerprint for side in sides))
        computed_by.add(matches.computed_by)
        return _score(pair, truth, sides, matches)

    scores = []
    with contextlib.closing(in_order(score, pairs, PAIRS_IN_FLIGHT)) as outcomes:
        for outcome in progress.bar(outcomes, "Evaluating", len(pairs), "pair"):
            if isinstance(outcome, Score):
                scores.append(outcome)
            else:
                progress.skip(*outcome)
    if not scores:
        raise InputError("no pair has two photos that can be used; mend those that were skipped")
    errors = [math.inf if one.pose_error is None else one.pose_error for one in scores]
    return {
        "format_version": FORMAT_VERSION,
        "model": model,
        "computed_by": ", ".join(sorted(computed_by)),
        "settings": dict(settings),
        "rotation": rotation,
        "pairs": len(scores),
        "matches": sum(one.matches for one in scores),
        "auc": {str(limit): 100 * metrics.pose_auc(errors, limit) for limit in AUC_DEGREES},
        "precision": 100 * fmean(one.correct / max(one.matches, 1) for one in scores),
        "matching_score": 100 * fmean(one.correct / max(one.keypoints0, 1) for one in scores),
        "skipped": progress.skipped,
        "per_pair": [asdict(one) for one in scores],
    }


def _score(pair: ListedPair, truth: Truth, sides: Sequence[Features], matches: Matches) -> Score:
    # RANSAC depends on the order of its points. By position, it does not depend on how a detector ranks them.
    order = np.lexsort(matches.points0.T)
    (rays0, pixel0), (rays1, pixel1) = map(
        _rays, sides, (matches.points0[order], matches.points1[order]), truth.cameras
    )
    error = metrics.pose_error(rays0, rays1, truth, POSE_PIXELS / fmean([1 / pixel0[0], 1 / pixel1[1]]))
    correct = metrics.count_correct(rays0, rays1, truth)
    return Score(
        *pair.names,
        len(sides[0]),
        len(sides[1]),
        len(matches),
        correct,
        None if math.isinf(error) else error,
        pair.turns[1],
    )


def _rays(features: Features, points: Array, camera: Array) -> tuple[Array, Array]:
    """The points in normalised coordinates, and the width and height of the detector's pixels in them."""
    assert features.view
    pixel = features.view.pixel_size
    # The paper scales a camera about the first pixel's centre, not its corner. Following it keeps figures comparable.
    return metrics.rays(points - (pixel - 1) / 2, camera), pixel / np.diag(camera)[:2]
