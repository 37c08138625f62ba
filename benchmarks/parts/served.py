"""Ours through Triton and gRPC, on a server that has answered nothing before."""

import gc
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from cases import FEATURE_ARRAYS, MAIN
from gpu_memory import used_gigabytes
from matchserve import Client, Features
from matchserve_runtime.store.repository import Role
from matchserve_server.launch.server import running_server
from part import Part
from parts.served_load import Load, ends
from results import Measure
from timing import milliseconds

# None is a bucket or a power of two, so the server cannot have been warmed up on exactly these.
COUNTS, BURSTS = (100, 300, 700, 1000), (3, 7, 13, 29)
LATER_CALLS = 3


def time_first_seen(part: Part, client: Client) -> None:
    """Of each kind of novelty, the one whose first time is worst beside its later times."""
    photos, arrays = MAIN.photos(part.folder), MAIN.reference(part.folder)
    sides = [Features(*(arrays[f"{name}{side}"] for name in FEATURE_ARRAYS), MAIN.size) for side in (0, 1)]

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


def run(part: Part) -> None:
    briefly = part.variant == "briefly"
    only = [role.model_name(part.model) for role in Role]
    with running_server(part.repository, only=only, shared_memory=True) as server:
        # A collection that walks everything imported would pass for a stall.
        gc.freeze()
        part.wait_for_turn()
        with Client(server.url) as client:
            if part.on_gpu and not briefly:
                with part.attempt(Measure.FIRST_SEEN):
                    time_first_seen(part, client)
            for case in part.cases:
                match = partial(client.match, *case.photos(part.folder), part.model, **case.settings)
                part.time(Measure.FILES, match, ends, case=case)
        if part.concurrencies:
            with part.attempt():
                Load(part, server.url).measure(briefly)
        if not part.on_gpu:
            return
        in_use = used_gigabytes()
    # The other parts were starting when the server did, but nothing else changes as it stops.
    time.sleep(1)
    part.report(Measure.MEMORY, detail="after use", gigabytes=in_use - used_gigabytes())
