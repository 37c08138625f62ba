"""A server shows one caller nothing of another's, and takes nothing from the folder that it was started in."""

import http.client
import os
import shlex
import shutil
import socket
import stat
import struct
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from matchserve import Client
from matchserve_runtime.errors import Failure
from matchserve_server.doctor import findings
from matchserve_server.launch.endpoints import LOOPBACK
from matchserve_server.launch.server import running_server
from matchserve_server.launch.triton_options import RESTRICTING
from support.in_process import matchserve_here
from support.running import port_options
from support.serving import serving, triton_of
from support.sums import install_sum

CLOSED_CALLS = [
    lambda client: client.get_system_shared_memory_status(),
    lambda client: client.register_system_shared_memory("theirs", "/matchserve-no-such-region", 8),
    lambda client: client.unregister_system_shared_memory(),
    lambda client: client.get_cuda_shared_memory_status(),
    lambda client: client.update_log_settings({"log_error": False}),
    lambda client: client.get_trace_settings(),
]


def only_sift(repository, folder):
    for model in repository.glob("sift*"):
        if "_" not in model.name or model.name.endswith("_direct"):
            shutil.copytree(model, folder / model.name)
    return folder


def modes_of_regions(triton):
    regions = {one.path for one in triton.memory_maps() if one.path.startswith("/dev/shm/")}
    return {stat.S_IMODE(Path(region).stat().st_mode) for region in regions}


def option_of(triton, name):
    return next(word.partition("=")[2] for word in triton.cmdline() if word.startswith(f"--{name}="))


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    """A folder in which any program that looks for its libraries there fails to start."""
    folder = tmp_path_factory.mktemp("downloads")
    (folder / "libc.so.6").write_text("not a library")
    (folder / "json.py").write_text("raise SystemExit('imported from the working folder')")
    return folder


@pytest.fixture(scope="module")
def served(repository, tmp_path_factory):
    """Our model beside a user's own, under --reload."""
    folder = tmp_path_factory.mktemp("served")
    install_sum(only_sift(repository, folder / "models"), 1, 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("LD_LIBRARY_PATH", ":/usr/lib::")
        with serving(folder / "models", "--reload", "--", "--disable-auto-complete-config") as process:
            patch.undo()
            yield process.url, triton_of(process)


def test_only_the_servers_account_can_read_its_shared_memory(served, small):
    url, triton = served
    with Client(url) as client:
        assert len(client.match(*small, "sift")) > 100
    assert modes_of_regions(triton) == {0o600}


def test_so_it_is_under_a_bare_tritonserver(repository, tmp_path):
    printed = matchserve_here(
        "serve", "--repository", only_sift(repository, tmp_path), "--print-command", *port_options()
    )
    with subprocess.Popen(shlex.split(printed.stdout), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not psutil.Process(server.pid).net_connections() and server.poll() is None:
                time.sleep(0.05)
            assert modes_of_regions(psutil.Process(server.pid)) == {0o600}
            assert all(f"{option}=logging,trace,shared-memory:" in printed.stdout for option in RESTRICTING.values())
        finally:
            server.terminate()


@pytest.mark.parametrize(("api", "service"), [(tritonclient.grpc, "grpc"), (tritonclient.http, "http")])
def test_shared_memory_logging_and_trace_are_refused(served, api, service):
    with api.InferenceServerClient(f"{LOOPBACK}:{option_of(served[1], f'{service}-port')}") as client:
        assert client.is_model_ready("sift")
        for call in CLOSED_CALLS:
            with pytest.raises(InferenceServerException, match="is restricted"):
                call(client)


def test_the_header_that_ps_shows_does_not_open_http(served):
    name, value = option_of(served[1], "http-restricted-api").partition(":")[2].split("=")
    for line in f"{name}: {value}", f"{name}:{value}":
        with socket.create_connection((LOOPBACK, int(option_of(served[1], "http-port"))), 30) as connection:
            connection.sendall(f"GET /v2/logging HTTP/1.1\r\nHost: a\r\n{line}\r\n\r\n".encode())
            response = http.client.HTTPResponse(connection)
            response.begin()
            assert response.status == 403


def answers_log_settings(url, header, value, indexing):
    """In HTTP/2 frames of our own, since a gRPC client checks the names of its headers."""
    data, headers, reset, settings, goodbye, end_stream, end_headers = 0, 1, 3, 4, 7, 1, 4

    def frame(kind, flags, stream, payload):
        return len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream) + payload

    fields = {":method": "POST", ":scheme": "http", ":path": "/inference.GRPCInferenceService/LogSettings"}
    fields |= {":authority": "a", "te": "trailers", "content-type": "application/grpc"}
    fields[f"triton-grpc-protocol-{header}"] = value
    block = b"".join(bytes([indexing, len(k), *k.encode(), len(v), *v.encode()]) for k, v in fields.items())
    request = frame(settings, 0, 0, b"") + frame(headers, end_headers, 1, block) + frame(data, end_stream, 1, bytes(5))
    with socket.create_connection((LOOPBACK, int(url.partition(":")[2])), 30) as sent, sent.makefile("rb") as received:
        sent.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + request)
        while head := received.read(9):
            received.read(int.from_bytes(head[:3], "big"))
            if head[3] in (data, reset, goodbye) or (head[3] == headers and head[4] & end_stream):
                return head[3] == data
    return False


# Whether HPACK adds the header to its table, does not, or never may. gRPC reads each in another place.
INDEXINGS = 0x40, 0x00, 0x10


def test_nor_does_it_open_grpc(served):
    name, value = option_of(served[1], "grpc-restricted-protocol").partition(":")[2].split("=")
    for indexing in INDEXINGS:
        assert not answers_log_settings(served[0], name, value, indexing)
        assert not answers_log_settings(served[0], name.lower(), value, indexing)


def test_an_operator_can_open_shared_memory_keep_a_key_and_name_a_relative_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ["--grpc-restricted-protocol", "logging:admin=secret", "--log-file", "triton.log"]
    with (
        running_server(tmp_path, extra_options=options, shared_memory=True) as server,
        tritonclient.grpc.InferenceServerClient(server.url) as client,
    ):
        assert not client.get_system_shared_memory_status().regions
        assert all(answers_log_settings(server.url, "admin", "secret", indexing) for indexing in INDEXINGS)
        for call in client.get_log_settings, client.get_trace_settings:
            with pytest.raises(InferenceServerException, match="is restricted"):
                call()
    assert "Started GRPCInferenceService" in (tmp_path / "triton.log").read_text()


def test_triton_and_its_models_work_in_a_folder_of_ours_and_search_no_other(served):
    scratch = Path(option_of(served[1], "model-repository")).parent
    for process in served[1].parent(), served[1], *served[1].children():
        assert Path(process.cwd()) == scratch
        libraries = process.environ()["LD_LIBRARY_PATH"].split(os.pathsep)
        assert "/usr/lib" in libraries
        assert all(entry.startswith("/") for entry in libraries)
    assert stat.S_IMODE(scratch.stat().st_mode) == 0o700


@pytest.mark.parametrize("flags", [[], ["--triton"]])
def test_match_verify_and_plot_in_a_downloaded_folder(downloads, repository, photos, tmp_path, flags):
    """Matplotlib starts fc-list when it has no cache."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/fc-list").write_text(f"#!/bin/sh\ntouch {tmp_path}/listed\n")
    (tmp_path / "bin/fc-list").chmod(0o755)
    environment = os.environ | {"LD_LIBRARY_PATH": "", "MPLCONFIGDIR": str(tmp_path / "matplotlib")}
    environment["PATH"] = f"{tmp_path / 'bin'}{os.pathsep}{environment['PATH']}"
    command = [Path(sys.executable).with_name("matchserve"), "match", *photos, "--verify=fundamental", "--resize=300"]
    options = [f"--repository={repository}", "--model=sift", f"--plot={tmp_path}/matches.png", *flags]
    result = subprocess.run([*command, *options], cwd=downloads, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "listed").exists()


def test_the_doctor_in_a_downloaded_folder(downloads, monkeypatch):
    monkeypatch.chdir(downloads)
    monkeypatch.setenv("LD_LIBRARY_PATH", ":")
    assert findings._probe("onnxruntime").ok


@pytest.mark.parametrize(("cached", "steps"), [("sift_pad", []), ("sift_features", ["pad", "matcher", "unpad"])])
def test_a_model_whose_answers_triton_would_cache_does_not_load(sift_repository, cached, steps):
    with (sift_repository / cached / "config.pbtxt").open("a") as config:
        config.write("\nresponse_cache { enable: true }\n")
    only = [cached, *(f"sift_{step}" for step in steps)]
    with (
        pytest.raises(Failure, match=f"^{cached} has response_cache enabled.*remove it from {cached}/config.pbtxt$"),
        running_server(sift_repository, only=only),
    ):
        pass
