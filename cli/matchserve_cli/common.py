"""What the commands share."""

import argparse
import os
import sys
from collections.abc import Collection
from itertools import islice
from pathlib import Path

from matchserve_runtime.errors import BadInput
from matchserve_runtime.store.repository import model_names

DEFAULT_PRESET = "sift"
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


def build_default_model(repository: Path) -> None:
    from matchserve_builder.build import build
    from matchserve_builder.triton.installer import is_taken

    # Another command may just have built it.
    if DEFAULT_PRESET in model_names(repository):
        return
    if is_taken(repository, DEFAULT_PRESET):
        raise BadInput(
            f"{repository} has a {DEFAULT_PRESET} that is incomplete or matches no images, and only a build replaces "
            f"a model; run `matchserve build {DEFAULT_PRESET}`"
        )
    say(f"{repository} has no {DEFAULT_PRESET} yet, so building it: it needs no download")
    build(DEFAULT_PRESET, repository, report=say)
    say("For SuperGlue's matches, run `matchserve build superglue-outdoor`, then match with --model superglue-outdoor")
