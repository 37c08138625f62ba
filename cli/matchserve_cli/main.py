"""Corresponding points between photos, as a service."""

import argparse
import importlib.metadata
import io
import os
import sys
from collections.abc import Sequence

from matchserve_cli import bench, build, convert, doctor, evaluate, match, pairs, plugins, serve, versions
from matchserve_cli.common import DEFAULT_REPOSITORY, say
from matchserve_cli.interrupts import unwind_on_signals
from matchserve_runtime.engines import tf32
from matchserve_runtime.errors import BadInput, Failure, remedies_for
from matchserve_runtime.store.replacement import recover
from matchserve_server.launch.search_paths import forestall_empty_entry

COMMANDS = {
    "build": build,
    "convert": convert,
    "plugins": plugins,
    "serve": serve,
    "versions": versions,
    "match": match,
    "pairs": pairs,
    "eval": evaluate,
    "bench": bench,
    "doctor": doctor,
}
DONE, FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


def parser() -> argparse.ArgumentParser:
    # With abbreviations, adding an option later could break a command that works today.
    top = argparse.ArgumentParser(prog="matchserve", description=__doc__, allow_abbrev=False)
    top.add_argument("--version", action="version", version=f"matchserve {importlib.metadata.version('matchserve')}")
    commands = top.add_subparsers(required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return top


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    return parser().parse_args(_with_resize_joined(arguments))


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(sys.argv[1:] if arguments is None else arguments)
    unwind_on_signals()
    tf32.claim_process()
    forestall_empty_entry()
    # OpenCV would warn of a damaged photo just before our own message does.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "ERROR")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with remedies_for(None if options.repository == DEFAULT_REPOSITORY else options.repository):
            recover(options.repository)
            options.run(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python must not try the pipe again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except Exception as error:
        if os.environ.get("MATCHSERVE_TRACEBACK"):
            raise
        status, message = _explain(error)
        say(f"matchserve: {message}")
        return status
    return DONE


def _with_resize_joined(arguments: Sequence[str]) -> list[str]:
    """`--resize W H` as `--resize WxH`. With nargs="+", argparse would take the photos after it for sizes."""
    words: list[str] = []
    for word in arguments:
        if words[-2:-1] == ["--resize"] and word.isdecimal():
            word = f"{words.pop()}x{word}"
        words.append(word)
    return words


def _explain(error: Exception) -> tuple[int, str]:
    if isinstance(error, ModuleNotFoundError):
        return FAILED, (
            f"this needs the builder and the server, and {error.name} is not installed; "
            "run `pip install '.[cpu]'` in the matchserve checkout ('.[rtx]' for a GPU, or '.[local]' if you "
            "will start no server), or give --url"
        )
    from matchserve import InputError, MatchserveError

    if isinstance(error, BadInput | InputError):
        return BAD_INPUT, str(error)
    if isinstance(error, Failure | MatchserveError):
        return FAILED, str(error)
    if isinstance(error, OSError):
        return FAILED, f"{error}; check the path, its permissions and the free space"
    return FAILED, f"unexpected {error!r}; set MATCHSERVE_TRACEBACK=1 to see where, and report it"
