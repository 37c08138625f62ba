"""Turn any ONNX model into a checked plan and a Triton model."""

import argparse

from matchserve_cli.common import add_overwrite_option, add_repository_option, user_path
from matchserve_cli.exports import add_engine_options, request_fields


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=user_path, metavar="F.onnx", help="the model")
    parser.add_argument("--name", help="the model's name in Triton (default: the file's)")
    add_repository_option(parser)
    add_engine_options(parser)
    parser.add_argument("--precision", choices=["fp16", "fp32"], default="fp32", help="default: fp32")
    parser.add_argument(
        "--shape",
        dest="shapes",
        action="append",
        default=[],
        metavar="INPUT:MIN:OPT:MAX",
        help="the shapes of an input that varies, such as image:1x1x64x64:1x1x480x640:1x1x1200x1600",
    )
    parser.add_argument(
        "--values",
        action="append",
        default=[],
        metavar="INPUT:MIN:OPT:MAX",
        help="the values of an integer input that decides a shape, such as k:1:100:1000",
    )
    parser.add_argument(
        "--inputs",
        action="append",
        default=[],
        type=user_path,
        metavar="F.npz",
        help="a sample to check on, and to take shapes from; may be repeated (default: random inputs)",
    )
    parser.add_argument(
        "--keep-inputs", action="store_true", help="store --inputs in the repository, for the check at each load"
    )
    parser.add_argument(
        "--scatternd",
        choices=["auto", "plugin", "native"],
        default="auto",
        help="who computes ScatterND and ScatterElements (default: auto, the engine's own layer where it is exact)",
    )
    parser.add_argument("--tolerance", type=float, help="the relative error allowed (default: 0.001, or 0.02 in fp16)")
    parser.add_argument("--force", action="store_true", help="convert even if nothing has changed")
    add_overwrite_option(parser)


def run(options: argparse.Namespace) -> None:
    from matchserve_builder.convert.convert import ConvertRequest, convert

    convert(options.file, options.repository, **request_fields(options, ConvertRequest))
