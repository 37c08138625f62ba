"""One run of perf_analyzer: its command line, its process, and the row that its report gives."""

import contextlib
import csv
import logging
import os
import re
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from matchserve import Tls
from matchserve_bench import server_statistics
from matchserve_bench.perf_analyzer import PerfAnalyzer
from matchserve_bench.shared_memory import SharedMemory
from matchserve_bench.workloads import Workload
from matchserve_runtime.errors import Failure
from matchserve_server.launch.search_paths import for_a_shell, search_paths

# perf_analyzer reports its last three windows together, if they agree within a percentage. This one admits any three.
# Its --request-count needs no agreement either, but divides by a time that is rounded up to whole seconds.
WINDOWS, ANY_SPREAD = 3, 1_000_000_000
# perf_analyzer keeps copies of every input that it has sent in a window, unless they are in shared memory.
MOST_WINDOW_BYTES = 2**30
# Relative, because perf_analyzer names the reports on an ensemble's steps by putting a prefix on this.
REPORT = "report.csv"
# A row whose windows differ by more than this share of its throughput is marked.
STEADY_SPREAD = 0.25


@dataclass(frozen=True)
class Row:
    """What one trial measured. Throughputs are in requests a second, and latencies include the server's queue."""

    input: str
    shared_memory: bool
    # One of this and `request_rate` is None.
    concurrency: int | None
    throughput: float
    mean_ms: float
    p50_ms: float
    p90_ms: float
    p95_ms: float
    p99_ms: float
    requests: int
    window_throughputs: list[float]
    request_rate: float | None
    # These are the server's means for a request.
    queue_ms: float
    compute_ms: float
    mean_batch: float
    spread: float
    steady: bool


@dataclass(frozen=True)
class Trial:
    """One input at one concurrency, or without one, with requests that arrive at random, `rate` a second."""

    analyzer: PerfAnalyzer
    url: str
    workload: Workload
    input_file: Path
    shared_memory: bool
    concurrency: int | None
    seconds: float
    # The pairs a second that are expected. By default, those of a lone request.
    rate: float | None = None
    tls: bool | Tls = False

    @property
    def load(self) -> str:
        return f"concurrency {self.concurrency}" if self.concurrency else f"{self.rate:g} requests a second"

    @property
    def window_requests(self) -> int:
        """A window ends on the first whole second by which so many are done, so a slow model leaves none empty."""
        requests = (self.rate or 1 / self.workload.seconds) * (self.seconds / WINDOWS - 0.5)
        if not self.shared_memory:
            requests = min(requests, MOST_WINDOW_BYTES / self.workload.request_bytes)
        return max(int(requests), self.concurrency or 0, 2)

    def load_options(self) -> list[str]:
        if not self.concurrency:
            return [f"--request-rate-range={self.rate:.3f}", "--request-distribution=poisson", "--async"]
        # With more threads, such as the default of one a request, a short run often has only about four that send.
        return [f"--concurrency-range={self.concurrency}", "--async", "--max-threads=4"]

    def tls_options(self) -> list[str]:
        tls = self.tls if isinstance(self.tls, Tls) else Tls()
        files = {"root-certifications": tls.ca, "certificate-chain": tls.cert, "private-key": tls.key or tls.cert}
        given = [f"--ssl-grpc-{name}-file={Path(x).expanduser().absolute()}" for name, x in files.items() if x]
        return ["--ssl-grpc-use-ssl", *given] if self.tls else []

    def command(self) -> list[str]:
        return [
            str(self.analyzer.path),
            *("-m", self.workload.triton_model, "-i", "grpc", "-u", self.url),
            f"--input-data={self.input_file}",
            *(f"--request-parameter={name}:{value}:string" for name, value in self.workload.parameters.items()),
            f"--shared-memory={'system' if self.shared_memory else 'none'}",
            *([f"-b{self.workload.rows}"] if self.workload.rows > 1 else []),
            *([f"--output-shared-memory-size={self.workload.output_bytes}"] if self.workload.output_bytes else []),
            *self.load_options(),
            *self.tls_options(),
            "--measurement-mode=count_windows",
            f"--measurement-request-count={self.window_requests}",
            f"--stability-percentage={ANY_SPREAD}",
        ]

    def for_a_shell(self) -> str:
        return for_a_shell(self.command(), self.analyzer.environment)

    def measure(self, request_timeout: float) -> Row:
        with tempfile.TemporaryDirectory(prefix="matchserve-bench-") as scratch, contextlib.ExitStack() as held:
            model = self.workload.triton_model
            server = held.enter_context(contextlib.closing(SharedMemory(self.url, request_timeout, self.tls)))
            if self.shared_memory:
                held.enter_context(server.reserved(model))
            before = server_statistics.totals(server, model, request_timeout)
            # The requests in flight after the last window are waited for too.
            status, log = self._execute(scratch, self.seconds + (WINDOWS + 1) * request_timeout)
            report = Path(scratch, REPORT)
            # A request that fails in the last second leaves a report and a status of 0, and shows only in the log.
            failed = re.search(r"^Thread \[\d+\] had error: (.*)", log, re.MULTILINE)
            if failed or status != 0 or not report.exists():
                cause = failed[1] if failed else " ".join(log.strip().splitlines()[-3:])
                raise Failure(
                    f"perf_analyzer failed on {model} at {self.load} "
                    f"(status {status}): {cause}; check the server's log, or run it yourself with --print-command"
                )
            if warning := re.search(r"Perf Analyzer is not able to keep up.*", log):
                logging.getLogger(__name__).warning("At %s: %s", self.load, warning[0])
            split = server_statistics.split(server_statistics.totals(server, model, request_timeout) - before)
            return self._row(report.read_text("utf-8"), log, split)

    def _execute(self, folder: str, limit: float) -> tuple[int, str]:
        environment = os.environ | search_paths({}) | self.analyzer.environment
        if re.match(r"(localhost|127\.[\d.]+|\[::1\]):", self.url):
            # As the client does: no proxy can reach this machine's loopback.
            for name in "grpc_proxy", "https_proxy", "http_proxy":
                environment.pop(name, None)
        with subprocess.Popen(
            [*self.command(), "-v", "--verbose-csv", "-f", REPORT],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as process:
            try:
                # A longer wait overflows.
                log = process.communicate(timeout=min(limit, 2e6))[0].decode(errors="replace")
            except subprocess.TimeoutExpired as error:
                windows = len(re.findall(rb"Pass \[\d+\] throughput", error.output or b""))
                raise Failure(
                    f"the server at {self.url} did not finish {self.load} within {limit:g} s "
                    f"({windows} of {WINDOWS} windows were measured); check its log, or allow a longer --timeout"
                ) from error
            finally:
                # After a gentler signal it sends no more requests, and waits for ever for its window to fill.
                if process.returncode is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
        return process.returncode, log

    def _row(self, report: str, log: str, split: server_statistics.Split) -> Row:
        try:
            (columns,) = csv.DictReader(report.splitlines())
            latencies = [int(columns[f"{name} latency"]) / 1000 for name in ("Avg", "p50", "p90", "p95", "p99")]
            windows = re.findall(r"Pass \[\d+\] throughput: (\S+)", log)[-WINDOWS:]
            rates = [float(rate) / self.workload.rows for rate in windows]
            throughput = float(columns["Inferences/Second"]) / self.workload.rows
            spread = (max(rates) - min(rates)) / throughput
            return Row(
                input=self.workload.kind,
                shared_memory=self.shared_memory,
                concurrency=self.concurrency,
                throughput=throughput,
                **dict(zip(("mean_ms", "p50_ms", "p90_ms", "p95_ms", "p99_ms"), latencies, strict=True)),
                requests=int(re.findall(r"Request count: (\d+)", log)[0]),
                window_throughputs=rates,
                request_rate=None if self.concurrency else self.rate,
                **split._asdict(),
                spread=spread,
                steady=spread <= STEADY_SPREAD,
            )
        except (LookupError, TypeError, ValueError) as error:
            raise Failure(
                f"cannot read the report of perf_analyzer {self.analyzer.version} ({error!r}); "
                "give version 2.51 or 2.60 with --perf-analyzer"
            ) from error
