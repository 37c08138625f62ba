"""What the metrics and malloc's settings cost, as rates beside a server that differs only in them.

    python benchmarks/overhead.py --repository DIR --model NAME [--large A.jpg B.jpg]

The servers run side by side, and take the load in turns. Small files go through the handoff, which is the fastest path
and so the one that counting slows most. With --large, those files go through gRPC, where malloc's settings tell.
"""

import argparse
import contextlib
import functools
import math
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

# The variables of the two kinds of server. Servers of one kind differ by chance, so there are several of each.
METRICS = {"without metrics": {METRICS_VARIABLE: "0"}, "default": {}}
ALLOCATION = {"default": {}, "with malloc's settings": MALLOC}
THREADS, WARM_UP_SECONDS = 4, 0.15

_running = contextlib.ExitStack()


def _start(repository: Path, model: str, variables: dict[str, str]) -> str:
    os.environ.update(variables)
    endpoints = Endpoints(LOOPBACK, free_port(), None, free_port())
    return _running.enter_context(running_server(repository, endpoints, only=[model])).url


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
    parser.add_argument("--large", type=Path, nargs=2, metavar="PHOTO", help="two camera files, to time malloc instead")
    parser.add_argument("--servers", type=int, default=2, help="of each kind")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=1, help="of each turn")
    options = parser.parse_args()
    kinds = ALLOCATION if options.large else METRICS
    with contextlib.ExitStack() as stack:
        folder, spawn = Path(stack.enter_context(tempfile.TemporaryDirectory())), multiprocessing.get_context("spawn")
        photos, starting = options.large or _small_photos(folder), []
        for kind in [*kinds] * options.servers:
            host = stack.enter_context(ProcessPoolExecutor(1, spawn))
            starting.append((kind, host.submit(_start, options.repository, options.model, kinds[kind])))
            stack.callback(host.submit, _stop)
        callers = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(min(8, usable_cores() // 2 or 1))]
        for caller in callers:
            # This has nothing to stop, and has the process start while the servers do.
            caller.submit(_stop)
        servers = [(kind, started.result()) for kind, started in starting]

        def rate(url: str, seconds: float) -> float:
            start = time.monotonic() + WARM_UP_SECONDS
            arguments = url, options.model, photos, not options.large, start, start + seconds
            return sum(x.result() for x in [caller.submit(_pairs_matched, *arguments) for caller in callers]) / seconds

        for _, url in servers:
            rate(url, options.seconds / 2)
        rates = defaultdict(list)
        for _ in range(options.rounds):
            for kind, url in (servers := servers[::-1]):
                rates[kind].append(rate(url, options.seconds))
    for kind in kinds:
        print(f"{kind}: {statistics.mean(rates[kind]):.1f} pairs/s ({' '.join(f'{x:.0f}' for x in rates[kind])})")
    # Neighbouring turns are compared, since the machine's speed drifts.
    first, second = (rates[kind] for kind in kinds)
    costs = [(before - after) / statistics.mean(first) for before, after in zip(first, second, strict=True)]
    error = statistics.stdev(costs) / math.sqrt(len(costs))
    print(f"The cost is {statistics.mean(costs):.1%}, with a standard error of {error:.1%}")


if __name__ == "__main__":
    main()
