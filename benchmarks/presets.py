"""One served call of each preset at its defaults, from files to matches, beside XFeat's authors' code."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sized
from functools import partial
from pathlib import Path

import cv2

from cases import DRONE, MAIN
from comparison import DRONE_FILES, save_photos
from matchserve import Client
from matchserve_builder.build import build
from matchserve_runtime.engines import tf32
from matchserve_runtime.engines.gpu import gpu_name
from matchserve_server.launch.server import running_server

sys.path.insert(1, str(Path(__file__).absolute().parent.parent / "tests"))
from support import authors

PRESETS = ["xfeat", "lightglue-xfeat", "lightglue-aliked", "superglue-outdoor"]


def by_xfeats_authors(*files: Path) -> Sized:
    """On the CPU, at their defaults, which are the preset's too."""
    images = [cv2.imread(str(file), cv2.IMREAD_COLOR_RGB) for file in files]
    return authors.xfeat_model().match_xfeat(*images)[0]


def report(who: str, photos: str, match: Callable[[], Sized], seconds: float) -> None:
    matches, times = len(match()), list[float]()
    while len(times) < 5 or sum(times) < seconds:
        start = time.perf_counter()
        match()
        times.append(time.perf_counter() - start)
    print(f"| {who} | {photos} | {statistics.median(times) * 1000:.1f} | {matches} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=PRESETS, metavar="PRESET")
    parser.add_argument("--folder", type=Path, default=Path("out/benchmark/presets"), help="keeps the photos")
    parser.add_argument("--repository", type=Path, help="where the presets are built (default: in --folder)")
    parser.add_argument("--seconds", type=float, default=2, help="for each timing, which also takes at least 5 calls")
    options = parser.parse_args()
    tf32.claim_process()
    repository, on_gpu = options.repository or options.folder / "repository", gpu_name() is not None
    save_photos(options.folder, DRONE_FILES)
    for preset in options.presets:
        build(preset, repository, weights=authors.weights_of(preset))

    print(f"On {gpu_name() or 'the CPU'}\n\n| Who | Photos | Median, ms | Matches |\n|---|---|---|---|")
    with running_server(repository) as server, Client(server.url) as client:
        for case in [DRONE, MAIN] if on_gpu else [MAIN]:
            files, size = case.photos(options.folder), f"{case.width}x{case.height}"
            for preset in options.presets if files[0].exists() else []:
                report(preset, size, partial(client.match, *files, preset), options.seconds)
    if not on_gpu:
        report("XFeat's authors' code, in process", size, partial(by_xfeats_authors, *files), options.seconds)


if __name__ == "__main__":
    main()
