"""The scripts in examples/ do what they say."""

import subprocess
import sys

import cv2
import numpy as np
import pycolmap
import pytest
from PIL import Image

from support import scene
from support.running import ROOT


@pytest.fixture
def example(url, tmp_path):
    def run(name, *arguments):
        command = [sys.executable, ROOT / "examples" / name, *arguments, "--url", url, "--model", "sift"]
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=300)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


def test_one_against_many(example, room, photos):
    others = [photos[0].with_name("coins.png"), room[0] / "view5.png", room[0] / "view1.png"]
    ranked = [
        row.split(" ", 1)[1] for row in example("one_against_many.py", room[0] / "view0.png", *others).splitlines()
    ]
    assert ranked == [str(path) for path in others[::-1]]


def test_stitch(example, photos, tmp_path):
    whole = Image.open(photos[0]).convert("RGB")
    whole.crop((300, 0, 741, 500)).save(tmp_path / "right.png")
    whole.crop((0, 0, 450, 500)).save(tmp_path / "left.png")
    example("stitch.py", "right.png", "left.png")
    assert np.abs(np.asarray(Image.open(tmp_path / "panorama.png"), int) - whole).mean() < 2


def test_track(example, small, tmp_path):
    writer = cv2.VideoWriter(str(tmp_path / "pan.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, (240, 160), False)
    for frame in (
        *(small[0][step : step + 160, 2 * step : 2 * step + 240] for step in (0, 10, 20)),
        np.zeros((160, 240)),
    ):
        writer.write(np.ascontiguousarray(frame, np.uint8))
    writer.release()
    *found, last = example("track.py", "pan.avi", "--out", "tracked.mp4").splitlines()
    np.testing.assert_allclose(np.loadtxt(found), [(n, 119.5 - 20 * n, 79.5 - 10 * n) for n in range(3)], atol=0.5)
    assert last == "3 lost"
    assert cv2.VideoCapture(str(tmp_path / "tracked.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 4


def test_plain_tritonclient(example, photos):
    rows = np.loadtxt(example("plain_tritonclient.py", *photos).splitlines())
    assert len(rows) > 300
    # The pair is rectified, so true partners share a row.
    assert np.median(np.abs(rows[:, 1] - rows[:, 3])) < 1


def test_colmap_reconstructs_the_room(example, room, tmp_path):
    folder, poses = room
    print(example("reconstruct.py", folder, "out", "--camera-mode", "single"))
    model = pycolmap.Reconstruction(tmp_path / "out/sparse/0")
    assert model.num_reg_images() == len(poses)
    assert model.compute_mean_reprojection_error() < 1
    assert model.cameras[1].focal_length == pytest.approx(scene.CAMERA[0, 0], rel=0.05)

    # A reconstruction has its own frame and scale, and the ratios of distances between cameras have neither.
    found = np.array([model.find_image_with_name(name).projection_center() for name in poses])
    true = np.array([np.linalg.inv(pose)[:3, 3] for pose in poses.values()])
    found, true = (np.linalg.norm(centres[:, None] - centres, axis=2) for centres in (found, true))
    np.testing.assert_allclose(found / found.max(), true / true.max(), atol=0.02)
