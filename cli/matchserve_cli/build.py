"""Build a model and install it in a Triton model repository."""

import argparse

from matchserve_builder.default_model import DEFAULT_PRESET
from matchserve_cli import exports
from matchserve_cli.common import add_overwrite_option, add_repository_option, user_path, version_number
from matchserve_runtime.errors import BadInput


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "preset",
        nargs="?",
        metavar="PRESET",
        help=f"one of those listed below (default: {DEFAULT_PRESET})",
    )
    parser.add_argument(
        "--weights",
        type=user_path,
        metavar="DIR",
        help="a folder with the authors' .pth files or a hub snapshot (default: download from the Hugging Face hub)",
    )
    parser.add_argument("--name", help="the model's name in Triton (default: the preset's)")
    parser.add_argument(
        "--version", type=version_number, metavar="N", help="add this version beside the others; the highest is served"
    )
    add_repository_option(parser)
    exports.add_engine_options(parser)
    parser.add_argument("--precision", choices=["fp16", "fp32"], help="default: fp16 for TensorRT, else fp32")
    parser.add_argument(
        "--no-kernels", action="store_true", help="let TensorRT run all of each network, without our fused kernels"
    )
    parser.add_argument("--force", action="store_true", help="build even if nothing has changed")
    add_overwrite_option(parser)
    exports.add_arguments(parser)
    # Importing the presets loads ONNX and OpenCV, so that waits until this command's help is asked for.
    format_options = parser.format_help
    parser.format_help = lambda: f"{format_options()}\npresets:\n{_presets_help()}"  # type: ignore[method-assign]


def _presets_help() -> str:
    try:
        from matchserve_builder.families import PRESETS
    except ImportError:
        return "  They are listed once the builder is installed: run `pip install '.[cpu]'` in the checkout.\n"
    terms = {True: "", False: " (non-commercial use only)"}
    return "".join(f"  {name:<21} {preset.summary}{terms[preset.commercial]}\n" for name, preset in PRESETS.items())


def run(options: argparse.Namespace) -> None:
    if exports.are_given(options):
        if options.preset is not None or options.weights is not None:
            raise BadInput(
                "--extractor and --matcher take the place of a preset and its --weights; give one or the other"
            )
        from matchserve_builder.exports.build import ExportsRequest, build_exports

        build_exports(options.repository, **exports.request_fields(options, ExportsRequest))
        return
    from matchserve_builder.build import build
    from matchserve_builder.request import Request

    preset = DEFAULT_PRESET if options.preset is None else options.preset
    build(preset, options.repository, weights=options.weights, **exports.request_fields(options, Request))
