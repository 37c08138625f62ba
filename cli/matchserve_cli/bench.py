"""Measure throughput and latency under load, with NVIDIA's perf_analyzer."""

import argparse
import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from matchserve_cli import serving
from matchserve_cli.common import add_output_options, require_usable_outputs, say, user_path
from matchserve_runtime.errors import BadInput
from matchserve_runtime.files import require_writable
from matchserve_runtime.store.conversion import FILE_NAME
from matchserve_runtime.store.repository import Role, model_names
from matchserve_runtime.store.stored import stored_folders

if TYPE_CHECKING:
    from matchserve_bench.benchmark import Series

FROM_FEATURES = [Role.EXTRACT, Role.FEATURES, Role.PAD, Role.MATCHER, Role.UNPAD]
ROLES = {"images": [Role.MATCH], "features": FROM_FEATURES, "cached": [*FROM_FEATURES, Role.CACHED]}
BOTH = ["images", "features"]
SHARED_MEMORY = {"off": [False], "on": [True], "both": [False, True]}
# perf_analyzer starts a thread for each.
MOST_CONCURRENCY = 1024
FEWEST_SECONDS, MOST_SECONDS = 3, 3600
FIGURES = "p50 ms", "p90 ms", "p99 ms", "queue ms", "compute ms", "batch"
LINE = "{:<8}  {:<13}  {:>11}  {:>10}  {:>8}  {:>8}  {:>8}  {:>8}  {:>10}  {:>5}  {:>8}  {:>6}{}"
UNSTEADY = " *"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("photos", nargs="*", type=user_path, metavar="PHOTO", help="two (default: a sample pair)")
    serving.add_arguments(parser)
    parser.add_argument("--input", choices=[*ROLES, "both"], default="images", help="what to send (default: images)")
    parser.add_argument(
        "--sample", type=user_path, metavar="F.npz", help="the request to a converted model (default: a random one)"
    )
    load = parser.add_mutually_exclusive_group()
    load.add_argument(
        "--rate",
        type=_rates,
        default=(),
        metavar="R,R,...",
        help="requests a second, arriving at random (default: use --concurrency)",
    )
    load.add_argument(
        "--concurrency",
        type=_concurrencies,
        metavar="N,N,...",
        help="requests in flight (default: 1,2,4 for a CPU model, and on to 64 for a GPU one)",
    )
    parser.add_argument("--shared-memory", choices=SHARED_MEMORY, help="default: both, if the server can use it")
    parser.add_argument("--seconds", type=_seconds, default=6, metavar="S", help="roughly, for each row (default: 6)")
    add_output_options(parser, "F.json", "the rows, and what was measured", "latency against throughput")
    parser.add_argument("--json", action="store_true", help="print the rows as JSON instead of a table")
    parser.add_argument("--perf-analyzer", type=user_path, metavar="FILE", help="default: the first one that runs")
    parser.add_argument(
        "--print-command", action="store_true", help="write the input files, print the plain commands, and exit"
    )
    parser.add_argument("--input-dir", type=user_path, metavar="DIR", help="where those files go (default: here)")
    parser.add_argument("--install", action="store_true", help="install perf_analyzer as a command, and exit")
    serving.add_tls_arguments(parser.add_argument_group("with --url"))


def _concurrencies(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() and 1 <= int(word) <= MOST_CONCURRENCY for word in words):
        raise argparse.ArgumentTypeError(f"got {text!r}; give numbers from 1 to {MOST_CONCURRENCY}, such as 1,4,16")
    return sorted(set(map(int, words)))


def _rates(text: str) -> list[float]:
    with contextlib.suppress(ValueError):
        rates = sorted(set(map(float, text.replace(",", " ").split())))
        if rates and all(0.001 <= rate <= 1e6 for rate in rates):
            return rates
    raise argparse.ArgumentTypeError(f"got {text!r}; give requests a second, such as 0.5,10,200")


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= MOST_SECONDS:
            return max(float(text), FEWEST_SECONDS)
    raise argparse.ArgumentTypeError(f"got {text!r}; give a number above 0, up to {MOST_SECONDS}")


def run(options: argparse.Namespace) -> None:
    from matchserve.transport.addresses import DEFAULT_PORT
    from matchserve_bench.perf_analyzer import find_perf_analyzer, install_perf_analyzer

    if options.install:
        print(f"Installed {install_perf_analyzer()}")
        return
    # Whatever can be found wrong without a server is found before one is started.
    settings = serving.checked_settings(options)
    _check_options(options, _checked_photos(options.photos) if options.photos else [])
    shared = {
        "concurrencies": options.concurrency,
        "rates": options.rate,
        "tls": serving.tls_option(options),
        "seconds": options.seconds,
        "timeout": options.timeout,
        "analyzer": find_perf_analyzer(options.perf_analyzer),
    } | ({"shared_memory": SHARED_MEMORY[options.shared_memory]} if options.shared_memory else {})
    converted = _converted_model(options)
    if converted and (options.photos or settings or options.input != "images"):
        raise BadInput(f"{converted} is a converted model; leave out photos, --input and settings, or give --sample")
    if options.sample and not converted:
        raise BadInput("--sample is a request to a converted model; name one with --model, or leave it out")
    with _of_converted(options, converted, shared) if converted else _of_pairs(options, shared | settings) as benchmark:
        if not options.print_command:
            _print_rows(options, benchmark)
            return
    # A private server is gone by the time that the commands run.
    later = None if options.url else f"localhost:{DEFAULT_PORT}"
    if later:
        say(f"These call {later}, so start `matchserve serve{' --shared-memory' * any(benchmark.shared_memory)}` first")
    for trial in benchmark.trials(options.input_dir or Path(), later):
        print(trial.for_a_shell())


def _converted_model(options: argparse.Namespace) -> str | None:
    """The model that was named, or the only one there is, if `matchserve convert` made it."""
    from matchserve_bench.converted import served_converted

    if options.url:
        converted, matching = served_converted(options.url, options.timeout, serving.tls_option(options))
    else:
        matching = model_names(options.repository)
        converted = [
            name for name, folder in stored_folders(options.repository).items() if (folder / FILE_NAME).exists()
        ]
    if options.model or matching or options.photos:
        return options.model if options.model in converted else None
    if len(converted) > 1:
        raise BadInput(f"{options.url or options.repository} has {', '.join(converted)}; choose one with --model")
    return next(iter(converted), None)


@contextlib.contextmanager
def _of_pairs(options: argparse.Namespace, arguments: dict[str, Any]) -> Iterator["Series"]:
    from matchserve_bench import Benchmark

    photos, inputs = _checked_photos(options.photos), BOTH if options.input == "both" else [options.input]
    roles = [role for kind in inputs for role in ROLES[kind]]
    with serving.server_for(options, roles, shared_memory=options.shared_memory != "off") as (url, model):
        yield Benchmark(url, photos, model, inputs=inputs, **arguments)


@contextlib.contextmanager
def _of_converted(options: argparse.Namespace, model: str, arguments: dict[str, Any]) -> Iterator["Series"]:
    from matchserve_bench.converted import ConvertedBenchmark, read_sample
    from matchserve_server.launch.server import running_server

    sample = options.sample and read_sample(options.sample)
    with contextlib.ExitStack() as running:
        if not (url := options.url):
            say(f"Starting a private Triton with {model}; to skip this wait, run `matchserve serve` and pass --url")
            shares = any(arguments.get("shared_memory", ()))
            url = running.enter_context(running_server(options.repository, only=[model], shared_memory=shares)).url
        yield ConvertedBenchmark(url, model, sample, **arguments)


def _print_rows(options: argparse.Namespace, benchmark: "Series") -> None:
    from matchserve_bench.plot import plot_rows
    from matchserve_bench.trial import STEADY_SPREAD

    show: Callable[[str], None] = say if options.json else partial(print, flush=True)
    title, rows = benchmark.title, []
    show(title)
    load, unit = "rate" if options.rate else "concurrency", f"{benchmark.unit}/s"
    show(LINE.format("input", "shared memory", load, unit, *FIGURES, "requests", "spread", ""))
    for row in benchmark.measure():
        rows.append(row)
        times = row.p50_ms, row.p90_ms, row.p99_ms, row.queue_ms, row.compute_ms
        figures = (f"{figure:.2f}" for figure in (row.throughput, *times, row.mean_batch))
        shared, load = "on" if row.shared_memory else "off", f"{row.concurrency or row.request_rate:g}"
        mark = "" if row.steady else UNSTEADY
        show(LINE.format(row.input, shared, load, *figures, row.requests, f"{row.spread:.0%}", mark))
    if not all(row.steady for row in rows):
        say(f"{UNSTEADY.strip()} Its windows differ by over {STEADY_SPREAD:.0%}; raise --seconds for a firm figure")
    if options.json:
        print(json.dumps(list(map(vars, rows))))
    if options.out:
        benchmark.save(rows, options.out)
        show(f"Saved {options.out}")
    if options.plot:
        plot_rows(rows, title, options.plot)
        show(f"Saved {options.plot}")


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


def _check_options(options: argparse.Namespace, photos: Sequence[Path]) -> None:
    if "," in (options.url or ""):
        raise BadInput(f"perf_analyzer loads one server, and --url is {options.url}; give one address")
    if not options.url and serving.tls_option(options):
        raise BadInput("TLS is for a running server; add --url, or leave it out")
    if options.print_command:
        if options.out or options.plot or options.json:
            raise BadInput("--print-command measures nothing; leave it out, or leave out --out, --plot and --json")
        require_writable((options.input_dir or Path()) / "input.json", "--input-dir")
    elif options.input_dir:
        raise BadInput("--input-dir is for --print-command; add that, or leave it out")
    require_usable_outputs(options, photos, "JSON", ".json")
