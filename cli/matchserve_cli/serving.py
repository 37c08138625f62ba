"""The options of the commands that call a server, and the private one that they start where none is named."""

import argparse
import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from matchserve_cli.common import DEFAULT_PRESET, add_repository_option, build_default_model, say, user_path
from matchserve_runtime.errors import BadInput
from matchserve_runtime.settings import RESIZE_FILTERS, Settings
from matchserve_runtime.store.repository import Role, model_names, roles_of, version_folder

SETTINGS = ("resize", "resize_filter", "max_keypoints", "keypoint_threshold", "match_threshold")
HEADERS_VARIABLE = "MATCHSERVE_HEADERS"
TLS_FILES = {
    "ca": "the certificate of the server's authority (default: the public ones)",
    "cert": "your certificate, for a server that asks for one",
    "key": "its key (default: in the same file)",
}
TLS_FIELDS = (*TLS_FILES, "server_name")
# Without Role.MATCH, which in a build that has no NAME~direct would load both networks a second time.
ROLES_FOR_SETS = (Role.EXTRACT, Role.FEATURES, Role.CACHED, Role.PAD, Role.MATCHER, Role.UNPAD)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="NAME", help="default: the only model there is")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--url", metavar="HOST:PORT", help="a running server (default: start a private one)")
    add_repository_option(where)
    parser.add_argument(
        "--resize",
        metavar="SIZE",
        help="-1 to keep the size, LONG_SIDE, or W H (default: shrink what is over 1600 pixels long)",
    )
    parser.add_argument(
        "--resize-filter",
        choices=RESIZE_FILTERS,
        help="how to shrink: linear gives SuperGlue's authors' pixels (default: area, and linear for eval)",
    )
    parser.add_argument("--max-keypoints", type=int, metavar="N", help="for each image, up to 4096")
    parser.add_argument("--keypoint-threshold", type=float, metavar="T", help="the weakest keypoint to keep")
    parser.add_argument("--match-threshold", type=float, metavar="T", help="the confidence that a match must exceed")
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="for a request (default: 600)")


def add_client_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("with --url, which may list several servers between commas")
    group.add_argument("--tls", action="store_true", help="encrypt, and check the server; any --tls-* implies this")
    for name, meaning in TLS_FILES.items():
        group.add_argument(f"--tls-{name}", type=user_path, metavar="FILE", help=meaning)
    group.add_argument("--tls-server-name", metavar="NAME", help="on its certificate (default: the first host)")
    group.add_argument(
        "--header",
        action="append",
        metavar="'NAME: VALUE'",
        help=f"for every request. Keep a secret in @FILE or ${HEADERS_VARIABLE}, with a header on each line",
    )
    group.add_argument("--trusted-network", action="store_true", help="let a secret header go without TLS")
    group.add_argument(
        "--reconnect-seconds", type=float, metavar="S", help="how long to wait for a server that is lost (default: 30)"
    )


def client_options(options: argparse.Namespace) -> dict[str, Any]:
    """`Client`'s keyword arguments."""
    from matchserve import Tls

    flags = ["tls", *(f"tls_{name}" for name in TLS_FIELDS), "header", "trusted_network", "reconnect_seconds"]
    given = [flag for flag in flags if getattr(options, flag) is not None and getattr(options, flag) is not False]
    if options.url is None:
        if given:
            raise BadInput(f"--{given[0].replace('_', '-')} is for a running server; add --url, or leave it out")
        # Nothing would start a private server again.
        return {"timeout": options.timeout, "reconnect_seconds": 0}
    chosen = {"timeout": options.timeout, "headers": _headers(options.header or [])}
    chosen["trusted_network"] = options.trusted_network
    if any(flag.startswith("tls") for flag in given):
        chosen["tls"] = Tls(**{name: getattr(options, f"tls_{name}") for name in TLS_FIELDS})
    if options.reconnect_seconds is not None:
        chosen["reconnect_seconds"] = options.reconnect_seconds
    return chosen


def _headers(given: Sequence[str]) -> dict[str, str]:
    """No message repeats a line, which may be a secret."""
    sources = [(HEADERS_VARIABLE, os.environ.get(HEADERS_VARIABLE, ""))]
    for text in given:
        try:
            sources.append((text[1:], _read_text(user_path(text[1:]))) if text.startswith("@") else ("--header", text))
        except OSError as error:
            raise BadInput(
                f"cannot read {text[1:]} ({error.strerror}); give a file with a header on each line"
            ) from error
    headers = {}
    for source, text in sources:
        for number, line in enumerate(map(str.strip, text.splitlines()), 1):
            if line and not line.startswith("#"):
                if not (found := re.fullmatch(r"([\w.-]+)\s*[:=](.*)", line)):
                    raise BadInput(f"line {number} of {source} is not a header; give NAME: VALUE")
                headers[found[1].lower()] = found[2]
    return headers


def _read_text(path: Path) -> str:
    content = path.read_bytes()
    # This allows for a BOM, and for the UTF-16 that PowerShell writes.
    return content.decode(json.detect_encoding(content), "replace")


def checked_settings(options: argparse.Namespace) -> dict[str, Any]:
    """Those that the user chose. They and the timeout are checked here, before any server is started."""
    from matchserve.transport.retries import Deadline

    Deadline(options.timeout)
    settings = {name: value for name in SETTINGS if (value := getattr(options, name)) is not None}
    Settings(1, 0, 0).overridden(settings, SETTINGS)
    return settings


@contextlib.contextmanager
def server_for(
    options: argparse.Namespace, roles: Sequence[Role], model: str | None = None, *, shared_memory: bool = False
) -> Iterator[tuple[str, str | None]]:
    """The address to call and the model to ask for. A private server loads only `roles` of that model."""
    if options.url is not None:
        yield options.url, options.model
        return
    from matchserve_runtime.store.manifest import Manifest
    from matchserve_server.launch.server import running_server

    model = model or _choose_model(options.repository, options.model)
    manifest = Manifest.read(version_folder(options.repository, model))
    for role in [role for role in roles_of(manifest) if role in (*roles, Role.DIRECT)]:
        if not (folder := version_folder(options.repository, model, role)).is_dir():
            raise BadInput(f"{folder.parent} is missing; rebuild the model with `{manifest.rebuild_command}`")
    say(f"Starting a private Triton with {model}; to skip this wait, run `matchserve serve` and pass --url")
    only = [role.model_name(model) for role in roles]
    with running_server(options.repository, only=only, shared_memory=shared_memory) as server:
        yield server.url, model


def _choose_model(repository: Path, asked: str | None) -> str:
    names = model_names(repository)
    if asked in names:
        return asked
    if asked is None and len(names) > 1:
        raise BadInput(f"{repository} has {', '.join(names)}; choose one with --model")
    if asked is None and names:
        return names[0]
    if asked in (None, DEFAULT_PRESET):
        build_default_model(repository)
        return DEFAULT_PRESET

    from matchserve_builder.families import PRESETS

    remedy = f"run `matchserve build {asked}`" if asked in PRESETS else f"`matchserve build` makes {', '.join(PRESETS)}"
    raise BadInput(f"{repository} has no model {asked!r} (it has {', '.join(names) or 'none'}); {remedy}")
