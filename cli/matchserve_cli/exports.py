"""The options that bring a user's own extractor and matcher to `build` and `match`."""

import argparse
from collections.abc import Callable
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
        action="append",
        default=[],
        metavar="NAME=ROLE",
        help="what a tensor holds, where its name and shape do not say; may be repeated",
    )
    group.add_argument(
        "--keypoint-frame",
        choices=["pixels", "superglue", "lightglue"],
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
    if not given and (options.tensor or options.keypoint_frame or options.pixel_range):
        raise BadInput("--tensor, --keypoint-frame and --pixel-range describe an --extractor or --matcher; give one")
    return given


def build(options: argparse.Namespace, report: Callable[[str], object], **choices: Any) -> None:
    if options.preset is not None or options.weights is not None:
        raise BadInput("--extractor and --matcher take the place of a preset and its --weights; give one or the other")
    _build(options, options.name, report, **choices)


def build_for_match(options: argparse.Namespace) -> str | None:
    """Build the files that `match` was given, if any, and return the model's name."""
    if not are_given(options):
        return None
    if options.url is not None:
        raise BadInput("a running server cannot be given files; `matchserve build` them there, or leave out --url")
    if options.extractor is None:
        raise BadInput("a matcher alone takes features, not images; give --extractor too")
    return _build(options, options.model, say, replace=False)


def _build(options: argparse.Namespace, name: str | None, report: Callable[[str], object], **choices: Any) -> str:
    from matchserve_builder.exports.build import build_exports

    return build_exports(
        options.repository,
        extractor=options.extractor,
        matcher=options.matcher,
        name=name,
        tensors=options.tensor,
        keypoint_frame=options.keypoint_frame,
        pixel_range=options.pixel_range,
        report=report,
        **choices,
    ).name
