"""`matchserve serve` starts the real server, explains a failure to start, and leaves nothing behind."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
import tritonclient.http
from tritonclient.utils import InferenceServerException

from matchserve import Client
from matchserve.transport.connection import Connection
from matchserve.transport.retries import Deadline
from matchserve_runtime.errors import BadInput, Failure
from matchserve_runtime.slots import CPU_MEGABYTES
from matchserve_server.launch.endpoints import ServerTls
from matchserve_server.launch.server import running_server
from matchserve_server.launch.tritonserver import find_tritonserver
from support.certificates import self_signed
from support.in_process import matchserve_here
from support.plain import descendants
from support.running import all_at_once, port_options
from support.serving import serving, stubs_of, triton_of


@pytest.fixture
def one_model(sift_repository):
    """Only the Triton model `sift` and its step, which is one process to start instead of four."""
    for folder in sift_repository.glob("sift_*"):
        shutil.rmtree(folder)
    return sift_repository


def listening(process):
    sockets = [one for one in triton_of(process).net_connections() if one.status == psutil.CONN_LISTEN]
    return sorted(one.laddr.ip.removeprefix("::ffff:") for one in sockets)


def files_of(process):
    """The scratch folder and the shared memory that this server's Triton has mapped, whatever it is called."""
    if not (tritonserver := triton_of(process)):
        return []
    (models,) = (word for word in tritonserver.cmdline() if word.startswith("--model-repository="))
    regions = [Path(one.path) for one in tritonserver.memory_maps() if one.path.startswith("/dev/shm/")]
    return regions and [Path(models.partition("=")[2]).parent, *regions]


def is_alive(child):
    with contextlib.suppress(psutil.NoSuchProcess):
        return child.is_running() and child.status() != psutil.STATUS_ZOMBIE
    return False


@contextlib.contextmanager
def leaving_nothing(process):
    children, files = descendants(process), files_of(process)
    assert files
    assert all(file.exists() for file in files)
    yield children
    assert not any(map(is_alive, children))
    assert not [file for file in files if file.exists()]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_stopping_leaves_nothing(one_model, small, number):
    for stray in ".building-abandoned", ".ipynb_checkpoints", "weights":
        (one_model / stray).mkdir()
    # With --reload there are copies to remove too.
    with serving(one_model, *["--reload"] * (number != signal.SIGINT)) as process, Client(process.url) as client:
        assert client.models() == ["sift"]
        assert len(client.match(*small)) > 100
        assert listening(process) == ["127.0.0.1"] * 3
        with leaving_nothing(process) as children:
            process.send_signal(number)
            assert process.wait(60) == (-number if number == signal.SIGKILL else 0)
            while number == signal.SIGKILL and any(map(is_alive, children)):
                time.sleep(0.05)


def test_stopping_while_models_load_leaves_nothing(sift_repository):
    with serving(sift_repository, wait=False) as process:
        while not files_of(process):
            time.sleep(0.02)
        with leaving_nothing(process):
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
        assert not process.stdout.read()


def test_a_crash_is_reported_and_cleared_up(one_model):
    with serving(one_model) as process, leaving_nothing(process):
        triton_of(process).kill()
        assert process.wait(60) == 1
        assert "tritonserver stopped" in process.stderr.read()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("matchserve_server.launch.watchdog.LOADING_GRACE_SECONDS", 0.5)


def test_so_is_the_loss_of_a_models_process(one_model, impatient):
    with running_server(one_model) as running, leaving_nothing(running._process):
        stubs_of(running._process)[0].kill()
        with pytest.raises(Failure, match="lost a model's process"):
            running.wait()


CARELESS = """
import os, signal, subprocess
unwaited, paused = subprocess.Popen(["true"]), subprocess.Popen(["sleep", "600"])
os.kill(paused.pid, signal.SIGSTOP)
os.system("sleep 0.1 &")
"""


def test_what_a_model_starts_and_neglects_does_not_end_the_server(one_model, impatient, monkeypatch):
    monkeypatch.setattr("matchserve_server.launch.watchdog.LOOK_SECONDS", 0.1)
    monkeypatch.setattr("matchserve_server.launch.watchdog.GRACE_SECONDS", 0.1)
    script = one_model / "sift~direct/1/model.py"
    script.write_text(script.read_text() + CARELESS)
    with running_server(one_model) as running:
        time.sleep(1)
        assert running.is_running()
        statuses = [child.status() for child in descendants(running._process)]
        assert (statuses.count(psutil.STATUS_ZOMBIE), statuses.count(psutil.STATUS_STOPPED)) == (2, 1)


def test_a_model_that_crashes_while_loading_does_not_hang_the_start(one_model, impatient):
    # Triton prefers a model's own stub to the backend's.
    stub = one_model / "sift~direct/triton_python_backend_stub"
    stub.write_text("#!/bin/sh\nexit 1\n")
    stub.chmod(0o755)
    with pytest.raises(Failure, match="lost a model's process"), running_server(one_model):
        pass


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """Self-signed certificates and their keys."""
    folder = tmp_path_factory.mktemp("tls")
    for name in "server", "client":
        self_signed(folder, name, "IP:127.0.0.2")
    encrypt = "openssl pkey -in server.key -aes128 -passout pass:secret -out encrypted.key"
    subprocess.run(encrypt.split(), cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_admits_whom_it_should(one_model, pem, mutual):
    def is_admitted(**credentials):
        with triton.InferenceServerClient(process.url, **credentials) as client:
            try:
                return client.is_model_ready("sift", client_timeout=30)
            except InferenceServerException:
                return False

    options = [f"--tls-cert={pem}/server.crt", f"--tls-key={pem}/server.key"]
    # A reload reads configs over HTTP, which must stay closed to everyone else.
    options += [f"--tls-client-ca={pem}/client.crt", "--reload"] * mutual
    # Loopback too, yet not the address that HTTP is kept to.
    with serving(one_model, "--host=127.0.0.2", *options) as process:
        trusting = {"ssl": True, "root_certificates": pem / "server.crt"}
        assert not is_admitted()
        assert is_admitted(**trusting) != mutual
        assert is_admitted(**trusting, private_key=pem / "client.key", certificate_chain=pem / "client.crt")
        assert is_admitted(**trusting, private_key=pem / "server.key", certificate_chain=pem / "server.crt") != mutual
        assert listening(process) == ["127.0.0.1", "127.0.0.2", "127.0.0.2"]
        (port,) = (word.partition("=")[2] for word in process.args if str(word).startswith("--http-port"))
        with tritonclient.http.InferenceServerClient(f"127.0.0.1:{port}") as plain:
            assert plain.is_server_ready()
            inputs = [tritonclient.http.InferInput(f"image{side}", [1, 1], "BYTES") for side in (0, 1)]
            for tensor in inputs:
                tensor.set_data_from_numpy(np.array([[b"P5 1 1 255 a"]], object))
            calls = plain.get_model_config, plain.get_model_metadata, plain.get_inference_statistics
            for call in *calls, partial(plain.infer, inputs=inputs), lambda _: plain.get_model_repository_index():
                with (
                    pytest.raises(InferenceServerException, match="restricted") if mutual else contextlib.nullcontext()
                ):
                    assert call("sift")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["server.crt", "client.key"], "its own key"),
        (["server.crt", "encrypted.key"], "the key is encrypted"),
        (["missing.crt", "server.key"], "No such file"),
        (["server.crt", "server.key", "client.key"], "give --tls-client-ca PEM certificates"),
    ],
)
def test_files_that_tls_cannot_use_are_named(pem, files, message):
    with pytest.raises(BadInput, match=message):
        ServerTls(*(pem / file for file in files)).require_usable()


def test_half_of_the_tls_options_do_not_serve_in_the_clear(one_model, pem):
    result = matchserve_here("serve", "--repository", one_model, "--tls-client-ca", pem / "client.crt", *port_options())
    assert result.returncode == 2
    assert "give both --tls-cert and --tls-key" in result.stderr


def test_no_command_is_printed_that_triton_would_misread(repository):
    result = matchserve_here("serve", "--repository", repository, "--print-command")
    assert (result.returncode, result.stdout) == (2, "")
    assert "to a shell unquoted" in result.stderr


def test_a_busy_port_is_named(sift_repository):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = matchserve_here("serve", "--repository", sift_repository, *port_options(), "--http-port", port)
    assert result.returncode == 2
    assert f"port {port}" in result.stderr
    assert "--http-port" in result.stderr


def test_a_damaged_network_is_refused_with_the_command_that_mends_it(one_model):
    (one_model / "sift~direct/1/matcher.onnx").write_bytes(b"damaged")
    result = matchserve_here("serve", "--repository", one_model, *port_options())
    assert result.returncode == 1
    assert result.stderr.endswith(
        f"{one_model}/sift~direct/1/matcher.onnx is missing or damaged; "
        f"rebuild it with `matchserve build sift --engine onnxruntime --repository={one_model}`\n"
    )


def test_what_triton_itself_refuses_gets_that_command_too(one_model):
    (one_model / "sift/config.pbtxt").write_text("max_batch_size: many")
    message = r"cannot load sift \(.*config.pbtxt\); rebuild it with `matchserve build sift .* --overwrite`"
    with pytest.raises(Failure, match=message), running_server(one_model):
        pass


def test_a_plan_for_the_stock_backend_is_checked_before_triton_starts(sift_repository, monkeypatch):
    (sift_repository / "sift_matcher/config.pbtxt").write_text('platform: "tensorrt_plan"')
    (sift_repository / "sift_matcher/1/matcher.onnx").write_bytes(b"damaged")
    with pytest.raises(Failure, match="needs Triton's tensorrt backend"), running_server(sift_repository):
        pass
    (sift_repository / "tritonserver").touch(mode=0o755)
    monkeypatch.setenv("PATH", str(sift_repository))
    with pytest.raises(Failure, match="damaged; rebuild it with `matchserve build"), running_server(sift_repository):
        pass


def test_a_manifest_from_a_later_release_is_refused(sift_repository):
    path = sift_repository / "sift_pad/1/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    result = matchserve_here("serve", "--repository", sift_repository, *port_options())
    assert result.returncode == 1
    assert "format version 99, from a later matchserve" in result.stderr


def test_a_tritonserver_on_path_comes_first(tmp_path, monkeypatch):
    own = tmp_path / "tritonserver"
    own.touch(mode=0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert find_tritonserver().path == own


def fill_cache(url, features):
    """Through the pad step alone, since matching this many pairs would take minutes."""
    connection = Connection(url)
    for index in range(CPU_MEGABYTES + 10):
        arrays = {name: getattr(features, name) for name in ("keypoints", "scores", "descriptors")}
        arrays["image_size"] = np.array([800, 500 + index], np.int32)
        inputs = {f"{name}{side}": array[None] for name, array in arrays.items() for side in (0, 1)}
        connection.infer("superglue-outdoor_pad", inputs | {"keys": np.array([[b"", b""]], object)}, {}, Deadline(60))
    connection.close()


def test_superglue_on_the_cpu_stays_under_2_gb(repository, greys, tmp_path):
    """All of its models, at 1024 keypoints, on the largest tile and a tiled image, with a full cache.

    The sum of each process's own peak holds however their work overlaps.
    """
    for folder in [*repository.glob("superglue-outdoor*"), *repository.glob("sift*")]:
        (tmp_path / folder.name).symlink_to(folder)
    images = cv2.resize(greys[0], (1600, 1080)), cv2.resize(greys[1], (960, 648))
    with serving(tmp_path) as process, Client(process.url, timeout=300) as client, ThreadPoolExecutor() as pool:
        peaks = dict.fromkeys(descendants(process), 0)
        # Reading proportional sizes again and again would take a core. Pages shared from now on count in full.
        counted_twice = sum(memory.rss - memory.pss for memory in map(psutil.Process.memory_full_info, peaks))

        def from_features():
            features = client.extract(greys[0], "superglue-outdoor", resize=(960, 960))
            fill_cache(process.url, features)
            return all_at_once([partial(client.match_features, features, features, "superglue-outdoor")] * 3)

        work = [pool.submit(from_features), pool.submit(client.match, *images, "superglue-outdoor")]
        while wait(work, timeout=0.02).not_done:
            peaks = {child: max(peak, child.memory_info().rss) for child, peak in peaks.items()}
    peak = sum(peaks.values()) - counted_twice
    print(f"peak memory of the server: {peak / 1e6:.0f} MB")
    assert [len(result.keypoints0) for result in (*work[0].result(), work[1].result())] == [1024] * 4
    assert peak < 2e9
