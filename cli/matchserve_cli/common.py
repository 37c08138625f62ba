"""What the commands share."""

import argparse
import os
import sys
from collections.abc import Collection
from itertools import islice
from pathlib import Path

from matchserve_runtime.errors import BadInput
from matchserve_runtime.files import require_writable

DEFAULT_REPOSITORY = Path("model_repository")


def say(message: str) -> None:
    """Progress goes to standard error, which leaves standard output to results."""
    print(message, file=sys.stderr, flush=True)


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def require_none_skipped(names: Collection[str]) -> None:
    """The rest of the work is done, and the exit status must still say that something was wrong."""
    if names:
        listed = ", ".join(islice(names, 5)) + (", ..." if len(names) > 5 else "")
        raise BadInput(
            f"skipped {count(len(names), 'photo')} ({listed}) for the reasons above; mend and run this again"
        )


def user_path(text: str) -> Path:
    """Shells leave ~ alone after an equals sign and inside quotes."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 - Path's own raises on a name like ~draft.jpg


def version_number(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a version; give a whole number from 1 up")
    return int(text)


def add_repository_option(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--repository",
        type=user_path,
        default=DEFAULT_REPOSITORY,
        metavar="DIR",
        help="the Triton model repository (default: ./model_repository)",
    )


def add_overwrite_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="as --force, and replace edited files (after a backup) or a model from another source",
    )


def add_output_options(parser: argparse.ArgumentParser, out: str, saves: str, draws: str) -> None:
    parser.add_argument("--out", type=_file_path, metavar=out, help=f"save {saves}")
    parser.add_argument("--plot", type=_file_path, metavar="F.png", help=f"draw {draws}, as PNG, JPEG, PDF or SVG")


def _file_path(text: str) -> Path:
    if text.endswith("/"):
        raise argparse.ArgumentTypeError(f"{text} is a folder; give a file name")
    return user_path(text)


def require_usable_outputs(options: argparse.Namespace, photos: Collection[Path], holds: str, suffix: str) -> None:
    """Check --out, which `holds` something in a file with that `suffix`, and --plot."""
    from matchserve.plot import FORMATS, plot_format

    if options.plot:
        plot_format(options.plot)
    if options.out and options.out.suffix[1:].lower() in FORMATS:
        raise BadInput(f"--out {options.out} would hold {holds}, not a picture; use --plot, or end it in {suffix}")
    taken = {path.resolve() for path in photos}
    for flag, path in ("--out", options.out), ("--plot", options.plot):
        if path is None:
            continue
        if path.is_dir():
            raise BadInput(f"{flag} {path} is a folder; give a file name")
        if path.resolve() in taken:
            raise BadInput(f"{flag} {path} would overwrite another file of this command; choose another name")
        require_writable(path, flag)
        taken.add(path.resolve())
