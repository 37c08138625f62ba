"""The options of the commands that call a server."""

import argparse
import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from matchserve_builder.default_model import choose_model
from matchserve_cli.common import add_repository_option, say, user_path, version_number
from matchserve_runtime.errors import BadInput
from matchserve_runtime.settings import RESIZE_FILTERS, Settings
from matchserve_runtime.store.manifest import PYTHON_BACKEND, Manifest
from matchserve_runtime.store.repository import VERSION_MARK, Role, version_folder
from matchserve_runtime.store.stored import stored_name

if TYPE_CHECKING:
    from matchserve import Tls
    from matchserve.matcher import Matcher

SETTINGS = ("resize", "resize_filter", "max_keypoints", "keypoint_threshold", "match_threshold")
HEADERS_VARIABLE = "MATCHSERVE_HEADERS"
TLS_FILES = {
    "ca": "the certificate of the server's authority (default: the public ones)",
    "cert": "your certificate, for a server that asks for one",
    "key": "its key (default: in the same file)",
}
TLS_FLAGS = [f"tls_{name}" for name in (*TLS_FILES, "server_name")]
CLIENT_FLAGS = ["tls", *TLS_FLAGS, "header", "trusted_network", "reconnect_seconds"]
# This leaves out Role.MATCH, which in a build that has no NAME~direct would load both networks a second time.
ROLES_FOR_SETS = (Role.EXTRACT, Role.FEATURES, Role.CACHED, Role.PAD, Role.MATCHER, Role.UNPAD)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="NAME", help="default: the only model there is")
    parser.add_argument(
        "--model-version", type=version_number, metavar="N", help="from `build --version` (default: the default one)"
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--url", metavar="HOST:PORT", help="a running server (default: none is needed)")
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
    parser.add_argument(
        "--max-keypoints", type=int, metavar="N", help="for each image, up to 8192 (default: the model's)"
    )
    parser.add_argument(
        "--keypoint-threshold", type=float, metavar="T", help="the weakest keypoint to keep (default: the model's)"
    )
    parser.add_argument(
        "--match-threshold",
        type=float,
        metavar="T",
        help="the confidence that a match must exceed (default: the model's)",
    )
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="for a request (default: 600)")


def add_client_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--triton", action="store_true", help="start a private Triton (default: run in this process)")
    group = parser.add_argument_group("with --url, which may list several servers between commas")
    add_tls_arguments(group)
    group.add_argument("--tls-server-name", metavar="NAME", help="on its certificate (default: the first host)")
    group.add_argument(
        "--header",
        action="append",
        metavar="'NAME: VALUE'",
        help=f"for every request. Keep a secret in @FILE or ${HEADERS_VARIABLE}, with a header on each line",
    )
    group.add_argument("--trusted-network", action="store_const", const=True, help="send secret headers without TLS")
    group.add_argument(
        "--reconnect-seconds", type=float, metavar="S", help="how long to wait for a server that is lost (default: 30)"
    )


def add_tls_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--tls", action="store_const", const=True, help="encrypt and check the server, as --tls-* do")
    for name, meaning in TLS_FILES.items():
        group.add_argument(f"--tls-{name}", type=user_path, metavar="FILE", help=meaning)


def tls_option(options: argparse.Namespace) -> "bool | Tls":
    from matchserve import Tls

    files = {name.removeprefix("tls_"): value for name in TLS_FLAGS if (value := getattr(options, name, None))}
    return Tls(**files) if files else bool(options.tls)


def client_options(options: argparse.Namespace) -> dict[str, Any]:
    """`Client`'s keyword arguments."""
    if options.url is None:
        if flag := next((name for name in CLIENT_FLAGS if getattr(options, name) is not None), None):
            raise BadInput(f"--{flag.replace('_', '-')} is for a running server; add --url, or leave it out")
        # Nothing would start a private server again.
        return {"timeout": options.timeout, "reconnect_seconds": 0}
    if options.triton:
        raise BadInput("--triton starts a private server, and --url calls a running one; leave out one of the two")
    chosen = _given(options, ["timeout", "trusted_network", "reconnect_seconds"])
    return chosen | {"tls": tls_option(options), "headers": _headers(options.header or [])}


def _given(options: argparse.Namespace, names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def _headers(given: Sequence[str]) -> dict[str, str]:
    """No message repeats a line, which may be a secret."""
    headers = {}
    for source, text in (HEADERS_VARIABLE, os.environ.get(HEADERS_VARIABLE, "")), *map(_header_text, given):
        for number, line in enumerate(map(str.strip, text.splitlines()), 1):
            if line and not line.startswith("#"):
                if not (found := re.fullmatch(r"([\w.-]+)\s*[:=](.*)", line)):
                    raise BadInput(f"line {number} of {source} is not a header; give NAME: VALUE")
                headers[found[1].lower()] = found[2]
    return headers


def _header_text(given: str) -> tuple[str, str]:
    """Where the text of one --header comes from, and that text."""
    if not given.startswith("@"):
        return "--header", given
    try:
        content = user_path(given[1:]).read_bytes()
    except OSError as error:
        raise BadInput(f"cannot read {given[1:]} ({error.strerror}); give a file with a header on each line") from error
    # This allows for a BOM, and for the UTF-16 that PowerShell writes.
    return given[1:], content.decode(json.detect_encoding(content), "replace")


def checked_settings(options: argparse.Namespace) -> dict[str, Any]:
    """The settings that the user chose. They and the timeout are checked here, before any server is started."""
    from matchserve.transport.retries import Deadline

    Deadline(options.timeout)
    settings = _given(options, SETTINGS)
    Settings(1, 0, 0).overridden(settings, SETTINGS)
    return settings


@contextlib.contextmanager
def matcher_for(
    options: argparse.Namespace, connection: Mapping[str, Any], roles: Sequence[Role], model: str | None = None
) -> Iterator[tuple["Matcher", str | None]]:
    """What runs the model, and its name. Only Triton runs a model that was built for its stock backend."""
    from matchserve import Client, load
    from matchserve_runtime.imaging.quiet import quieten_decoders

    if options.url is None:
        model = _stored_model(options, model)
        folder = version_folder(options.repository, stored_name(options.repository, model))
        if not options.triton and Manifest.read(folder).backend == PYTHON_BACKEND:
            # This process is ours, so it reads photos as a server's does.
            quieten_decoders()
            with load(model, repository=options.repository, timeout=options.timeout) as matcher:
                yield matcher, model
            return
    with server_for(options, roles, model) as (url, model), Client(url, **connection) as client:
        yield client, model


@contextlib.contextmanager
def server_for(
    options: argparse.Namespace, roles: Sequence[Role], model: str | None = None, *, shared_memory: bool = False
) -> Iterator[tuple[str, str | None]]:
    """The address to call and the model to ask for. A private server loads only `roles` of that model."""
    from matchserve.versions import pinned

    if options.url is not None:
        yield options.url, pinned(options.model, options.model_version)
        return
    from matchserve_server.launch.server import private_server

    model = _stored_model(options, model)
    say(f"Starting a private Triton with {model}; to skip this wait, run `matchserve serve` and pass --url")
    with private_server(options.repository, model, roles, shared_memory=shared_memory) as server:
        yield server.url, model


def _stored_model(options: argparse.Namespace, model: str | None) -> str:
    """The model's name, with the version if one was asked for."""
    from matchserve.versions import pinned

    asked = options.model and options.model.partition(VERSION_MARK)[0]
    name = model or choose_model(options.repository, asked, say)
    return pinned(options.model if name == asked else name, options.model_version)
