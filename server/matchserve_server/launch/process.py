"""A running tritonserver: its log, whether it is ready and whole, and its end."""

import contextlib
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

from matchserve_runtime.errors import Failure
from matchserve_runtime.store.manifest import StoredModel
from matchserve_server.launch.draining import finish_ensembles
from matchserve_server.launch.endpoints import Endpoints
from matchserve_server.launch.log import explanation, is_alarming
from matchserve_server.launch.status import Status
from matchserve_server.launch.watchdog import PAUSED, Watchdog

# A first start on a GPU compiles kernels for every model.
START_SECONDS = 900
# HTTP and metrics open just after gRPC, unless an option that was passed on has turned them off.
OTHER_PORTS_SECONDS = 5
LOG_LINES_KEPT = 400

LogListener = Callable[[str], object]


class Server:
    def __init__(
        self,
        process: "subprocess.Popen[bytes]",
        url: str,
        status: Status,
        aliases: Mapping[str, str],
        on_log: LogListener | None,
    ) -> None:
        """`aliases` maps the paths that Triton was given to those that the user knows."""
        self.url, self.status = url, status
        # If it is set, `wait` runs it. It keeps Triton's models in step with the repository until the server ends.
        self.follow: Callable[[], None] | None = None
        self._process, self._ordering = process, threading.Lock()
        self._watchdog = Watchdog(process.pid, self._order_stop)
        self._log: deque[str] = deque(maxlen=LOG_LINES_KEPT)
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
                # Reading must go on even if nobody listens any more, or Triton blocks on a full pipe.
                with contextlib.suppress(OSError, ValueError):
                    if on_log:
                        on_log(line)

    def wait_until_ready(self, endpoints: Endpoints, built: Mapping[str, StoredModel]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not endpoints.is_open("grpc"):
            if self._process.poll() is not None:
                raise self._failure("could not start", built)
            if time.monotonic() > deadline:
                raise Failure(f"tritonserver was not ready after {START_SECONDS} s; run `matchserve serve --verbose`")
            time.sleep(0.05)
        self._watchdog.is_loading = False
        deadline = time.monotonic() + OTHER_PORTS_SECONDS
        while (
            not all(map(endpoints.is_open, ("http", "metrics"))) and time.monotonic() < deadline and self.is_running()
        ):
            time.sleep(0.01)

    def is_running(self) -> bool:
        """Fails if any part of the server has crashed."""
        if self._process.poll():
            raise self._failure("stopped")
        return self._process.returncode is None

    def wait(self) -> None:
        if self.follow:
            self.follow()
        while self.is_running():
            time.sleep(0.2)

    def drain(self, scratch: Path, seconds: int) -> None:
        """Drop readiness, and give the requests in flight up to `seconds`. Call `stop` next."""
        self._watchdog.close()
        if self._process.poll() is not None:
            return
        if held := self.status.held_connection():
            with contextlib.closing(held):
                self._order_stop(seconds)
                finish_ensembles(scratch, seconds)
        else:
            # With HTTP off nothing holds Triton back, so it is told last.
            started = time.monotonic()
            finish_ensembles(scratch, seconds)
            self._order_stop(max(seconds - (time.monotonic() - started), 0))

    def stop(self) -> None:
        """End the server at once, unless it is draining."""
        self._watchdog.close()
        self._order_stop()
        self._process.wait()
        self._reader.join()

    def _order_stop(self, seconds: float = 0) -> None:
        assert self._process.stdin
        with self._ordering, contextlib.suppress(BrokenPipeError):
            if seconds and not self._process.stdin.closed:
                self._process.stdin.write(f"{seconds:.1f}".encode())
            self._process.stdin.close()

    def _failure(self, what: str, built: Mapping[str, StoredModel] | None = None) -> Failure:
        self._reader.join()
        errors = [line for line in self._log if line.startswith("E") and is_alarming(line)]
        said = "\n".join(errors[:5] or list(self._log)[-5:])
        what = self._watchdog.loss or what
        if self._watchdog.was_paused:
            return Failure(f"tritonserver {what} {PAUSED}")
        what += ", perhaps for lack of memory" * bool(self._watchdog.loss)
        ended = f"tritonserver {what} (status {self._process.returncode})"
        ours = explanation(self._log, built or {})
        return Failure(ours or f"{ended}; `matchserve serve --verbose` shows its log. It said:\n{said}")
