"""`matchserve pairs --exhaustive`, writing included: beside the served features rate, and at ten times the pairs."""

import argparse
import contextlib
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from matchserve import Client
from matchserve_bench.perf_analyzer import find_perf_analyzer
from matchserve_builder.build import build
from matchserve_builder.reference import sample_photos
from matchserve_cli.serving import ROLES_FOR_SETS
from matchserve_server.launch.server import running_server

SIZE = (640, 480)
OTHER_PHOTOS = ("gravel.png", "grass.png")
COMMAND = [sys.executable, "-m", "matchserve_cli"]

say = partial(print, flush=True)


@dataclass(frozen=True)
class Timing:
    pairs: int
    # From the first photo to the last file, as the command reports it.
    seconds: float
    # With starting Python and importing.
    whole_seconds: float
    client_cpu_seconds: float
    peak_megabytes: float

    def __str__(self) -> str:
        return (
            f"{self.pairs} pairs in {self.seconds:.2f} s ({self.whole_seconds:.1f} s with start-up): "
            f"{self.pairs / self.seconds:.1f} pairs/s, {1000 * self.seconds / self.pairs:.2f} ms a pair; "
            f"client: {1000 * self.client_cpu_seconds / self.pairs:.2f} ms of CPU a pair, "
            f"{self.peak_megabytes:.0f} MB at most"
        )


def main() -> None:
    forms = ["npz", "hloc", "colmap"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="a server on this machine that has the model (default: start one)")
    parser.add_argument("--repository", type=Path, default=Path("out/benchmark_repository"))
    parser.add_argument("--no-build", action="store_true", help="take the model in --repository as it is")
    parser.add_argument("--weights", type=Path, help="a folder with the authors' .pth files")
    parser.add_argument("--model", default="superglue-outdoor")
    parser.add_argument("--parts", nargs="+", choices=["rate", "scale"], default=["rate", "scale"])
    parser.add_argument("--formats", nargs="+", choices=forms, default=["hloc", "npz"], help="the first is scaled up")
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--max-keypoints", type=int, default=1024)
    parser.add_argument("--concurrency", default="32,64", help="the loads on NAME_features, of which the best counts")
    parser.add_argument("--perf-analyzer", type=Path, help="default: the first one that runs")
    options = parser.parse_args()
    # Before the build, which may take minutes.
    analyzer = find_perf_analyzer(options.perf_analyzer).path if "rate" in options.parts else None

    with tempfile.TemporaryDirectory() as scratch, server_for(options) as url:
        few = make_photos(Path(scratch, "few"), options.images)
        photos = sorted(few.iterdir())
        with Client(url) as client:
            sample = [client.extract(path, options.model, max_keypoints=options.max_keypoints) for path in photos[:8]]
        say(f"{options.model} ({sample[0].computed_by}), {len(os.sched_getaffinity(0))} cores")
        say(f"Keypoints in the first photos: {[len(one) for one in sample]}")
        target = ["--url", url, "--model", options.model, "--max-keypoints", str(options.max_keypoints)]
        run = partial(time_pairs, target, Path(scratch, "out"))
        served = analyzer and features_rate([*target, f"--perf-analyzer={analyzer}"], options.concurrency, photos[:2])
        timings = {}
        for form in options.formats:
            timings[form] = timing = run(few, form)
            say(f"{form}, {options.images} photos: {timing}")
            if served:
                say(f"{form}: {timing.pairs / timing.seconds / served:.0%} of the best features rate")
        if "scale" in options.parts:
            count = math.ceil((1 + math.sqrt(1 + 40 * options.images * (options.images - 1))) / 2)
            form, before = next(iter(timings.items()))
            timing = run(make_photos(Path(scratch, "many"), count), form)
            growth = timing.seconds / timing.pairs / (before.seconds / before.pairs)
            say(f"{form}, {count} photos: {timing}\n{form}: {growth:.2f} times the time a pair")


@contextlib.contextmanager
def server_for(options: argparse.Namespace) -> Iterator[str]:
    if options.url:
        yield options.url
        return
    if not options.no_build:
        build(options.model, options.repository, weights=options.weights, report=partial(say, file=sys.stderr))
    only = [role.model_name(options.model) for role in ROLES_FOR_SETS]
    with running_server(options.repository, only=only, shared_memory=True) as server:
        yield server.url


def make_photos(folder: Path, count: int) -> Path:
    """Different turned crops of real photos that scikit-image ships, all rich in keypoints."""
    left, right = sample_photos()
    sources = [Image.open(path).convert("RGB") for path in (left, right, *map(left.with_name, OTHER_PHOTOS))]

    def make(index: int) -> None:
        source, random = sources[index % len(sources)], np.random.default_rng([count, index])
        margins = random.uniform(0.02, 0.1, 4) * np.tile(source.size, 2)
        box = (*margins[:2], *(source.size - margins[2:]))
        turned = source.rotate(random.uniform(-5, 5), Image.Resampling.BICUBIC)
        turned.resize(SIZE, box=box).save(folder / f"{index:04}.jpg", quality=90)

    folder.mkdir()
    with ThreadPoolExecutor() as pool:
        list(pool.map(make, range(count)))
    return folder


def features_rate(target: list[str], concurrency: str, photos: list[Path]) -> float:
    """The most pairs a second that NAME_features serves to perf_analyzer through shared memory."""
    load = ["--input", "features", "--shared-memory", "on", "--concurrency", concurrency, "--seconds", "3", "--json"]
    # Its table goes to standard error, row by row.
    result = subprocess.run([*COMMAND, "bench", *photos, *target, *load], stdout=subprocess.PIPE, check=False)
    if result.returncode:
        raise SystemExit(f"matchserve bench failed with status {result.returncode}")
    best = max(row["throughput"] for row in json.loads(result.stdout))
    say(f"The best features rate: {best:.1f} pairs/s")
    return best


def time_pairs(target: list[str], out: Path, photos: Path, form: str) -> Timing:
    command = [*COMMAND, "pairs", photos, "--exhaustive", "--out", out, "--format", form, "--no-progress", *target]
    before, start, peak = os.times(), time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            # Not getrusage, whose high-water mark starts from this process's size.
            with contextlib.suppress(OSError):
                marks = re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
                peak = max([peak, *map(int, marks)])
            time.sleep(0.02)
        whole, after, printed = time.perf_counter() - start, os.times(), process.stdout.read()
    reported = re.search(r"([\d.]+) s$", printed, re.MULTILINE)
    if process.returncode or not reported:
        raise SystemExit(f"matchserve pairs failed with status {process.returncode}")
    pairs = json.loads((out / "run.json").read_text())["pairs"]
    shutil.rmtree(out)
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return Timing(pairs, float(reported[1]), whole, cpu, peak * 1024 / 1e6)


if __name__ == "__main__":
    main()
