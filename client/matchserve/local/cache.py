"""Presets that `load` has built, in the user's cache folder.

The builder runs in a process of its own. So its imports, its settings and its memory never reach the caller's, and
Ctrl-C stops it even inside TensorRT.
"""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from matchserve.errors import InputError, MatchserveError
from matchserve.local.devices import Target
from matchserve_runtime.engines import tf32
from matchserve_runtime.engines.gpu import gpu_name
from matchserve_runtime.files import cache_folder, digest, write_atomically
from matchserve_runtime.store import manifest
from matchserve_runtime.store.repository import version_folder

# What a build depends on, beside the weights and the engine.
PACKAGES = "matchserve_builder", "matchserve_plugins", "matchserve_runtime"
# Where the builder looks for weights within a folder, and how their files end.
WEIGHT_SUBFOLDERS, WEIGHT_SUFFIXES = (".", "weights", "models/weights"), (".json", ".pt", ".pth", ".safetensors")
# The child finds packages where this process does, but never in the working folder.
CHILD = "import sys; sys.path[:] = sys.argv[2:]; from matchserve_builder.for_load import main; main(sys.argv[1])"
# It starts the child's lines that are ours, and not some library's.
MARK = "matchserve:"


class CachedPreset:
    def __init__(self, preset: str, weights: Path | None, target: Target) -> None:
        self._preset, self._weights, self._target = preset, weights, target
        self._gpu = None if target.gpu is None else gpu_name(target.gpu)
        variant = preset, weights and weights.resolve(), self._gpu, self._gpu and tf32.override()
        self.repository = cache_folder("models") / f"{target.engine}-{digest(repr(variant).encode())[:16]}"
        self._inputs = _code_digest(), weights and _weight_files(weights)

    def is_built(self) -> bool:
        """Whether this code made the stored model from these weights. It imports nothing of the builder's."""
        try:
            return self._receipt().exists()
        except (OSError, ValueError):
            return False

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Of several processes that need the model at once, one builds it and the others wait."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.repository.with_name(f"{self.repository.name}.lock"))
        try:
            self.repository.parent.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=0)
            except Timeout:
                _say(f"waiting for another process to build {self._preset}")
                lock.acquire()
        except (OSError, NotImplementedError) as error:
            remedy = "set XDG_CACHE_HOME to a folder on a local disk that you can write to"
            raise MatchserveError(f"cannot build in {self.repository.parent} ({error}); {remedy}") from error
        try:
            yield
        finally:
            lock.release()

    def build(self) -> None:
        """Call this while `locked`. The builder leaves a model that is up to date as it is."""
        order = {
            "mark": MARK,
            "preset": self._preset,
            "repository": str(self.repository),
            "weights": self._weights and str(self._weights),
            "engine": self._target.engine,
        }
        command = [sys.executable, "-c", CHILD, json.dumps(order), *map(str, filter(None, sys.path))]
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=self._environment()
        ) as child:
            assert child.stdout
            try:
                self._relay(child.stdout)
                child.wait()
            finally:
                # An install is whole or not at all, however its process ends.
                child.kill()
                child.wait()
        if child.returncode:
            raise MatchserveError(
                f"the process that was building {self._preset} ended with status {child.returncode}; "
                "see what it printed, and whether the machine ran out of memory"
            )
        write_atomically(self._receipt(), b"")

    def _relay(self, lines: Iterable[bytes]) -> None:
        reports = (json.loads(line.partition(MARK.encode())[2]) for line in lines if line.startswith(MARK.encode()))
        for number, (kind, text) in enumerate(reports):
            if kind != "progress":
                # The builder's messages name the command's option.
                text = text.replace("--weights DIR", "weights=DIR").replace("--weights", "weights=")
                raise (InputError if kind == InputError.code else MatchserveError)(text)
            if not number:
                _say(f"preparing {self._preset} for the {self._gpu or 'CPU'}; later loads will reuse it")
            _say(text)

    def _environment(self) -> dict[str, str]:
        environment = dict(os.environ)
        if libraries := environment.get("LD_LIBRARY_PATH"):
            # An empty entry, which OpenCV leaves, would have libraries loaded from the working folder.
            environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries.split(os.pathsep)))
        if index := self._target.gpu:
            # The builder uses the first GPU that it sees.
            visible = environment.get("CUDA_VISIBLE_DEVICES")
            environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
        return environment

    def _receipt(self) -> Path:
        stored = (version_folder(self.repository, self._preset) / manifest.FILE_NAME).read_bytes()
        return cache_folder("builds") / digest(repr((self._inputs, self.repository, digest(stored))).encode())


def _code_digest() -> str:
    specs = filter(None, map(importlib.util.find_spec, PACKAGES))
    folders = [Path(folder) for spec in specs for folder in spec.submodule_search_locations or ()]
    return digest(b"".join(file.read_bytes() for folder in folders for file in sorted(folder.rglob("*.py"))))


def _weight_files(folder: Path) -> list[tuple[Path, int, int, int]]:
    """Their sizes and times. A copy can set the time of the last change to the content, but not to the file."""
    paths = (path for name in WEIGHT_SUBFOLDERS for path in sorted((folder / name).glob("*")))
    found = {path: path.stat() for path in paths if path.suffix in WEIGHT_SUFFIXES and path.is_file()}
    return [(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in found.items()]


def _say(message: str) -> None:
    if sys.stderr:
        print(f"matchserve: {message}", file=sys.stderr, flush=True)
