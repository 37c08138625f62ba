"""`matchserve serve` in a process of its own."""

import contextlib
import http.client
import subprocess

import psutil

from support.plain import descendants_named
from support.running import COMMAND, port_options


@contextlib.contextmanager
def serving(repository, *options, wait=True):
    command = [*COMMAND, "serve", "--repository", repository, *port_options(), *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            if wait:
                line = process.stdout.readline()
                assert line.startswith("Ready at "), process.stderr.read()
                process.url, process.ready = line.split()[2], line
            yield process
        finally:
            # Its supervisor clears up, without the seconds that Triton takes to stop in good order.
            process.kill()


def triton_of(process):
    # Its forks bear its name until they run something else, and they come after it.
    return next(iter(descendants_named("tritonserver", process)), None)


def triton_at(url):
    option = f"--grpc-port={url.rpartition(':')[2]}"
    for triton in descendants_named("tritonserver"):
        with contextlib.suppress(psutil.NoSuchProcess):
            if option in triton.cmdline():
                return triton
    raise LookupError(f"no tritonserver of this process serves {url}")


def stubs_of(process):
    return descendants_named("triton_python", process)


def http_port(process):
    return [int(word.partition("=")[2]) for word in process.args if str(word).startswith("--http-port=")][-1]


def is_ready(process):
    """What a probe of the HTTP port is told."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", http_port(process), timeout=30)) as probe:
        try:
            probe.request("GET", "/v2/health/ready")
            return probe.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
