"""Find the corresponding points of two photos."""

import argparse
import json
import time

from matchserve_cli import exports, serving
from matchserve_cli.common import add_output_options, require_usable_outputs, user_path
from matchserve_runtime.errors import BadInput
from matchserve_runtime.store.repository import Role


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image0", type=user_path, metavar="A", help="an image file")
    parser.add_argument("image1", type=user_path, metavar="B", help="another")
    serving.add_arguments(parser)
    serving.add_client_arguments(parser)
    parser.add_argument("--verify", choices=["homography", "fundamental"], help="find this model and its inliers")
    parser.add_argument("--verify-threshold", type=float, metavar="PIXELS", help="the largest error of an inlier")
    add_output_options(parser, "F.npz", "the matches as SuperGlue's script does", "the matches")
    parser.add_argument("--json", action="store_true", help="print the whole result as JSON instead of a summary")
    exports.add_arguments(parser)


def run(options: argparse.Namespace) -> None:
    from PIL import Image

    from matchserve import Client, plot_matches
    from matchserve.errors import BadImage
    from matchserve.images import encode

    # Whatever can be found wrong without a server is found before one is started.
    settings, connection = serving.checked_settings(options), serving.client_options(options)
    paths = {"image0": options.image0, "image1": options.image1}
    image0, image1 = (encode(path, str(path)) for path in paths.values())
    require_usable_outputs(options, paths.values(), "arrays", ".npz")
    _check_verification(options)

    own = exports.build_for_match(options)
    with serving.server_for(options, [Role.MATCH], own) as (url, model), Client(url, **connection) as client:
        start = time.perf_counter()
        try:
            matches = client.match(image0, image1, model, **settings)
        except BadImage as error:
            raise BadImage(str(paths[error.image]), error.problem) from error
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
