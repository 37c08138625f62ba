"""The whole of `matchserve pairs`: a request goes in, and a summary comes out."""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from matchserve.client import Client
from matchserve.errors import InputError
from matchserve.photo_sets import pairing
from matchserve.photo_sets.formats import Format
from matchserve.photo_sets.inputs.folder import find_photos
from matchserve.photo_sets.inputs.frames import FRAMES
from matchserve.photo_sets.inputs.pairs_file import read_pairs, turns_by_photo
from matchserve.photo_sets.matching import SetMatcher, Summary
from matchserve.photo_sets.output.folder import file_digest, open_output
from matchserve.photo_sets.output.migration import migrate_version_1
from matchserve.photo_sets.output.overwriting import OverwritePlan, Video
from matchserve.photo_sets.progress import Progress

# This starts a server if need be, and gives a client with the name of the model to ask for.
Connect = Callable[[], AbstractContextManager[tuple[Client, str | None]]]


@dataclass(frozen=True)
class PairsRequest:
    """The fields are the command's options. `settings` are keyword arguments of `Client.match`."""

    source: Path
    out: Path
    pairs: Path | None = None
    exhaustive: bool = False
    sequential: int = 0
    format: str = "npz"
    overwrite: bool = False
    every: int | None = None
    in_flight: int | None = None
    cameras: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)


def match_photo_set(request: PairsRequest, connect: Connect, progress: Progress) -> Summary:
    """Whatever can be found wrong without a server is found before `connect` is called or the folder is made."""
    source, every = request.source, request.every or 1
    if not source.exists():
        raise InputError(f"{source} does not exist; give a folder of photos, or a video file")
    if source.is_dir() and request.every:
        raise InputError(f"--every is for a video, and {source} is a folder; leave it out")
    form, photos, video = _format(request), None, None
    if source.is_dir():
        photos = _photo_set(request, source, None, progress)
        form.check(photos.names)
    else:
        from matchserve.photo_sets.inputs.video import open_video, save_frames

        open_video(source).release()
        video = Video(file_digest(source), every)

    with open_output(request.out) as output:
        migrate_version_1(output, progress)
        plan = OverwritePlan(output, form, progress, video, overwrite=request.overwrite)
        plan.require_free(photos)
        with connect() as (client, model):
            matcher = SetMatcher(client, model, request.settings, plan, progress, request.in_flight)
            start = time.perf_counter()
            try:
                if photos is None:
                    plan.clear()
                    frames = save_frames(source, every, output, progress)
                    photos = _photo_set(request, request.out / FRAMES, frames, progress)
                matcher.run(photos)
            except (KeyboardInterrupt, ConnectionError, TimeoutError):
                progress.note("\nStopped. What is done is kept, and the same command goes on from there")
                raise
            finally:
                if output.backup:
                    progress.note(f"Earlier files are kept in {output.backup}")
            matcher.summary.seconds = time.perf_counter() - start
    return matcher.summary


def _format(request: PairsRequest) -> Format:
    if request.format == "colmap":
        from matchserve.photo_sets.formats.colmap import Colmap

        return Colmap(**{"camera_mode": "auto" if request.source.is_dir() else "single", **request.cameras})
    for name in request.cameras:
        raise InputError(f"--{name.replace('_', '-')} is for --format colmap; add that, or leave it out")
    if request.format == "hloc":
        from matchserve.photo_sets.formats.hloc import Hloc

        return Hloc()
    from matchserve.photo_sets.formats.npz import Npz

    return Npz()


def _photo_set(request: PairsRequest, folder: Path, frames: list[str] | None, progress: Progress) -> pairing.PhotoSet:
    if request.pairs:
        listed = read_pairs(request.pairs, folder, progress)
        turns = turns_by_photo(listed, request.pairs)
        return pairing.PhotoSet(folder, list(turns), pairing.listed(pair.names for pair in listed), turns)
    chosen = pairing.exhaustive if request.exhaustive else pairing.sequential(request.sequential)
    return pairing.PhotoSet(folder, frames or find_photos(folder, progress), chosen)
