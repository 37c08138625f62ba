"""NAME~direct, the memory that a local client shares with it, and what every answer says of itself."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.http as triton_http
from tritonclient.utils import InferenceServerException

from matchserve import Client, InputError, MatchserveError
from matchserve.transport import handoff, wire
from matchserve_runtime.imaging.photos import open_photo
from matchserve_runtime.settings import Settings
from matchserve_server.launch.endpoints import LOOPBACK, Endpoints, free_port
from matchserve_server.launch.server import running_server
from support import fault
from support.counting import metrics_of
from support.gate import wait_until
from support.plain import PublicClient, RemoteClient, inputs_of
from support.running import all_at_once, linked_copy
from support.serving import stubs_of, triton_at

DIRECT = "sift~direct"
NOBODY = 65534


@pytest.fixture(scope="module")
def served(builds, tmp_path_factory):
    repository = fault.with_a_fault(linked_copy(builds.of("sift").repository, tmp_path_factory.mktemp("direct")))
    endpoints, log = Endpoints(LOOPBACK, free_port(), free_port(), free_port()), []
    only = ["sift", "sift_extract", "sift_features", "sift_cached"]
    with running_server(repository, endpoints, only=only, on_log=log.append):
        (step,) = (stub for stub in stubs_of(triton_at(endpoints.url)) if DIRECT in stub.cmdline()[1])
        yield endpoints, log, step


@pytest.fixture(scope="module")
def url(served):
    return served[0].url


@pytest.fixture(scope="module")
def files(small, tmp_path_factory):
    paths = [tmp_path_factory.mktemp("direct") / "photo.jpg" for _ in small]
    for path, grey in zip(paths, small, strict=True):
        cv2.imwrite(str(path), grey)
    return paths


@pytest.fixture
def sent(monkeypatch):
    """The model, the inputs' names and the bytes of each request."""
    requests, encode = [], wire.encode

    def recording(model, inputs, *rest):
        requests.append((model, sorted(inputs), len(message := encode(model, inputs, *rest))))
        return message

    monkeypatch.setattr(wire, "encode", recording)
    return requests


def everything(client, files):
    sides = [client.extract(file, resize=250) for file in files]
    return [*sides, client.match(*files, resize=250), client.match_features(*sides)]


def facts(result):
    return {name: vars(x) if name == "view" else x for name, x in vars(result).items() if name != "pixel_size"}


def regions_in(process):
    return Path(f"/proc/{process.pid}/maps").read_text().count("/memfd:matchserve")


def test_every_route_gives_the_same_answers_and_a_local_one_sends_next_to_nothing(url, files, sent):
    answers, requests = [], []
    for kind in Client, RemoteClient, PublicClient:
        with kind(url) as client:
            answers.append(list(map(facts, everything(client, files))))
            requests.append(sent[-4:])
    np.testing.assert_equal(answers[1:], [answers[0]] * 2)
    assert (answers[0][2]["matches0"] >= 0).sum() > 50
    assert len({answer["fingerprint"] for answer in answers[0]} - {None}) == 1
    local, remote, public = requests
    assert [(model, names, size < 1000) for model, names, size in local] == [(DIRECT, ["handoff"], True)] * 4
    assert [(model, names[0]) for model, names, _ in remote[1:]] == [
        (DIRECT, x) for x in ("file", "file0", "descriptors0")
    ]
    assert [model for model, *_ in public[1:]] == ["sift_extract", "sift", "sift_features"]


def test_calls_at_once_keep_their_own_files_and_those_with_no_room_go_through_grpc(url, small, sent, monkeypatch):
    monkeypatch.setattr(handoff, "REGION_BYTES", 4 * small[0].size)
    images = [np.roll(small[0], 9 * n, axis=1) for n in range(16)]
    with Client(url) as client:
        alone = [client.extract(image) for image in images]
        together = all_at_once([partial(client.extract, image) for image in images])
    np.testing.assert_equal(list(map(facts, together)), list(map(facts, alone)))
    assert {names[0] for _, names, _ in sent[-16:]} == {"handoff", "file"}


def test_the_server_lets_go_of_the_memory_when_a_client_closes_or_is_killed(served, url, files):
    def wait_for(count):
        deadline = time.monotonic() + 20
        while regions_in(served[2]) != count and time.monotonic() < deadline:
            time.sleep(0.02)
        assert regions_in(served[2]) == count

    script = (
        f"import matchserve; c = matchserve.Client({url!r}); c.extract({str(files[0])!r}); print(flush=True); input()"
    )
    wait_for(0)
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        with Client(url) as client:
            client.extract(files[0])
            other.stdout.readline()
            wait_for(2)
        wait_for(1)
        other.kill()
    wait_for(0)


def handed(url, fields):
    message = np.frombuffer(json.dumps(fields).encode(), np.uint8)[None]
    with triton.InferenceServerClient(url) as plain:
        return handoff.unpack(plain.infer(DIRECT, inputs_of({"handoff": message})).as_numpy("handoff_reply"))


def test_a_caller_without_the_token_learns_only_an_address_and_a_wrong_message_is_refused(url, files):
    with Client(url) as client:
        client.extract(files[0])
        token, whole = client._transport()._handoff._region._token, ["uint8", [1, files[0].stat().st_size], 0]
        assert "keypoints" in handed(url, {"region": token, "tensors": {"file": whole}, "sent": 0})
        for name in "0" * 32, str(files[0]), "":
            assert list(handed(url, {"region": name, "tensors": {"file": whole}, "sent": 0})) == ["address"]
        for place in ["uint8", [1, 2**40], 0], ["uint8", [1, 9], -1], ["object", [1, 1], 0], ["uint8", [], 0], 7:
            with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*handoff is not a message"):
                handed(url, {"region": token, "tensors": {"file": place}, "sent": 0})


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another account")
def test_neither_side_shares_memory_with_another_account(served, url, files, sent):
    address = handed(url, {"region": ""})["address"].item().decode()
    region, before = handoff.Region(), regions_in(served[2])

    @contextlib.contextmanager
    def as_nobody():
        os.seteuid(NOBODY)
        try:
            yield
        finally:
            os.seteuid(0)

    # A client that does not look at whose socket it is.
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stranger, contextlib.suppress(ConnectionError):
        with as_nobody():
            stranger.connect(f"\0{address}")
        socket.send_fds(stranger, [b"1" * 32], [region._file.fileno()])
        assert stranger.recv(32) == b""
    assert regions_in(served[2]) == before

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as impostor:
        impostor.bind(f"\0matchserve-{'2' * 32}")
        with as_nobody():
            impostor.listen()
        assert not region.offer(f"matchserve-{'2' * 32}")
        assert socket.recv_fds(impostor.accept()[0], 32, 1)[:2] == (b"", [])

    content = files[0].read_bytes()
    with Client(url) as client:
        client.models()
        with as_nobody():
            assert len(client.extract(content, "sift")) > 100
    assert sent[-1][1] == ["file"]
    region.close()


def test_a_plain_caller_sends_files_as_bytes_and_gets_only_what_it_asks_for(served, client, files):
    inputs = []
    for side, path in enumerate(files):
        content = np.fromfile(path, np.uint8)[None]
        inputs.append(triton_http.InferInput(f"file{side}", content.shape, "UINT8").set_data_from_numpy(content))
    wanted = [triton_http.InferRequestedOutput(name) for name in ("matches0", "fingerprint")]
    with triton_http.InferenceServerClient(f"{LOOPBACK}:{served[0].http_port}") as plain:
        answer = plain.infer(DIRECT, inputs, outputs=wanted)
        with pytest.raises(InferenceServerException, match="this request has file0; give one image"):
            plain.infer(DIRECT, inputs[:1])
    expected = client.match(*files)
    assert {output["name"] for output in answer.get_response()["outputs"]} == {"matches0", "fingerprint"}
    assert np.array_equal(answer.as_numpy("matches0")[0], expected.matches0)
    assert answer.as_numpy("fingerprint").item().decode() == expected.fingerprint == client.identify()[1]


def test_the_stages_and_the_decoders_are_metrics(served, client, files):
    before = metrics_of(served[0].metrics_port, DIRECT)
    client.match(*files)
    added = metrics_of(served[0].metrics_port, DIRECT) - before
    assert added.pop("host") == 2
    assert added.keys() == {"queue", "transport", "decode", "extract", "match"}


def test_an_internal_error_goes_to_the_log_under_an_id_and_tells_the_caller_nothing(served, client, small):
    with pytest.raises(MatchserveError, match=r"failed: internal error \w{12}; the server's log") as caught:
        client.match(*small, match_threshold=fault.MATCH_THRESHOLD)
    incident = str(caught.value).split("internal error ")[1][:12]
    assert "/" not in str(caught.value)
    assert len(client.match(*small)) > 50
    wait_until(lambda: any(incident in line for line in served[1]))


def test_images_are_shrunk_by_area_unless_linear_is_asked_for(client, greys):
    large = cv2.resize(greys[0], (1500, 1000)) + np.random.default_rng(0).integers(0, 2, (1000, 1500), np.uint8)
    for asked, interpolation in (None, cv2.INTER_AREA), ("area", cv2.INTER_AREA), ("linear", cv2.INTER_LINEAR):
        found = client.extract(large, resize=(400, 270), resize_filter=asked)
        expected = client.extract(cv2.resize(large, (400, 270), interpolation=interpolation))
        assert np.array_equal(found.descriptors, expected.descriptors)
    with pytest.raises(InputError, match="resize_filter is 'cubic'; give area or linear"):
        client.extract(large, resize_filter="cubic")


@pytest.mark.parametrize(
    ("name", "resize"), [("drone-a.jpg", 640), ("turned-422.jpg", 250), ("phone-restarts.jpg", 400)]
)
@pytest.mark.parametrize("colour", [False, True])
def test_libjpegs_scaled_decoding_stays_within_a_grey_level(data, name, resize, colour):
    photo = open_photo((data / "camera" / name).read_bytes(), Settings(1, 0, 0, (resize,)), name)
    whole = photo.view.render(photo.decode(colour, rendered=False))
    assert 0 < abs(photo.decode(colour).astype(int) - whole).mean() < 1
