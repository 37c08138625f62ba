"""Ours through Triton and gRPC, on a server that has answered nothing before."""

import contextlib
import gc
import itertools
import re
import statistics
import time
import urllib.request
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from cases import DRONE, FEATURE_ARRAYS, MAIN, Case
from matchserve import Client, Features, Matches
from matchserve_runtime.store.repository import Role
from matchserve_server.launch.endpoints import LOOPBACK, Endpoints, free_port
from matchserve_server.launch.server import running_server
from part import Part
from parts.client_load import client_processes
from parts.served_load import ends, measure_load
from results import Measure
from support.plain import RemoteClient
from timing import milliseconds

# None is a bucket or a power of two, so the server cannot have been warmed up on exactly these.
COUNTS, BURSTS = (100, 300, 700, 1000), (3, 7, 13, 29)
LATER_CALLS = 3
# The server publishes its timers twice a second.
METRICS_SECONDS = 0.6


def used_gigabytes() -> float:
    """The driver's count for every process on every GPU, so only a difference means anything."""
    import pynvml

    pynvml.nvmlInit()
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return sum(pynvml.nvmlDeviceGetMemoryInfo(handle).used for handle in handles) / 1e9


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
            call(MAIN.keypoints)
        report_worst(images, COUNTS, "images, {} keypoints")
        report_worst(features, COUNTS, "features, {} keypoints")
        report_worst(burst, BURSTS, "images, {} at once")


def stage_totals(part: Part, port: int) -> Counter[tuple[str, str]]:
    """From the server's metrics: the seconds of each stage, ours or Triton's, and the photos of each decoder."""
    time.sleep(METRICS_SECONDS)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{LOOPBACK}:{port}/metrics") as page:
        lines = [line for line in page.read().decode().splitlines() if Role.DIRECT.model_name(part.model) in line]
    totals: Counter[tuple[str, str]] = Counter()
    for line in lines:
        if found := re.search(r'_total{.*(stage|decoder)="(\w+)"', line):
            totals[found[1], found[2]] += float(line.split()[-1])
        elif found := re.match(r"nv_inference_(request|queue|compute_\w+)_duration_us", line):
            totals["stage", f"Triton's {found[1]}"] = float(line.split()[-1]) / 1e6
    return totals


def time_files(part: Part, client: Client, case: Case) -> int:
    """Returns how many pairs it sent. The server's counts do not say, since it decodes a photo again for each turn."""
    photos, sent = case.photos(part.folder), itertools.count()

    def match() -> Matches:
        next(sent)
        return client.match(*photos, part.model, **case.settings)

    part.time(Measure.FILES, match, ends, case=case)
    return next(sent)


def report_stages(part: Part, case: Case, totals: Counter[tuple[str, str]], pairs: int) -> None:
    photos = {name: count for (kind, name), count in totals.items() if kind == "decoder"}
    stages = [f"{name} {1000 * seconds / pairs:.2f}" for (kind, name), seconds in totals.items() if kind == "stage"]
    decoders = [f"{count:.0f} photos by {name}" for name, count in photos.items()]
    part.report(Measure.STAGES, case=case, detail=", ".join(stages + decoders))


def time_calls(part: Part, url: str, metrics_port: int) -> None:
    with Client(url) as client, RemoteClient(url) as remote:
        if part.on_gpu:
            with part.attempt(Measure.FIRST_SEEN):
                time_first_seen(part, client)
        for case in part.cases:
            before, pairs = stage_totals(part, metrics_port), time_files(part, client, case)
            if case in (DRONE, MAIN):
                report_stages(part, case, stage_totals(part, metrics_port) - before, pairs)
                match = partial(remote.match, *case.photos(part.folder), part.model, **case.settings)
                part.time(Measure.REMOTE_FILES, match, ends, case=case)
        for caller, measure in (client, Measure.FEATURES), (remote, Measure.REMOTE_FEATURES):
            part.time(measure, partial(caller.match_features, *authors_features(part), part.model), ends)


def run(part: Part) -> None:
    endpoints = Endpoints(LOOPBACK, free_port(), None, free_port())
    only = [role.model_name(part.model) for role in Role]
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(running_server(part.repository, endpoints, only=only, shared_memory=True)).url
        load = stack.enter_context(client_processes()) if part.concurrencies else None
        # A collection that walks everything imported would pass for a stall.
        gc.freeze()
        part.wait_for_turn()
        time_calls(part, url, endpoints.metrics_port)
        for case, calls in itertools.product([x for x in part.cases if x in (DRONE, MAIN)], part.concurrencies):
            with part.attempt(Measure.CLIENT_LOAD):
                figures = load(url, part.model, case.photos(part.folder), case.settings, calls)
                part.report(Measure.CLIENT_LOAD, case=case, detail=f"{calls} in flight", **figures)
        if part.concurrencies:
            with part.attempt():
                measure_load(part, url)
        if not part.on_gpu:
            return
        in_use = used_gigabytes()
    # The other parts were starting when the server did, but nothing else changes as it stops.
    time.sleep(1)
    part.report(Measure.MEMORY, detail="after use", gigabytes=in_use - used_gigabytes())
