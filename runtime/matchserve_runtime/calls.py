"""What a caller asks of a model, from files and parameters to named outputs, whether or not a server is in between."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from matchserve_runtime import rotation
from matchserve_runtime.arrays import Tensors
from matchserve_runtime.description import needs_turning
from matchserve_runtime.devices import Pending
from matchserve_runtime.errors import BadInput
from matchserve_runtime.features import Features
from matchserve_runtime.imaging.mask_file import read_mask
from matchserve_runtime.imaging.photos import Photo, open_photo
from matchserve_runtime.imaging.views import View, view_of
from matchserve_runtime.pipeline import Matched, Pipeline, Side
from matchserve_runtime.settings import AUTO, EXTRACTION, MATCHING, TURNING_A_PAIR, TURNING_ONE, Settings, Turning
from matchserve_runtime.store.manifest import Manifest

File = bytes | memoryview
# From the settings and a label. It stands for a file, where the pixels have been decoded already.
Opener = Callable[[Settings, str], Photo]


@dataclass(frozen=True)
class Call:
    # It has one photo to extract, or two sides to match.
    sides: Sequence[Side]
    settings: Settings
    tries_turns: bool = False


def image_call(
    manifest: Manifest,
    files: Mapping[str, File | Opener],
    parameters: Mapping[str, object],
    sent_as: Collection[str] = (),
) -> Call:
    """`files` holds `image`, or `image0` and `image1`, and any of their masks: `mask`, `mask0` and `mask1`.

    `sent_as` has the caller's names for them, if those were others.
    """
    suffixes = [""] if "image" in files else ["0", "1"]
    images, masks = ({kind + suffix for suffix in suffixes} for kind in ("image", "mask"))
    if not (manifest.detector and images <= files.keys() <= images | masks):
        raise BadInput(
            f"this request has {', '.join(sent_as or files) or 'no inputs'}; give one image or file to extract, "
            "two to match, or all the features of two"
        )
    accepted = EXTRACTION + (TURNING_ONE if "image" in files else MATCHING + TURNING_A_PAIR)
    settings, turning = manifest.defaults.overridden(parameters, accepted), Turning.read(parameters)
    photos = [_photo(files, suffix, settings, turning) for suffix in suffixes]
    return Call(photos, settings, turning.rotation == AUTO and needs_turning(manifest))


def _photo(files: Mapping[str, File | Opener], suffix: str, settings: Settings, turning: Turning) -> Photo:
    label, file = f"image{suffix}", files[f"image{suffix}"]
    photo = file(settings, label) if callable(file) else open_photo(file, settings, label)
    if turning.ignore_exif:
        photo = replace(photo, view=view_of(photo.view.image_size, 1, settings.resize, settings.resize_filter))
    if turning.turns:
        photo = rotation.turned(photo, turning.turns, settings)
    if (mask := files.get(f"mask{suffix}")) is None:
        return photo
    assert not callable(mask)
    return photo.masked(read_mask(bytes(mask), photo.view.image_size, f"mask{suffix}"))


def submit_calls(pipeline: Pipeline, calls: Sequence[Call]) -> Pending[list[Tensors | Exception]]:
    """The outputs of each call, with a batch axis. Descriptors are of the type that the matcher takes."""
    # Both are queued before either is waited for.
    photos = [(x.sides[0], x.settings) for x in calls if len(x.sides) == 1 and isinstance(x.sides[0], Photo)]
    extracting = pipeline.extract(photos)
    matching = pipeline.match([(x.sides[0], x.sides[1], x.settings) for x in calls if len(x.sides) == 2])

    def finish() -> list[Tensors | Exception]:
        results = {1: iter(extracting.result()), 2: iter(matching.result())}
        return [_outputs(pipeline, call, next(results[len(call.sides)])) for call in calls]

    return Pending(finish)


def _outputs(pipeline: Pipeline, call: Call, result: object) -> Tensors | Exception:
    if isinstance(result, Exception):
        return result
    photos = [side for side in call.sides if isinstance(side, Photo)]
    if isinstance(result, Features):
        view = photos[0].view
        return _in_image(view, result) | {"descriptors": result.descriptors[None], "view_to_image": view.to_image[None]}
    assert isinstance(result, tuple)
    if len(photos) < 2:
        return matches_of(result)
    attempt = rotation.Attempt(photos[0], photos[1], call.settings, result)
    try:
        attempt = rotation.best_turn(pipeline, attempt) if call.tries_turns else attempt
    except Exception as error:
        return error
    return {
        **matches_of(attempt.matched),
        **_in_image(attempt.first.view, attempt.matched[0], "0"),
        **_in_image(attempt.second.view, attempt.matched[1], "1"),
        "turns": np.array([[attempt.turns]], np.int32),
    }


def matches_of(pair: tuple[Matched, Matched]) -> Tensors:
    """The outputs for a batch of one pair."""
    return {
        f"{name}{index}": array[None]
        for index, side in enumerate(pair)
        for name, array in (("matches", side.matches), ("matching_scores", side.matching_scores))
    }


def _in_image(view: View, found: Features | Matched, suffix: str = "") -> Tensors:
    return {
        f"keypoints{suffix}": view.in_image(found.keypoints)[None],
        f"scores{suffix}": found.scores[None],
        f"image_size{suffix}": np.array([view.image_size], np.int32),
        f"view_size{suffix}": np.array([view.size], np.int32),
    }
