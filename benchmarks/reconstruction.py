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
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple

from matchserve_builder.build import build
from matchserve_builder.families import PRESETS
from matchserve_runtime.store.manifest import Manifest
from matchserve_runtime.store.repository import model_names, version_folder
from sfm import databases, photos
from sfm.table import Row, Table
from sfm.worker import Message, Worker, WorkerFailed, last_line, python_environment

COLMAP, COLMAP_8192, HLOC = PEERS = "colmap-sift", "colmap-sift-8192", "hloc-aliked"
TOGETHER, CAMERA = "together", "camera"
TRITON = "--triton"
NEIGHBOURS, CAMERA_LONG_SIDE = 10, 1600
TRIALS = {
    "exhaustive": "every method on each set",
    "nearby": f"--nearby {NEIGHBOURS} on each set that has an overlap.txt",
    "similar": f"--similar {NEIGHBOURS} beside --exhaustive, on the sets in one folder",
    "camera": f"the time for full-size files with {NEIGHBOURS} neighbours each, in both formats, beside {HLOC}",
    "camera-triton": "the same files in hloc's format, through a private Triton",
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
    add(
        "--redo", nargs="+", default=[], help="methods whose rows in these trials are made again, though --out has them"
    )
    add(
        "--overlap",
        action="store_true",
        help="methods and mappers run side by side, which disturbs all times but camera's",
    )
    add("--timeout", type=float, default=math.inf, help="seconds for getting ready, for each row and for each mapper")
    add("--total-seconds", type=float, default=math.inf, help="stop after this long, with what is done")
    options = parser.parse_args(arguments)

    found = sorted(folder.parent.name for folder in options.data.glob("sets/*/images"))
    options.sets = options.sets or found
    if not found or not set(options.sets) <= set(found):
        parser.error(f"{options.data}/sets has {', '.join(found) or 'no NAME/images'}; check --data and --sets")
    if any(trial.startswith(CAMERA) for trial in options.trials) and not any(options.data.glob("camera/drone-*.jpg")):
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
            if trial == "camera-triton":
                yield from (row(CAMERA, model, *same, TRITON, form="hloc") for model in options.focus)
                continue
            yield from (row(CAMERA, model, *same, form=form) for model in options.focus for form in ("hloc", "colmap"))
            if HLOC in options.methods:
                yield row(CAMERA, HLOC, *same, form="hloc")


class Runner(NamedTuple):
    """Rows that have the same one share their workers."""

    method: str
    is_served: bool


def runner_of(row: Row) -> Runner:
    return Runner(row.method, TRITON in row.options)


class Benchmark:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self._options, self._scratch, self._start = options, scratch, time.monotonic()
        for name in "databases", "logs":
            (options.out / name).mkdir(parents=True, exist_ok=True)
        self.table, self._recording = Table(options.out), threading.RLock()
        self._end = self._start + options.total_seconds
        self._mappers = ThreadPoolExecutor(CORES)
        # By the row's key and the seed.
        self._mapping: dict[tuple[str, str], Future[None]] = {}

    def close(self) -> None:
        self._mappers.shutdown(cancel_futures=True)

    def _left(self) -> float:
        return self._end - time.monotonic()

    def _allowed(self) -> float:
        # Waits cannot be infinite.
        return max(0, min(self._options.timeout, self._left(), 10**6))

    def _report(self, row: Row) -> None:
        with self._recording:
            self.table.record(row)
            say(f"{time.monotonic() - self._start:4.0f} s {row}")

    def make_databases(self) -> None:
        options = self._options
        done = {key for key, row in self.table.rows.items() if row.seconds is not None}
        rows = [row for row in planned(options) if row.key not in done or row.method in options.redo]
        runners = {runner_of(row): self._workers(runner_of(row)) for row in rows}
        # Those that could not get ready are not tried again for each of their rows.
        broken: dict[Runner, str] = {}

        @contextlib.contextmanager
        def getting_ready(runner: Runner) -> Iterator[None]:
            try:
                yield
            except Exception as error:
                broken[runner] = f"did not get ready: {error}"

        def make(chosen: list[Row], *, alone: bool) -> None:
            for row in chosen:
                row.machine, runner = f"{CORES} cores", runner_of(row)
                if runner in broken or self._left() <= 0:
                    row.notes = [broken.get(runner, "no time was left")]
                else:
                    self._time(row, runners[runner])
                    row.notes += [] if alone else ["timed beside other work"]
                self._report(row)
                if not alone and options.seeds:
                    self._start_mapping([row], [0])

        for runner in (one for one in runners if one.method not in (*PEERS, *model_names(options.repository))):
            with getting_ready(runner):
                build(runner.method, options.repository, report=say)
        workers = [(runner, worker) for runner, own in runners.items() if runner not in broken for worker in own]
        pool = ThreadPoolExecutor(2 * len(workers) or 1)
        try:
            for runner, worker in workers:
                with getting_ready(runner):
                    worker.start()
            ready_by = time.monotonic() + self._allowed()
            self._make_photos({row.photo_set for row in rows})
            for runner, worker in workers:
                with getting_ready(runner):
                    worker.wait_until_ready(ready_by - time.monotonic())
            say(f"{time.monotonic() - self._start:4.0f} s to get ready")
            crowd = [row for row in rows if options.overlap and row.photo_set != CAMERA]
            make([row for row in rows if row not in crowd], alone=True)
            shares = [[row for row in crowd if runner_of(row) == runner] for runner in runners]
            list(pool.map(partial(make, alone=False), shares))
        except BaseException:
            # The other threads then start no further row.
            self._end = -math.inf
            raise
        finally:
            list(pool.map(Worker.stop, [worker for _, worker in workers]))
            pool.shutdown()

    def _workers(self, runner: Runner) -> list[Worker]:
        """They run in turn on each job."""
        options, method, logs = self._options, runner.method, self._options.out / "logs"
        if method == HLOC:
            return [
                Worker(options.peer_python, "hloc_aliked", [str(options.peer_weights)], logs / f"{HLOC}.log"),
                Worker(sys.executable, "hloc_import", [], logs / "hloc-import.log"),
            ]
        if method in PEERS:
            return [Worker(sys.executable, "colmap_sift", ["8192"] * (method == COLMAP_8192), logs / f"{method}.log")]
        opening = [f"--repository={options.repository}", f"--model={method}", *[TRITON] * runner.is_served]
        return [Worker(sys.executable, "preset", opening, logs / f"{method}{TRITON * runner.is_served}.log")]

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
        self._start_mapping(list(self.table.rows.values()), range(self._options.seeds))
        for mapping in self._mapping.values():
            mapping.result()

    def _start_mapping(self, rows: list[Row], seeds: Iterable[int]) -> None:
        """Every database gets its first seed before any gets its second, and the largest start first."""
        rows = [row for row in rows if row.seconds and self.table.database_of(row).is_file()]
        rows.sort(key=lambda row: -self.table.database_of(row).stat().st_size)
        for seed, row in product(map(str, seeds), rows):
            if seed not in row.models and (row.key, seed) not in self._mapping:
                self._mapping[row.key, seed] = self._mappers.submit(self._add_model, row, seed)

    def _add_model(self, row: Row, seed: str) -> None:
        try:
            models, notes = {seed: self._map(row, seed)}, []
        except Exception as error:
            models, notes = {}, [f"seed {seed} {error}"]
        with self._recording:
            row.models |= models
            row.notes = [note for note in row.notes if not note.startswith(f"seed {seed} ")] + notes
            self._report(row)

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
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(Benchmark(options, Path(scratch))) as benchmark:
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
