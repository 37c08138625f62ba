"""One way of timing, for every side of a comparison."""

import statistics
import time
from collections.abc import Callable

FEWEST_CALLS = 5


def milliseconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1000


def time_calls(call: Callable[[], object], seconds: float, pairs: int = 1) -> dict[str, float]:
    """`call` handles so many `pairs`, and returns once they are done. A fifth as long again warms it up."""
    _repeat(call, seconds / 5, 1)
    median = statistics.median(_repeat(call, seconds, FEWEST_CALLS))
    return {"median_ms": median} | ({"pairs_per_s": 1000 * pairs / median} if pairs > 1 else {})


def _repeat(call: Callable[[], object], seconds: float, fewest: int) -> list[float]:
    times, end = [], time.perf_counter() + seconds
    while len(times) < fewest or time.perf_counter() < end:
        times.append(milliseconds(call))
    return times
