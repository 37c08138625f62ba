"""The client's calls, and what it says about bad input."""

import dataclasses
import socket
from functools import partial

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from tritonclient.grpc import InferResult, service_pb2

from matchserve import Client, DeadlineExceeded, Features, InputError, MatchserveError, ServerUnavailable
from matchserve.results import frozen
from matchserve.transport import wire
from matchserve_server.launch.endpoints import free_port
from support import authors
from support.running import all_at_once, batches_above_one

MODEL = "superglue-outdoor"


@pytest.fixture(scope="module")
def features(small):
    return authors.superpoint(small[0], 100)


@pytest.mark.parametrize("model", ["sift", MODEL])
def test_extract_then_match_features_is_match(client, photos, model):
    settings = {"resize": (300, 300), "max_keypoints": 400}
    whole = client.match(*photos, model, **settings)
    in_steps = client.match_features(*(client.extract(photo, model, **settings) for photo in photos), model)
    assert len(whole) > 100
    for name in "keypoints0", "keypoints1", "scores0", "matches0", "matches1", "image_size0", "model", "computed_by":
        np.testing.assert_array_equal(getattr(in_steps, name), getattr(whole, name))
    assert (whole.model, whole.computed_by) == (model, "onnxruntime fp32")
    # The pair is rectified, so true partners share a row.
    assert np.median(np.abs(whole.points0[:, 1] - whole.points1[:, 1])) < 1


@given(
    st.lists(
        arrays(st.sampled_from(["f2", "f8", "i4", "u1", "?"]), array_shapes(min_side=0, max_side=30)).map(np.transpose)
        | st.lists(st.binary(max_size=200), min_size=1, max_size=3).map(lambda texts: np.array([texts], object)),
        max_size=4,
    )
)
def test_messages_hold_what_tritonclient_puts_in_them(tensors):
    inputs = {f"tensor{index}": array for index, array in enumerate(tensors)}
    request = service_pb2.ModelInferRequest.FromString(wire.encode("é", inputs, {"resize": "-1"}))
    assert (request.model_name, request.parameters["resize"].string_param) == ("é", "-1")
    response = service_pb2.ModelInferResponse(raw_output_contents=request.raw_input_contents)
    for tensor in request.inputs:
        response.outputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
    ours = wire.decode(response.SerializeToString())
    for name, array in inputs.items():
        np.testing.assert_array_equal(ours[name], array, strict=True)
        assert array.dtype.hasobject or frozen(ours[name]) is ours[name]
        if array.size:
            np.testing.assert_array_equal(InferResult(response).as_numpy(name), array, strict=True)


def test_features_take_lists_and_doubles(client, features):
    loose = Features(features.keypoints.tolist(), features.scores.astype(float), features.descriptors, [320.0, 216])
    np.testing.assert_array_equal(client.match_features(loose, features, MODEL).matches0, np.arange(100))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tiff", ".webp", ".bmp", ".pgm"])
@pytest.mark.parametrize("kept", [0.5, 0.95])
def test_a_truncated_file_is_named(client, small, tmp_path, suffix, kept):
    content = cv2.imencode(suffix, small[0])[1].tobytes()
    path = tmp_path / f"cut{suffix}"
    path.write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(InputError, match=rf"^{path} .*truncated"):
        client.match(small[0], path, "sift")


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "does not exist"), (b"", "is empty"), (b"<html>", "is not an image"), (b"P5 60000 60000 255 ", "limit")],
)
def test_a_bad_file_is_named(client, tmp_path, content, message):
    path = tmp_path / "photo.jpg"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match=rf"^{path} .*{message}"):
        client.extract(path, "sift")


@pytest.mark.parametrize(
    ("image", "message"),
    [(np.zeros(9), "shape"), (np.zeros((0, 5)), "shape"), (np.zeros((9, 9, 7)), "shape"), (None, "NoneType"),
     (np.full((9, 9), np.nan), "only NaN"), (np.zeros((9, 9), bool), "bool")],
)  # fmt: skip
def test_a_bad_array_is_refused(client, small, image, message):
    with pytest.raises(InputError, match=f"^image1 .*{message}"):
        client.match(small[0], image, "sift")


@pytest.mark.parametrize(
    "setting",
    [{"max_keypoints": 8193}, {"max_keypoints": 0}, {"max_keypoints": 1.5}, {"resize": 0}, {"resize": (1, 2, 3)},
     {"resize": (-1, 480)}, {"match_threshold": 20}, {"keypoint_threshold": float("nan")}, {"timeout": 0}],
    ids=str,
)  # fmt: skip
def test_a_bad_setting_is_named(client, small, setting):
    with pytest.raises(InputError, match=f"^{next(iter(setting))} is .*; give"):
        client.match(*small, "sift", **setting)


def spoilt(features, name, value):
    array = getattr(features, name).copy()
    array.flat[3] = value
    return dataclasses.replace(features, **{name: array})


BAD_FEATURES = {
    "descriptors1 has width 128, and superglue-outdoor takes descriptors of width 256": (
        lambda f: dataclasses.replace(f, descriptors=f.descriptors[:128])
    ),
    "descriptors1 holds NaN": lambda f: spoilt(f, "descriptors", np.nan),
    "keypoints1 holds NaN or infinite": lambda f: spoilt(f, "keypoints", np.inf),
    "scores1 holds NaN": lambda f: spoilt(f, "scores", np.nan),
    "overflow the matcher": lambda f: dataclasses.replace(f, descriptors=f.descriptors * 1e30),
    "transpose them": lambda f: dataclasses.replace(f, descriptors=f.descriptors.T),
    "scores has shape": lambda f: dataclasses.replace(f, scores=f.scores[1:]),
    "image_size is": lambda f: dataclasses.replace(f, image_size=(0, 480)),
    "features1 is a list": lambda f: [f.keypoints],
}


def test_bad_features_fail_alone(client, url, features):
    good = partial(client.match_features, features, features, MODEL)
    bad = [
        lambda spoil=spoil: client.match_features(features, spoil(features), MODEL) for spoil in BAD_FEATURES.values()
    ]
    before = batches_above_one(url, f"{MODEL}~direct")
    results = all_at_once([call for one in bad for call in (good, one)])
    for result, error, message in zip(results[::2], results[1::2], BAD_FEATURES, strict=True):
        np.testing.assert_array_equal(result.matches0, np.arange(100))
        assert isinstance(error, InputError)
        assert message in str(error)
        assert "ensemble" not in str(error)
    assert batches_above_one(url, f"{MODEL}~direct") > before


def test_bad_images_fail_alone(client, url, small):
    good = partial(client.match, *small, MODEL, resize=160)
    bad = [
        partial(client.match, small[0], b"junk", MODEL),
        partial(good, max_keypoints=9999),
        partial(good, resize=10**6),
    ]
    before = batches_above_one(url, f"{MODEL}~direct")
    results = all_at_once([good, good, *bad, good, good])
    assert [isinstance(result, InputError) for result in results] == [False] * 2 + [True] * 3 + [False] * 2
    assert {len(result) for result in results[:2] + results[-2:]} == {len(good())}
    assert batches_above_one(url, f"{MODEL}~direct") > before


def test_an_unknown_or_unnamed_model_lists_the_choices(client, small, features):
    assert client.models() == ["sift", "superglue-indoor", MODEL]
    for call in partial(client.match, *small), partial(client.match_features, features, features):
        with pytest.raises(
            InputError, match=r"no model 'superglue' \(it has sift, superglue-indoor, superglue-outdoor\)"
        ):
            call("superglue")
        with pytest.raises(InputError, match="has sift, superglue-indoor, superglue-outdoor; name the model"):
            call()


@pytest.mark.parametrize("name", ["", "sift_extract", "sift_features", "../sift"])
def test_only_a_model_is_a_model(client, small, name):
    with pytest.raises(InputError, match="has no model"):
        client.match(*small, name)


def test_an_unreachable_server_is_named(small):
    address = f"127.0.0.1:{free_port()}"
    with Client(address) as client, pytest.raises(ServerUnavailable, match=f"{address}.*matchserve serve"):
        client.match(*small, "sift")


def test_a_port_that_never_answers_is_unreachable(small, monkeypatch):
    monkeypatch.setattr("matchserve.transport.connection.CONNECT_MILLISECONDS", 200)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(ServerUnavailable):
        Client(f"127.0.0.1:{silent.getsockname()[1]}").match(*small, "sift")


def test_a_deadline_ends_the_call_and_not_the_client(client, small):
    with pytest.raises(DeadlineExceeded, match=r"within 0\.01 s"):
        client.match(*small, MODEL, max_keypoints=100, timeout=0.01)
    assert len(client.match(*small, "sift", timeout=float("inf"))) > 100


def test_the_server_outlives_many_callers_who_give_up(client, small):
    calls = [partial(client.match, *small, "sift", resize=100, timeout=index / 1000) for index in range(1, 25)]
    results = [result for _ in range(25) for result in all_at_once(calls)]
    assert sum(isinstance(result, DeadlineExceeded) for result in results) > 25
    assert len(client.match(*small, "sift")) > 100


@pytest.mark.parametrize("form", ["http://{0}/", " grpc://{0} ", "{1}", "dns:///{0}", "{0}, {1},"])
def test_a_pasted_address_works(url, form):
    with Client(form.format(url, url.partition(":")[2])) as client:
        assert "sift" in client.models()
    with pytest.raises(MatchserveError, match="closed"):
        client.models()


@pytest.mark.parametrize(
    "address", ["", "localhost:port", "localhost:99999", "https://localhost:8001", [], "8001,a b", None]
)
def test_a_bad_address_is_refused(address):
    with pytest.raises(InputError, match="HOST:PORT"):
        Client(address)
