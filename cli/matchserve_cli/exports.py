"""The options that bring a user's own extractor and matcher to `build` and `match`."""

import argparse
import dataclasses
from functools import partial
from typing import Any

from matchserve_cli.common import say, user_path
from matchserve_runtime.errors import BadInput


def add_engine_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--engine",
        choices=["auto", "tensorrt", "tensorrt-rtx", "onnxruntime"],
        default="auto",
        help="what runs the model (default: auto, which takes TensorRT where there is a GPU)",
    )
    parser.add_argument(
        "--backend",
        choices=["python", "tensorrt"],
        default="python",
        help="Triton's backend for the plans; tensorrt is the stock one in NVIDIA's image (default: python)",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("your own ONNX models")
    group.add_argument("--extractor", type=user_path, metavar="F.onnx", help="from an image to keypoints or dense maps")
    group.add_argument("--matcher", type=user_path, metavar="F.onnx", help="from two sets of features to matches")
    group.add_argument(
        "--tensor",
        dest="tensors",
        action="append",
        default=[],
        metavar="NAME=ROLE",
        help="what a tensor holds, where its name and shape do not say; may be repeated",
    )
    group.add_argument(
        "--keypoint-frame",
        choices=["pixels", "superglue", "lightglue", "per-axis"],
        help="how keypoints are normalised for a matcher that takes no image size",
    )
    group.add_argument(
        "--pixel-range",
        type=int,
        choices=[1, 255],
        help="the value of white for an extractor that takes floats (default: 255 if it divides by that, else 1)",
    )


def are_given(options: argparse.Namespace) -> bool:
    given = options.extractor is not None or options.matcher is not None
    if not given and (options.tensors or options.keypoint_frame or options.pixel_range):
        raise BadInput("--tensor, --keypoint-frame and --pixel-range describe an --extractor or --matcher; give one")
    return given


def build_for_match(options: argparse.Namespace) -> str | None:
    """Build the files that `match` was given, if any, and return the model's name."""
    if not are_given(options):
        return None
    if options.url is not None:
        raise BadInput("a running server cannot be given files; `matchserve build` them there, or leave out --url")
    if options.extractor is None:
        raise BadInput("a matcher alone takes features, not images; give --extractor too")
    from matchserve_builder.exports.build import ExportsRequest, build_exports

    fields = request_fields(options, ExportsRequest) | {"name": options.model, "report": say}
    return build_exports(options.repository, replace=False, **fields).name


def request_fields(options: argparse.Namespace, request: type[Any]) -> dict[str, Any]:
    """The options that are fields of this kind of build request, with progress going to standard output."""
    names = {field.name for field in dataclasses.fields(request)}
    return {name: getattr(options, name) for name in names & vars(options).keys()} | {
        "report": partial(print, flush=True)
    }
