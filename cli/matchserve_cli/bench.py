"""Measure throughput and latency under load, with NVIDIA's perf_analyzer."""

import argparse
import contextlib
import json
import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from matchserve_cli import serving
from matchserve_cli.common import say, user_path
from matchserve_runtime.errors import BadInput
from matchserve_runtime.files import require_writable
from matchserve_runtime.store.repository import Role

if TYPE_CHECKING:
    from matchserve_cli.load.shared_memory import SharedMemory
    from matchserve_cli.load.sweep import Sweep

ROLES = {"images": [Role.MATCH], "features": [Role.EXTRACT, Role.FEATURES, Role.PAD, Role.MATCHER, Role.UNPAD]}
SHARED_MEMORY = {"off": [False], "on": [True], "both": [False, True]}
# One request already keeps a CPU busy.
CPU_CONCURRENCIES, GPU_CONCURRENCIES = (1, 2, 4), (1, 2, 4, 8, 16, 32, 64)
# perf_analyzer starts a thread for each.
MOST_CONCURRENCY = 1024
FEWEST_SECONDS, MOST_SECONDS = 3, 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("photos", nargs="*", type=user_path, metavar="PHOTO", help="two (default: a sample pair)")
    serving.add_arguments(parser)
    parser.add_argument("--input", choices=[*ROLES, "both"], default="images", help="what to send (default: images)")
    parser.add_argument(
        "--concurrency",
        type=_concurrencies,
        metavar="N,N,...",
        help="requests in flight (default: 1,2,4 for a CPU model, and on to 64 for a GPU one)",
    )
    parser.add_argument("--shared-memory", choices=SHARED_MEMORY, help="default: both, if the server can use it")
    parser.add_argument("--seconds", type=_seconds, default=6, metavar="S", help="roughly, for each row (default: 6)")
    parser.add_argument("--out", type=_file_path, metavar="F.json", help="save the rows, and what was measured")
    parser.add_argument("--plot", type=_file_path, metavar="F.png", help="draw latency against throughput")
    parser.add_argument("--json", action="store_true", help="print the rows as JSON instead of a table")
    parser.add_argument("--perf-analyzer", type=user_path, metavar="FILE", help="default: the first one that runs")
    parser.add_argument(
        "--print-command", action="store_true", help="write the input files, print the plain commands, and exit"
    )
    parser.add_argument("--input-dir", type=user_path, metavar="DIR", help="where those files go (default: here)")


def _concurrencies(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() and 1 <= int(word) <= MOST_CONCURRENCY for word in words):
        raise argparse.ArgumentTypeError(f"got {text!r}; give numbers from 1 to {MOST_CONCURRENCY}, such as 1,4,16")
    return sorted(set(map(int, words)))


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= MOST_SECONDS:
        raise argparse.ArgumentTypeError(f"got {text!r}; give a number above 0, up to {MOST_SECONDS}")
    return max(seconds, FEWEST_SECONDS)


def _file_path(text: str) -> Path:
    if text.endswith("/") or user_path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is a folder; give a file name")
    return user_path(text)


def run(options: argparse.Namespace) -> None:
    from matchserve import Client
    from matchserve_cli.load import workloads
    from matchserve_cli.load.executable import find_perf_analyzer
    from matchserve_cli.load.shared_memory import SharedMemory
    from matchserve_cli.load.sweep import Sweep

    # Whatever can be found wrong without a server is found before one is started.
    if "," in (options.url or ""):
        raise BadInput(f"perf_analyzer loads one server, and --url is {options.url}; give one address")
    settings = serving.checked_settings(options)
    photos = _checked_photos(options.photos)
    _check_outputs(options, photos)
    executable = find_perf_analyzer(options.perf_analyzer)

    kinds = list(ROLES) if options.input == "both" else [options.input]
    makers = {"images": workloads.of_images, "features": workloads.of_features}
    roles = [role for kind in kinds for role in ROLES[kind]]
    with (
        serving.server_for(options, roles, shared_memory=options.shared_memory != "off") as (url, model),
        Client(url, timeout=options.timeout) as client,
        contextlib.closing(SharedMemory(url, options.timeout)) as server,
    ):
        tried = [makers[kind](client, model, photos, settings) for kind in kinds]
        on_cpu = tried[0].matches.computed_by.startswith("onnxruntime")
        concurrencies = options.concurrency or (CPU_CONCURRENCIES if on_cpu else GPU_CONCURRENCIES)
        modes = _modes(options.shared_memory, server, [workload.triton_model for workload in tried])
        sweep = Sweep(executable, tried, modes, concurrencies, options.seconds)
        if options.print_command:
            _print_commands(options, sweep, server.url)
            return
        conditions = {"photos": list(map(str, photos)), "settings": settings, "perf_analyzer": executable.version}
        _measure(options, sweep, server, conditions)


def _print_commands(options: argparse.Namespace, sweep: "Sweep", url: str) -> None:
    from matchserve.transport.addresses import DEFAULT_PORT

    if options.url is None:
        url = f"localhost:{DEFAULT_PORT}"
        say(f"These call {url}, so start `matchserve serve{' --shared-memory' * any(sweep.shared_memory)}` first")
    for planned in sweep.runs(url, options.input_dir or Path()):
        print(planned.for_a_shell())


def _measure(
    options: argparse.Namespace, sweep: "Sweep", server: "SharedMemory", conditions: Mapping[str, object]
) -> None:
    from matchserve_cli.load import report

    def show(line: str) -> None:
        # Each row is shown as it comes, so that a later failure does not lose it.
        if options.json:
            say(line)
        else:
            print(line, flush=True)

    title, rows = report.title(sweep.workloads[0]), []
    show(title)
    show(report.HEADER)
    with tempfile.TemporaryDirectory(prefix="matchserve-bench-") as scratch:
        for row in sweep.measure(server, Path(scratch), options.timeout):
            rows.append(row)
            show(report.line(row))
    if options.json:
        print(json.dumps(report.as_dicts(rows)))
    if options.out:
        report.save(options.out, rows, sweep.workloads, conditions)
        show(f"Saved {options.out}")
    if options.plot:
        from matchserve_cli.load.plot import plot_rows

        plot_rows(rows, title, options.plot)
        show(f"Saved {options.plot}")


def _modes(asked: str | None, server: "SharedMemory", models: Sequence[str]) -> list[bool]:
    if asked == "off" or not (obstacle := server.obstacle(models)):
        return SHARED_MEMORY[asked or "both"]
    if asked:
        raise BadInput(f"{obstacle}, or use --shared-memory off")
    say(f"Leaving out shared memory: {obstacle}")
    return SHARED_MEMORY["off"]


def _checked_photos(given: Sequence[Path]) -> Sequence[Path]:
    from matchserve.images import encode

    if not given:
        try:
            from matchserve_builder.reference import sample_photos
        except ModuleNotFoundError as error:
            raise BadInput("the sample pair comes with matchserve's cpu extra; give two photos of your own") from error
        return sample_photos()
    if len(given) != 2:
        raise BadInput(f"got {', '.join(map(str, given))}; give two photos, or none for the sample pair")
    for path in given:
        encode(path, str(path))
    return given


def _check_outputs(options: argparse.Namespace, photos: Sequence[Path]) -> None:
    from matchserve.plot import FORMATS, plot_format

    if options.print_command:
        if options.out or options.plot or options.json:
            raise BadInput("--print-command measures nothing; leave it out, or leave out --out, --plot and --json")
        require_writable((options.input_dir or Path()) / "input.json", "--input-dir")
    elif options.input_dir:
        raise BadInput("--input-dir is for --print-command; add that, or leave it out")
    if options.plot:
        plot_format(options.plot)
    if options.out and options.out.suffix[1:].lower() in FORMATS:
        raise BadInput(f"--out {options.out} would hold JSON, not a picture; use --plot, or end the name in .json")
    taken = {path.resolve() for path in photos}
    for flag, path in ("--out", options.out), ("--plot", options.plot):
        if path is not None:
            if path.resolve() in taken:
                raise BadInput(f"{flag} {path} would overwrite another file of this command; choose another name")
            require_writable(path, flag)
            taken.add(path.resolve())
