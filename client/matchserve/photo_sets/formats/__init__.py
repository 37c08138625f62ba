"""What a run writes. Each format is a module, imported only when it is chosen."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from matchserve.errors import InputError
from matchserve.evidence import is_convincing
from matchserve.photo_sets.inputs.photo_set import Orientation, PhotoSet
from matchserve.photo_sets.output.folder import OutputFolder
from matchserve.photo_sets.output.store import Outline, ResultStore
from matchserve.photo_sets.pairing.orders import LARGEST_BLOCK, NamePair
from matchserve.photo_sets.progress import Progress
from matchserve.photo_sets.report import verification
from matchserve.photo_sets.request import PairsRequest
from matchserve.results import Features, Floats, Indices

# A match may lie this many pixels from its epipolar line, in a picture of the usual size for a detector.
TOLERANCE_PIXELS, USUAL_LONG_SIDE = 2.0, 1600


class Side(NamedTuple):
    """What it takes to verify a photo's matches. The tolerance is in its stored pixels."""

    keypoints: Floats
    tolerance: float
    # A network's keypoints are all about as exact as each other, which SIFT's, found at many scales, are not.
    is_learned: bool


def show_overlap(first: Side, second: Side, points0: Floats, points1: Floats, confidence: Floats) -> bool:
    """From a pair's inliers. SIFT's matches are found one by one, so they need no further evidence."""
    pixel_size = max(first.tolerance, second.tolerance) / TOLERANCE_PIXELS
    return not first.is_learned or is_convincing(points0, points1, confidence, pixel_size, verification.FEWEST)


class Photos:
    """The photos that could be read. Their features stay on disk until they are asked for."""

    def __init__(
        self, photo_set: PhotoSet, ids: Mapping[str, int], store: ResultStore, *, learned: bool = False
    ) -> None:
        self._are_learned = learned
        self.photo_set, self.ids, self.names, self._store = photo_set, ids, list(ids), store
        self.side = lru_cache(2 * LARGEST_BLOCK)(self._side)

    def features(self, name: str) -> Features:
        return self._store.features(self.ids[name])

    def keypoints(self, name: str) -> Floats:
        return self.side(name).keypoints

    def outline(self, name: str) -> Outline:
        return self._store.outline(self.ids[name])

    def _side(self, name: str) -> Side:
        outline = self.outline(name)
        pixel = max(1, outline.view.pixel_size.max(), max(outline.image_size) / USUAL_LONG_SIDE)
        return Side(self._store.keypoints(self.ids[name]), float(TOLERANCE_PIXELS * pixel), self._are_learned)


@dataclass(frozen=True)
class MatchedPair:
    names: NamePair
    matches0: Indices
    matching_scores0: Floats
    count: int
    # This is None until the pair has been verified, and 0 if it failed.
    inliers: int | None = None
    # A format may keep here what its `verify` found, for its `write`.
    geometry: Any = None


class StalePairs(NamedTuple):
    pairs: list[NamePair]
    orientations: dict[str, Orientation]


def is_in_folder(request: PairsRequest, name: str) -> bool:
    """Whether `--features` names this very file of the run's folder, which the run then adds to."""
    is_same = request.features is not None and request.features.resolve() == (request.out / name).resolve()
    if is_same and request.overwrite:
        raise InputError(f"--overwrite would take away {request.features}, which --features reads; leave one out")
    return is_same


class Format:
    """A run calls these methods in the order in which they stand here."""

    name: ClassVar[str]
    # Each run writes the first of these files anew, and appends to the others.
    files: ClassVar[tuple[str, ...]] = ()
    appended_files: ClassVar[tuple[str, ...]] = ()
    holds_self_pairs: ClassVar[bool] = True
    can_verify: ClassVar[bool] = verification.IS_POSSIBLE
    # The user chose these, and a folder keeps to one choice.
    options: Mapping[str, Any] = {}

    def features_file(self, request: PairsRequest) -> Path | None:
        """The file whose features the run takes instead of extracting them."""
        return request.features

    def check(self, names: Sequence[str]) -> None:
        """Refuse photos' names that the format cannot hold, before any work is done."""
        for name in names:
            try:
                name.encode()
            except UnicodeEncodeError as error:
                raise InputError(f"the name {name!r} is not UTF-8, as {self.name}'s must be; rename it") from error

    def owns(self, file: str) -> bool:
        return file in self.files or file in self.appended_files

    def pair_files(self, output: OutputFolder, names: Sequence[str] | None, pairs: Iterable[NamePair]) -> Iterable[str]:
        """The existing files that these pairs would replace, or without `names`, any of a video's."""
        return ()

    def recognises(self, output: OutputFolder) -> bool:
        """Whether the files that it adds to came from runs into this folder, however they have been edited."""
        return False

    def stale_pairs(self, photos: Photos, output: OutputFolder, *, outdated: bool) -> StalePairs | None:
        """The pairs in its files that this run must match again, because the build or one of their photos changed."""
        return None

    def prepare(self, photos: Photos, output: OutputFolder, progress: Progress) -> None:
        """Skip the photos that it cannot take. This comes before `write`."""

    def finished_pair(self, names: NamePair) -> MatchedPair | None:
        """A pair that its files hold already, verified, and that need not be matched. Its arrays are empty."""
        return None

    def verify(self, pair: MatchedPair, first: Side, second: Side) -> MatchedPair:
        """The pair with its inliers. Many threads call this at once, while `write` is under way."""
        if not self.can_verify:
            return pair
        matched = np.flatnonzero(pair.matches0 >= 0)
        rows = first.keypoints[matched], second.keypoints[pair.matches0[matched]], pair.matching_scores0[matched]
        fit = verification.quick_fit(*rows, max(first.tolerance, second.tolerance))
        is_good = fit.holds and show_overlap(first, second, *(one[fit.inliers] for one in rows))
        return replace(pair, inliers=fit.agreeing * is_good)

    def write(self, photos: Photos, pairs: Iterable[MatchedPair], output: OutputFolder, progress: Progress) -> None:
        raise NotImplementedError
