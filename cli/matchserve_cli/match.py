"""Find the corresponding points of two photos."""

import argparse
import contextlib
import json
import time
from collections.abc import Iterable

from matchserve_cli import exports, serving
from matchserve_cli.common import add_output_options, require_usable_outputs, user_path
from matchserve_runtime.errors import BadInput
from matchserve_runtime.settings import AUTO, ROTATIONS
from matchserve_runtime.store.repository import Role


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image0", type=user_path, metavar="A", help="an image file")
    parser.add_argument("image1", type=user_path, metavar="B", help="another")
    serving.add_arguments(parser)
    parser.add_argument(
        "--rotation",
        choices=ROTATIONS,
        default=AUTO,
        help="auto tries quarter turns of B where the upright result is weak (default: auto)",
    )
    parser.add_argument(
        "--verify",
        choices=["homography", "fundamental", "essential"],
        help="find this model and its inliers, and with essential the relative pose",
    )
    parser.add_argument(
        "--verify-threshold",
        type=float,
        metavar="PIXELS",
        help="the largest error of an inlier (default: 3 of the detector's pixels for homography, otherwise 1.5)",
    )
    parser.add_argument(
        "--intrinsics",
        type=_intrinsics,
        action="append",
        metavar="FX,FY,CX,CY",
        help="for essential, in pixels: once for both photos, or once for each",
    )
    add_output_options(parser, "F.npz", "the matches as SuperGlue's script does", "the matches")
    parser.add_argument("--json", action="store_true", help="print the whole result as JSON instead of a summary")
    exports.add_arguments(parser)
    serving.add_client_arguments(parser)


def _intrinsics(text: str) -> list[float]:
    with contextlib.suppress(ValueError):
        if len(numbers := [float(word) for word in text.replace(",", " ").split()]) == 4:
            return numbers
    raise argparse.ArgumentTypeError(f"{text!r} is not four numbers; give FX,FY,CX,CY, such as 1200,1200,639.5,479.5")


def run(options: argparse.Namespace) -> None:
    from PIL import Image

    from matchserve import plot_matches
    from matchserve.errors import BadImage
    from matchserve.images import encode
    from matchserve.results import summary_of

    # Whatever can be found wrong without a server is found before one is started.
    settings, connection = serving.checked_settings(options), serving.client_options(options)
    paths = {"image0": options.image0, "image1": options.image1}
    image0, image1 = (encode(path, str(path)) for path in paths.values())
    require_usable_outputs(options, paths.values(), "arrays", ".npz")
    _check_verification(options)

    own = exports.build_for_match(options)
    with serving.matcher_for(options, connection, [Role.MATCH], own) as (client, model):
        start = time.perf_counter()
        try:
            matches = client.match(image0, image1, model, rotation=options.rotation, **settings)
        except BadImage as error:
            raise BadImage(str(paths[error.image]), error.problem) from error
        milliseconds = (time.perf_counter() - start) * 1000

    geometry = None
    if options.verify:
        geometry = matches.verify(options.verify, threshold=options.verify_threshold, intrinsics=options.intrinsics)
    if options.out:
        matches.save(options.out, geometry)
    if options.plot:
        # The server has already held these images to its own, higher limit.
        Image.MAX_IMAGE_PIXELS = None
        plot_matches(image0, image1, matches, options.plot, geometry)
    if options.json:
        print(json.dumps(matches.to_dict() | ({} if geometry is None else {"geometry": geometry.to_dict()})))
        return
    print(summary_of(matches))
    print(f"{matches.model} ({matches.computed_by}), {milliseconds:.0f} ms")
    if geometry is not None:
        print(geometry)
        _print_rows(() if geometry.matrix is None else geometry.matrix)
        if geometry.rotation is not None and geometry.translation is not None:
            print("From A's camera to B's, the rotation and then the direction of the translation")
            _print_rows([*geometry.rotation, geometry.translation])
    for path in filter(None, (options.out, options.plot)):
        print(f"Saved {path}")


def _print_rows(rows: Iterable[Iterable[float]]) -> None:
    for row in rows:
        print("".join(f"{number:17.8g}" for number in row))


def _check_verification(options: argparse.Namespace) -> None:
    import numpy as np

    from matchserve.geometry import estimate
    from matchserve.pose import cameras_from

    if (options.verify == "essential") != bool(options.intrinsics):
        raise BadInput("--verify essential and --intrinsics go together; give both, or neither")
    if options.verify:
        # With no points, this only checks the arguments and that OpenCV is there.
        cameras = cameras_from(options.intrinsics) if options.intrinsics else None
        estimate(options.verify, np.empty((0, 2)), np.empty((0, 2)), options.verify_threshold, cameras=cameras)
    elif options.verify_threshold is not None:
        raise BadInput("--verify-threshold is for --verify; add --verify homography or --verify fundamental")
