"""Starts the parts of a comparison together, and gives each the machine in turn."""

import contextlib
import json
import os
import queue
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

LOG_LINES_SHOWN = 25
UNWINDING_SECONDS = 5


class PartProcess:
    def __init__(self, python: str, job: dict[str, Any]) -> None:
        self.name = ", ".join(filter(None, (job["who"], job["variant"])))
        self.failed = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._messages: queue.Queue[dict[str, Any] | None] = queue.Queue()
        # matchserve sets this for itself. Inherited, it would slow the peers.
        environment = {name: value for name, value in os.environ.items() if name != "NVIDIA_TF32_OVERRIDE"}
        self._process = subprocess.Popen(
            [python, Path(__file__).with_name("part.py"), json.dumps(job, default=str)],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        for line in self._process.stdout:
            # An interpreter's start-up hooks may print before the channel is set up.
            with contextlib.suppress(ValueError):
                self._messages.put(json.loads(line))
        self._messages.put(None)

    def get_ready(self, deadline: float) -> bool:
        return next(self._until(deadline), None) is not None

    def take_turn(self, deadline: float) -> Iterator[dict[str, Any]]:
        """What the part reports. It has ended, and left the GPU, by the time that this does."""
        with contextlib.suppress(BrokenPipeError):
            print(file=self._process.stdin, flush=True)
        yield from self._until(deadline)

    def stop(self) -> None:
        """With all that it started, which has process groups of its own and would slow the later parts."""
        if self._process.poll() is not None:
            return
        started = psutil.Process(self._process.pid).children(recursive=True)
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(UNWINDING_SECONDS)
        self._process.kill()
        self._process.wait()
        for process in started:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _until(self, deadline: float) -> Iterator[dict[str, Any]]:
        try:
            while message := self._messages.get(timeout=max(0, deadline - time.monotonic())):
                if "failure" in message:
                    self._fail(message["failure"])
                else:
                    yield message
            if status := self._process.wait(max(1, deadline - time.monotonic())):
                self._fail(f"it ended with status {status}")
        except (queue.Empty, subprocess.TimeoutExpired):
            self.stop()
            self._fail("it took too long; raise --timeout")

    def _fail(self, reason: str) -> None:
        self.failed = True
        log = os.pread(self._log.fileno(), 2**24, 0).decode(errors="replace").splitlines()[-LOG_LINES_SHOWN:]
        print(f"FAILED {self.name}: {reason}", *(f"    {line}" for line in log), sep="\n", flush=True)
