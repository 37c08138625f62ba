"""What an operator sees and does: counters, the log, forwarded headers, and calls from curl and grpcurl."""

import base64
import contextlib
import json
import os
import re
import subprocess
import sys
import threading
from datetime import datetime, timezone
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.http
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.utils import InferenceServerException

from matchserve import Client, InputError
from matchserve_server.launch.log import ServerLog
from matchserve_server.steps.base64_files import file_in
from matchserve_server.steps.headers import SETTINGS, ForwardedHeaders
from support import fault
from support.containers import tool
from support.counting import scrape, series_now, totals
from support.gate import wait_until
from support.image_files import encoded
from support.manual import code_blocks
from support.plain import PublicClient, file_tensor, inputs_of
from support.running import COMMAND, linked_copy, port_options


@pytest.fixture(scope="module")
def served(builds, tmp_path_factory):
    repository = fault.with_a_fault(linked_copy(builds.of("sift").repository, tmp_path_factory.mktemp("operated")))
    ports, log = port_options(), []
    forwarding = "--grpc-header-forward-pattern=.*", "--http-header-forward-pattern", ".*"
    command = [*COMMAND, "serve", "--repository", repository, *ports, "--log-format=json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--", *forwarding, "--log-verbose=1"], **pipes) as process:
        reader = threading.Thread(target=lambda: log.extend(process.stderr))
        reader.start()
        try:
            assert json.loads(process.stdout.readline())["message"].startswith("Ready at"), log
            grpc, http, metrics = (int(option.partition("=")[2]) for option in ports)
            yield SimpleNamespace(process=process, grpc=grpc, http=http, metrics=metrics, log=log)
        finally:
            process.kill()
            reader.join()


@pytest.fixture(scope="module")
def url(served):
    return f"127.0.0.1:{served.grpc}"


@pytest.fixture(scope="module")
def files(small):
    return [cv2.imencode(".jpg", grey)[1].tobytes() for grey in small]


@contextlib.contextmanager
def counting(served):
    """Gives a function that says, after the block, how much a metric has risen."""
    before, after = scrape(served.metrics), []
    yield lambda name, by, **labels: totals(after, name, by, **labels) - totals(before, name, by, **labels)
    after += scrape(served.metrics)


def test_a_request_is_counted_once_by_its_outcome_whichever_way_it_comes(served, url, files):
    unknown = inputs_of({"keys": np.array([[b"gone", b"lost"]], object)})
    with Client(url) as client, PublicClient(url) as public, counting(served) as risen:
        features = client.extract(files[0], max_keypoints=100)
        for caller in client, public:
            caller.match(*files)
            caller.match_features(features, features)
            for _ in range(3):
                with pytest.raises(InputError):
                    caller.match(files[0], b"no image")
        with triton.InferenceServerClient(url) as plain:
            for parameters in {}, {"match_threshold": "high"}:
                with pytest.raises(InferenceServerException):
                    plain.infer("sift_cached", unknown, parameters=parameters)
    expected = {"ok": 5, "bad_image": 6, "not_cached": 1, "bad_input": 1}
    assert risen("matchserve_requests_total", "outcome", build="sift") == expected
    assert risen("matchserve_cache_entries_total", "result") == {"miss": 2}


def test_the_histograms_hold_what_the_callers_got(served, client, files):
    with counting(served) as risen:
        pairs = [client.match(*files, max_keypoints=limit) for limit in (16, 100, 300)]
    keypoints = [len(side) for pair in pairs for side in (pair.keypoints0, pair.keypoints1)]
    for name, values in ("keypoints", keypoints), ("matches", list(map(len, pairs))):
        buckets = risen(f"matchserve_{name}_bucket", "le")
        assert buckets == {bound: sum(value <= float(bound) for value in values) for bound in buckets}
        assert buckets["+Inf"] == risen(f"matchserve_{name}_count", "build")["sift"] == len(values)
        assert risen(f"matchserve_{name}_sum", "build")["sift"] == sum(values)
    batches, seconds = (risen(f"matchserve_batch_seconds_{part}", "stage") for part in ("count", "sum"))
    assert [batches[stage] for stage in ("decode", "extract", "match")] == [3] * 3
    assert seconds["extract"] == pytest.approx(risen("matchserve_stage_seconds_total", "stage")["extract"])
    assert seconds["extract"] + seconds["match"] < seconds["whole"]

    series = scrape(served.metrics)
    assert set(totals(series, "matchserve_build_info", "fingerprint")) == {pairs[0].fingerprint}
    assert totals(series, "nv_inference_request_summary_us", "quantile", model="sift~direct")["0.99"] > 0


def test_a_model_that_is_never_idle_still_publishes_its_histograms(served, client, files):
    counts = set()

    def has_risen_twice():
        client.match(*files, max_keypoints=16)
        counts.add(totals(series_now(served.metrics), "matchserve_matches_count", "build")["sift"])
        return len(counts) > 2

    wait_until(has_risen_twice)


def test_the_caches_hits_are_counted(served, url, client, files):
    features = client.extract(files[0], max_keypoints=50)
    arrays = {"keypoints": features.keypoints, "scores": features.scores, "descriptors": features.descriptors}
    arrays["image_size"] = np.array(features.image_size, np.int32)
    sent = {f"{name}0": array[None] for name, array in arrays.items()} | {"keys": np.array([[b"", b"@0"]], object)}
    with triton.InferenceServerClient(url) as plain, counting(served) as risen:
        keys = plain.infer("sift_cached", inputs_of(sent)).as_numpy("cached_keys")
        plain.infer("sift_cached", inputs_of({"keys": keys.repeat(2, axis=0)}))
    assert risen("matchserve_cache_entries_total", "result") == {"sent": 1, "hit": 4}
    assert risen("matchserve_matches_count", "build") == {"sift": 3}


def test_our_failure_is_counted_and_logged_with_its_time_and_request(served, url, files):
    inputs = inputs_of({f"image{side}": file_tensor(file) for side, file in enumerate(files)})
    failing = {"match_threshold": str(fault.MATCH_THRESHOLD)}
    with (
        triton.InferenceServerClient(url) as plain,
        counting(served) as risen,
        pytest.raises(InferenceServerException, match="internal error") as caught,
    ):
        plain.infer("sift~direct", inputs, request_id='order "7"\n', parameters=failing)
    assert risen("matchserve_requests_total", "outcome") == {"failed": 1}
    wait_until(lambda: any('"incident"' in line for line in served.log))
    (record,) = (record for record in map(json.loads, served.log) if "incident" in record)
    assert record["incident"] in caught.value.message()
    assert (record["level"], record["model"], record["request_id"]) == ("error", "sift~direct", 'order "7"\n')
    assert "Traceback" in record["message"]
    assert 0 < (datetime.now(timezone.utc) - datetime.fromisoformat(record["time"])).total_seconds() < 300


def test_tritons_verbose_log_is_passed_on_as_json(served):
    records = list(map(json.loads, served.log))
    assert any(re.match(r"\w+\.cc:\d+", x["source"]) and "Starting dynamic-batcher" in x["message"] for x in records)
    assert records[0]["source"] == "matchserve"
    assert [x for x in records if x["level"] == "error" and "incident" not in x] == []


def test_warnings_are_shown_once_the_server_is_ready(capsys):
    log, lines = ServerLog("text", verbose=False, triton_options=[]), []
    for start in "{}0102 15:37:04.123456", "2027-01-02T15:37:04Z {}":
        lines += [f'{start.format(level)} 71 server.cc:9] "something"' for level in "IWE"]
    for line in *lines, "I0102 15:37:04.123456 71 server.cc:604]", "| a table |":
        log.show(line)
    assert capsys.readouterr().err == ""
    log.ready("Ready")
    assert capsys.readouterr().err.splitlines() == [line for number, line in enumerate(lines) if number % 3]


def test_forwarded_headers_pass_and_a_misspelt_setting_does_not(served, url, files):
    headers = {"x-request-id": "7", "traceparent": "0" * 200, "tenant": "a"}
    image = tritonclient.http.InferInput("image", [1, 1], "BYTES").set_data_from_numpy(file_tensor(files[0]))
    with (
        triton.InferenceServerClient(url) as grpc,
        tritonclient.http.InferenceServerClient(f"127.0.0.1:{served.http}") as http,
    ):
        for client, inputs in (grpc, inputs_of({"image": file_tensor(files[0])})), (http, [image]):
            answer = client.infer("sift_extract", inputs, headers=headers, parameters={"max_keypoints": 9})
            assert answer.as_numpy("scores").shape == (1, 9)
            for misspelt in "max_keypoint", "max-keypoints", "Resize", "rezise", "threshold":
                with pytest.raises(InferenceServerException, match=f"unknown request parameter '{misspelt}'"):
                    client.infer("sift_extract", inputs, headers=headers, parameters={misspelt: 9})


def test_only_what_the_pattern_matches_is_a_header():
    settings = dict.fromkeys([*SETTINGS, "colour"], 1)
    narrow = ForwardedHeaders(["tritonserver", "--http-header-forward-pattern=^x-"])
    assert narrow.split(settings | {"X-Request-Id": "7"}) == (settings, {"x-request-id": "7"})
    assert ForwardedHeaders(["tritonserver"]).split({"x-request-id": "7"}) == ({"x-request-id": "7"}, {})


@given(st.binary(min_size=12))
def test_every_spelling_of_base64_gives_the_file(content):
    plain = base64.b64encode(content)
    spellings = plain, base64.encodebytes(content), base64.urlsafe_b64encode(content).rstrip(b"=")
    for spelling in *spellings, b"data:image/jpeg;base64," + plain:
        assert file_in(spelling, "image") == content


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "BMP", "PPM"])
def test_a_file_is_not_taken_for_base64(kind):
    content = encoded(np.full((70, 70), ord("A"), np.uint8), kind)
    assert file_in(content, "image") is content


def test_a_path_in_place_of_an_image_is_explained(url):
    with triton.InferenceServerClient(url) as plain, pytest.raises(InferenceServerException, match="image is text"):
        plain.infer("sift_extract", inputs_of({"image": file_tensor(b"/home/someone/photos/a.jpg")}))


@pytest.mark.parametrize("program", ["curl", "grpcurl"])
def test_the_manuals_calls_from_a_shell(program, served, client, files, tmp_path):
    (script,) = (x for x in code_blocks("docs/how-to/call-with-tritonclient.md", "sh") if f"\n{program} " in f"\n{x}")
    for name, content in zip(("a.jpg", "b.jpg"), files, strict=True):
        (tmp_path / name).write_bytes(content)
    for usual, port in (8000, served.http), (8001, served.grpc):
        script = script.replace(f"localhost:{usual}", f"127.0.0.1:{port}")
    path = os.pathsep.join([str(Path(sys.executable).parent), str(Path(tool(program)).parent), os.environ["PATH"]])
    answer = json.loads(subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, env={"PATH": path}))
    if program == "curl":
        matches0 = answer["outputs"][0]["data"]
    else:
        matches0 = np.frombuffer(base64.b64decode(answer["raw_output_contents"][0]), "<i4").tolist()
    assert matches0 == client.match(*files, max_keypoints=512).matches0.tolist()
