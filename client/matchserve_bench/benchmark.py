"""The trials that make up a benchmark: each input, without and with shared memory, at each concurrency."""

import contextlib
import dataclasses
import json
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from matchserve import Client, Tls
from matchserve.files import replacing
from matchserve_bench.perf_analyzer import PerfAnalyzer, find_perf_analyzer
from matchserve_bench.shared_memory import SharedMemory
from matchserve_bench.trial import Row, Trial
from matchserve_bench.workloads import CACHED, WORKLOADS, Workload
from matchserve_runtime.errors import BadInput

FORMAT_VERSION = 1
# One request already keeps a CPU busy.
CPU_CONCURRENCIES, GPU_CONCURRENCIES = (1, 2, 4), (1, 2, 4, 8, 16, 32, 64)


class Series:
    """The trials of some workloads, which have been tried once."""

    # What a request is, a line that says what is measured, and the same for a saved file.
    unit = "pairs"
    title: str
    facts: dict[str, object]

    def __init__(
        self,
        url: str,
        workloads: Sequence[Workload],
        on_cpu: bool,
        concurrencies: Sequence[int] | None,
        shared_memory: Sequence[bool] | None,
        seconds: float,
        timeout: float,
        analyzer: PerfAnalyzer | None,
        rates: Sequence[float],
        tls: bool | Tls,
    ) -> None:
        if isinstance(tls, Tls) and tls.server_name:
            raise BadInput("perf_analyzer cannot be given a server's name; call it by the one on its certificate")
        if all(x.kind == CACHED for x in workloads):
            if any(shared_memory or ()):
                raise BadInput("perf_analyzer cannot send keys through shared memory; use --shared-memory off")
            shared_memory = [False]
        self._rates, self._tls = rates, tls
        self._analyzer = analyzer or find_perf_analyzer()
        self._workloads, self._seconds, self._timeout = workloads, seconds, timeout
        self._concurrencies = concurrencies or (CPU_CONCURRENCIES if on_cpu else GPU_CONCURRENCIES)
        with contextlib.closing(SharedMemory(url, timeout, tls)) as server:
            self._url, self.shared_memory = server.url, shared_memory or [False, True]
            if any(self.shared_memory) and (obstacle := server.obstacle([x.triton_model for x in workloads])):
                if shared_memory:
                    raise BadInput(f"{obstacle}, or use --shared-memory off")
                logging.getLogger(__name__).warning("Leaving out shared memory: %s", obstacle)
                self.shared_memory = [False]

    def trials(self, folder: Path, url: str | None = None) -> Iterator[Trial]:
        """The runs of perf_analyzer, with their input files written into `folder`. `url` aims them elsewhere."""
        for workload in self._workloads:
            file = workload.write_input_file(folder)
            for shared in [False] if workload.kind == CACHED else self.shared_memory:
                trial = partial(Trial, self._analyzer, url or self._url, workload, file, shared, tls=self._tls)
                if self._rates:
                    yield from (trial(None, self._seconds, rate) for rate in self._rates)
                else:
                    yield from (trial(concurrency, self._seconds) for concurrency in self._concurrencies)

    def measure(self) -> Iterator[Row]:
        """Each row as soon as it is measured, so that a later failure does not lose it."""
        row: Row | None = None
        with tempfile.TemporaryDirectory(prefix="matchserve-bench-") as folder:
            for trial in self.trials(Path(folder)):
                if row and (trial.concurrency or 0) > (row.concurrency or 0):
                    # The row before, on the same curve, says more about the rate under load than a lone request does.
                    trial = dataclasses.replace(trial, rate=row.throughput)
                row = trial.measure(self._timeout)
                yield row

    def save(self, rows: Sequence[Row], path: Path) -> None:
        """Write `rows` to `path` as JSON, with what they were measured on."""
        document = {
            "format_version": FORMAT_VERSION,
            **self.facts,
            "perf_analyzer": self._analyzer.version,
            "client_cores": len(os.sched_getaffinity(0)),
            "inputs": {workload.kind: workload.described() for workload in self._workloads},
            "rows": list(map(dataclasses.asdict, rows)),
        }
        with replacing(path) as file:
            file.write(f"{json.dumps(document, indent=2)}\n".encode())


class Benchmark(Series):
    """Sends one pair of photos to a server again and again. Making it tries each request through a `Client`.

    Args:
        url: The HOST:PORT of one server.
        photos: Two image files.
        model: The model's name. By default, the only one there is.
        inputs: What to send: any of "images", "features" and "cached".
        concurrencies: The numbers of requests in flight. By default, up to 4 on a CPU and 64 on a GPU.
        rates: In place of those, requests a second. They arrive at random, answered or not.
        tls: As for `Client`, without a server's name.
        shared_memory: Whether to measure without it (False), with it (True) or both. By default, all that can work.
        seconds: Roughly how long to measure each row for.
        timeout: The seconds that one request may take.
        analyzer: By default, what `find_perf_analyzer` finds.
        **settings: Those of `Client.match`.
    """

    def __init__(
        self,
        url: str,
        photos: Sequence[Path],
        model: str | None = None,
        *,
        inputs: Sequence[str] = ("images",),
        concurrencies: Sequence[int] | None = None,
        shared_memory: Sequence[bool] | None = None,
        seconds: float = 6,
        timeout: float = 600,
        analyzer: PerfAnalyzer | None = None,
        rates: Sequence[float] = (),
        tls: bool | Tls = False,
        **settings: Any,
    ) -> None:
        with Client(url, timeout=timeout, tls=tls) as client:
            workloads = [WORKLOADS[kind](client, model, photos, settings) for kind in inputs]
        # What the first request gave. perf_analyzer drops the answers to its own.
        assert workloads[0].matches is not None
        self.matches = matches = workloads[0].matches
        on_cpu = matches.computed_by.startswith("onnxruntime")
        super().__init__(url, workloads, on_cpu, concurrencies, shared_memory, seconds, timeout, analyzer, rates, tls)
        counts = f"{len(matches)} matches between {len(matches.keypoints0)} and {len(matches.keypoints1)} keypoints"
        self.title = f"{matches.model} ({matches.computed_by}): {counts}"
        self.facts = {"model": matches.model, "computed_by": matches.computed_by}
        self.facts |= {"photos": list(map(str, photos)), "settings": settings}
