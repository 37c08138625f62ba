"""Mixed requests, some of them bad, from many clients at once, while the server's memory is watched."""

import contextlib
import multiprocessing
import os
import re
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np

from matchserve_runtime.slots import SIZE_VARIABLE
from matchserve_server.launch.server import running_server
from support import soak_clients
from support.plain import descendants
from support.soak_cases import Cases, row_errors
from support.soak_clients import Tally, connect, send

CLIENTS = 32
SHARES = {"images": 0.2, "extract": 0.15, "features": 0.2, "cached": 0.4, "bad": 0.05}
# How often a large case is sent, beside a small one.
LARGE_WEIGHT = 0.05
# Memory is read after each round. The first quarter warms up, and the second is compared with the last.
ROUNDS, QUARTER = 20, 5
HOST_GROWTH_MB, GPU_GROWTH_MB = 64, 16
MEAN_AGREEMENT = 0.98


def soak(repository, model, requests, *, variety, cache_mb, seconds, with_large=False, gpu_bytes=None):
    """Prints its figures as it goes, fails at the end, and gives its counts.

    `variety` is the number of small cases of each kind. `cache_mb` should hold most of their features but not all,
    so that the cache keeps evicting. After `seconds` no more is sent.
    """
    own = [path.name for path in repository.iterdir() if re.fullmatch(rf"{re.escape(model)}([_~][a-z]+)?", path.name)]
    others, tally, memory = descendants(), Tally(), []
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, {SIZE_VARIABLE: str(cache_mb)}))
        url = stack.enter_context(running_server(repository, only=own)).url
        server = descendants() - others
        stack.callback(_print_totals, tally)
        cases = _answered_alone(url, model, variety, with_large, tally)
        run = stack.enter_context(_clients(url, cases))

        # Pools and queues grow to their largest batch, which chance alone might bring only near the end.
        start, large = time.time(), [index for index, case in enumerate(cases) if case.is_large]
        for index in large:
            tally.faults.update(run([index] * CLIENTS, start + seconds).faults)
        print(f"{len(large)} large cases from all clients at once: {time.time() - start:.1f} s")

        print(f"{'requests':>9} {'seconds':>8} {'faults':>7} {'host MB':>8} {'GPU MB':>8}")
        start = time.time()
        for indices in np.array_split(_schedule(cases, requests), ROUNDS):
            tally.add(run(indices.tolist(), start + seconds))
            host, gpu = sum(process.memory_info().rss for process in server) / 1e6, gpu_bytes and gpu_bytes() / 1e6
            memory.append((host, gpu or 0))
            figures = f"{_sent(tally):9} {time.time() - start:8.1f} {tally.faults.total():7} {host:8.0f}"
            print(figures, f"{gpu:8.0f}" if gpu_bytes else f"{'-':>8}", flush=True)

    host_growth, gpu_growth = np.median(memory[-QUARTER:], axis=0) - np.median(memory[QUARTER : 2 * QUARTER], axis=0)
    print(f"growth after warm-up: host {host_growth:+.1f} MB" + (f", GPU {gpu_growth:+.1f} MB" if gpu_bytes else ""))
    counts = tally.counts
    assert not tally.faults
    assert counts["identical"] + counts["close"] + counts["own error"] == requests, f"{seconds} s was not enough"
    assert counts["agreement"] >= MEAN_AGREEMENT * (requests - counts["bad"])
    assert host_growth < HOST_GROWTH_MB
    assert gpu_growth < GPU_GROWTH_MB
    return counts


def _answered_alone(url, model, variety, with_large, tally):
    with connect(url) as client:
        maker = Cases(client, model)
        cases = [*maker.good(variety, with_large), *maker.bad()]
        for case in cases:
            case.alone = send(client, case, case.in_full or case.tensors)
    for case in cases:
        error = case.alone if isinstance(case.alone, str) else None
        if not (error and re.search(case.cause, error) if case.cause else error is None):
            tally.faults[f"alone, {case.kind} ({case.cause or case.parameters}) got {error or 'an answer'}"] += 1

    matched = [case for case in cases if not case.cause and isinstance(case.alone, dict) and "matches0" in case.alone]
    errors = np.concatenate([row_errors(case) for case in matched])
    true_share = np.mean(errors < 3)
    print(f"{model}: {dict(Counter(case.kind for case in cases))} cases")
    print(f"alone, they get {len(errors)} matches, and {true_share:.1%} lie within 3 px of the true row")
    if not (true_share > 0.8 and len(errors) > 15 * len(matched)):
        tally.faults["the answers given alone do not fit the stereo pair"] += 1
    return cases


def _schedule(cases, requests):
    """Indices of cases, with each kind in its exact share."""
    random, chosen = np.random.default_rng(0), []
    ends = np.rint(np.cumsum([0, *SHARES.values()]) * requests).astype(int)
    for kind, count in zip(SHARES, np.diff(ends), strict=True):
        weights = np.array([(case.kind == kind) * (LARGE_WEIGHT if case.is_large else 1) for case in cases], float)
        chosen += random.choice(len(cases), count, p=weights / weights.sum()).tolist()
    return random.permutation(chosen)


@contextlib.contextmanager
def _clients(url, cases):
    """A function that sends cases through all the clients. One interpreter could not keep a GPU busy."""
    count = 8 if len(os.sched_getaffinity(0)) >= 8 else 2
    spawn, arguments = multiprocessing.get_context("spawn"), (url, cases, CLIENTS // count)
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(count)]
        for started in [process.submit(soak_clients.start, *arguments) for process in processes]:
            started.result()

        def run(indices, deadline):
            shares = [indices[first::count] for first in range(count)]
            working = [
                process.submit(soak_clients.work_through, share, deadline)
                for process, share in zip(processes, shares, strict=True)
            ]
            total = Tally()
            for tally in (tally for process in working for tally in process.result()):
                total.add(tally)
            return total

        yield run


def _sent(tally):
    return sum(tally.counts[kind] for kind in SHARES)


def _print_totals(tally):
    counts, good = tally.counts, _sent(tally) - tally.counts["bad"]
    print(f"sent from {CLIENTS} clients:", ", ".join(f"{counts[kind]} {kind}" for kind in SHARES))
    print(f"{counts['sent again']} cached requests met an evicted key, and were sent again in full")
    print(f"of {good} good requests, {counts['identical']} were bit-identical to their answer alone")
    print(f"{counts['close']} more were close; agreement: mean {counts['agreement'] / max(good, 1):.3%},", end=" ")
    print(f"least {tally.least_agreement:.1%}")
    print(f"of {counts['bad']} bad requests, {counts['own error']} got their own error")
    print(f"{tally.faults.total()} faults")
    for fault, count in tally.faults.most_common(30):
        print(f"{count:7} {fault}")
