"""What the client must get right by default: whose arrays are whose, secrets, forks, and answers that do not mix."""

import dataclasses
import multiprocessing
import pickle
import threading
import time

import numpy as np
import pytest
import torch
from PIL import Image

from matchserve import Client, Features, InputError, MatchserveError, ServerUnavailable
from matchserve.errors import NotCached
from matchserve.tensors import as_inputs, feature_tensors
from matchserve.transport import connection
from matchserve.transport.connection import Connection
from matchserve.transport.retries import Deadline
from matchserve_server.launch.server import running_server
from support import authors
from support.compare import best
from support.in_process import matchserve_here
from support.serving import triton_at

LEARNED = "superglue-outdoor"


@pytest.mark.parametrize("form", ["array", "tensor", "pillow"])
def test_a_source_may_refill_one_buffer(client, greys, form):
    first, buffer = greys[0][100:300, :240], np.empty((200, 240), np.uint8)
    frame = {"array": buffer, "tensor": torch.from_numpy(buffer), "pillow": Image.new("L", (240, 200))}[form]

    def frames():
        for shift in range(0, 160, 20):
            buffer[...] = greys[0][100:300, shift : shift + 240]
            if form == "pillow":
                frame.frombytes(buffer.tobytes())
            yield first, frame

    shifts = [round(np.median((x.points0 - x.points1)[:, 0])) for x in client.match_many(frames(), "sift")]
    assert shifts == list(range(0, 160, 20))


def test_results_own_their_arrays_and_are_read_only(client, small):
    arrays = np.zeros((3, 2), "f4"), np.ones(3, "f4"), np.ones((128, 3), "f4")
    features = Features(*arrays, (9, 9))
    for array in arrays:
        array += 5
    assert (features.keypoints.max(), features.scores.max(), features.descriptors.max()) == (0, 1, 1)
    found = client.extract(small[0], "sift")
    for result in features, found, client.match(*small, "sift"), client.match_features(found, found, "sift"):
        for copy in result, pickle.loads(pickle.dumps(result)):
            own = [value for value in vars(copy).values() if isinstance(value, np.ndarray)]
            assert [array.flags.writeable for array in own] == [False] * len(own) != []


def test_features_take_tensors_with_a_gradient_or_in_bfloat16():
    features = Features(torch.ones(2, 2, requires_grad=True), torch.ones(2).bfloat16(), torch.ones(4, 2), (9, 9))
    assert (features.keypoints.sum(), features.scores.sum()) == (4, 2)


def test_a_number_that_fp16_cannot_hold_is_refused():
    types = {"x": np.dtype(np.float16)}
    assert as_inputs({"x": [65504, -np.inf, 1e-9]}, types, "m")["x"].tolist() == [65504, -np.inf, 0]
    for value in 70000, -70000.0:
        with pytest.raises(InputError, match="x has values that float16 cannot hold"):
            as_inputs({"x": [value]}, types, "m")


@pytest.mark.parametrize("route", ["client", "public_client"])
def test_features_that_a_learned_matcher_would_misread_are_refused_with_the_cause(request, route, small):
    client = request.getfixturevalue(route)
    good, sift = best(authors.superpoint(small[0], keypoint_threshold=0), 256), client.extract(small[0], "sift")
    wrong = {
        "far outside image_size1": {"keypoints": good.keypoints * 6},
        r"\(width, height\)": {"image_size": good.image_size[::-1]},
        "may need transposing": {"descriptors": good.descriptors.T},
        "length 20 to 20": {"descriptors": good.descriptors * 20},
        "as SIFT's": {"descriptors": np.vstack([sift.descriptors[:, :256]] * 2) / 2**0.5},
    }
    for cause, change in wrong.items():
        with pytest.raises(InputError, match=cause):
            client.match_features(good, dataclasses.replace(good, **change), LEARNED)
    rounded = dataclasses.replace(good, descriptors=np.rint(good.descriptors * 127) / 127, keypoints=good.keypoints - 9)
    assert len(client.match_features(good, rounded, LEARNED)) > 240


@pytest.mark.parametrize("name", ["Authorization", "x-api-key", "cookie", "triton-grpc-protocol-infer"])
def test_a_secret_does_not_cross_a_network_unencrypted(name):
    # A Client connects only when it is called, so nothing is sent.
    with pytest.raises(InputError, match=f"{name.lower()} would go to gpu.invalid:8001 unencrypted") as caught:
        Client("gpu.invalid", headers={name: "s3cret"})
    assert "s3cret" not in str(caught.value)
    for url, options in ("gpu.invalid", {"tls": True}), ("gpu.invalid", {"trusted_network": True}), ("localhost", {}):
        Client(url, headers={name: "s3cret"}, **options).close()
    Client("gpu.invalid", headers={"x-team": "maps"}).close()


@pytest.mark.parametrize("host", ["0.0.0.0", "LOCALHOST"])
def test_this_machine_is_never_reached_through_a_proxy(url, host, monkeypatch):
    for name in "no_proxy", "NO_PROXY", "no_grpc_proxy":
        monkeypatch.delenv(name, raising=False)
    for name in "http_proxy", "grpc_proxy":
        monkeypatch.setenv(name, "http://127.0.0.1:1")
    with Client(f"{host}:{url.rpartition(':')[2]}", timeout=20) as client:
        assert "sift" in client.models()


def test_one_client_cannot_work_out_anothers_cache_keys(url, client, small):
    features = client.extract(small[0], "sift", max_keypoints=9)
    whole = feature_tensors(features, 0) | {"keys": np.array([[b"", b"@0"]], object)}
    ours, theirs = Connection(url), Connection(url)
    key = ours.infer("sift_cached", whole, {}, Deadline(60))["cached_keys"][0, 0]
    assert key == ours.infer("sift_cached", whole, {}, Deadline(60))["cached_keys"][0, 0]
    assert key != theirs.infer("sift_cached", whole, {}, Deadline(60))["cached_keys"][0, 0]
    with pytest.raises(NotCached):
        theirs.infer("sift_cached", {"keys": np.array([[b"0" * 64] * 2], object)}, {}, Deadline(60))
    ours.close()
    theirs.close()


def test_a_single_call_takes_any_build_and_work_that_combines_answers_does_not(
    client, url, small, room, tmp_path, monkeypatch
):
    features = client.extract(small[0], "sift", max_keypoints=50)
    older = dataclasses.replace(features, fingerprint="0" * 64)
    assert len(client.match_features(older, features, "sift")) > 40
    with pytest.raises(MatchserveError, match="sift was rebuilt or upgraded"):
        list(client.match_many([(older, features)], "sift"))

    # As if the server were upgraded just after the run had asked.
    monkeypatch.setattr(Client, "identify", lambda *_, **__: ("sift", "0" * 64))
    (tmp_path / "pairs.txt").write_text(
        " ".join([*list(room[1])[:2], "0 0", *["9 0 4 0 9 4 0 0 1"] * 2, "1 0 0 1 0 1 0 0 0 0 1 0 0 0 0 1"])
    )
    for command in ["pairs", "--out", tmp_path / "out"], ["eval"]:
        result = matchserve_here(*command, room[0], "--pairs", tmp_path / "pairs.txt", "--url", url, "--model", "sift")
        assert (result.returncode, "sift was rebuilt or upgraded" in result.stderr) == (1, True), result.stderr


def _count(client, image, results):
    results.put(len(client.extract(image, "sift", timeout=60)))


def test_a_client_pickles_and_works_in_a_child_forked_while_requests_are_in_flight(client, small):
    image, stop = small[0][:64, :96], threading.Event()
    expected, forking = len(client.extract(image, "sift")), multiprocessing.get_context("fork")
    with pickle.loads(pickle.dumps(client)) as copy:
        assert len(copy.extract(image, "sift")) == expected > 0

    def keep_busy():
        while not stop.is_set():
            counts.add(len(client.extract(image, "sift")))

    counts, results, threads = set(), forking.Queue(), [threading.Thread(target=keep_busy) for _ in range(4)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(30):
            child = forking.Process(target=_count, args=(client, image, results), daemon=True)
            child.start()
            counts.add(results.get(timeout=60))
            child.join()
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert counts == {expected}


def test_a_server_that_has_vanished_is_noticed_long_before_the_timeout(repository, small, monkeypatch):
    monkeypatch.setattr(connection, "KEEPALIVE_MILLISECONDS", (500, 500))
    monkeypatch.setattr(connection, "CONNECT_MILLISECONDS", 500)
    with running_server(repository, only=["sift"]) as server, Client(server.url, reconnect_seconds=0) as client:
        client.match(*small, "sift")
        triton_at(server.url).suspend()
        start = time.monotonic()
        with pytest.raises(ServerUnavailable):
            client.match(*small, "sift", timeout=200)
        assert time.monotonic() - start < 100
