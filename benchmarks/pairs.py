"""The rate and the client's memory of `matchserve pairs --exhaustive`, with its start-up and writing included."""

import argparse
import contextlib
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from matchserve_builder.build import build
from matchserve_builder.reference import sample_photos
from matchserve_cli.serving import ROLES_FOR_SETS
from matchserve_runtime.engines import tf32
from matchserve_server.launch.server import private_server

SIZE, KEYPOINTS = (640, 480), 1024
OTHER_PHOTOS = ("gravel.png", "grass.png")


def make_photos(folder: Path, count: int) -> None:
    """Different turned crops of real photos that scikit-image ships, all rich in keypoints."""
    left, right = sample_photos()
    sources = [Image.open(path).convert("RGB") for path in (left, right, *map(left.with_name, OTHER_PHOTOS))]
    for index in range(count):
        source, random = sources[index % len(sources)], np.random.default_rng([count, index])
        margins = random.uniform(0.02, 0.1, 4) * np.tile(source.size, 2)
        box = (*margins[:2], *(source.size - margins[2:]))
        turned = source.rotate(random.uniform(-5, 5), Image.Resampling.BICUBIC)
        turned.resize(SIZE, box=box).save(folder / f"{index:04}.jpg", quality=90)


def time_command(*arguments: str) -> tuple[float, int]:
    """The seconds that it takes, and the most bytes that it holds."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen([sys.executable, "-m", "matchserve_cli", *arguments], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            # The high-water mark of getrusage would start from this process's size.
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
    if process.returncode:
        raise SystemExit(f"matchserve pairs failed with status {process.returncode}")
    return time.perf_counter() - start, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repository", type=Path, default=Path("out/benchmark_repository"))
    parser.add_argument("--weights", type=Path, help="a folder with the authors' .pth files")
    parser.add_argument("--model", default="superglue-outdoor")
    parser.add_argument("--format", choices=["npz", "hloc", "colmap"], default="hloc")
    parser.add_argument("--images", type=int, nargs="+", default=[100, 316], help="the photos in each set")
    options = parser.parse_args()
    tf32.claim_process()
    build(options.model, options.repository, weights=options.weights, report=print)
    print(f"\n{len(os.sched_getaffinity(0))} cores\n\n| Photos | Pairs | Pairs/s | Peak memory |\n|---|---|---|---|")
    with private_server(options.repository, options.model, ROLES_FOR_SETS) as server:
        words = [f"--url={server.url}", f"--format={options.format}", f"--max-keypoints={KEYPOINTS}", "--no-progress"]
        for count in options.images:
            with tempfile.TemporaryDirectory() as photos, tempfile.TemporaryDirectory() as out:
                make_photos(Path(photos), count)
                seconds, peak = time_command(
                    "pairs", photos, "--exhaustive", f"--out={out}", f"--model={options.model}", *words
                )
            pairs = math.comb(count, 2)
            print(f"| {count} | {pairs:,} | {pairs / seconds:.1f} | {peak / 1e6:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
