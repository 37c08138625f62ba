"""Serve a model repository with Triton until Ctrl-C or SIGTERM."""

import argparse
import contextlib
from functools import partial

from matchserve_builder.default_model import build_default_model
from matchserve_cli.common import add_repository_option, user_path
from matchserve_runtime.errors import BadInput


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
    parser.add_argument("--verbose", action="store_true", help="show Triton's whole log, not only warnings and errors")
    parser.add_argument("--log-format", choices=("text", "json"), default="text", help="default: text")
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


def run(options: argparse.Namespace) -> None:
    from matchserve_runtime.store.stored import read_description, stored_folders
    from matchserve_server.launch.endpoints import Endpoints, ServerTls
    from matchserve_server.launch.log import ServerLog
    from matchserve_server.launch.reloading import reloading_server
    from matchserve_server.launch.search_paths import for_a_shell
    from matchserve_server.launch.server import running_server
    from matchserve_server.launch.triton_options import triton_options
    from matchserve_server.launch.tritonserver import find_tritonserver

    repository, given = options.repository, options.triton_options
    files = options.tls_cert, options.tls_key, options.tls_client_ca
    if any(files) and not all(files[:2]):
        raise BadInput("TLS needs a certificate and its key; give both --tls-cert and --tls-key")
    tls = ServerTls(*files) if any(files) else None
    endpoints = Endpoints(options.host, options.grpc_port, options.http_port, options.metrics_port, tls)
    tritonserver = find_tritonserver()
    if options.print_command:
        if options.reload:
            raise BadInput("a plain tritonserver cannot do what --reload does; leave out one of the two options")
        ours = triton_options(endpoints, given, shared_memory=options.shared_memory)
        print(for_a_shell(tritonserver.command(repository, [*ours, *given]), tritonserver.environment))
        return

    log = ServerLog(options.log_format, verbose=options.verbose, triton_options=given)
    if not stored_folders(repository) and not any(repository.glob("*/config.pbtxt")):
        build_default_model(repository, log.say)
    models = [f"{name} ({read_description(folder).computed_by})" for name, folder in stored_folders(repository).items()]
    log.say(f"Loading and warming up the models in {repository}")
    start = partial(reloading_server, report=log.say) if options.reload else running_server
    with (
        contextlib.suppress(KeyboardInterrupt),
        start(
            repository, endpoints, extra_options=given, on_log=log.show, shared_memory=options.shared_memory
        ) as server,
    ):
        log.ready(f"Ready at {server.url} (gRPC{' with TLS' if endpoints.tls else ''}): {', '.join(models)}")
        server.wait()
