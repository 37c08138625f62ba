"""`matchserve serve` in a process of its own."""

import contextlib
import http.client
import subprocess

from support.plain import descendants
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
    return next((child for child in descendants(process) if child.name() == "tritonserver"), None)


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
