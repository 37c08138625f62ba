"""A tritonserver process, from checks before it starts until nothing of it is left."""

import contextlib
import dataclasses
import os
import queue
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from matchserve_runtime.errors import Failure
from matchserve_runtime.store.manifest import StoredModel
from matchserve_runtime.store.replacement import whole_models
from matchserve_runtime.store.repository import require_folder
from matchserve_server.launch import supervisor
from matchserve_server.launch.endpoints import LOOPBACK, Endpoints, free_port
from matchserve_server.launch.executable import find_tritonserver, is_plain
from matchserve_server.launch.servable import servable
from matchserve_server.launch.triton_configs import steps_of
from matchserve_server.launch.triton_options import triton_options, with_absolute_paths

# A first start on a GPU compiles kernels for every model.
START_SECONDS = 900
UNNOTICED_DEATH_SECONDS = 5
# HTTP and metrics open just after gRPC, unless an option that was passed on has turned them off.
OTHER_PORTS_SECONDS = 5
LOG_LINES_KEPT = 400
MODELS = "models"
# Triton logs these as errors on every machine without a GPU.
HARMLESS = re.compile("CudaDriverHelper has not been initialized|unable to create stream for")
LOAD_FAILURE = re.compile(
    r"""(?:failed to load|Poll failed for model directory) '([^']+)'(?: version \d+)?: (.+?)"?$""", re.M
)

LogListener = Callable[[str], object]


class Server:
    def __init__(
        self, process: "subprocess.Popen[bytes]", url: str, aliases: Mapping[str, str], on_log: LogListener | None
    ) -> None:
        """`aliases` maps the paths that Triton was given to those that the user knows."""
        self.url = url
        self._process = process
        self._dead_since: dict[int, float] = {}
        self._log: deque[str] = deque(maxlen=LOG_LINES_KEPT)
        self._overheard: queue.SimpleQueue[str] | None = None
        self._reader = threading.Thread(target=self._read_log, args=(aliases, on_log), daemon=True)
        self._reader.start()

    def _read_log(self, aliases: Mapping[str, str], on_log: LogListener | None) -> None:
        assert self._process.stdout
        with self._process.stdout as log:
            for raw in log:
                line = raw.decode(errors="replace").rstrip()
                for alias, known in aliases.items():
                    line = line.replace(alias, known)
                self._log.append(line)
                if overheard := self._overheard:
                    overheard.put(line)
                # Reading must go on even if nobody listens any more, or Triton blocks on a full pipe.
                with contextlib.suppress(OSError, ValueError):
                    if on_log:
                        on_log(line)

    @contextlib.contextmanager
    def overhearing(self) -> Iterator["queue.SimpleQueue[str]"]:
        """The lines that Triton logs during the block."""
        self._overheard = queue.SimpleQueue()
        try:
            yield self._overheard
        finally:
            self._overheard = None

    def wait_until_ready(self, endpoints: Endpoints, built: Mapping[str, StoredModel]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not endpoints.is_open("grpc"):
            if self._process.poll() is not None:
                raise self._failure("could not start", built)
            if time.monotonic() > deadline:
                raise Failure(f"tritonserver was not ready after {START_SECONDS} s; run `matchserve serve --verbose`")
            self._require_live_models()
            time.sleep(0.05)
        deadline = time.monotonic() + OTHER_PORTS_SECONDS
        while (
            not all(map(endpoints.is_open, ("http", "metrics"))) and time.monotonic() < deadline and self.is_running()
        ):
            time.sleep(0.01)

    def is_running(self) -> bool:
        """Fails if any part of the server has crashed."""
        if self._process.poll() is None:
            self._require_live_models()
        elif self._process.returncode != 0:
            raise self._failure("stopped")
        return self._process.returncode is None

    def wait(self) -> None:
        while self.is_running():
            time.sleep(1)

    def _require_live_models(self) -> None:
        """Triton may wait for ever on a model's process that has died, or go on calling that model ready."""
        now = time.monotonic()
        self._dead_since = {pid: self._dead_since.get(pid, now) for pid in self._dead_processes()}
        if now - min(self._dead_since.values(), default=now) > UNNOTICED_DEATH_SECONDS:
            self.stop(drain=False)
            raise self._failure("lost a model's process, perhaps for lack of memory")

    def _dead_processes(self) -> list[int]:
        try:
            children = psutil.Process(self._process.pid).children(recursive=True)
            return [child.pid for child in children if child.status() == psutil.STATUS_ZOMBIE]
        except psutil.NoSuchProcess:
            return []

    def stop(self, *, drain: bool) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            if drain and not self._process.stdin.closed:
                self._process.stdin.write(b"drain")
            self._process.stdin.close()
        self._process.wait()
        self._reader.join()

    def _failure(self, what: str, built: Mapping[str, StoredModel] | None = None) -> Failure:
        self._reader.join()
        return Failure(
            explanation(self._log, built or {})
            or f"tritonserver {what} (status {self._process.returncode}); `matchserve serve --verbose` shows its log. "
            "It said:\n"
            + "\n".join(_errors(self._log)[:5] or list(self._log)[-5:])
        )


def _errors(log: Iterable[str]) -> list[str]:
    return [line for line in log if re.match(r"E\d{4} ", line) and not HARMLESS.search(line)]


def explanation(log: Iterable[str], built: Mapping[str, StoredModel]) -> str | None:
    """Why one of our models did not load: in its own words, or else in Triton's, which offer no remedy."""
    text = "\n".join(log)
    if ours := re.search(r"\b(?:Failure|BadInput): (.+?)(?:\\n|$)", text, re.MULTILINE):
        return ours[1]
    for name, reason in LOAD_FAILURE.findall(text):
        if name in built:
            return f"Triton cannot load {name} ({reason}); rebuild it with `{built[name].rebuild_command} --overwrite`"
    return None


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """For one server, under a path that Triton can use. Its supervisor removes it even if this process is killed."""
    path = tempfile.mkdtemp(prefix="matchserve-", dir=None if is_plain(Path(tempfile.gettempdir())) else "/tmp")
    try:
        Path(path, MODELS).mkdir()
        yield Path(path)
    finally:
        shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def running_server(
    repository: Path,
    endpoints: Endpoints | None = None,
    *,
    only: Sequence[str] | None = None,
    extra_options: Sequence[str] = (),
    on_log: LogListener | None = None,
    shared_memory: bool = False,
) -> Iterator[Server]:
    """Serve a repository, or `only` those of its Triton models with their steps, and enter once they are ready.

    Without `endpoints` the server is private: gRPC alone, on a free loopback port, and stopped without delay.
    `shared_memory` lets every caller register files of /dev/shm, as perf_analyzer does.
    """
    require_folder(repository)
    with contextlib.ExitStack() as running:
        # Builds wait meanwhile, or Triton could load some of a model's folders before one and some after.
        with whole_models(repository) as found:
            wanted = (
                {*only, *(step for name in only if name in found for step in steps_of(found[name]))} if only else found
            )
            models = {name: folder for name, folder in found.items() if name in wanted}
            server = running.enter_context(
                server_of(models, servable(models), repository, endpoints, extra_options, on_log, None, shared_memory)
            )
        yield server


@contextlib.contextmanager
def server_of(
    models: Mapping[str, Path],
    built: Mapping[str, StoredModel],
    repository: Path,
    endpoints: Endpoints | None,
    extra_options: Sequence[str],
    on_log: LogListener | None,
    scratch: Path | None = None,
    shared_memory: bool = False,
) -> Iterator[Server]:
    """Triton gets links to `models`, in the scratch folder. Its messages name `repository` as their place."""
    private = endpoints is None
    endpoints = endpoints or Endpoints(LOOPBACK, free_port(), None, None)
    executable = find_tritonserver()
    endpoints.require_usable()
    with contextlib.nullcontext(scratch) if scratch else scratch_folder() as scratch:
        if executable.backends:
            (scratch / "backends").symlink_to(executable.backends)
            executable = dataclasses.replace(executable, backends=scratch / "backends")
        for name, folder in models.items():
            (scratch / MODELS / name).symlink_to(folder.absolute())
        given = with_absolute_paths(extra_options)
        ours = triton_options(endpoints, given, shared_memory=shared_memory)
        # Whatever the extra options say, a private server stays private.
        options = [*given, *ours] if private else [*ours, *given]
        options.append(f"--backend-config=python,shm-region-prefix-name={scratch.name}-")
        # Completing configs starts every Python model twice. Ours need none of it, but a user's own might.
        options += ["--disable-auto-complete-config"] * (built.keys() == models.keys())
        process = subprocess.Popen(
            [sys.executable, "-I", supervisor.__file__, str(scratch), *executable.command(scratch / MODELS, options)],
            cwd=scratch,
            env=os.environ | executable.environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        server, drain = Server(process, endpoints.url, {str(scratch / MODELS): str(repository)}, on_log), False
        try:
            server.wait_until_ready(endpoints, built)
            drain = not private
            yield server
        finally:
            server.stop(drain=drain)
