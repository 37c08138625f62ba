"""A running tritonserver: its log, whether it is ready and whole, and its end."""

import contextlib
import queue
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping

import psutil

from matchserve_runtime.errors import Failure
from matchserve_runtime.store.manifest import StoredModel
from matchserve_server.launch.endpoints import Endpoints
from matchserve_server.launch.log import explanation, is_alarming

# A first start on a GPU compiles kernels for every model.
START_SECONDS = 900
UNNOTICED_DEATH_SECONDS = 5
# HTTP and metrics open just after gRPC, unless an option that was passed on has turned them off.
OTHER_PORTS_SECONDS = 5
LOG_LINES_KEPT = 400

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
        errors = [line for line in self._log if line.startswith("E") and is_alarming(line)]
        said = "\n".join(errors[:5] or list(self._log)[-5:])
        ended = f"tritonserver {what} (status {self._process.returncode})"
        ours = explanation(self._log, built or {})
        return Failure(ours or f"{ended}; `matchserve serve --verbose` shows its log. It said:\n{said}")
