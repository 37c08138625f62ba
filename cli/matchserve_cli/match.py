"""Find the corresponding points of two photos."""

import argparse
import json
import time
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from matchserve_cli import exports, serving
from matchserve_cli.common import user_path
from matchserve_runtime.errors import BadInput
from matchserve_runtime.files import require_writable
from matchserve_runtime.store.repository import Role


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image0", type=user_path, metavar="A", help="an image file")
    parser.add_argument("image1", type=user_path, metavar="B", help="another")
    serving.add_arguments(parser)
    serving.add_client_arguments(parser)
    parser.add_argument("--verify", choices=["homography", "fundamental"], help="find this model and its inliers")
    parser.add_argument("--verify-threshold", type=float, metavar="PIXELS", help="the largest error of an inlier")
    parser.add_argument("--out", type=_file_path, metavar="F.npz", help="save the matches as SuperGlue's script does")
    parser.add_argument("--plot", type=_file_path, metavar="F.png", help="draw the matches, as PNG, JPEG, PDF or SVG")
    parser.add_argument("--json", action="store_true", help="print the whole result as JSON instead of a summary")
    exports.add_arguments(parser)


def _file_path(text: str) -> Path:
    if text.endswith("/"):
        raise argparse.ArgumentTypeError(f"{text} is a folder; give a file name")
    return user_path(text)


def join_resize(arguments: Sequence[str]) -> list[str]:
    """`--resize W H` as one word. An option with a varying number of values would swallow the photos after it."""
    words = list(arguments)
    for index, word in enumerate(words):
        if word == "--resize":
            numbers = list(takewhile(lambda value: value.lstrip("-").isdecimal(), words[index + 1 :]))
            if numbers:
                words[index : index + 1 + len(numbers)] = [f"--resize={'x'.join(numbers)}"]
    return words


def run(options: argparse.Namespace) -> None:
    from PIL import Image

    from matchserve import Client, InputError, plot_matches
    from matchserve.images import encode

    # Whatever can be found wrong without a server is found before one is started.
    settings, connection = serving.checked_settings(options), serving.client_options(options)
    paths = {"image0": options.image0, "image1": options.image1}
    image0, image1 = (encode(path, str(path)) for path in paths.values())
    _check_outputs(options)
    _check_verification(options)

    own = exports.build_for_match(options)
    with serving.server_for(options, [Role.MATCH], own) as (url, model), Client(url, **connection) as client:
        start = time.perf_counter()
        try:
            matches = client.match(image0, image1, model, **settings)
        except InputError as error:
            subject, _, rest = str(error).partition(" ")
            raise InputError(f"{paths.get(subject, subject)} {rest}") from error
        milliseconds = (time.perf_counter() - start) * 1000

    geometry = matches.verify(options.verify, threshold=options.verify_threshold) if options.verify else None
    if options.out:
        matches.save(options.out, geometry)
    if options.plot:
        # The server has already held these images to its own, higher limit.
        Image.MAX_IMAGE_PIXELS = None
        plot_matches(image0, image1, matches, options.plot, geometry)
    if options.json:
        print(json.dumps(matches.to_dict() | ({} if geometry is None else {"geometry": geometry.to_dict()})))
        return
    print(f"{len(matches)} matches between {len(matches.keypoints0)} and {len(matches.keypoints1)} keypoints")
    print(f"{matches.model} ({matches.computed_by}), {milliseconds:.0f} ms")
    if geometry is not None:
        print(geometry)
        for row in () if geometry.matrix is None else geometry.matrix:
            print("".join(f"{number:17.8g}" for number in row))
    for path in filter(None, (options.out, options.plot)):
        print(f"Saved {path}")


def _check_verification(options: argparse.Namespace) -> None:
    import numpy as np

    from matchserve.geometry import estimate

    if options.verify:
        # With no points, this only checks the threshold and that OpenCV is there.
        estimate(options.verify, np.empty((0, 2)), np.empty((0, 2)), options.verify_threshold)
    elif options.verify_threshold is not None:
        raise BadInput("--verify-threshold is for --verify; add --verify homography or --verify fundamental")


def _check_outputs(options: argparse.Namespace) -> None:
    from matchserve.plot import FORMATS, plot_format

    if options.plot:
        plot_format(options.plot)
    if options.out and options.out.suffix[1:].lower() in FORMATS:
        raise BadInput(f"--out {options.out} would hold arrays, not a picture; use --plot, or end the name in .npz")
    taken = {options.image0.resolve(), options.image1.resolve()}
    for flag, path in ("--out", options.out), ("--plot", options.plot):
        if path is None:
            continue
        if path.is_dir():
            raise BadInput(f"{flag} {path} is a folder; give a file name")
        if path.resolve() in taken:
            raise BadInput(f"{flag} {path} would overwrite another file of this command; choose another name")
        require_writable(path, flag)
        taken.add(path.resolve())
