"""Match many pairs of photos, or of a video's frames, for SuperGlue's tools, hloc or COLMAP."""

import argparse
import os
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING

from matchserve_cli import serving
from matchserve_cli.common import count, require_none_skipped, user_path
from matchserve_runtime.errors import BadInput

if TYPE_CHECKING:
    from matchserve.photo_sets.job import Connect
    from matchserve.photo_sets.request import PairsRequest

CAMERA_OPTIONS = ("camera_mode", "camera_model", "camera_params", "intrinsics")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Here --max-keypoints is 4096 by default, or 8192 for sift, as a reconstruction needs."
    parser.add_argument("source", type=user_path, metavar="IMAGE_DIR", help="a folder of photos, or a video file")
    which = parser.add_argument_group("which pairs, by one or several of these")
    which.add_argument("--exhaustive", action="store_true", help="every photo with every other")
    which.add_argument("--similar", type=_positive, metavar="K", help="every photo with the K that look most like it")
    which.add_argument("--nearby", type=_positive, metavar="K", help="every photo with the K nearest by GPS")
    which.add_argument(
        "--sequential", type=_positive, metavar="N", help="every photo with the N after it, and a rig's cameras by name"
    )
    which.add_argument("--pairs", type=user_path, metavar="FILE", help="a list with two photos' names on each line")
    parser.add_argument("--queries", type=user_path, metavar="DIR", help="match these new photos against the set only")
    parser.add_argument("--masks", type=user_path, metavar="DIR", help="no keypoints where DIR/NAME.png is black")
    parser.add_argument(
        "--features", type=user_path, metavar="FILE", help="match those in hloc's features.h5 or a COLMAP database"
    )
    parser.add_argument(
        "--rotation", choices=["auto", "none"], help="auto settles an angle for each photo (default: auto)"
    )
    parser.add_argument(
        "--plot",
        type=user_path,
        nargs="?",
        const=True,
        metavar="FILE",
        help="draw the match graph (default: match_graph.png in --out)",
    )
    parser.add_argument("--out", type=user_path, required=True, metavar="DIR", help="a run into it resumes the last")
    parser.add_argument("--format", choices=["npz", "hloc", "colmap"], default="npz", help="default: npz")
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace results of other settings, start database.db or the .h5 files afresh, and back up what is yours",
    )
    parser.add_argument("--every", type=_positive, metavar="N", help="take every Nth frame of a video (default: 1)")
    serving.add_arguments(parser)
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
    cameras.add_argument(
        "--intrinsics",
        type=user_path,
        metavar="FILE",
        help="known cameras: NAME MODEL WIDTH HEIGHT PARAMS... on each line (default: guessed)",
    )
    serving.add_client_arguments(parser)


def _positive(text: str) -> int:
    if not (text.strip().isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def connector(options: argparse.Namespace) -> "Connect":
    """The options are checked now, and the model is opened when the result is called."""
    return partial(serving.matcher_for, options, serving.client_options(options), serving.ROLES_FOR_SETS)


def request_of(options: argparse.Namespace) -> "PairsRequest":
    from matchserve.photo_sets.request import PairsRequest

    given = {name: value for name, value in vars(options).items() if value is not None}
    return PairsRequest(
        **{field.name: given[field.name] for field in fields(PairsRequest) if field.name in given},
        cameras={name: given[name] for name in CAMERA_OPTIONS if name in given},
        settings=serving.checked_settings(options),
    )


def run(options: argparse.Namespace) -> None:
    from matchserve.photo_sets.job import match_photo_set
    from matchserve.photo_sets.progress import Progress

    # OpenCV reads this when it first opens a video. FFmpeg's own complaints would bury ours.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    progress = Progress(bars=not options.no_progress)
    done = match_photo_set(request_of(options), connector(options), progress)
    print(f"{count(done.matches, 'match', 'matches')} in {count(done.pairs, 'pair')} of {count(done.photos, 'photo')}")
    if done.photos_reused:
        reused = f"{count(done.photos_reused, 'photo')} and {count(done.pairs_reused, 'pair')}"
        print(f"{reused} were done by an earlier run")
    print(f"{done.model.name} ({done.model.info.computed_by}), {done.seconds:.2f} s")
    print(*done.report(), f"Saved {options.out}", sep="\n")
    if options.source.is_file() and (fault := progress.skipped.get(options.source.name)):
        raise BadInput(f"{options.source} {fault}")
    require_none_skipped(progress.skipped)
