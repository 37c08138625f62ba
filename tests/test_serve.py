"""`matchserve serve` starts the real server, explains a failure to start, and leaves nothing behind."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

from matchserve import Client
from matchserve.connection import Connection, Deadline
from matchserve_server.feature_cache import CPU_MEGABYTES
from matchserve_server.launch import executable
from support.running import COMMAND, all_at_once, matchserve, port_options


@contextlib.contextmanager
def serving(repository, *, wait=True):
    command = [*COMMAND, "serve", "--repository", repository, *port_options()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            if wait:
                line = process.stdout.readline()
                assert line.startswith("Ready at "), process.stderr.read()
                process.url = line.split()[2]
            yield process
        finally:
            process.terminate()


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def shared_memory():
    return set(Path("/dev/shm").iterdir())


def triton_of(process):
    return next(child for child in descendants(process) if child.name() == "tritonserver")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_stopping_leaves_nothing(sift_repository, photos, number):
    before = shared_memory()
    with serving(sift_repository) as process, Client(process.url) as client:
        assert len(client.match(*photos)) > 300
        children = descendants(process)
        listening = [c.laddr.ip for c in triton_of(process).net_connections() if c.status == psutil.CONN_LISTEN]
        assert [address.removeprefix("::ffff:") for address in listening] == ["127.0.0.1"] * 3
        assert shared_memory() > before
        process.send_signal(number)
        assert process.wait(60) == (-number if number == signal.SIGKILL else 0)
        if number == signal.SIGKILL:
            psutil.wait_procs(children, timeout=30)
        assert not [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]
        assert shared_memory() == before


def test_stray_folders_are_not_models(sift_repository):
    for name in ".building-abandoned", ".ipynb_checkpoints", "weights":
        (sift_repository / name).mkdir()
    with serving(sift_repository) as process, Client(process.url) as client:
        assert client.models() == ["sift"]


def test_stopping_while_models_load_leaves_nothing(sift_repository):
    before = shared_memory()
    with serving(sift_repository, wait=False) as process:
        while shared_memory() == before and process.poll() is None:
            time.sleep(0.01)
        children = descendants(process)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
        assert not [child for child in children if child.is_running()]
        assert shared_memory() == before


@pytest.mark.parametrize(
    ("victim", "message"), [("tritonserver", "tritonserver stopped"), ("triton_python", "lost a model's process")]
)
def test_a_crash_is_reported_and_cleared_up(sift_repository, victim, message):
    before = shared_memory()
    with serving(sift_repository) as process:
        children = descendants(process)
        next(child for child in children if child.name().startswith(victim)).kill()
        assert process.wait(60) == 1
        assert message in process.stderr.read()
        assert not [child for child in children if child.is_running()]
        assert shared_memory() == before


def test_a_model_that_crashes_while_loading_does_not_hang_the_start(sift_repository):
    # Triton prefers a model's own stub to the backend's.
    stub = sift_repository / "sift_pad/triton_python_backend_stub"
    stub.write_text("#!/bin/sh\nexit 1\n")
    stub.chmod(0o755)
    result = matchserve("serve", "--repository", sift_repository, *port_options())
    assert result.returncode == 1
    assert "lost a model's process" in result.stderr


def test_no_command_is_printed_that_triton_would_misread(repository):
    result = matchserve("serve", "--repository", repository, "--print-command")
    assert (result.returncode, result.stdout) == (2, "")
    assert "to a shell unquoted" in result.stderr


def test_a_busy_port_is_named(sift_repository):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = matchserve("serve", "--repository", sift_repository, *port_options(), "--http-port", port)
    assert result.returncode == 2
    assert f"port {port}" in result.stderr
    assert "--http-port" in result.stderr


def test_a_damaged_network_is_refused_with_the_command_that_mends_it(sift_repository):
    (sift_repository / "sift_matcher/1/matcher.onnx").write_bytes(b"damaged")
    result = matchserve("serve", "--repository", sift_repository, *port_options())
    assert result.returncode == 1
    assert result.stderr.endswith(
        f"{sift_repository}/sift_matcher/1/matcher.onnx is missing or damaged; "
        f"rebuild it with `matchserve build sift --engine onnxruntime --repository={sift_repository}`\n"
    )


def test_a_manifest_from_a_later_release_is_refused(sift_repository):
    path = sift_repository / "sift/1/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    result = matchserve("serve", "--repository", sift_repository, *port_options())
    assert result.returncode == 1
    assert "format version 2, from a later matchserve" in result.stderr


def test_a_tritonserver_on_path_comes_first(tmp_path, monkeypatch):
    own = tmp_path / "tritonserver"
    own.touch(mode=0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert executable.find_tritonserver().path == own


def fill_cache(url, features):
    """Through the pad step alone, since matching this many pairs would take minutes."""
    connection = Connection(url)
    for index in range(CPU_MEGABYTES + 10):
        arrays = {name: getattr(features, name) for name in ("keypoints", "scores", "descriptors")}
        arrays["image_size"] = np.array([800, 500 + index], np.int32)
        inputs = {f"{name}{side}": array for name, array in arrays.items() for side in (0, 1)}
        connection.infer("superglue-outdoor_pad", inputs | {"keys": np.array([b"", b""], object)}, {}, Deadline(60))
    connection.close()


def test_superglue_on_the_cpu_stays_under_2_gb(repository, photos, tmp_path):
    """All of its models at once, at 1024 keypoints, on images large enough to be tiled, with a full cache."""
    for folder in [*repository.glob("superglue-outdoor*"), *repository.glob("sift*")]:
        (tmp_path / folder.name).symlink_to(folder)
    with serving(tmp_path) as process, Client(process.url) as client:
        children, done, peak = descendants(process), [], [0]
        extract = partial(client.extract, model="superglue-outdoor", resize=1600)
        pair = [extract(photo, resize=800) for photo in photos]
        fill_cache(process.url, pair[0])

        def load():
            calls = [partial(client.match_features, *pair, "superglue-outdoor")] * 6
            calls += [partial(client.match, *photos, "superglue-outdoor", resize=side) for side in (960, 1600)]
            done.extend(
                all_at_once([*calls, partial(extract, photos[0]), partial(extract, photos[1], resize=(960, 960))])
            )

        def watch():
            while not done:
                peak[0] = max(peak[0], sum(child.memory_full_info().pss for child in children))
                time.sleep(0.05)

        all_at_once([load, watch])
    print(f"peak memory of the server: {peak[0] / 1e6:.0f} MB")
    assert [len(result.keypoints0) for result in done[:8]] == [1024] * 8
    assert peak[0] < 2e9
