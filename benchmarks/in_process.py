"""Times `matchserve.load` on lightglue-aliked beside its authors' PyTorch code, and `match_many` beside a server.

The pair is scikit-image's stereo pair, as JPEG files of 640x480. Every timed call ends with its matches on the host.
"""

import argparse
import importlib.util
import itertools
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import matchserve
from matchserve.matcher import Matcher
from timing import time_calls

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import authors

PRESET, SIZE, KEYPOINTS = "lightglue-aliked", (640, 480), 1024
# The authors' code tries no turns.
SETTINGS = {"max_keypoints": KEYPOINTS, "rotation": "none"}
SAME_PIXELS = 1.5


def save_pair(folder: Path) -> list[Path]:
    from matchserve_builder.reference import sample_photos

    paths = [folder / "a.jpg", folder / "b.jpg"]
    for photo, path in zip(sample_photos(), paths, strict=True):
        Image.open(photo).convert("RGB").resize(SIZE, Image.Resampling.LANCZOS).save(path, quality=90)
    return paths


def authors_matcher(device: str) -> Callable[..., np.ndarray]:
    """From two tensors to a row of four coordinates for each match, as in their README."""
    import torch

    if importlib.util.find_spec("torchvision"):
        aliked = authors.module("aliked", authors.LIGHTGLUE).ALIKED
    else:
        print("torchvision is missing, so the authors' code runs kornia's slower deformable convolution")
        aliked = authors._aliked()
    extractor = aliked(max_num_keypoints=KEYPOINTS).eval().to(device)
    matcher = authors.module("lightglue", authors.LIGHTGLUE).LightGlue("aliked").eval().to(device)

    @torch.inference_mode()
    def match(*images: Any, **preprocessing: Any) -> np.ndarray:
        first, second = (extractor.extract(image, **preprocessing) for image in images)
        pairs = matcher({"image0": first, "image1": second})["matches"][0]
        return torch.hstack([first["keypoints"][0, pairs[:, 0]], second["keypoints"][0, pairs[:, 1]]]).cpu().numpy()

    return match


def compare_calls(matcher: matchserve.LocalMatcher, files: Sequence[Path], seconds: float) -> list[Any]:
    """Returns the pair as tensors on the device."""
    theirs, load_image = authors_matcher(matcher.device), authors.module("utils", authors.LIGHTGLUE).load_image

    def read() -> list[Any]:
        return [load_image(file).to(matcher.device) for file in files]

    tensors = read()
    ours, expected = matcher.match(*files, **SETTINGS), theirs(*tensors, resize=None)
    distances = np.abs(expected[:, None] - np.hstack([ours.points0, ours.points1])).max(axis=2)
    shared = np.mean(distances.min(axis=1) <= SAME_PIXELS)
    print(f"{len(ours)} matches, with {shared:.1%} of the authors' {len(expected)} within {SAME_PIXELS} pixels")
    print("\n| From | Ours, ms | Authors' at 640x480, ms | Ratio | Authors' at their resize of 1024, ms | Ratio |")
    print("|---" * 6 + "|")
    for name, given, reading in ("Files", files, read), ("Tensors", tensors, lambda: tensors):
        calls = (
            lambda given=given: matcher.match(*given, **SETTINGS),
            lambda reading=reading: theirs(*reading(), resize=None),
            lambda reading=reading: theirs(*reading()),
        )
        own, *peers = (time_calls(call, seconds)["median_ms"] for call in calls)
        print(f"| {name} | {own:.2f} |" + "".join(f" {peer:.2f} | {peer / own:.1f} |" for peer in peers), flush=True)
    return tensors


def pairs_a_second(matcher: Matcher, pair: Sequence[Any], seconds: float) -> float:
    def rate() -> float:
        start = time.perf_counter()
        pairs = itertools.takewhile(lambda _: time.perf_counter() < start + seconds, itertools.repeat(pair))
        return sum(1 for _ in matcher.match_many(pairs, PRESET, **SETTINGS)) / (time.perf_counter() - start)

    # The first run prepares each size of batch.
    rate()
    return rate()


def served_rate(weights: Path, device: str, files: Sequence[Path], seconds: float) -> float:
    """The server runs the very plans that `load` built."""
    from matchserve.local.cache import CachedPreset
    from matchserve.local.devices import choose_device
    from matchserve_server.launch.server import running_server

    repository = CachedPreset(PRESET, weights, choose_device(device)).repository
    with running_server(repository, only=[f"{PRESET}~direct"]) as server, matchserve.Client(server.url) as client:
        return pairs_a_second(client, files, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="as for load (default: auto)")
    parser.add_argument("--seconds", type=float, default=1.5, help="for each figure (default: 1.5)")
    parser.add_argument("--no-server", action="store_true", help="leave out the served rate, which needs Triton")
    options = parser.parse_args()
    weights = authors.weights_of(PRESET)
    with tempfile.TemporaryDirectory() as folder:
        files = save_pair(Path(folder))
        with matchserve.load(PRESET, weights=weights, device=options.device) as matcher:
            print(matcher)
            tensors = compare_calls(matcher, files, options.seconds)
            print("\n| match_many | Pairs/s |\n|---|---|")
            for name, pair in ("files", files), ("tensors", tensors):
                print(f"| In process, {name} | {pairs_a_second(matcher, pair, options.seconds):.1f} |", flush=True)
        if not options.no_server:
            print(
                f"| Served to one Client, files | {served_rate(weights, options.device, files, options.seconds):.1f} |"
            )


if __name__ == "__main__":
    main()
