"""A server with 4 GB a process, under ten times the load that it can carry, and its memory a minute later.

    python benchmarks/overload.py A.jpg B.jpg [--repository DIR --model NAME]

The requests go through gRPC, as from another machine, at a fixed rate whether or not the earlier ones were answered.
"""

import argparse
import contextlib
import json
import re
import resource
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import grpc
import numpy as np
import psutil

from matchserve.transport import wire
from matchserve_builder.build import build
from matchserve_server.launch.server import running_server

CAP_BYTES, OVERLOAD = 4 * 10**9, 10
# So many callers keep a CPU's server busy, with one batch running and one waiting.
CALLERS = 4
LONGEST_CALL_SECONDS = 600


class Outcome(NamedTuple):
    status: str
    sent: float
    ended: float


class CappedServer:
    """Sends one request again and again, and watches the server's memory."""

    def __init__(self, channel: grpc.Channel, processes: set[psutil.Process]) -> None:
        self._infer, self.processes = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer"), processes

    def cap(self, limit: int) -> None:
        for process in self.processes:
            process.rlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))

    def memory(self) -> int:
        """Its processes' own memory and their /dev/shm. Their share of libraries changes as other programs run."""
        try:
            totals = "".join(Path(f"/proc/{process.pid}/smaps_rollup").read_text() for process in self.processes)
        except (ProcessLookupError, FileNotFoundError):
            raise RuntimeError("a process of the server has ended; if it needs more memory, raise --cap-gb") from None
        return 1024 * sum(map(int, re.findall(r"^Pss_(?:Anon|Shmem): +(\d+)", totals, re.MULTILINE)))

    @contextlib.contextmanager
    def watching(self) -> Iterator[list[int]]:
        """Gives the readings of the memory that are taken during the block."""
        readings, done = [self.memory()], threading.Event()

        def watch() -> None:
            while not done.wait(0.25):
                readings.append(self.memory())

        with ThreadPoolExecutor(1) as pool:
            watcher = pool.submit(watch)
            try:
                yield readings
            finally:
                done.set()
            watcher.result()
        # The block may have ended before the first look.
        readings.append(self.memory())

    def call(self, request: bytes, timeout: float = LONGEST_CALL_SECONDS) -> Outcome:
        return self.send(request, timeout)()

    def send(self, request: bytes, timeout: float = LONGEST_CALL_SECONDS) -> Callable[[], Outcome]:
        """Returns a function that waits for the outcome."""
        sent, ends, done = time.monotonic(), [], threading.Event()
        future = self._infer.future(request, timeout=timeout)
        future.add_done_callback(lambda _: (ends.append(time.monotonic()), done.set()))
        return lambda: done.wait() and Outcome(future.code().name, sent, ends[0])

    def in_turn(
        self, request: bytes, callers: int, seconds: float, timeout: float = LONGEST_CALL_SECONDS
    ) -> list[Outcome]:
        """Each caller sends its next request once its last has ended."""

        def calls(end: float, _: int) -> list[Outcome]:
            outcomes = [self.call(request, timeout)]
            while time.monotonic() < end:
                outcomes.append(self.call(request, timeout))
            return outcomes

        with ThreadPoolExecutor(callers) as pool:
            return [x for own in pool.map(partial(calls, time.monotonic() + seconds), range(callers)) for x in own]

    def at_a_rate(self, request: bytes, rate: float, seconds: float) -> list[Outcome]:
        start, waiting = time.monotonic(), []
        for number in range(round(rate * seconds)):
            time.sleep(max(start + number / rate - time.monotonic(), 0))
            waiting.append(self.send(request))
        return [wait() for wait in waiting]


@contextlib.contextmanager
def capped_server(repository: Path, only: list[str], cap: int = CAP_BYTES) -> Iterator[tuple[str, CappedServer]]:
    others = set(psutil.Process().children(recursive=True))
    options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
    with running_server(repository, only=only) as running, grpc.insecure_channel(running.url, options) as channel:
        server = CappedServer(channel, set(psutil.Process().children(recursive=True)) - others)
        server.cap(cap)
        yield running.url, server


def pair_request(model: str, files: list[bytes], queue_seconds: float = 0, **settings: str) -> bytes:
    inputs = {f"image{side}": np.array([[file]], object) for side, file in enumerate(files)}
    return wire.encode(model, inputs, settings, queue_seconds=queue_seconds)


def delivered_rate(outcomes: list[Outcome], until: float = float("inf")) -> float:
    """From the first request to the last answer that came in time."""
    ends = [x.ended for x in outcomes if x.status == "OK" and x.ended <= until]
    return len(ends) / (max(ends) - min(x.sent for x in outcomes)) if ends else 0


def measure(server: CappedServer, request: bytes, seconds: float, rest_seconds: float) -> dict[str, float]:
    at_rest = server.memory()
    with server.watching() as one_batch:
        server.in_turn(request, 2, 0)
    peak_rate = delivered_rate(server.in_turn(request, CALLERS, seconds / 4))
    if not peak_rate:
        raise RuntimeError("the server answered no request; if it needs more memory, raise --cap-gb")
    with server.watching() as overloaded:
        outcomes = server.at_a_rate(request, OVERLOAD * peak_rate, seconds)
    last_sent, refusals = outcomes[-1].sent, [x.ended - x.sent for x in outcomes if x.status == "UNAVAILABLE"]
    answers = [x.ended - x.sent for x in outcomes if x.status == "OK"]
    time.sleep(max(last_sent + rest_seconds - time.monotonic(), 0))
    return {
        "peak_pairs_per_s": peak_rate,
        "share_of_peak": delivered_rate(outcomes, last_sent) / peak_rate,
        "sent": len(outcomes),
        "answered": len(answers),
        "refused": len(refusals),
        "failed": len(outcomes) - len(answers) - len(refusals),
        "median_refusal_s": float(np.median(refusals or [0])),
        "longest_refusal_s": max(refusals, default=0),
        "longest_answer_s": max(answers, default=0),
        "at_rest_gb": at_rest / 1e9,
        "one_batch_gb": max(one_batch) / 1e9,
        "peak_gb": max(overloaded) / 1e9,
        "afterwards_gb": server.memory() / 1e9,
        "answers_afterwards": server.call(request).status == "OK",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", nargs=2, type=Path)
    parser.add_argument("--repository", type=Path, help="default: a new build of sift for the CPU")
    parser.add_argument("--model", default="sift")
    parser.add_argument("--seconds", type=float, default=60, help="of overload, and then of rest")
    parser.add_argument("--cap-gb", type=int, default=CAP_BYTES // 10**9, help="for each process")
    options = parser.parse_args()
    request = pair_request(options.model, [path.read_bytes() for path in options.photos])
    with tempfile.TemporaryDirectory() as folder:
        if not options.repository:
            build(options.model, Path(folder), engine="onnxruntime")
        with capped_server(options.repository or Path(folder), [options.model], options.cap_gb * 10**9) as (_, server):
            figures = measure(server, request, options.seconds, options.seconds)
    print(json.dumps({name: round(figure, 3) for name, figure in figures.items()}, indent=1))


if __name__ == "__main__":
    main()
