"""Match many pairs of photos, or of a video's frames, for SuperGlue's tools, hloc or COLMAP."""

import argparse
import time
from pathlib import Path
from typing import TYPE_CHECKING

from matchserve_cli import serving
from matchserve_cli.common import count, require_none_skipped, say, user_path
from matchserve_runtime.errors import BadInput

if TYPE_CHECKING:
    from matchserve.photo_sets.formats import Format
    from matchserve.photo_sets.pairing import PhotoSet
    from matchserve.photo_sets.progress import Progress

CAMERA_OPTIONS = ("camera_mode", "camera_model", "camera_params")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=user_path, metavar="IMAGE_DIR", help="a folder of photos, or a video file")
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--pairs", type=user_path, metavar="FILE", help="a list with two photos' names on each line")
    which.add_argument("--exhaustive", action="store_true", help="every photo with every other")
    which.add_argument("--sequential", type=_positive, metavar="N", help="every photo with the N after it")
    parser.add_argument("--out", type=user_path, required=True, metavar="DIR", help="a run into it resumes the last")
    parser.add_argument("--format", choices=["npz", "hloc", "colmap"], default="npz", help="default: npz")
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace results of other settings, start database.db or the .h5 files afresh, and back up what is yours",
    )
    parser.add_argument("--every", type=_positive, metavar="N", help="take every Nth frame of a video (default: 1)")
    serving.add_arguments(parser)
    serving.add_client_arguments(parser)
    parser.add_argument(
        "--in-flight", type=_positive, metavar="N", help="pairs at once (default: four of the server's batches)"
    )
    parser.add_argument("--no-progress", action="store_true", help="show no progress bars")
    cameras = parser.add_argument_group("cameras, for --format colmap")
    cameras.add_argument(
        "--camera-mode",
        choices=["auto", "single", "per-folder", "per-image"],
        help="which photos share a camera (default: single for a video, else auto, which goes by EXIF)",
    )
    cameras.add_argument("--camera-model", metavar="NAME", help="one of COLMAP's (default: SIMPLE_RADIAL)")
    cameras.add_argument("--camera-params", metavar="A,B,...", help="its parameters (default: guessed from EXIF)")


def _positive(text: str) -> int:
    if not (text.strip().isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def run(options: argparse.Namespace) -> None:
    from matchserve import Client
    from matchserve.photo_sets.adoption import adopt
    from matchserve.photo_sets.claim import Claim, Video
    from matchserve.photo_sets.frames import FRAMES
    from matchserve.photo_sets.output import file_digest, open_output
    from matchserve.photo_sets.progress import Progress
    from matchserve.photo_sets.run import Run

    # Whatever can be found wrong without a server is found before one is started, and before --out is made.
    settings, progress = serving.checked_settings(options), Progress(bars=not options.no_progress)
    connection = serving.client_options(options)
    is_video = _is_video(options)
    form = _format(options, is_video)
    photos, video, fault = None, None, None
    if is_video:
        from matchserve.photo_sets.video import require_video, save_frames

        require_video(options.source)
        video = Video(file_digest(options.source), options.every or 1)
    else:
        photos = _photo_set(options, options.source, None, progress)
        form.check(photos.names)

    with open_output(options.out) as output:
        adopt(output, progress)
        claim = Claim(output, form, progress, video, overwrite=options.overwrite)
        claim.require_free(photos)
        with (
            serving.server_for(options, serving.ROLES_FOR_SETS) as (url, model),
            Client(url, **connection) as client,
        ):
            work, start = Run(client, model, settings, claim, progress, options.in_flight), time.perf_counter()
            try:
                if photos is None:
                    claim.clear()
                    frames = save_frames(options.source, options.every or 1, output, progress)
                    if fault := frames.fault:
                        progress.skipped[options.source.name] = fault
                    photos = _photo_set(options, options.out / FRAMES, frames.names, progress)
                work.complete(photos)
            except (KeyboardInterrupt, ConnectionError, TimeoutError):
                say("\nStopped. What is done is kept, and the same command goes on from there")
                raise
            finally:
                if output.backup:
                    say(f"Earlier files are kept in {output.backup}")
            seconds = time.perf_counter() - start

    print(f"{count(work.matches, 'match', 'matches')} in {count(work.pairs, 'pair')} of {count(work.photos, 'photo')}")
    if work.photos_reused:
        print(
            f"{count(work.photos_reused, 'photo')} and {count(work.pairs_reused, 'pair')} were done by an earlier run"
        )
    print(f"{work.model} ({work.computed_by}), {seconds:.2f} s")
    print(f"Saved {options.out}")
    if fault:
        raise BadInput(f"{options.source} {fault}")
    require_none_skipped(progress.skipped)


def _is_video(options: argparse.Namespace) -> bool:
    source: Path = options.source
    if not source.exists():
        raise BadInput(f"{source} does not exist; give a folder of photos, or a video file")
    if source.is_dir() and options.every:
        raise BadInput(f"--every is for a video, and {source} is a folder; leave it out")
    return not source.is_dir()


def _format(options: argparse.Namespace, is_video: bool) -> "Format":
    cameras = {name: value for name in CAMERA_OPTIONS if (value := getattr(options, name)) is not None}
    if options.format == "colmap":
        from matchserve.photo_sets.formats.colmap import Colmap

        return Colmap(**{"camera_mode": "single" if is_video else "auto"} | cameras)
    if cameras:
        raise BadInput(f"--{next(iter(cameras)).replace('_', '-')} is for --format colmap; add that, or leave it out")
    if options.format == "hloc":
        from matchserve.photo_sets.formats.hloc import Hloc

        return Hloc()
    from matchserve.photo_sets.formats.npz import Npz

    return Npz()


def _photo_set(options: argparse.Namespace, folder: Path, frames: list[str] | None, progress: "Progress") -> "PhotoSet":
    from matchserve.photo_sets import pairing
    from matchserve.photo_sets.folder import find_photos
    from matchserve.photo_sets.pairs_file import read_pairs, turns_by_photo

    if options.pairs:
        listed = read_pairs(options.pairs, folder, progress)
        turns = turns_by_photo(listed, options.pairs)
        return pairing.PhotoSet(folder, list(turns), pairing.listed(pair.names for pair in listed), turns)
    chosen = pairing.exhaustive if options.exhaustive else pairing.sequential(options.sequential)
    return pairing.PhotoSet(folder, frames or find_photos(folder, progress), chosen)
