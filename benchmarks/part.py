"""The process of one part of a comparison. It gets ready beside the others, and is timed alone.

python part.py JOB imports a module of parts/ and calls its `run`. This end needs nothing but NumPy.
"""

import contextlib
import importlib
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from cases import CASES, DRONE, MAIN, Case
from results import Measure
from timing import time_calls


@dataclass
class Part:
    who: str
    module: str
    variant: str
    model: str
    weights: Path
    repository: Path
    # Holds the photos, the authors' results and the peers' plans.
    folder: Path
    on_gpu: bool
    every_case: bool
    seconds: float
    concurrencies: list[int]
    perf_analyzer: Path | None
    channel: TextIO

    @property
    def cases(self) -> tuple[Case, ...]:
        chosen = CASES if self.every_case else (DRONE, MAIN)
        return tuple(case for case in chosen if case.photos(self.folder)[0].exists())

    @property
    def device(self) -> str:
        return "cuda" if self.on_gpu else "cpu"

    def wait_for_turn(self) -> None:
        """Afterwards the authors' results are there, and the other parts are idle."""
        self._send({"ready": True})
        if not sys.stdin.readline():
            raise SystemExit

    def report(self, measure: Measure, ends: NDArray[Any] | None = None, **fields: Any) -> None:
        """`ends` holds x0, y0, x1 and y1 for each match. The rest are fields of a `Result`."""
        self._send({"who": self.who, "measure": measure, "ends": None if ends is None else ends.tolist(), **fields})

    def time(
        self,
        measure: Measure,
        call: Callable[[], Any],
        ends: Callable[[Any], NDArray[Any]] | None = None,
        pairs: int = 1,
        **fields: Any,
    ) -> None:
        """`ends` finds the matches in what `call` returns, and is not timed."""
        with self.attempt(measure):
            figures = time_calls(call, self.seconds, pairs)
            self.report(measure, ends(call()) if ends else None, **figures, **fields)

    @contextlib.contextmanager
    def attempt(self, measure: Measure | None = None) -> Iterator[None]:
        """A failure is reported, and the part goes on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self._send({"failure": f"{f'{measure.value}: ' if measure else ''}{error!r}"})

    def _send(self, message: dict[str, Any]) -> None:
        print(json.dumps(message), file=self.channel, flush=True)


def matched_ends(sides: Any, matches0: NDArray[Any]) -> NDArray[Any]:
    """From the keypoints of both sides."""
    return np.hstack([sides[0][matches0 >= 0], sides[1][matches0[matches0 >= 0]]])


def main(job: str) -> None:
    # This unwinds the part, which stops its server and its perf_analyzer.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Whatever a library prints must stay out of the channel.
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # The authors' modules are loaded as the tests load them.
    sys.path.insert(1, str(Path(__file__).absolute().parent.parent / "tests"))
    fields = json.loads(job)
    paths = {name: Path(fields[name]) for name in ("weights", "repository", "folder", "perf_analyzer") if fields[name]}
    part = Part(**fields | paths, channel=channel)
    with part.attempt():
        importlib.import_module(f"parts.{part.module}").run(part)
    # The next part is waiting, and unloading PyTorch and TensorRT in order takes seconds.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
