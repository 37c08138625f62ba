"""`Matches.verify`, `match --verify` and their plot."""

import io
import json
from itertools import combinations

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageColor

from matchserve import InputError, plot, plot_matches
from matchserve.geometry import estimate
from support import scene
from support.in_process import matchserve_here
from support.running import matchserve

KINDS = ["homography", "fundamental"]


def test_a_known_homography_in_the_files_own_pixels(client, greys):
    truth = np.array([[0.9, 0.15, 10], [-0.1, 0.95, 50], [1e-4, 5e-5, 1]])
    matches = client.match(greys[0], cv2.warpPerspective(greys[0], truth, (741, 500)), "sift", resize=500)
    assert matches.verify("homography").threshold == pytest.approx(3 * 741 / 500, rel=0.01)
    geometry = matches.verify("homography", threshold=3)
    corners = np.array([[(0.0, 0), (740, 0), (740, 499), (0, 499)]])
    assert (
        np.abs(cv2.perspectiveTransform(corners, geometry.matrix) - cv2.perspectiveTransform(corners, truth)).max() < 1
    )
    errors = np.linalg.norm(cv2.perspectiveTransform(matches.points0[None], truth)[0] - matches.points1, axis=1)
    assert geometry.inliers[errors < 2].all()
    assert (errors > 4).any()
    assert not geometry.inliers[errors > 4].any()


def test_the_fundamental_matrix_holds_for_true_points(client, room):
    folder, poses = room
    geometry = client.match(folder / "view0.png", folder / "view2.png", "sift").verify("fundamental")
    points = np.c_[np.random.default_rng(0).uniform(0, 0.5, (100, 3)), np.ones(100)]
    first, second = (points @ (scene.CAMERA @ poses[name][:3]).T for name in ("view0.png", "view2.png"))
    lines = first @ geometry.matrix.T
    distances = np.abs((lines * second / second[:, 2:]).sum(axis=1)) / np.hypot(*lines[:, :2].T)
    assert np.median(distances) < 1


def test_the_essential_matrix_gives_the_true_pose(client, url, room, tmp_path):
    folder, poses = room
    # Cutting and enlarging the second view gives it a camera of its own.
    second = cv2.resize(cv2.imread(str(folder / "view2.png"))[20:, 40:], None, fx=1.5, fy=1.5)
    camera = np.array([[1.5, 0, 0.25 - 60], [0, 1.5, 0.25 - 30], [0, 0, 1]]) @ scene.CAMERA
    cv2.imwrite(str(tmp_path / "second.png"), second)
    pair, truth = (
        (folder / "view0.png", tmp_path / "second.png"),
        poses["view2.png"] @ np.linalg.inv(poses["view0.png"]),
    )
    matches = client.match(*pair, "sift")
    geometry = matches.verify("essential", intrinsics=(scene.CAMERA, camera))
    assert geometry.num_inliers > 0.8 * len(matches) > 100
    assert np.degrees(np.linalg.norm(cv2.Rodrigues(geometry.rotation.T @ truth[:3, :3])[0])) < 1
    assert geometry.translation @ truth[:3, 3] / np.linalg.norm(truth[:3, 3]) > np.cos(np.radians(1.5))

    flags = [f"--intrinsics={k[0, 0]},{k[1, 1]},{k[0, 2]},{k[1, 2]}" for k in (scene.CAMERA, camera)]
    flags += ["--url", url, "--model", "sift", "--verify", "essential", "--out", tmp_path / "m.npz"]
    assert "fit an essential matrix" in matchserve_here("match", *pair, *flags).stdout
    with np.load(tmp_path / "m.npz") as saved:
        assert {name: saved[name].tolist() for name in ("rotation", "translation")}.items() < geometry.to_dict().items()
    for intrinsics, message in [
        (None, "needs the cameras' intrinsics"),
        (scene.CAMERA, "differ in size"),
        ([camera, camera.T], "image 1 are no camera's"),
        ([(1.1, 1.1, 0.5, 0.5)] * 2, "in the stored image's pixels"),
        (520, "give a 3x3 camera matrix"),
    ]:
        with pytest.raises(InputError, match=message):
            matches.verify("essential", intrinsics=intrinsics)


def test_without_a_path_the_plot_is_a_figure_that_a_notebook_shows(client, small):
    figure = plot_matches(*small, client.match(*small, "sift"))
    assert len(figure.axes[0].images) == 2
    assert Image.open(io.BytesIO(figure._repr_png_())).width == 1000


def test_unrelated_photos_have_no_geometry(client, photos):
    names = "astronaut.png", "brick.png", "camera.png", "chelsea.png", "coffee.png", "coins.png", "rocket.jpg"
    features = [client.extract(path, "sift") for path in (photos[0], *map(photos[0].with_name, names))]
    results = list(client.match_many(combinations(features, 2), "sift"))
    assert max(map(len, results)) > 15
    assert [geometry for matches in results for kind in KINDS if (geometry := matches.verify(kind))] == []


@pytest.mark.parametrize("kind", KINDS)
def test_many_random_matches_have_no_geometry(kind):
    """So crowded that more than the fewest inliers agree by chance."""
    points = np.random.default_rng(0).uniform(0, 100, (2, 2000, 2)).astype(np.float32)
    geometry = estimate(kind, *points, None)
    assert not geometry
    assert f"fewer than {200 if kind == 'homography' else 500} agree" in str(geometry)


def test_the_threshold_follows_the_detectors_pixel_size():
    random = np.random.default_rng(0)
    points = random.uniform(0, 1000, (200, 2))
    moved = points + np.c_[random.uniform(0, 200, 200), random.normal(0, 0.5 * 5, 200)]
    coarse = estimate("fundamental", points, moved, None, pixel_size=5)
    assert (coarse.threshold, coarse.num_inliers) == (7.5, 200)
    assert estimate("fundamental", points, moved, None).num_inliers < 150
    assert estimate("fundamental", points, moved, None, pixel_size=0.5).threshold == 1.5
    assert estimate("fundamental", points, moved, 2, pixel_size=5).threshold == 2


@given(st.sampled_from(KINDS), st.lists(st.tuples(*[st.sampled_from([0, 1, 2, 500])] * 4), max_size=30))
def test_few_or_degenerate_matches_are_a_result(kind, rows):
    points = np.array(rows, np.float32).reshape(-1, 2, 2)
    geometry = estimate(kind, points[:, 0], points[:, 1], None)
    assert geometry.inliers.shape == (len(rows),)
    assert geometry.num_inliers >= 8 if geometry else geometry.num_inliers == 0
    json.dumps(geometry.to_dict(), allow_nan=False)


def test_bad_arguments(client, small, tmp_path):
    matches = client.match(*small, "sift")
    with pytest.raises(InputError, match="choose from homography, fundamental, essential"):
        matches.verify("affine")
    with pytest.raises(InputError, match="positive number of pixels"):
        matches.verify("homography", threshold=float("nan"))
    other = client.match(*small, "sift", max_keypoints=50).verify("homography")
    with pytest.raises(InputError, match="verify these"):
        plot_matches(*small, matches, tmp_path / "figure.png", other)


def test_the_command_prints_saves_and_draws_it(url, client, photos, tmp_path):
    flags = "--url", url, "--model", "sift", "--verify", "homography", "--verify-threshold", 8
    result = matchserve("match", *photos, *flags, "--json", "--out", "m.npz", "--plot", "m.png", cwd=tmp_path)
    matches = client.match(*photos, "sift")
    geometry = matches.verify("homography", threshold=8)
    assert 100 < geometry.num_inliers < len(matches) - 100
    assert json.loads(result.stdout)["geometry"] == geometry.to_dict()
    with np.load(tmp_path / "m.npz") as saved:
        np.testing.assert_array_equal(saved["keypoints0"][saved["inliers"]], matches.points0[geometry.inliers])
        np.testing.assert_array_equal(saved["homography"], geometry.matrix)
    pixels = np.asarray(Image.open(tmp_path / "m.png").convert("RGB"))
    inlying, outlying = (
        (pixels == ImageColor.getrgb(c)).all(axis=2).sum() for c in (plot.INLIER_COLOUR, plot.OUTLIER_COLOUR)
    )
    assert inlying / (inlying + outlying) == pytest.approx(geometry.num_inliers / len(matches), abs=0.1)


def test_the_command_succeeds_without_matches(url, photos, tmp_path):
    Image.new("L", (64, 48)).save(tmp_path / "blank.png")
    flags = "--url", url, "--model", "sift", "--verify", "fundamental", "--out", "m.npz", "--plot", "m.png"
    result = matchserve("match", photos[0], "blank.png", *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "no fundamental matrix: of 0 matches" in result.stdout
    with np.load(tmp_path / "m.npz") as saved:
        assert "fundamental" not in saved
        assert not saved["inliers"].any()
