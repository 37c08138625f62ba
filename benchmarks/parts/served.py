"""Ours through Triton and gRPC, on a server that has answered nothing before."""

import contextlib
import gc
import re
import statistics
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

from cases import DRONE, FEATURE_ARRAYS, MAIN, Case
from gpu_memory import used_gigabytes
from matchserve import Client, Features
from matchserve_runtime.store.repository import Role
from matchserve_server.launch.endpoints import LOOPBACK, Endpoints, free_port
from matchserve_server.launch.server import running_server
from part import Part
from parts.client_load import client_processes
from parts.served_load import Load, ends
from results import Measure
from support.plain import RemoteClient
from timing import milliseconds

# None is a bucket or a power of two, so the server cannot have been warmed up on exactly these.
COUNTS, BURSTS = (100, 300, 700, 1000), (3, 7, 13, 29)
LATER_CALLS = 3
# The server publishes its timers twice a second.
METRICS_SECONDS = 0.6


def authors_features(part: Part) -> list[Features]:
    arrays = MAIN.reference(part.folder)
    return [Features(*(arrays[f"{name}{side}"] for name in FEATURE_ARRAYS), MAIN.size) for side in (0, 1)]


def time_first_seen(part: Part, client: Client) -> None:
    """Of each kind of novelty, the one whose first time is worst beside its later times."""
    photos, sides = MAIN.photos(part.folder), authors_features(part)

    def images(count: int) -> object:
        return client.match(*photos, part.model, max_keypoints=count, keypoint_threshold=0)

    def features(count: int) -> object:
        cut = [Features(f.keypoints[:count], f.scores[:count], f.descriptors[:, :count], MAIN.size) for f in sides]
        return client.match_features(*cut, part.model)

    def burst(count: int) -> object:
        return list(threads.map(images, [MAIN.keypoints] * count))

    def report_worst(call: Callable[[int], object], counts: tuple[int, ...], detail: str) -> None:
        firsts, *laters = ([milliseconds(partial(call, count)) for count in counts] for _ in range(1 + LATER_CALLS))
        rows = zip(counts, firsts, map(statistics.median, zip(*laters, strict=True)), strict=True)
        count, first, later = max(rows, key=lambda row: row[1] / row[2])
        part.report(Measure.FIRST_SEEN, detail=detail.format(count), first_ms=first, median_ms=later)

    with ThreadPoolExecutor(max(BURSTS)) as threads:
        # The client's own first calls start threads, connect and import, which is no stall of the server's.
        list(threads.map(time.sleep, [0.05] * max(BURSTS)))
        for call in images, features:
            part.report(Measure.FIRST_CALL, detail=call.__name__, first_ms=milliseconds(partial(call, MAIN.keypoints)))
        report_worst(images, COUNTS, "images, {} keypoints")
        report_worst(features, COUNTS, "features, {} keypoints")
        report_worst(burst, BURSTS, "images, {} at once")


class Stages:
    """Reads our stages, and Triton's own, from the server's metrics."""

    def __init__(self, part: Part, port: int) -> None:
        self._part, self._url = part, f"http://{LOOPBACK}:{port}/metrics"

    def _totals(self) -> dict[tuple[str, str], float]:
        time.sleep(METRICS_SECONDS)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self._url) as page:
            lines = [
                line for line in page.read().decode().splitlines() if Role.DIRECT.model_name(self._part.model) in line
            ]
        totals: dict[tuple[str, str], float] = defaultdict(float)
        for line in lines:
            value = float(line.split()[-1])
            if found := re.search(r'(stage|decoder)="(\w+)"', line):
                totals[found[1], found[2]] += value
            elif found := re.match(r"nv_inference_(request|queue|compute_\w+)_duration_us", line):
                totals["stage", f"Triton's {found[1]}"] = value / 1e6
        return totals

    @contextlib.contextmanager
    def reported(self, case: Case, detail: str) -> Iterator[None]:
        before = self._totals()
        yield
        added = {key: total - before.get(key, 0) for key, total in self._totals().items()}
        seconds, photos = (
            {name: x for (kind, name), x in added.items() if kind == own} for own in ("stage", "decoder")
        )
        self._part.report_stages(seconds, photos, max(round(sum(photos.values()) / 2), 1), case, detail)


def time_calls(part: Part, url: str, stages: Stages) -> None:
    with Client(url) as client, RemoteClient(url) as remote:
        if part.on_gpu:
            with part.attempt(Measure.FIRST_SEEN):
                time_first_seen(part, client)
        for case in part.cases:
            for caller, measure in (client, Measure.FILES), (remote, Measure.REMOTE_FILES):
                is_main = case in (DRONE, MAIN)
                if is_main or caller is client:
                    match = partial(caller.match, *case.photos(part.folder), part.model, **case.settings)
                    with stages.reported(case, measure.value) if is_main else contextlib.nullcontext():
                        part.time(measure, match, ends, case=case)
        for caller, measure in (client, Measure.FEATURES), (remote, Measure.REMOTE_FEATURES):
            part.time(measure, partial(caller.match_features, *authors_features(part), part.model), ends)


def run(part: Part) -> None:
    endpoints = Endpoints(LOOPBACK, free_port(), None, free_port())
    only = [role.model_name(part.model) for role in Role]
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(running_server(part.repository, endpoints, only=only, shared_memory=True)).url
        load = stack.enter_context(client_processes()) if part.concurrencies else None
        stages = Stages(part, endpoints.metrics_port)
        # A collection that walks everything imported would pass for a stall.
        gc.freeze()
        part.wait_for_turn()
        time_calls(part, url, stages)
        for case, calls in product([case for case in part.cases if case in (DRONE, MAIN)], part.concurrencies):
            with part.attempt(Measure.CLIENT_LOAD):
                figures = load(url, part.model, case.photos(part.folder), case.settings, calls)
                part.report(Measure.CLIENT_LOAD, case=case, detail=f"{calls} in flight", **figures)
        if part.concurrencies:
            with part.attempt():
                Load(part, url).measure()
        if not part.on_gpu:
            return
        in_use = used_gigabytes()
    # The other parts were starting when the server did, but nothing else changes as it stops.
    time.sleep(1)
    part.report(Measure.MEMORY, detail="after use", gigabytes=in_use - used_gigabytes())
