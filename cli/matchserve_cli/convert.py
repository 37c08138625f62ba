"""Turn any ONNX model into a checked Triton model, or into one plan or graph for other tools."""

import argparse

from matchserve_cli.common import add_overwrite_option, add_repository_option, user_path
from matchserve_cli.exports import add_engine_options, request_fields
from matchserve_runtime.errors import BadInput

TRTEXEC_FLAGS = ("shapes", "minShapes", "optShapes", "maxShapes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=user_path, metavar="F.onnx", help="the model")
    parser.add_argument("--name", help="the model's name in Triton (default: the file's)")
    add_repository_option(parser)
    parser.add_argument(
        "--out",
        type=user_path,
        metavar="F.plan|F.onnx",
        help="write one plan, or the repaired model, and no Triton model",
    )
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
    for flag in TRTEXEC_FLAGS:
        parser.add_argument(
            f"--{flag}",
            action="append",
            default=[],
            dest=f"trtexec_{flag}",
            metavar="INPUT:SHAPE,...",
            help="as in trtexec",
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
        metavar="FILE",
        help="samples to check on, as .npz, .npy, Polygraphy's JSON or a photo; may be repeated (default: random ones)",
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
    parser.add_argument(
        "--plugins",
        type=user_path,
        metavar="DIR",
        help="for --out or --backend tensorrt, what `matchserve plugins` wrote",
    )
    parser.add_argument("--embed-plugins", action="store_true", help="store that library inside the plan of --out")
    parser.add_argument("--no-batching", action="store_true", help="run each request alone, whatever its rows allow")
    parser.add_argument("--tolerance", type=float, help="the relative error allowed (default: 0.001, or 0.02 in fp16)")
    parser.add_argument("--force", action="store_true", help="convert even if nothing has changed")
    add_overwrite_option(parser)


def run(options: argparse.Namespace) -> None:
    from matchserve_builder.convert.convert import ConvertRequest, convert
    from matchserve_builder.convert.export import export

    fields = request_fields(options, ConvertRequest) | {"shapes": [*options.shapes, *_trtexec_shapes(options)]}
    if options.out:
        export(options.file, options.out, embed_plugins=options.embed_plugins, **fields)
    elif options.embed_plugins:
        raise BadInput("--embed-plugins stores a library inside a plan; give --plugins and --out F.plan")
    else:
        convert(options.file, options.repository, **fields)


def _trtexec_shapes(options: argparse.Namespace) -> list[str]:
    """Its flags as those of --shape. As in trtexec, the usual shape is needed, and alone it is also both ends."""
    only, low, usual, high = (_by_input(flag, getattr(options, f"trtexec_{flag}")) for flag in TRTEXEC_FLAGS)
    usual = only | usual
    for name in low | high:
        if not (name in low and name in usual and name in high):
            raise BadInput(f"{name} lacks one of --minShapes, --optShapes and --maxShapes; give it in all three")
    return [f"{name}:{low.get(name, shape)}:{shape}:{high.get(name, shape)}" for name, shape in usual.items()]


def _by_input(flag: str, lists: list[str]) -> dict[str, str]:
    shapes = {}
    for entry in (entry.strip() for text in lists for entry in text.split(",") if entry.strip()):
        # A name may hold colons itself, and is then often in single quotes.
        name, _, shape = entry.rpartition(":")
        if not name:
            raise BadInput(f"cannot read {entry} in --{flag}; write it like --{flag}=image:1x3x480x640,mask:1x480x640")
        shapes[name.strip("'")] = shape.removeprefix("scalar")
    return shapes
