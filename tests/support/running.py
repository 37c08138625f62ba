"""Runs the command line, and looks at what a server is doing."""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tritonclient.grpc as triton
from filelock import FileLock
from google.protobuf import text_format

from matchserve import MatchserveError
from matchserve_server.launch.endpoints import free_port
from support.counting import statistics

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
COMMAND = [sys.executable, "-m", "matchserve_cli"]


def matchserve(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def committed_repository(folder):
    """The model repository as a clone has it, whatever has been built into this checkout's since."""
    files = subprocess.check_output(["git", "ls-files", "-z", "model_repository"], cwd=ROOT)
    subprocess.run(["git", "checkout-index", "-z", "--stdin", f"--prefix={folder}/"], input=files, cwd=ROOT, check=True)
    return folder / "model_repository"


def linked_copy(repository, folder):
    """One that a build may change, since builds replace files and never write into them."""
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(repository, folder, copy_function=os.link, ignore=ignored, dirs_exist_ok=True)


def installed_apart(*packages):
    """A folder with versions that cannot share the tests' environment. It is kept for the next run."""
    folder = Path.home() / ".cache" / "matchserve-tests" / packages[0].replace("==", "-")
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            unfinished = tempfile.mkdtemp(dir=folder.parent)
            options = "--quiet", "--no-deps", "--no-compile", "--target", unfinished
            subprocess.run([sys.executable, "-m", "pip", "install", *options, *packages], check=True)
            Path(unfinished).rename(folder)
    return folder


def port_options():
    ports = set()
    while len(ports) < 3:
        ports.add(free_port())
    return [f"--{service}-port={port}" for service, port in zip(("grpc", "http", "metrics"), ports, strict=True)]


def all_at_once(calls):
    """The result or the error of each."""

    def outcome(call):
        try:
            return call()
        except MatchserveError as error:
            return error

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(outcome, calls))


def wait_for_batches(repository, model):
    """Several fused instances can take requests as fast as they come, so that no batch would form."""
    path = repository / model / "config.pbtxt"
    config = text_format.Parse(path.read_text(), triton.model_config_pb2.ModelConfig())
    config.dynamic_batching.max_queue_delay_microseconds = 100_000
    # It may be a link to a build that other tests share.
    path.unlink()
    path.write_text(text_format.MessageToString(config))


def batches_above_one(url, model):
    return sum(batch.compute_infer.count for batch in statistics(url, model).batch_stats if batch.batch_size > 1)


def snapshot(folder):
    """Changes if any file under the folder is added, removed, replaced or written."""
    files = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}
