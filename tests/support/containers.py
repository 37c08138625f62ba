"""Runs the commands of a container on this machine, and finds the programs that read deployment files."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pytest

from support.running import COMMAND, ROOT, port_options

# Where `make dev` puts them.
TOOLS = Path.home() / ".cache" / "matchserve-tests" / "tools" / "bin"


def tool(name, remedy="put it on PATH, or install micromamba and run `make dev`"):
    found = shutil.which(name, path=os.pathsep.join([str(Path(sys.executable).parent), str(TOOLS), os.environ["PATH"]]))
    if not found:
        give_up = pytest.fail if os.environ.get("MATCHSERVE_TEST_TOOLS_REQUIRED") else pytest.skip
        give_up(f"{name} is not installed; {remedy}")
    return found


def output_of(name, *arguments, **options):
    ended = subprocess.run([tool(name), *map(str, arguments)], capture_output=True, text=True, cwd=ROOT, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def here(arguments, models):
    """With a folder for the container's volume, and on loopback."""
    return [word.replace("/models", str(models)).replace("0.0.0.0", "127.0.0.1") for word in arguments]


class Ports(NamedTuple):
    grpc: int
    http: int
    metrics: int


def _is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def serving(arguments, models):
    """Runs `serve` on free ports, and then stops it as a container is stopped."""
    options = port_options()
    command, *rest = here(arguments, models)
    with subprocess.Popen([*COMMAND, command, *options, *rest], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout.readline().startswith("Ready")
            ports = Ports(*(int(option.partition("=")[2]) for option in options))
            # Triton opens these just after gRPC. A real probe would try again too.
            while server.poll() is None and not all(map(_is_open, ports)):
                time.sleep(0.05)
            yield ports
        finally:
            server.terminate()
    assert server.returncode == 0
