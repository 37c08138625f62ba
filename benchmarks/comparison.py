"""matchserve beside what one would use instead: the same photos and weights, on one machine, in one run."""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import ratios
from cases import CASES, DRONE, DRONE_VIEW, MAIN, Case
from matchserve_builder.reference import sample_photos
from matchserve_runtime.engines.gpu import gpu_name
from matchserve_runtime.store.manifest import ONNX_RUNTIME, Manifest
from matchserve_runtime.store.repository import model_names, version_folder
from part import matched_ends
from results import HEADER, TOLERANCE, Measure, Result
from turns import PartProcess

sys.path.insert(1, str(Path(__file__).absolute().parent.parent / "tests"))
from support.compare import agreement

SUPERGLUE, LIGHTGLUE = "superglue-outdoor", "lightglue-disk"
DATA = Path(os.environ.get("MATCHSERVE_TEST_DATA") or Path(__file__).absolute().parents[2] / "shared" / "data")
DRONE_FILES = [DATA / "camera" / f"drone-{name}.jpg" for name in "ab"]
# Each part's name in the table, its module, and the variants that get a process each. They are timed in this order.
PARTS = {
    "served": (ratios.SERVED, "served", [""]),
    # This one shares the server of the one before.
    "load": (ratios.SERVED, "served", []),
    "ours": (ratios.IN_PROCESS, "in_process", [""]),
    "A": ("A", "transformers_peer", [""]),
    "B": ("B", "tensorrt_peer", ["TF32", "fp16"]),
    "C": ("C", "pytorch_peer", [""]),
    "kornia": ("kornia", "kornia_peer", [""]),
    "decoders": ("decoders", "decoders", [""]),
}

say = partial(print, flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", choices=[SUPERGLUE, LIGHTGLUE], default=SUPERGLUE)
    add("--weights", type=Path, required=True, help="a folder with the authors' .pth files")
    add("--repository", type=Path, help="used as it is, if it holds the model (default: build one in --folder)")
    add("--drone", type=Path, nargs=2, default=DRONE_FILES, metavar="JPEG", help="two photos of 4000x2250")
    add("--folder", type=Path, default=Path("out/benchmark"), help="keeps the authors' results and B's plans")
    add("--parts", nargs="+", choices=PARTS, help="default: all for SuperGlue on a GPU, else `served` and the peer")
    add("--cases", choices=["main", "all"], help="the drone's and 640x480, or more (default: all with all parts)")
    add("--seconds", type=float, default=0.5, help="for each timing, which also takes at least 5 calls")
    add("--concurrency", type=int, nargs="+", default=[32, 96], help="requests in flight under load")
    add("--timeout", type=float, default=600, help="seconds for getting ready, and for each part's turn")
    add("--peer-python", default=sys.executable, help="an interpreter that has transformers or kornia")
    add("--perf-analyzer", type=Path, help="default: the first one that runs")
    return parser.parse_args()


def built_model(options: argparse.Namespace) -> Manifest:
    if options.repository is None or options.model not in model_names(options.repository):
        options.repository = options.repository or options.folder / "repository"
        build = ["build", options.model, f"--weights={options.weights}", f"--repository={options.repository}"]
        if status := subprocess.run([sys.executable, "-m", "matchserve_cli", *build], stdout=sys.stderr).returncode:
            raise SystemExit(status)
    return Manifest.read(version_folder(options.repository, options.model))


def save_photos(folder: Path, drone: list[Path]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for photo, path in zip(drone, DRONE.photos(folder), strict=True):
        if photo.exists():
            shutil.copyfile(photo, path)
        else:
            say(f"{photo} is not there, so the drone's rows are left out; give --drone")
    for case in (case for case in CASES if case != DRONE):
        for photo, path in zip(sample_photos(), case.photos(folder), strict=True):
            if not path.exists():
                Image.open(photo).convert("RGB").resize(case.size).save(path, quality=90)


def jobs(options: argparse.Namespace, folder: Path, on_gpu: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """The interpreter and the fields of each process's `Part`."""
    in_full = on_gpu and options.model == SUPERGLUE
    peer = "A" if options.model == SUPERGLUE else "kornia"
    parts = options.parts or (
        [name for name in PARTS if name not in ("kornia", "decoders")] if in_full else ["served", peer]
    )
    common = {name: getattr(options, name) for name in ("model", "weights", "repository", "seconds", "perf_analyzer")}
    common |= {
        "variant": "",
        "folder": folder,
        "on_gpu": on_gpu,
        "every_case": options.cases == "all" if options.cases else in_full,
        "concurrencies": options.concurrency if "load" in parts else [],
    }
    yield sys.executable, common | {"who": "the authors' code", "module": "authors_results"}
    for name, (who, module, variants) in PARTS.items():
        if name in parts or (name == "served" and "load" in parts):
            python = options.peer_python if name == peer else sys.executable
            for variant in variants:
                yield python, common | {"who": who, "module": module, "variant": variant}


def judged(message: dict[str, Any], folder: Path) -> Result:
    ends, case = message.pop("ends"), Case(*message.pop("case", MAIN))
    if ends is not None and case.reference_file(folder).exists():
        theirs = case.reference(folder)
        expected = matched_ends([theirs["keypoints0"], theirs["keypoints1"]], theirs["matches0"]).reshape(-1, 2, 2)
        tolerance = TOLERANCE * (DRONE.width / DRONE_VIEW[0] if case == DRONE else 1)
        message["agreement"] = len(expected), *agreement(np.reshape(ends, (-1, 2, 2)), expected, tolerance)
    return Result(**message | {"measure": Measure(message["measure"]), "case": case})


def main() -> None:
    options = parse_arguments()
    manifest, start = built_model(options), time.monotonic()
    folder = options.folder / options.model
    save_photos(folder, options.drone)
    cores = len(os.sched_getaffinity(0))
    on_gpu = manifest.engine != ONNX_RUNTIME
    say(f"{options.model} ({manifest.computed_by}) on {gpu_name() if on_gpu else 'the CPU'}, {cores} cores")
    results, processes = [], []
    with contextlib.ExitStack() as stack:
        for python, job in jobs(options, folder, on_gpu):
            processes.append(PartProcess(python, job))
            stack.callback(processes[-1].stop)
        ready = [process for process in processes if process.get_ready(start + options.timeout)]
        say(f"Ready after {time.monotonic() - start:.0f} s. Times are medians.\n\n{HEADER}")
        for process in ready:
            for message in process.take_turn(time.monotonic() + options.timeout):
                results.append(judged(message, folder))
                say(f"{results[-1]} {time.monotonic() - start:.0f} |")
    say("", *ratios.table(results), sep="\n")
    say(f"\nDone after {time.monotonic() - start:.0f} s.")
    if failed := [process.name for process in processes if process.failed]:
        raise SystemExit(f"These parts failed, as shown above: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
