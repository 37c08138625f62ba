"""What a run finds out on a few photos before it spends hours on all of them. Their results are kept and used."""

import contextlib
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path

from matchserve.errors import BadImage, InputError, UnknownModel
from matchserve.photo_sets.extraction import SetExtractor
from matchserve.photo_sets.inputs.imported import are_of_one_extractor
from matchserve.photo_sets.inputs.photo_set import Orientation, PhotoSet
from matchserve.photo_sets.matching import PairMatcher
from matchserve.photo_sets.model import ServedModel
from matchserve.photo_sets.pairing.orders import LARGEST_BLOCK, Pairing
from matchserve.photo_sets.progress import Progress
from matchserve.results import Features

# The sample grows while it is quick, since a GPU shows its pace only on many pairs at once.
SAMPLE_SIZES, QUICK_SECONDS = (2, 4, 10, 24), 0.5
COMPARED_KEYPOINTS = 1024


class Preflight:
    def __init__(
        self, model: ServedModel, extractor: SetExtractor, matcher: PairMatcher, photo_set: PhotoSet, progress: Progress
    ) -> None:
        self._model, self._extractor, self._matcher = model, extractor, matcher
        self._photo_set, self._progress = photo_set, progress

    def require_usable_settings(self, orientations: Mapping[str, Orientation]) -> None:
        """Otherwise a refused setting would show only after the turns are settled, or every photo is extracted."""
        if self._model.matching:
            self._model.require_matching_settings()
        if self._model.turns_photos:
            self._extractor.features(dict(list(orientations.items())[:1]), None)

    def require_matching_features(self, imported: Mapping[str, Features], file: Path) -> None:
        """The model extracts one photo for comparison, unless it has no extractor."""
        model, photo_set = self._model, self._photo_set
        names = sorted(photo_set.names, key=lambda name: not (name in imported and photo_set.path(name).is_file()))
        theirs = next((one for name in names if name in imported and len(one := imported[name])), None)
        if theirs is None:
            raise InputError(f"{file} has no keypoints for these photos; extract them again")
        problem = None
        if (width := len(theirs.descriptors)) != model.info.descriptor_width:
            problem = f"descriptors of width {width}, and {model.name} takes {model.info.descriptor_width}"
        elif name := next((name for name in names if photo_set.path(name).is_file()), None):
            count = min(COMPARED_KEYPOINTS, model.info.keypoint_limit)
            with contextlib.suppress(BadImage, UnknownModel):
                ours = model.client.extract(photo_set.path(name).absolute(), model.name, max_keypoints=count)
                if not are_of_one_extractor(ours, imported.get(name, theirs)):
                    problem = f"descriptors unlike those that {model.name} finds in {name}"
        if problem:
            remedy = (
                "--model sift" if width == 128 and theirs.descriptors.min() >= 0 else "the --model of that extractor"
            )
            raise InputError(
                f"{file} holds features of another model: it has {problem}; use {remedy}, "
                f"or let {model.name} extract its own into another --out"
            )

    def say_how_long(self, pairing: Pairing, orientations: Mapping[str, Orientation]) -> None:
        """This times the last photos and their pairs, which an unfinished run has not reached."""
        photo_set, photo_seconds, pair_seconds = self._photo_set, 0.0, 0.0
        members = [name for name in photo_set.names if name not in photo_set.queries]
        for size in SAMPLE_SIZES:
            sample = [*members[-size:], *list(photo_set.queries)[-size:]]
            start, before = time.perf_counter(), self._extractor.computed
            ids = self._extractor.features({name: orientations[name] for name in sample if name in orientations}, None)
            middle, extracted, before = time.perf_counter(), self._extractor.computed - before, self._matcher.computed
            pairs = [(ids[first], ids[second]) for first, second in pairing(list(ids), LARGEST_BLOCK)]
            deque(self._matcher.match(pairs.__iter__), 0)
            end, matched = time.perf_counter(), self._matcher.computed - before
            photo_seconds = (middle - start) / extracted if extracted else photo_seconds
            pair_seconds = (end - middle) / matched if matched else pair_seconds
            # The first requests may include a warm-up.
            if end - start > (QUICK_SECONDS if size > SAMPLE_SIZES[0] else 4 * QUICK_SECONDS):
                break
        total = count_of_exhaustive(photo_set)
        said = f"--exhaustive makes {total:,} pair{'s' * (total != 1)} of {len(photo_set.names):,} photos"
        if pair_seconds:
            seconds = photo_seconds * len(photo_set.names) + pair_seconds * total
            said += f", which will take about {_duration(seconds)} unless an earlier run has done some"
            said += ". --similar 20 would make far fewer" * (seconds > 600 and len(members) > 100)
        self._progress.note(said)


def count_of_exhaustive(photo_set: PhotoSet) -> int:
    queries = len(photo_set.queries)
    members = len(photo_set.names) - queries
    return queries * members or members * (members - 1) // 2


def _duration(seconds: float) -> str:
    units: Sequence[tuple[int, str]] = (86400, "days"), (3600, "hours"), (60, "minutes")
    length, unit = next((unit for unit in units if seconds >= 2 * unit[0]), (1, "seconds"))
    return f"{max(2, round(seconds / length))} {unit}"
