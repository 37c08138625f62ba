"""Load from several processes, each with a `Client` and a few threads that match the same files again and again."""

import contextlib
import functools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from matchserve import Client
from timing import milliseconds

PROCESSES = 8
WARM_UP_SECONDS, SECONDS = 0.7, 2.5

_client = functools.cache(Client)


def _match_for_a_while(
    url: str, model: str, photos: list[Path], settings: dict[str, Any], threads: int, start: float
) -> list[float]:
    """The milliseconds of each call that ends in the timed seconds."""
    match = functools.partial(_client(url).match, *photos, model, **settings)

    def work(_: int) -> list[float]:
        times = []
        while time.monotonic() < start + SECONDS:
            taken = milliseconds(match)
            times += [taken] * (start <= time.monotonic() < start + SECONDS)
        return times

    with ThreadPoolExecutor(threads) as pool:
        return [taken for times in pool.map(work, range(threads)) for taken in times]


def _start() -> None:
    """Only so that this module has been imported before anything is timed."""


@contextlib.contextmanager
def client_processes() -> Iterator[Callable[[str, str, list[Path], dict[str, Any], int], dict[str, float]]]:
    """A function from a server, a model, two photos, settings and the calls in flight, to the figures."""
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(PROCESSES)]
        for started in [pool.submit(_start) for pool in pools]:
            started.result()

        def load(url: str, model: str, photos: list[Path], settings: dict[str, Any], calls: int) -> dict[str, float]:
            arguments = url, model, photos, settings, max(calls // PROCESSES, 1), time.monotonic() + WARM_UP_SECONDS
            times = [x for own in [pool.submit(_match_for_a_while, *arguments) for pool in pools] for x in own.result()]
            p99 = statistics.quantiles(times, n=100, method="inclusive")[-1]
            return {"pairs_per_s": len(times) / SECONDS, "median_ms": statistics.median(times), "p99_ms": p99}

        yield load
