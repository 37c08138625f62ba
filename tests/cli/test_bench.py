"""`matchserve bench`, with the real perf_analyzer and a real Triton."""

import contextlib
import json
import platform
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tritonclient.grpc as triton
from PIL import Image

from matchserve.transport.connection import Connection
from matchserve.transport.retries import Deadline
from matchserve_bench import perf_analyzer, shared_memory, workloads
from matchserve_bench.trial import Trial
from matchserve_cli import bench
from matchserve_cli.main import parser
from matchserve_runtime.errors import BadInput, Failure
from matchserve_server.launch.endpoints import LOOPBACK, Endpoints, ServerTls, free_port
from matchserve_server.launch.search_paths import package_folder
from matchserve_server.launch.server import running_server
from support.certificates import self_signed
from support.counting import statistics
from support.running import matchserve
from support.traffic import build_with_every_step_changed

SLOW_SECONDS = 1.1
SLOW_CONFIG = """
backend: "python" max_batch_size: 1 instance_group { kind: KIND_CPU }
input { name: "answers" data_type: TYPE_INT32 dims: [1] }
output { name: "echo" data_type: TYPE_INT32 dims: [1] }
"""
SLOW_MODEL = f"""
import time
import triton_python_backend_utils as triton

class TritonPythonModel:
    calls = 0

    def execute(self, requests):
        time.sleep({SLOW_SECONDS})
        self.calls += 1
        answers = triton.get_input_tensor_by_name(requests[0], "answers").as_numpy()
        if self.calls > answers.item():
            raise RuntimeError("out of answers")
        return [triton.InferenceResponse([triton.Tensor("echo", answers)])]
"""
# How many requests each copy of that model answers before it fails. Six fill the three windows.
ANSWERS = {"sound": 1000, "fails_at_once": 0, "fails_at_the_end": 6, "hangs": 1000}


def run_here(*arguments):
    options = parser().parse_args(["bench", *map(str, arguments)])
    bench.run(options)


@pytest.fixture(scope="module")
def pair(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    for name, pixels in zip("ab", small, strict=True):
        Image.fromarray(pixels).save(folder / f"{name}.jpg")
    return sorted(folder.iterdir())


@pytest.fixture(scope="module", autouse=True)
def slow_runs(analyzer, tmp_path_factory):
    """They only sleep, so they go on behind the other tests."""
    folder = tmp_path_factory.mktemp("slow")
    for name in ANSWERS:
        (folder / name / "1").mkdir(parents=True)
        (folder / name / "config.pbtxt").write_text(f'name: "{name}"{SLOW_CONFIG}')
        (folder / name / "1" / "model.py").write_text(SLOW_MODEL)
    found = perf_analyzer.find_perf_analyzer(analyzer)

    def measure(url, name):
        # A model that was expected to be quick has windows of hundreds of requests, which this one cannot fill in time.
        expected, timeout = (0.001, 5) if name == "hangs" else (SLOW_SECONDS, 60)
        workload = workloads.Workload("images", name, {"answers": np.int32([ANSWERS[name]])}, {}, None, expected)
        return Trial(found, url, workload, workload.write_input_file(folder), False, 1, 3).measure(timeout)

    with running_server(folder) as server, ThreadPoolExecutor(len(ANSWERS)) as pool:
        yield {name: pool.submit(measure, server.url, name) for name in ANSWERS}


@pytest.fixture
def quick(analyzer, pair):
    return [*pair, "--model=sift", "--max-keypoints=200", "--seconds=3", f"--perf-analyzer={analyzer}"]


def answered(url, model):
    return statistics(url, model).inference_stats.success.count


def test_features_against_a_running_server(quick, url, client, pair, tmp_path):
    before = answered(url, "sift_features")
    outputs = "--json", "--out=new/bench.json", "--plot=bench.png"
    result = matchserve("bench", *quick, "--url", url, "--input=features", "--concurrency=2", *outputs, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    rows = json.loads(result.stdout)
    assert [(row["shared_memory"], row["concurrency"]) for row in rows] == [(False, 2), (True, 2)]
    for row in rows:
        assert 0 < row["p50_ms"] <= row["p90_ms"] <= row["p95_ms"] <= row["p99_ms"]
        assert min(row["window_throughputs"]) <= row["throughput"] <= max(row["window_throughputs"])
        # A request's time in the server is a part of its latency, though the two are averaged over different spans.
        assert 0 < row["queue_ms"] + row["compute_ms"] < 3 * row["mean_ms"]
        assert 1 <= row["mean_batch"] <= 2
    # Beside the rows' own, there are two trial requests and those that no window counted.
    assert answered(url, "sift_features") - before >= sum(row["requests"] for row in rows) + 2

    saved = json.loads((tmp_path / "new/bench.json").read_text())
    assert (saved["format_version"], saved["rows"], saved["settings"]) == (1, rows, {"max_keypoints": 200})
    assert saved["inputs"]["features"]["num_matches"] == len(client.match(*pair, "sift", max_keypoints=200)) > 50
    with Image.open(tmp_path / "bench.png") as plot:
        assert {(0, 114, 178), (213, 94, 0)} <= {colour for _, colour in plot.convert("RGB").getcolors(2**24)}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bench.png", "new"]


def test_the_sample_pair_on_a_private_server(quick, sift_repository):
    words = "--repository", sift_repository, "--resize", 320, 216, "--concurrency=2,1", "--shared-memory=on"
    result = matchserve("bench", *quick[2:], *words)
    assert result.returncode == 0, result.stderr
    title, _, *lines = result.stdout.splitlines()
    assert re.fullmatch(r"sift \(onnxruntime fp32\): \d+ matches between 200 and 200 keypoints", title)
    assert [line.split()[:3] for line in lines] == [["images", "on", "1"], ["images", "on", "2"]]


def test_only_the_version_that_is_asked_for_takes_the_load(quick, sift_repository, capsys):
    build_with_every_step_changed(sift_repository, version=2)
    options = "--model-version=1", "--input=features", "--concurrency=1", "--shared-memory=off", "--json"
    with running_server(sift_repository) as server:
        run_here(*quick, "--url", server.url, *options)
        (row,) = json.loads(capsys.readouterr().out)
        assert answered(server.url, "sift~v1_features") >= row["requests"] > 0
        assert answered(server.url, "sift_features") == answered(server.url, "sift~v2_features") == 0


def test_cached_features_at_a_rate_over_tls(quick, builds, tmp_path, capsys):
    self_signed(tmp_path, "both", "IP:127.0.0.1")
    cert, key = tmp_path / "both.crt", tmp_path / "both.key"
    endpoints = Endpoints(LOOPBACK, free_port(), None, None, ServerTls(cert, key, cert))
    only = ["sift_extract", "sift_features", "sift_cached"]
    with running_server(builds.of("sift").repository, endpoints, only=only) as server:
        tls = f"--tls-ca={cert}", f"--tls-cert={cert}", f"--tls-key={key}"
        run_here(*quick, "--url", server.url, *tls, "--input=cached", "--rate=10", "--json")
    (row,) = json.loads(capsys.readouterr().out)
    assert (row["input"], row["request_rate"], row["concurrency"], row["shared_memory"]) == ("cached", 10, None, False)
    assert row["requests"] > 10
    assert row["compute_ms"] > 0


def test_a_row_with_a_wide_spread_is_marked(slow_runs, tmp_path, capsys):
    row = slow_runs["sound"].result()
    assert row.steady == (row.spread <= 0.25)
    rows = [replace(row, spread=0.1, steady=True), replace(row, concurrency=2, spread=1.0, steady=False)]
    series = SimpleNamespace(title="", unit="pairs", measure=lambda: rows)
    bench._print_rows(parser().parse_args(["bench", f"--plot={tmp_path / 'rows.svg'}"]), series)
    printed = capsys.readouterr()
    assert [line.endswith("*") for line in printed.out.splitlines()[2:4]] == [False, True]
    assert "raise --seconds" in printed.err
    assert "Hollow points" in (tmp_path / "rows.svg").read_text()


def test_perf_analyzer_becomes_a_command_that_gives_way_to_a_real_one(analyzer, tmp_path, monkeypatch):
    for folder in "bin", "matchserve", "real":
        (tmp_path / folder).mkdir()
    (tmp_path / "matchserve/perf_analyzer").symlink_to(analyzer.parent.parent)
    python, real = tmp_path / "bin/python", tmp_path / "real/perf_analyzer"
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setenv("PATH", f"{python.parent}:{real.parent}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    run_here("--install")

    def version():
        return subprocess.check_output(["perf_analyzer", "--version"], stderr=subprocess.STDOUT, text=True)

    assert "Perf Analyzer Version" in version()
    real.write_text("#!/bin/sh\necho Perf Analyzer Version of the system\n")
    real.chmod(0o755)
    # Where the package is installed, that is the real one.
    assert "of the system" in version() or package_folder("perf_analyzer")


def test_the_printed_command_runs(quick, url, tmp_path, capsys):
    folder = tmp_path / "a (user's) $HOME; é"
    run_here(*quick, "--url", url, "--concurrency=1", "--shared-memory=off", "--print-command", "--input-dir", folder)
    (command,) = capsys.readouterr().out.splitlines()
    assert f"--input-data={folder}/sift.input.json" in shlex.split(command)
    assert "--request-parameter=max_keypoints:200:string" in shlex.split(command)
    result = subprocess.run(["sh", "-c", command], capture_output=True, text=True, timeout=100)
    assert "Concurrency: 1, throughput: " in result.stdout, result.stderr


def test_the_features_sent_give_the_matches_of_the_images(url, client, pair):
    settings = {"resize": "256", "max_keypoints": 200, "match_threshold": 0.3}
    workload = workloads.of_features(client, "sift", pair, settings)
    assert workload.parameters == {"match_threshold": 0.3}
    with contextlib.closing(Connection(url)) as connection:
        batch = {name: tensor[None] for name, tensor in workload.tensors.items()}
        answer = connection.infer(workload.triton_model, batch, {"match_threshold": "0.3"}, Deadline(60))
    assert list(workload.tensors["image_size0"]) == [256, 173]
    assert np.array_equal(answer["matches0"][0], client.match(*pair, "sift", **settings).matches0)


def test_a_slow_model_gives_a_row(slow_runs):
    row = slow_runs["sound"].result()
    assert row.requests >= 6
    assert row.p50_ms >= SLOW_SECONDS * 1000
    assert (row.compute_ms >= SLOW_SECONDS * 1000 > row.queue_ms, row.mean_batch) == (True, 1)
    # The first request may start before the first window does.
    assert 0 < row.throughput <= row.requests / ((row.requests - 1) * SLOW_SECONDS)


@pytest.mark.parametrize("model", ["fails_at_once", "fails_at_the_end"])
def test_a_failed_request_is_an_error(slow_runs, model):
    with pytest.raises(Failure, match="out of answers"):
        slow_runs[model].result()


def test_a_run_that_hangs_is_stopped(slow_runs):
    with pytest.raises(Failure, match=r"within 23 s \(0 of 3 windows.*allow a longer --timeout"):
        slow_runs["hangs"].result()


@pytest.mark.parametrize("name", ["theirs", "matches0"])
def test_another_clients_shared_memory_is_left_alone(quick, url, tmp_path, capsys, name):
    words = *quick, "--url", url, "--print-command", "--input-dir", tmp_path
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file, triton.InferenceServerClient(url) as other:
        file.truncate(8)
        other.register_system_shared_memory(name, f"/{Path(file.name).name}", 8)
        try:
            with pytest.raises(BadInput, match=rf"another client's shared memory \({name}\)"):
                run_here(*words, "--shared-memory=on")
            run_here(*words)
            assert name in other.get_system_shared_memory_status().regions
        finally:
            other.unregister_system_shared_memory(name)
    assert re.findall(r"--shared-memory=(\w+)", capsys.readouterr().out) == ["none"] * 3


def test_a_file_that_is_named_like_an_output_is_left_alone(quick, url, capsys):
    theirs = shared_memory.FOLDER / "matches0"
    with theirs.open("x") as file:
        file.write("a user's own")
    try:
        with pytest.raises(BadInput, match=f"would overwrite and remove {theirs}"):
            run_here(*quick, "--url", url, "--concurrency=1", "--shared-memory=on")
        with (
            contextlib.closing(shared_memory.SharedMemory(url, 60)) as server,
            pytest.raises(BadInput, match="would overwrite"),
            server.reserved("sift"),
        ):
            pass
        assert theirs.read_text() == "a user's own"
    finally:
        theirs.unlink(missing_ok=True)


def test_an_input_file_replaces_no_other(quick, url, tmp_path, capsys):
    (tmp_path / "sift.input.json").write_text("a user's own")
    for _ in range(2):
        run_here(*quick, "--url", url, "--concurrency=1", "--print-command", "--input-dir", tmp_path)
    (ours,) = set(re.findall(r"--input-data=(\S+)", capsys.readouterr().out))
    assert set(json.loads(Path(ours).read_text())["data"][0]) == {"image0", "image1"}
    assert (tmp_path / "sift.input.json").read_text() == "a user's own"


def test_a_server_that_cannot_see_our_shared_memory(quick, url, tmp_path, monkeypatch):
    monkeypatch.setattr(shared_memory, "FOLDER", tmp_path)
    with pytest.raises(BadInput, match="cannot use this machine's shared memory"):
        run_here(*quick, "--url", url, "--shared-memory=both")


@pytest.mark.parametrize(("glibc", "wheel"), [("2.36", perf_analyzer.OLD_WHEEL), ("2.39", perf_analyzer.NEW_WHEEL)])
def test_it_says_how_to_install_one_that_runs(glibc, wheel, analyzer, tmp_path, monkeypatch):
    broken = tmp_path / "perf_analyzer"
    broken.write_text("#!/bin/sh\necho GLIBC_2.38 not found >&2\n")
    broken.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bin/python"))
    monkeypatch.setitem(sys.modules, "perf_analyzer", None)
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", glibc))
    with pytest.raises(Failure, match=r"GLIBC_2\.38 not found") as refusal:
        perf_analyzer.find_perf_analyzer(None)
    (command,) = map(shlex.split, re.findall("`(.*?)`", str(refusal.value)))
    assert command[-1] == wheel
    if wheel == perf_analyzer.OLD_WHEEL:
        (tmp_path / "matchserve").mkdir()
        Path(command[command.index("--target") + 1]).symlink_to(analyzer.parent.parent)
        assert perf_analyzer.find_perf_analyzer(None).version.startswith("2.51.0 ")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--concurrency=0,1"], "such as 1,4,16"),
        (["--concurrency=1:4"], "such as 1,4,16"),
        (["--rate=0"], "give requests a second"),
        (["--rate=1", "--concurrency=1"], "not allowed with"),
        (["--tls"], "add --url"),
        (["--seconds=nan"], "give a number above 0"),
        (["--url=localhost:1,localhost:2"], "give one address"),
        (["--out=."], "is a folder"),
        (["a.jpg"], "give two photos"),
        (["--out=bench.png"], "would hold JSON"),
        (["a.jpg", "b.jpg", "--plot=b.jpg"], "would overwrite"),
        (["--print-command", "--json"], "measures nothing"),
        (["--input-dir=inputs"], "is for --print-command"),
        (["--perf-analyzer=a.jpg"], "correct --perf-analyzer"),
    ],
)
def test_bad_input_starts_no_server(words, complaint, pair, monkeypatch, capsys):
    monkeypatch.chdir(pair[0].parent)
    with pytest.raises((BadInput, SystemExit)) as refusal:
        run_here(*words)
    assert complaint in str(refusal.value) + capsys.readouterr().err
    assert sorted(Path.cwd().iterdir()) == pair
