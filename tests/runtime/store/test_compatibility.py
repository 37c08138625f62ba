"""What earlier releases stored still opens. `fixtures/make.py` recorded it."""

import json
import shutil

import numpy as np
import pytest
import tritonclient.grpc as triton

from matchserve import Client, InputError
from matchserve_builder.build import build
from matchserve_builder.convert.original import open_session
from matchserve_runtime.store.stored import read_description, stored_folders
from matchserve_server.launch.server import running_server
from support import graphs
from support.plain import file_tensor, inputs_of
from support.running import FIXTURES

# Photo b shows photo a's scene this far to the left and up.
SHIFT = (6, 4)
# Versions 1 and 2 stored OpenCV's own keypoints, which lie this far to the right of and below the true ones.
SIFT_OFFSET = 0.25


@pytest.fixture(scope="module", params=[1, 2, 3])
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored") / f"version-{request.param}"
    shutil.unpack_archive(FIXTURES / f"version-{request.param}.tar.gz", folder)
    for description in folder.glob("model_repository/*/1/manifest.json"):
        assert json.loads(description.read_text())["format_version"] == request.param
    return folder


@pytest.fixture(scope="module")
def old_url(stored):
    with running_server(stored / "model_repository") as server:
        yield server.url


@pytest.fixture(scope="module")
def old_client(old_url):
    with Client(old_url) as client:
        yield client


def assert_same_arrays(path, expected_path):
    with np.load(path) as arrays, np.load(expected_path) as expected:
        for name in expected:
            assert arrays[name].dtype == expected[name].dtype
            offset = SIFT_OFFSET if name.startswith("keypoints") and expected_path.parent.name != "version-3" else 0
            np.testing.assert_allclose(arrays[name], expected[name] - offset, atol=1e-3, err_msg=name)
        assert (expected["matches"] >= 0).sum() > 10


def test_a_stored_model_gives_the_file_that_it_gave(stored, old_client, tmp_path):
    photos = stored / "photos/a.png", stored / "photos/b.png"
    settings = {"max_keypoints": 24, "resize": -1, "keypoint_threshold": 0.04}
    pair = [old_client.extract(photo, "sift", **settings) for photo in photos]
    for matches in (
        old_client.match(*photos, "sift", match_threshold=0.2, **settings),
        old_client.match_features(*pair, "sift"),
        *old_client.match_many([pair] * 3, "sift"),
    ):
        matches.save(tmp_path / "match.npz")
        assert_same_arrays(tmp_path / "match.npz", stored / "match.npz")


def test_a_stored_models_answers_carry_the_pipelines_fingerprint_and_plain_callers_see_no_change(
    stored, old_url, old_client
):
    photo, built = stored / "photos/a.png", read_description(stored / "model_repository/sift/1")
    features = old_client.extract(photo, "sift")
    results = features, old_client.match(photo, photo, "sift"), old_client.match_features(features, features, "sift")
    assert {(one.computed_by, one.fingerprint) for one in results} == {("onnxruntime fp32", built.result_fingerprint)}
    assert old_client.identify("sift")[1] == built.result_fingerprint != built.fingerprint
    with triton.InferenceServerClient(old_url) as plain:
        answer = plain.infer("sift_extract", inputs_of({"image": file_tensor(photo.read_bytes())}))
    assert answer.as_numpy("computed_by").item() == b"onnxruntime fp32"


def test_a_stored_model_describes_itself_and_takes_turns_but_no_mask(stored, old_client):
    photo, described = stored / "photos/a.png", old_client.describe("sift")
    assert (described.extractor, described.keypoint_limit, described.takes_masks) == ("sift", 4096, False)
    assert old_client.describe("cosine").extractor is None
    features = old_client.extract(photo, "sift", turns=1)
    assert features.view.size == features.image_size[::-1]
    with pytest.raises(InputError, match="takes no mask; rebuild it with `matchserve build sift"):
        old_client.extract(photo, "sift", mask=photo)


def test_a_users_own_matcher(stored, old_client):
    pair = [old_client.extract(stored / f"photos/{name}.png", "sift", max_keypoints=24) for name in "ab"]
    matches = old_client.match_features(*pair, "cosine")
    assert np.count_nonzero(abs(matches.points0 - matches.points1 - SHIFT).max(axis=1) < 1) > 0.8 * len(matches) > 10


def test_a_converted_model(old_client):
    random = np.random.default_rng(0)
    inputs = {
        "data": random.random((9, 16), "f"),
        "at": np.array([[8], [2], [5]]),
        "updates": random.random((3, 16), "f"),
    }
    expected = open_session(graphs.model_of(graphs.HISTOGRAM, **graphs.HISTOGRAM_WEIGHTS)).run(inputs)
    found = old_client.infer("histogram", inputs)
    for name in "summed", "last":
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-6)


def test_a_stored_model_can_be_built_over(stored, tmp_path):
    repository = shutil.copytree(stored / "model_repository", tmp_path / "models")
    others = {name: read_description(folder) for name, folder in stored_folders(repository).items()}
    others["sift"] = build("sift", repository, engine="onnxruntime")
    assert {name: read_description(folder) for name, folder in stored_folders(repository).items()} == others
    assert sorted(others) == ["cosine", "histogram", "sift"]
