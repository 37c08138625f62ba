"""Serve a model repository with Triton until Ctrl-C or SIGTERM."""

import argparse
import contextlib
import re
import shlex
from functools import partial
from typing import TYPE_CHECKING

from matchserve_cli.common import DEFAULT_REPOSITORY, add_repository_option, build_default_model, say, user_path
from matchserve_runtime.errors import BadInput, for_repository

if TYPE_CHECKING:
    from matchserve_server.launch.endpoints import ServerTls


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_repository_option(parser)
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="the address to listen on (default: 127.0.0.1); Triton has no authentication",
    )
    for service, port in ("grpc", 8001), ("http", 8000), ("metrics", 8002):
        parser.add_argument(f"--{service}-port", type=_port, default=port, metavar="PORT", help=f"default: {port}")
    parser.add_argument("--reload", action="store_true", help="take up models as they are built, added or removed")
    parser.add_argument(
        "--shared-memory",
        action="store_true",
        help="for perf_analyzer: let every caller read and write this account's files in /dev/shm",
    )
    parser.add_argument("--verbose", action="store_true", help="show Triton's whole log, not only its errors")
    parser.add_argument("--print-command", action="store_true", help="print the plain tritonserver command, and exit")
    parser.add_argument("triton_options", nargs="*", metavar="-- OPTION", help="options to pass on to tritonserver")
    tls = parser.add_argument_group("TLS for gRPC, which keeps HTTP on loopback")
    for flag, holds in (
        ("cert", "the server's certificate chain"),
        ("key", "its private key"),
        ("client-ca", "admit only clients with a certificate from this authority; HTTP then serves health alone"),
    ):
        tls.add_argument(f"--tls-{flag}", type=user_path, metavar="F.pem", help=holds)


def _port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port; give a number from 1 to 65535")
    return int(text)


def _tls(options: argparse.Namespace) -> "ServerTls | None":
    from matchserve_server.launch.endpoints import ServerTls

    if options.tls_cert and options.tls_key:
        return ServerTls(options.tls_cert, options.tls_key, options.tls_client_ca)
    if options.tls_cert or options.tls_key or options.tls_client_ca:
        raise BadInput("TLS needs a certificate and its key; give both --tls-cert and --tls-key")
    return None


def run(options: argparse.Namespace) -> None:
    from matchserve_runtime.store.stored import read_description, stored_folders
    from matchserve_server.launch.endpoints import Endpoints
    from matchserve_server.launch.executable import find_tritonserver
    from matchserve_server.launch.reloading import reloading_server
    from matchserve_server.launch.server import HARMLESS, running_server
    from matchserve_server.launch.triton_options import triton_options

    repository, given = options.repository, options.triton_options
    endpoints = Endpoints(options.host, options.grpc_port, options.http_port, options.metrics_port, _tls(options))
    executable = find_tritonserver()
    if options.print_command:
        if options.reload:
            raise BadInput("a plain tritonserver cannot do what --reload does; leave out one of the two options")
        variables = [f"{name}={value}" for name, value in executable.environment().items()]
        ours = triton_options(endpoints, given, shared_memory=options.shared_memory)
        command = executable.command(repository, [*ours, *given])
        print(shlex.join(["env", *variables, *command]))
        return

    if not stored_folders(repository) and not any(repository.glob("*/config.pbtxt")):
        build_default_model(repository)
    models = [f"{name} ({read_description(folder).computed_by})" for name, folder in stored_folders(repository).items()]
    say(f"Loading and warming up the models in {repository}")
    ready = False

    def show(line: str) -> None:
        # Before the server is ready, a failure is reported once, by the error that ends the command.
        if options.verbose or (ready and not re.match(r"[IW]\d{4} |[+|]|$", line) and not HARMLESS.search(line)):
            say(line)

    def report(line: str) -> None:
        say(line if repository == DEFAULT_REPOSITORY else for_repository(line, repository))

    start = partial(reloading_server, report=report) if options.reload else running_server
    with (
        contextlib.suppress(KeyboardInterrupt),
        start(repository, endpoints, extra_options=given, on_log=show, shared_memory=options.shared_memory) as server,
    ):
        ready = True
        print(f"Ready at {server.url} (gRPC{' with TLS' if endpoints.tls else ''}): {', '.join(models)}", flush=True)
        server.wait()
