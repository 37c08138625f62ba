"""From folders of photos to reconstructions: each preset beside pycolmap's SIFT and hloc's ALIKED and LightGlue.

All methods get ready at once, then each is timed alone, and then the mappers take every core. Results are saved as they
come, and a run into the same --out does only what is missing there.
"""

import argparse
import contextlib
import json
import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from itertools import combinations
from pathlib import Path

from matchserve_builder.build import build
from matchserve_builder.families import PRESETS
from matchserve_runtime.store.manifest import Manifest
from matchserve_runtime.store.repository import model_names, version_folder
from sfm import databases, photos
from sfm.table import Row, Table
from sfm.worker import Message, Worker, WorkerFailed, last_line, python_environment

COLMAP, COLMAP_8192, HLOC = PEERS = "colmap-sift", "colmap-sift-8192", "hloc-aliked"
TOGETHER, CAMERA = "together", "camera"
NEIGHBOURS, CAMERA_LONG_SIDE = 10, 1600
TRIALS = {
    "exhaustive": "every method on each set",
    "nearby": f"--nearby {NEIGHBOURS} on each set that has an overlap.txt",
    "similar": f"--similar {NEIGHBOURS} beside --exhaustive, on the sets in one folder",
    "camera": f"the time for full-size files with {NEIGHBOURS} neighbours each, in both formats, beside {HLOC}",
}
CORES = len(os.sched_getaffinity(0))

say = partial(print, flush=True)


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="has sets/NAME/{images/,cameras.txt,overlap.txt}, camera/drone-*.jpg")
    add("--out", type=Path, default=Path("out/reconstruction"), help="for results.md, results.json and the databases")
    add("--trials", nargs="+", choices=TRIALS, default=["exhaustive"], help="; ".join(map(": ".join, TRIALS.items())))
    add("--sets", nargs="+", help="default: all")
    add("--methods", nargs="+", help=f"models, and {', '.join(PEERS)} (default: the presets, {COLMAP} and {HLOC})")
    add("--focus", nargs="+", default=["lightglue-aliked"], help="the models of the trials other than exhaustive")
    add("--pairs-options", type=shlex.split, default=[], help="more for `matchserve pairs`, as --pairs-options='...'")
    add("--repository", type=Path, help="with models already built, which are then the default (default: build them)")
    add("--peer-python", default=sys.executable, help="an interpreter that has torch, kornia, OpenCV and h5py")
    add("--peer-weights", type=Path, help=f"a folder with aliked-n16.pth and aliked_lightglue.pth, for {HLOC}")
    add("--camera-files", type=int, default=300)
    add("--camera-keypoints", type=int, default=4096)
    add("--peer-camera-files", type=int, default=30, help="the peer's time is scaled up from this many")
    add("--seeds", type=int, default=3, help="of the mapper; 0 leaves the databases for a later --map-only")
    add("--map-only", action="store_true", help="map the databases in --out, and make none")
    add("--timeout", type=float, default=math.inf, help="seconds for getting ready, for each row and for each mapper")
    add("--total-seconds", type=float, default=math.inf, help="stop after this long, with what is done")
    options = parser.parse_args(arguments)

    found = sorted(folder.parent.name for folder in options.data.glob("sets/*/images"))
    options.sets = options.sets or found
    if not found or not set(options.sets) <= set(found):
        parser.error(f"{options.data}/sets has {', '.join(found) or 'no NAME/images'}; check --data and --sets")
    if "camera" in options.trials and not any(options.data.glob("camera/drone-*.jpg")):
        parser.error(f"{options.data}/camera has no drone-*.jpg; add some, or leave out that trial")
    models = model_names(options.repository) if options.repository else PRESETS
    options.methods = options.methods or [*models, HLOC, COLMAP]
    options.repository = options.repository or Path("out/benchmark_repository")
    if HLOC in {row.method for row in planned(options)} and not (options.peer_weights or options.map_only):
        parser.error(f"{HLOC} needs --peer-weights; give them, or leave it out of --methods")
    return options


def planned(options: argparse.Namespace) -> Iterator[Row]:
    """In the order of --trials."""

    def row(photo_set: str, method: str, *chosen: object, form: str = "colmap") -> Row:
        return Row(photo_set, method, [*map(str, chosen), *([] if method in PEERS else options.pairs_options)], form)

    for trial in options.trials:
        if trial == "exhaustive":
            yield from (row(name, method, "--exhaustive") for method in options.methods for name in options.sets)
        elif trial == "nearby":
            surveys = [name for name in options.sets if (options.data / "sets" / name / "overlap.txt").is_file()]
            yield from (row(name, model, "--nearby", NEIGHBOURS) for model in options.focus for name in surveys)
        elif trial == "similar":
            ways = ["--similar", NEIGHBOURS], ["--exhaustive"]
            yield from (row(TOGETHER, model, *way) for model in options.focus for way in ways)
        else:
            same = "--sequential", NEIGHBOURS, "--resize", CAMERA_LONG_SIDE, "--max-keypoints", options.camera_keypoints
            yield from (row(CAMERA, model, *same, form=form) for model in options.focus for form in ("hloc", "colmap"))
            if HLOC in options.methods:
                yield row(CAMERA, HLOC, *same, form="hloc")


class Benchmark:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self._options, self._scratch, self._start = options, scratch, time.monotonic()
        for name in "databases", "logs":
            (options.out / name).mkdir(parents=True, exist_ok=True)
        self.table = Table(options.out)

    def _left(self) -> float:
        return self._options.total_seconds - (time.monotonic() - self._start)

    def _allowed(self) -> float:
        # Waits cannot be infinite.
        return max(0, min(self._options.timeout, self._left(), 10**6))

    def _report(self, row: Row) -> None:
        self.table.record(row)
        say(f"{time.monotonic() - self._start:4.0f} s {row}")

    def make_databases(self) -> None:
        done = {key for key, row in self.table.rows.items() if row.seconds is not None}
        rows = [row for row in planned(self._options) if row.key not in done]
        methods = {row.method: self._workers(row.method) for row in rows}
        # The methods that could not get ready are not tried again for each of their rows.
        broken: dict[str, str] = {}

        @contextlib.contextmanager
        def getting_ready(method: str) -> Iterator[None]:
            try:
                yield
            except Exception as error:
                broken[method] = f"did not get ready: {error}"

        for method in (method for method in methods if method not in (*PEERS, *model_names(self._options.repository))):
            with getting_ready(method):
                build(method, self._options.repository, report=say)
        workers = [(method, worker) for method, own in methods.items() if method not in broken for worker in own]
        try:
            for method, worker in workers:
                with getting_ready(method):
                    worker.start()
            ready_by = time.monotonic() + self._allowed()
            self._make_photos({row.photo_set for row in rows})
            for method, worker in workers:
                with getting_ready(method):
                    worker.wait_until_ready(ready_by - time.monotonic())
            say(f"{time.monotonic() - self._start:4.0f} s to get ready")
            for row in rows:
                row.machine = f"{CORES} cores"
                if row.method in broken or self._left() <= 0:
                    row.notes = [broken.get(row.method, "no time was left")]
                else:
                    self._time(row, methods[row.method])
                self._report(row)
        finally:
            with ThreadPoolExecutor(len(workers) or 1) as pool:
                list(pool.map(Worker.stop, [worker for _, worker in workers]))

    def _workers(self, method: str) -> list[Worker]:
        """They run in turn on each job."""
        options, logs = self._options, self._options.out / "logs"
        if method == HLOC:
            return [
                Worker(options.peer_python, "hloc_aliked", [str(options.peer_weights)], logs / f"{HLOC}.log"),
                Worker(sys.executable, "hloc_import", [], logs / "hloc-import.log"),
            ]
        if method in PEERS:
            return [Worker(sys.executable, "colmap_sift", ["8192"] * (method == COLMAP_8192), logs / f"{method}.log")]
        return [Worker(sys.executable, "preset", [str(options.repository), method], logs / f"{method}.log")]

    def _make_photos(self, wanted: set[str]) -> None:
        options = self._options
        if TOGETHER in wanted:
            photos.put_together([options.data / "sets" / name for name in options.sets], self._scratch / TOGETHER)
        if CAMERA in wanted:
            sources = sorted(options.data.glob("camera/drone-*.jpg"))
            photos.make_camera_files(sources, options.camera_files, self._scratch / CAMERA)

    def _time(self, row: Row, workers: list[Worker]) -> None:
        folder, out = self._options.data / "sets" / row.photo_set, self._scratch / row.key
        images = self._scratch / row.photo_set if row.photo_set in (TOGETHER, CAMERA) else folder / "images"
        names = sorted(path.relative_to(images).as_posix() for path in images.rglob("*") if path.is_file())
        job = {"images": str(images), "out": str(out), "format": row.format, "options": row.options}
        row.photos = len(names)
        try:
            if row.method == HLOC:
                job |= self._peers_job(row, names)
                workers = workers if row.format == "colmap" else workers[:1]
            elif row.method not in PEERS:
                built = Manifest.read(version_folder(self._options.repository, row.method))
                row.notes.append(built.computed_by)
                row.machine += f" and {built.gpu}" if built.gpu else ""
            answers = []
            for worker in workers:
                worker.wait_until_ready(self._allowed())
                answers.append(worker.do(job, self._allowed()))
            row.notes += [answer["note"] for answer in answers if "note" in answer]
            if row.format == "colmap":
                row.database = databases.describe(out / "database.db", folder / "overlap.txt")
                if row.photo_set != CAMERA:
                    databases.save_for_mapping(out / "database.db", self.table.database_of(row))
            row.seconds = sum(answer["seconds"] for answer in answers)
        except Exception as error:
            row.notes.append(f"failed: {error if isinstance(error, WorkerFailed) else repr(error)}")
        shutil.rmtree(out, ignore_errors=True)

    def _peers_job(self, row: Row, names: list[str]) -> Message:
        if row.photo_set != CAMERA:
            return {"names": names, "pairs": list(combinations(names, 2))}
        some = names[: self._options.peer_camera_files]
        pairs, all_pairs = (
            [(name, other) for index, name in enumerate(chosen, 1) for other in chosen[index : index + NEIGHBOURS]]
            for chosen in (some, names)
        )
        row.notes.append(f"scaled up from {len(some)} photos and {len(pairs)} pairs")
        scales = {"photos_scale": len(names) / len(some), "pairs_scale": len(all_pairs) / len(pairs)}
        settings = {"long_side": CAMERA_LONG_SIDE, "max_keypoints": self._options.camera_keypoints}
        return {"names": some, "pairs": pairs} | scales | settings

    def map_databases(self) -> None:
        """Every database gets its first seed before any gets its second, and the largest start first."""
        rows = [row for row in self.table.rows.values() if row.seconds and self.table.database_of(row).is_file()]
        rows.sort(key=lambda row: -self.table.database_of(row).stat().st_size)
        jobs = [(row, str(seed)) for seed in range(self._options.seeds) for row in rows if str(seed) not in row.models]
        pool = ThreadPoolExecutor(CORES)
        try:
            running = {pool.submit(self._map, *job): job for job in jobs}
            for finished in as_completed(running):
                row, seed = running[finished]
                row.notes = [note for note in row.notes if not note.startswith(f"seed {seed} ")]
                if error := finished.exception():
                    row.notes.append(f"seed {seed} {error}")
                else:
                    row.models[seed] = finished.result()
                self._report(row)
        finally:
            pool.shutdown(cancel_futures=True)

    def _map(self, row: Row, seed: str) -> dict[str, float]:
        """In a process of its own, since COLMAP aborts on some databases, which would break a whole pool."""
        cameras = self._options.data / "sets" / row.photo_set / "cameras.txt"
        command = [sys.executable, "-m", "sfm.mapping", self.table.database_of(row), cameras, seed]
        environment = python_environment() | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, env=environment, timeout=self._allowed(), check=False
            )
        except subprocess.TimeoutExpired:
            raise WorkerFailed("ran out of time") from None
        if done.returncode:
            raise WorkerFailed(f"failed: {last_line(done.stderr)}")
        return json.loads(done.stdout.splitlines()[-1])


def main(arguments: list[str] | None = None) -> int:
    """The status is 1 if a row or a seed is missing."""
    options = parse_options(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(options, Path(scratch))
        if not options.map_only:
            benchmark.make_databases()
        benchmark.map_databases()
    say(f"\n{benchmark.table}\nSaved {options.out}")
    rows = benchmark.table.rows.values()
    return int(
        any(row.seconds is None or (row.photo_set != CAMERA and len(row.models) < options.seeds) for row in rows)
    )


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    sys.exit(main())
