"""A method runs in a process of its own, which gets ready untimed and then does one job at a time.

Jobs and answers are lines of JSON. This module needs only the standard library, since a peer's Python imports it.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Message = dict[str, Any]
SECONDS_TO_STOP = 5


class WorkerFailed(Exception):
    pass


def python_environment() -> dict[str, str]:
    """In which `python -m sfm.NAME` works from any folder."""
    paths = [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def serve(do: Callable[[Message], Message]) -> None:
    """The worker's side. An answer gets the job's `seconds`, unless it states them itself."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with os.fdopen(int(os.environ["ANSWERS_DESCRIPTOR"]), "w", buffering=1) as answers:
        print("{}", file=answers)
        for line in sys.stdin:
            start = time.perf_counter()
            answer = do(json.loads(line))
            print(json.dumps({"seconds": time.perf_counter() - start} | answer), file=answers)


class Worker:
    """The caller's side. One that fails is stopped, and the next job starts it again."""

    def __init__(self, python: str, module: str, arguments: list[str], log: Path) -> None:
        self._command, self._log = [python, "-m", f"sfm.{module}", *arguments], log
        self._process: subprocess.Popen[str] | None = None
        self._is_ready = False

    def start(self) -> None:
        reading, writing = os.pipe()
        self._answers = os.fdopen(reading)
        with self._log.open("a") as log, os.fdopen(writing, "w"):
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                text=True,
                pass_fds=[writing],
                env=python_environment() | {"ANSWERS_DESCRIPTOR": str(writing)},
                start_new_session=True,
            )

    def wait_until_ready(self, timeout: float) -> None:
        if self._process is None:
            self.start()
        if not self._is_ready:
            self._answer(timeout)
            self._is_ready = True

    def do(self, job: Message, timeout: float) -> Message:
        # A worker that has died is reported by the wait for its answer.
        with contextlib.suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), f"{json.dumps(job)}\n".encode())
        return self._answer(timeout)

    def _answer(self, timeout: float) -> Message:
        if not select.select([self._answers], [], [], max(timeout, 0))[0]:
            self.stop()
            raise WorkerFailed(f"no answer in {timeout:.0f} s")
        if line := self._answers.readline():
            return json.loads(line)
        # Its traceback follows the closing of the pipe.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(SECONDS_TO_STOP)
        self.stop()
        raise WorkerFailed(f"{last_line(self._log.read_text(errors='replace'))} (logs/{self._log.name})")

    def stop(self) -> None:
        process, self._process, self._is_ready = self._process, None, False
        if process is None:
            return
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_TO_STOP)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        process.stdin.close()
        self._answers.close()


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:200] or "it ended without a word"
