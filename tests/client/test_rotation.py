"""`rotation="auto"` undoes a turn of the second photo, and leaves alone a pair that has none."""

import json

import cv2
import numpy as np
import pytest
import tritonclient.grpc
from hypothesis import given
from hypothesis import strategies as st

from matchserve import Client, InputError
from matchserve_runtime.coherence import coherence
from matchserve_server.launch.server import running_server
from support.compare import agreement, ends, rescaled, stored_ends
from support.image_files import encoded
from support.in_process import matchserve_here
from support.plain import PublicClient, file_tensor, inputs_of

MODEL = "superglue-outdoor"
GPU_MODELS = [MODEL, "superglue-indoor", "lightglue-disk", "lightglue-aliked", "xfeat", "lightglue-xfeat"]
NEIGHBOURS = {
    "castle": ("0003.jpg", "0004.jpg"),
    "fountain": ("0003.jpg", "0004.jpg"),
    "seneca": ("IMG_0448.jpg", "IMG_0449.jpg"),
}


@pytest.fixture(scope="module")
def tiny(small):
    return [image[20:180, 40:280] for image in small]


def assert_turns_are_undone(client, model, first, turned, label="", **settings):
    """`turned` holds the neighbour after 0 to 3 quarter turns anticlockwise."""
    upright = client.match(first, turned[0], model, rotation="none", **settings)
    results = [client.match(first, image, model, **settings) for image in turned]
    expected, *inliers = (matches.verify("fundamental").num_inliers for matches in (upright, *results))
    turns = [matches.turns for matches in results]
    print(f"{model} {label}: {expected} inliers upright; at 0, 90, 180 and 270 degrees {inliers}, by turns {turns}")
    assert min(inliers) >= 0.9 * expected > 30
    np.testing.assert_equal(vars(results[0]), vars(upright))
    return results


@pytest.mark.parametrize("preset", [MODEL, "xfeat", "lightglue-xfeat"])
def test_a_turned_neighbour_keeps_its_inliers(url, url_of, tiny, preset):
    with Client(url if preset == MODEL else url_of(preset)) as client:
        turned = [np.rot90(tiny[1], turns) for turns in range(4)]
        results = assert_turns_are_undone(client, preset, tiny[0], turned, max_keypoints=200)
    assert [matches.turns for matches in results] == [0, 3, 2, 1]
    # Keypoints are in the pixels of the image that was given.
    np.testing.assert_allclose(results[2].points1, (239, 159) - results[0].points1, atol=1e-3)


@pytest.fixture(scope="module")
def gpu_client(builds, tmp_path_factory):
    folder = builds.gather(tmp_path_factory.mktemp("learned"), *GPU_MODELS, engine="auto")
    options = {"only": GPU_MODELS, "extra_options": ["--model-load-thread-count=12"]}
    with running_server(folder, **options) as server, Client(server.url) as client:
        yield client


@pytest.mark.gpu
@pytest.mark.parametrize("scene", NEIGHBOURS)
@pytest.mark.parametrize("model", GPU_MODELS)
def test_every_learned_preset_on_whole_photos(gpu_client, data, model, scene):
    first, second = (data / "sets" / scene / "images" / name for name in NEIGHBOURS[scene])
    # EXIF turns the picture and keeps its pixels. Compressing it afresh would itself move a tenth of a small count.
    pixels = cv2.imread(str(second), cv2.IMREAD_COLOR_RGB)
    turned = [encoded(pixels, "JPEG", orientation, quality=95) for orientation in (1, 8, 3, 6)]
    assert_turns_are_undone(gpu_client, model, first, turned, scene)


def scannet_pair(client, data, index):
    names = (data / "scannet/pairs.txt").read_text().splitlines()[index].split()[:2]
    pair = (data / "scannet/images" / name for name in names)
    matches = client.match(*pair, "superglue-indoor", resize=(640, 480), resize_filter="linear")
    return matches, stored_ends(data / "scannet/reference" / f"{index:02}.npz")


def test_a_hard_upright_pair_keeps_the_authors_matches(client, data):
    """It has more coherent matches under a turn, though not clearly."""
    matches, expected = scannet_pair(client, data, 0)
    assert (matches.is_weak, matches.turns) == (True, 0)
    assert agreement(rescaled(ends(matches), matches.image_size0, (640, 480)), expected, 0.5) == (len(expected), 0)


def test_a_pair_whose_upright_matches_show_a_turn_is_turned(client, data):
    """By the true pose, its two cameras look down on one spot from opposite sides."""
    matches, upright = scannet_pair(client, data, 7)
    assert matches.turns == 2
    assert len(matches) > 1.5 * len(upright)


def test_every_caller_is_told_of_the_turn(client, url, tiny, tmp_path):
    files = encoded(tiny[0], "PNG"), encoded(np.rot90(tiny[1]), "PNG")
    (mask := np.ones((240, 160), bool))[:60] = False
    # The resize applies to the turned picture, and the mask to the stored one.
    settings = {"max_keypoints": 100, "resize": (216, 144)}
    masked = client.match(*files, MODEL, mask1=mask, **settings)
    upright = client.match(*tiny, MODEL, mask1=np.rot90(mask, -1), **settings)
    assert "image 1 turned 270 degrees anticlockwise" in repr(masked)
    assert masked.keypoints1[:, 1].min() > 59.5
    assert len(masked) >= 0.9 * len(upright) > 20
    with PublicClient(url) as public:
        assert [matches.turns for matches in public.match_many([files], MODEL, **settings)] == [3]

    with tritonclient.grpc.InferenceServerClient(url) as plain:
        inputs = inputs_of({f"image{side}": file_tensor(file) for side, file in enumerate(files)})
        answers = [
            plain.infer(MODEL, inputs, parameters={"max_keypoints": 100} | x) for x in ({}, {"rotation": "auto"})
        ]
    assert [answer.as_numpy("turns").tolist() for answer in answers] == [[[0]], [[3]]]

    for name, file in zip("ab", files, strict=True):
        (tmp_path / name).write_bytes(file)
    words = "match", "a", "b", "--url", url, "--model", MODEL, "--max-keypoints", 100
    assert "turned 270 degrees" in matchserve_here(*words, "--out", "m.npz", cwd=tmp_path).stdout
    with np.load(tmp_path / "m.npz") as saved:
        assert saved["turns"] == 3
    assert json.loads(matchserve_here(*words, "--rotation", "none", "--json", cwd=tmp_path).stdout)["turns"] == 0


def test_sift_is_never_turned(client, tiny):
    matches = client.match(tiny[0], np.rot90(tiny[1]), "sift", max_keypoints=40)
    assert (matches.is_weak, matches.turns) == (True, 0)
    for rotation in "always", None:
        with pytest.raises(InputError, match=r"rotation is .*; give auto or none"):
            client.match(*tiny, "sift", rotation=rotation)


@given(st.integers(0, 99), st.integers(20, 600), st.sampled_from([0, 30, 90, 180, 300]), st.floats(0.1, 10))
def test_matches_under_one_motion_are_coherent_and_random_ones_are_not(seed, count, degrees, scale):
    random = np.random.default_rng(seed)
    points = random.uniform(0, 1000, (count, 2))
    moved = points @ cv2.getRotationMatrix2D((0, 0), degrees, scale)[:, :2].T + 50
    assert coherence(points, moved) == (count, count * (degrees > 45))
    assert coherence(points, random.permutation(moved)).matches <= 8 + 0.02 * count
