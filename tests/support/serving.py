"""`matchserve serve` in a process of its own."""

import contextlib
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
                process.url = line.split()[2]
            yield process
        finally:
            # Its supervisor clears up, without the seconds that Triton takes to stop in good order.
            process.kill()


def triton_of(process):
    return next((child for child in descendants(process) if child.name() == "tritonserver"), None)
