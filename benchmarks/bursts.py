"""How often a burst of small calls meets Triton's pause of half a second, under each scheduling policy."""

import io
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from PIL import Image

from matchserve import Client
from matchserve_builder.build import build
from matchserve_builder.reference import sample_photos
from matchserve_server.launch.server import running_server

MODEL, SIZE, KEYPOINTS = "sift", (160, 120), 64
CALLS, BURSTS, PAUSE_SECONDS = 8, 100, 0.5
POLICIES = {"SCHED_BATCH": os.SCHED_BATCH, "SCHED_OTHER": os.SCHED_OTHER}


def small_file(path: Path) -> bytes:
    Image.open(path).resize(SIZE).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def set_servers_policy(policy: int) -> None:
    for process in psutil.Process().children(recursive=True):
        for thread in process.threads():
            os.sched_setscheduler(thread.id, policy, os.sched_param(0))


def main() -> None:
    first, second = map(small_file, sample_photos())
    seconds: dict[str, list[float]] = {name: [] for name in POLICIES}
    with tempfile.TemporaryDirectory() as folder:
        build(MODEL, Path(folder), report=print)
        with running_server(Path(folder)) as server, Client(server.url) as client, ThreadPoolExecutor(CALLS) as pool:
            client.match(first, second, MODEL)
            for name in [*POLICIES] * BURSTS:
                set_servers_policy(POLICIES[name])
                start = time.perf_counter()
                list(pool.map(lambda _: client.match(first, second, MODEL, max_keypoints=KEYPOINTS), range(CALLS)))
                seconds[name].append(time.perf_counter() - start)
    print(f"\n| Policy | Bursts of {BURSTS} that paused | Median, ms |\n|---|---|---|")
    for name, times in seconds.items():
        print(f"| {name} | {sum(one > PAUSE_SECONDS for one in times)} | {1000 * statistics.median(times):.0f} |")


if __name__ == "__main__":
    main()
