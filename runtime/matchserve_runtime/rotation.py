"""Finds the quarter turn of a pair's second photo under which a learned model matches it.

    upright -> weak? -> all four turns, small -> any turn near the lead? -> those in full -> one clearly beats upright?

At each "no", the upright result stands.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from matchserve_runtime.coherence import SAMPLE, WINNING_MARGIN, Coherence, clearly_beats, coherence, is_weak, trust
from matchserve_runtime.errors import BadInput
from matchserve_runtime.features import Features
from matchserve_runtime.imaging.photos import Photo
from matchserve_runtime.imaging.views import Size, View, view_of
from matchserve_runtime.model import takes_colour
from matchserve_runtime.pipeline import Matched, Pipeline, succeeded
from matchserve_runtime.settings import Settings

# Turns are tried on views of at most this long side, with the larger of this count and this share of the keypoints.
TRIAL_SIDE, TRIAL_KEYPOINTS, TRIAL_SHARE = 512, 512, 0.25
# A turn is worth a full run with this many coherent matches in its trial, and this share of the leader's.
FEWEST_IN_TRIAL, SHARE_OF_LEADER = 6, 0.7
# Every pair is judged, and a sample of this size settles it for a good one in a fraction of a millisecond.
QUICK_SAMPLE = 64


class Attempt(NamedTuple):
    """`second` is as the detector saw it, after `turns` quarter turns anticlockwise."""

    first: Photo
    second: Photo
    settings: Settings
    matched: tuple[Matched, Matched]
    turns: int = 0


def best_turn(pipeline: Pipeline, upright: Attempt) -> Attempt:
    """The attempt at a turn that clearly wins, or else `upright` itself."""
    if _is_good(upright.matched, QUICK_SAMPLE) or _is_good(upright.matched, SAMPLE):
        return upright
    try:
        seconds = {k: turned(upright.second, k, upright.settings) for k in _promising_turns(pipeline, upright)}
        results = pipeline.match([(upright.first, second, upright.settings) for second in seconds.values()]).result()
        matched = dict(zip(seconds, map(succeeded, results), strict=True))
    except BadInput:
        # A user's own model may refuse the other sizes.
        return upright
    found, before = {turns: _coherence(pair) for turns, pair in matched.items()}, _coherence(upright.matched)
    best = max(found, key=lambda turns: found[turns].matches, default=0)
    if best and _wins(found[best], before, _fewer_keypoints(upright.matched)):
        return upright._replace(second=seconds[best], matched=matched[best], turns=best)
    return upright


def turned(photo: Photo, turns: int, settings: Settings) -> Photo:
    """As with EXIF's turn, a resize to a width and a height applies to the turned picture."""
    size, photo = photo.view.size, photo.turned(turns)
    return _resized(photo, size, settings) if len(settings.resize) == 2 and size != photo.view.size else photo


def _wins(turn: Coherence, upright: Coherence, fewer_keypoints: int) -> bool:
    """Where the upright matches themselves show a turn, it need only give more of them."""
    is_shown = clearly_beats(upright.turned, upright.matches - upright.turned, fewer_keypoints)
    return turn.matches > upright.matches if is_shown else clearly_beats(turn.matches, upright.matches, fewer_keypoints)


def _is_good(matched: tuple[Matched, Matched], sample: int) -> bool:
    """A model that matches in spite of a turn does better still without it, so such matches do not count."""
    found, first = _coherence(matched, sample), matched[0]
    trusted = (found.matches - found.turned) * trust(first.matching_scores[first.matches >= 0])
    return not is_weak(round(trusted), _fewer_keypoints(matched))


def _fewer_keypoints(matched: tuple[Matched, Matched]) -> int:
    return min(len(side.keypoints) for side in matched)


def _coherence(matched: tuple[Matched, Matched], sample: int = SAMPLE) -> Coherence:
    first, second = matched
    has_partner = first.matches >= 0
    return coherence(first.keypoints[has_partner], second.keypoints[first.matches[has_partner]], sample)


def _promising_turns(pipeline: Pipeline, upright: Attempt) -> list[int]:
    """Upright takes part in the trial, so that like is compared with like."""
    if _fewer_keypoints(upright.matched) < WINNING_MARGIN:
        return []
    most = upright.settings.max_keypoints
    settings = replace(upright.settings, max_keypoints=min(most, max(TRIAL_KEYPOINTS, round(TRIAL_SHARE * most))))
    first, second = (_for_trial(pipeline, photo, settings) for photo in (upright.first, upright.second))
    photos = [first, *(second.turned(turns) for turns in range(4))]
    features: Sequence[Features] = list(map(succeeded, pipeline.extract([(x, settings) for x in photos]).result()))
    results = pipeline.match([(features[0], other, settings) for other in features[1:]]).result()
    counts = [_coherence(succeeded(result)).matches for result in results]
    return [turns for turns in (1, 2, 3) if counts[turns] >= max(FEWEST_IN_TRIAL, SHARE_OF_LEADER * max(counts))]


def _for_trial(pipeline: Pipeline, photo: Photo, settings: Settings) -> Photo:
    """A small view, in the photo's own proportions."""
    size = view_of(photo.view.upright_size, resize=(min(max(photo.view.size), TRIAL_SIDE),)).size
    small = _resized(photo, size, replace(settings, resize_filter="area"))
    if not pipeline.model.on_cpu:
        return small
    # A GPU decodes the file for each turn sooner than the host would once.
    return replace(Photo.of_pixels(small.decode(takes_colour(pipeline.model.manifest))), mask=small.mask)


def _resized(photo: Photo, size: Size, settings: Settings) -> Photo:
    by_area = view_of(photo.view.upright_size, 1, size, settings.resize_filter).by_area
    mask = None if photo.mask is None else View(photo.view.size, size).render_mask(photo.mask)
    return replace(photo, view=replace(photo.view, size=size, by_area=by_area), mask=mask)
