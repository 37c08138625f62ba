"""What the metrics and malloc's settings cost, as rates beside a server without them.

    python benchmarks/overhead.py --repository DIR --model NAME [--large A.jpg B.jpg]

Three servers run side by side, and take the load in turns. Small files go through the handoff, which is the fastest
path and so the one that counting slows most. Large ones go through gRPC, where malloc's settings tell.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import cv2

from cases import MAIN
from matchserve import Client
from matchserve_builder.reference import sample_photos
from matchserve_runtime.memory import usable_cores
from matchserve_server.launch.endpoints import LOOPBACK, Endpoints, free_port
from matchserve_server.launch.server import running_server
from matchserve_server.launch.tritonserver import MALLOC, METRICS_VARIABLE

# Each server's variables and options. The first has Triton's own pool of buffers.
SERVERS = {
    "bare": ({METRICS_VARIABLE: "0"}, ["--grpc-infer-allocation-pool-size=8"]),
    "default": ({}, []),
    "default and malloc": (MALLOC, []),
}
THREADS, WARM_UP_SECONDS = 4, 0.15

_running = contextlib.ExitStack()


def _start(repository: Path, model: str, name: str) -> str:
    variables, options = SERVERS[name]
    os.environ.update(variables)
    endpoints = Endpoints(LOOPBACK, free_port(), None, free_port())
    return _running.enter_context(running_server(repository, endpoints, only=[model], extra_options=options)).url


def _stop() -> None:
    _running.close()


@functools.cache
def _client(url: str, by_handoff: bool) -> Client:
    client = Client(url)
    if not by_handoff:
        client._transport()._handoff.close()
    return client


def _pairs_matched(url: str, model: str, photos: list[Path], by_handoff: bool, start: float, end: float) -> int:
    """Each thread makes at least one call."""
    client, settings = _client(url, by_handoff), MAIN.settings if by_handoff else {}

    def work(_: int) -> int:
        count = 0
        while True:
            client.match(*photos, model, rotation="none", **settings)
            if time.monotonic() > end:
                return count
            count += time.monotonic() > start

    with ThreadPoolExecutor(THREADS) as pool:
        return sum(pool.map(work, range(THREADS)))


def _small_photos(folder: Path) -> list[Path]:
    for source, path in zip(sample_photos(), MAIN.photos(folder), strict=True):
        cv2.imwrite(str(path), cv2.resize(cv2.imread(str(source)), MAIN.size, interpolation=cv2.INTER_AREA))
    return MAIN.photos(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repository", type=Path, required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--large", type=Path, nargs=2, metavar="PHOTO", help="two camera files")
    parser.add_argument("--rounds", type=int, default=6, help="for small files; large ones get half as many")
    parser.add_argument("--seconds", type=float, default=0.65, help="of each turn")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder, spawn = Path(stack.enter_context(tempfile.TemporaryDirectory())), multiprocessing.get_context("spawn")
        hosts = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in SERVERS}
        starting = {name: host.submit(_start, options.repository, options.model, name) for name, host in hosts.items()}
        for host in hosts.values():
            stack.callback(host.submit, _stop)
        callers = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(min(8, usable_cores() // 2 or 1))]
        for caller in callers:
            # This has nothing to stop, and has the process start while the servers do.
            caller.submit(_stop)
        urls = {name: started.result() for name, started in starting.items()}

        def rate(name: str, photos: list[Path], by_handoff: bool, seconds: float) -> float:
            start = time.monotonic() + WARM_UP_SECONDS
            arguments = urls[name], options.model, photos, by_handoff, start, start + seconds
            return sum(x.result() for x in [caller.submit(_pairs_matched, *arguments) for caller in callers]) / seconds

        loads = [("small files by handoff", _small_photos(folder), True, options.rounds)]
        loads += [("large files by gRPC", options.large, False, max(options.rounds // 2, 1))] * bool(options.large)
        for title, photos, by_handoff, rounds in loads:
            names, rates = list(SERVERS), defaultdict(list)
            for name in names:
                rate(name, photos, by_handoff, 0.1)
            for _ in range(rounds):
                for name in (names := [*names[1:], names[0]]):
                    rates[name].append(rate(name, photos, by_handoff, options.seconds))
            for name in SERVERS:
                mean, bare = statistics.mean(rates[name]), statistics.mean(rates["bare"])
                turns = " ".join(f"{x:.0f}" for x in rates[name])
                print(f"{title}, {name}: {mean:.1f} pairs/s, {mean / (bare or 1):.3f} of bare ({turns})", flush=True)


if __name__ == "__main__":
    main()
