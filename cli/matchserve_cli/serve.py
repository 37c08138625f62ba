"""Serve a model repository with Triton until Ctrl-C or SIGTERM."""

import argparse
import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from matchserve_builder.default_model import build_default_model
from matchserve_cli.common import add_repository_option, user_path
from matchserve_runtime.errors import BadInput
from matchserve_runtime.files import cache_folder, digest

if TYPE_CHECKING:
    from matchserve_server.launch.process import Server
    from matchserve_server.launch.server import Launch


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
        "--tuning",
        type=user_path,
        metavar="F.toml",
        help="instances, batches, queues and cache (default: the repository's tuning.toml)",
    )
    parser.add_argument(
        "--drain-seconds", type=_seconds, metavar="S", help="what requests in flight get when it stops (default: 20)"
    )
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


def _seconds(text: str) -> int:
    if not (text.isdecimal() and int(text) <= 86400):
        raise argparse.ArgumentTypeError(f"{text!r} is not a wait; give whole seconds, from 0 to 86400")
    return int(text)


def run(options: argparse.Namespace) -> None:
    from matchserve_runtime.store.replacement import whole_models
    from matchserve_runtime.store.stored import stored_folders
    from matchserve_server.launch.endpoints import Endpoints, ServerTls
    from matchserve_server.launch.log import ServerLog
    from matchserve_server.launch.reloading import reloading_server
    from matchserve_server.launch.search_paths import for_a_shell
    from matchserve_server.launch.server import EXIT_TIMEOUT, Launch, serving
    from matchserve_server.launch.triton_options import triton_options
    from matchserve_server.launch.tritonserver import find_tritonserver
    from matchserve_server.launch.tuning import Tuning

    repository, given = options.repository, options.triton_options
    if options.drain_seconds is not None:
        given = [*given, f"{EXIT_TIMEOUT}={options.drain_seconds}"]
    files = options.tls_cert, options.tls_key, options.tls_client_ca
    if any(files) and not all(files[:2]):
        raise BadInput("TLS needs a certificate and its key; give both --tls-cert and --tls-key")
    tls = ServerTls(*files) if any(files) else None
    endpoints = Endpoints(options.host, options.grpc_port, options.http_port, options.metrics_port, tls)
    tritonserver, tuning = find_tritonserver(), Tuning.read(repository, options.tuning)
    if options.print_command:
        if options.reload:
            raise BadInput("a plain tritonserver cannot do what --reload does; leave out one of the two options")
        ours = triton_options(endpoints, given, shared_memory=options.shared_memory)
        if tuning.tables:
            repository = _tuned_view(Launch(repository, tuning=tuning))
        print(for_a_shell(tritonserver.command(repository, [*ours, *given]), tritonserver.environment))
        return

    log = ServerLog(options.log_format, verbose=options.verbose, triton_options=given)
    if not stored_folders(repository) and not any(repository.glob("*/config.pbtxt")):
        build_default_model(repository, log.say)
    launch = Launch(repository, endpoints, given, log.show, options.shared_memory, tuning)
    # Otherwise a table may be for a model that is built later.
    if not (options.reload or launch.is_explicit):
        with whole_models(repository) as models:
            tuning.require_known(models)
    log.say(f"Loading and warming up the models in {repository}")
    start = reloading_server(launch, log.say) if options.reload else serving(launch)
    with contextlib.suppress(KeyboardInterrupt), start as server:
        log.ready(f"Ready at {server.url} (gRPC{' with TLS' if endpoints.tls else ''}): {_served(server, launch)}")
        server.wait()


def _served(server: "Server", launch: "Launch") -> str:
    """Our models that Triton has loaded. Of one that is loaded in part, those parts that callers use."""
    from matchserve_runtime.store.replacement import whole_models
    from matchserve_runtime.store.repository import PUBLIC_ROLES
    from matchserve_runtime.store.stored import read_description, stored_folders

    with whole_models(launch.repository) as models:
        asked, stored, loaded, unloaded = launch.loaded_first(models), stored_folders(launch.repository), [], []
        for name, folder in stored.items():
            parts = [part for role in PUBLIC_ROLES if (part := role.model_name(name)) in models]
            ready = [part for part in parts if part in asked and server.status.is_ready(part) is not False]
            unloaded += [part for part in parts if part not in ready]
            if ready:
                how = read_description(folder).computed_by
                loaded.append(f"{name if ready == parts else ', '.join(ready)} ({how})")
    return (", ".join(loaded) or "no model of ours") + f"; not loaded: {', '.join(unloaded)}" * bool(unloaded)


def _tuned_view(launch: "Launch") -> Path:
    """A folder of links to the repository's files, with the tuned configs, for a Triton that we do not start."""
    from matchserve_runtime.store.replacement import whole_models
    from matchserve_server.launch.model_folder import ModelFolder

    place = cache_folder("tuned") / digest(repr((launch.repository.resolve(), launch.tuning.tables)).encode())[:16]
    place.mkdir(parents=True, exist_ok=True)
    with whole_models(launch.repository) as models:
        launch.tuning.require_known(models)
        (shown := ModelFolder(place)).show(models, launch.tuning)
    return shown.path
