"""`matchserve eval`, against known cameras. test_authors_matches.py runs it on ScanNet."""

import json
import math

import numpy as np
import pytest
from PIL import Image

from matchserve.photo_sets.evaluation.metrics import pose_auc
from support import scene
from support.in_process import matchserve_here as matchserve


def test_auc_of_the_authors_errors(data):
    published = json.loads((data / "settings.json").read_text())["scannet"]
    errors = [row[-1] or math.inf for row in published["per_pair"]]
    areas = [100 * pose_auc(errors, limit) for limit in (5, 10, 20)]
    assert areas == pytest.approx(published["authors_readme"]["auc_5_10_20"], abs=0.05)
    assert pose_auc([math.inf], 5) == 0


def line(names, cameras, pose, turns=(0, 0)):
    return " ".join(map(str, [*names, *turns, *np.ravel(cameras), *pose.ravel()])) + "\n"


@pytest.fixture
def evaluate(url, tmp_path):
    def run(folder, lines, *flags):
        (tmp_path / "pairs.txt").write_text("".join(lines))
        return matchserve("eval", folder, "--pairs", tmp_path / "pairs.txt", "--url", url, "--model", "sift", *flags)

    return run


@pytest.fixture
def motion(room):
    return room[1]["view2.png"] @ np.linalg.inv(room[1]["view0.png"])


def test_true_and_false_cameras_and_a_missing_photo(evaluate, room, motion):
    names, cameras = ("view0.png", "view2.png"), [scene.CAMERA] * 2
    rolled = np.diag([-1, -1, 1, 1]) @ motion
    lines = [
        line(names, cameras, motion),
        line(names, cameras, rolled),
        line(("view0.png", "gone.png"), cameras, motion),
    ]
    result = evaluate(room[0], lines, "--json")
    assert result.returncode == 2
    assert "gone.png is named on line 3" in result.stderr
    report = json.loads(result.stdout)
    true, false = report["per_pair"]
    assert true["pose_error"] < 3
    assert true["correct"] > 0.9 * true["matches"]
    assert false["pose_error"] > 170
    assert false["correct"] < 0.2 * false["matches"]

    printed = evaluate(room[0], lines[:2])
    assert printed.returncode == 0
    assert f"Precision      {report['precision']:6.2f}" in printed.stdout
    assert f"Pose AUC@20    {report['auc']['20']:6.2f}" in printed.stdout


def test_rotations_in_the_file_stand_photos_upright(evaluate, room, motion, tmp_path):
    """A camera on its side, with intrinsics and a pose for the pixels as stored, scores as the upright one."""
    pixels, camera, lines = np.asarray(Image.open(room[0] / "view2.png")), scene.CAMERA, []
    Image.open(room[0] / "view0.png").save(tmp_path / "first.png")
    for turns in range(4):
        Image.fromarray(pixels).save(tmp_path / f"{turns}.png")
        lines.append(line(("first.png", f"{turns}.png"), [scene.CAMERA, camera], motion, (0, turns)))
        pixels, camera = np.rot90(pixels, -1), camera.copy()
        camera[:2, 2] = camera[1, 2], camera[0, 2]
        motion = np.array([[0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]) @ motion
    scores = json.loads(evaluate(tmp_path, lines, "--json").stdout)["per_pair"]
    assert len({(score["keypoints1"], score["matches"], score["correct"]) for score in scores}) == 1
    assert max(score["pose_error"] for score in scores) < 3


def test_unusable_ground_truth_is_named(evaluate, room, motion):
    names, cameras = ("view0.png", "view2.png"), [scene.CAMERA] * 2
    for bad, message in [
        ("view0.png view1.png", "has no ground truth"),
        (line(names, [scene.CAMERA.T] * 2, motion), "K0 that is no camera matrix"),
        (line(names, cameras, motion.T), "no rigid motion"),
        (line(names, cameras, np.eye(4)), "in one place"),
    ]:
        result = evaluate(room[0], [line(names, cameras, motion), bad])
        assert (result.returncode, result.stdout) == (2, "")
        assert "line 2 " in result.stderr
        assert message in result.stderr
