"""`matchserve pairs` with its model open already, in this process or with `--triton` in a server of its own.

As for the peers, starting Python, importing and a first small job are not timed.
"""

import contextlib
import importlib
import sys

import cv2
import numpy as np

from matchserve.matcher import Matcher
from matchserve.photo_sets.job import match_photo_set
from matchserve.photo_sets.model import LEARNED_KEYPOINTS
from matchserve.photo_sets.progress import Progress, some_of
from matchserve_cli import pairs
from matchserve_cli.main import parse
from matchserve_runtime.engines import tf32
from matchserve_server.launch.search_paths import forestall_empty_entry
from sfm.worker import Message, serve

IMPORTED_ON_USE = ("formats.colmap", "formats.hloc")


def warm_up(matcher: Matcher, model: str) -> None:
    """A model in this process prepares its kernels at their first use, as a server does when it starts."""
    blots = cv2.resize(np.random.default_rng(0).integers(0, 256, (120, 160, 3), np.uint8), (1600, 1200))
    features = matcher.extract(cv2.imencode(".jpg", blots)[1].tobytes(), model, max_keypoints=LEARNED_KEYPOINTS)
    matcher.match_features(features, features, model)


def run(opening: list[str]) -> None:
    """`opening` has the command's options that say which model runs, and where."""
    tf32.claim_process()
    forestall_empty_entry()
    for name in IMPORTED_ON_USE:
        importlib.import_module(f"matchserve.photo_sets.{name}")
    with pairs.connector(parse(["pairs", ".", "--out=.", *opening]))() as opened:
        warm_up(*opened)

        def do(job: Message) -> Message:
            options = parse(["pairs", job["images"], "--out", job["out"], "--format", job["format"], *job["options"]])
            progress = Progress(bars=False)
            summary = match_photo_set(pairs.request_of(options), lambda: contextlib.nullcontext(opened), progress)
            print(f"{job['out']}: {summary.matches} matches", *summary.report(), sep="\n", flush=True)
            if progress.skipped:
                sys.exit(f"skipped {some_of(progress.skipped)}")
            return {"note": ", ".join(f"{phase} {seconds:.2f} s" for phase, seconds in progress.seconds.items())}

        serve(do)


if __name__ == "__main__":
    run(sys.argv[1:])
