"""The reconstruction benchmark, on a rendered room."""

import json
import math
import sqlite3
import sys

import cv2
import numpy as np
import pytest

import reconstruction
from sfm import mapping
from sfm.colmap_sift import keep_coarsest
from sfm.worker import Worker, WorkerFailed
from support import scene


def test_pose_errors_ignore_the_models_frame_and_count_missing_photos():
    truth = dict(zip("abc", scene.poses(3), strict=True))
    frame = np.eye(4)
    frame[:3] = np.column_stack([cv2.Rodrigues(np.array([0.3, -1, 2]))[0], [4, 5, 6]])
    found = {name: pose @ frame for name, pose in truth.items()}
    for pose in found.values():
        pose[:3, 3] *= 7
    assert mapping.pose_errors(found, truth) == pytest.approx([0, 0, 0], abs=1e-9)

    found["b"][:3] = cv2.Rodrigues(np.radians([0, 2, 0]))[0] @ found["b"][:3]
    del found["c"]
    assert mapping.pose_errors(found, truth) == pytest.approx([2, math.inf, math.inf])


def test_colmaps_keypoints_are_cut_to_the_last_rows(tmp_path):
    rows = np.arange(15, dtype=np.float32).reshape(5, 3)
    with sqlite3.connect(tmp_path / "db") as database:
        for table in "keypoints", "descriptors":
            database.execute(f"CREATE TABLE {table} (rows, data)")
            database.executemany(f"INSERT INTO {table} VALUES (?, ?)", [(5, rows.tobytes()), (1, rows[0].tobytes())])
    keep_coarsest(tmp_path / "db", 2)
    for table in "keypoints", "descriptors":
        assert list(database.execute(f"SELECT * FROM {table}")) == [(2, rows[3:].tobytes()), (1, rows[0].tobytes())]


def test_a_worker_that_is_late_or_fails_is_started_again(tmp_path):
    worker = Worker(sys.executable, "hloc_import", [], tmp_path / "log")
    with pytest.raises(WorkerFailed, match="no answer"):
        worker.wait_until_ready(0)
    worker.wait_until_ready(100)
    with pytest.raises(WorkerFailed, match="KeyError: 'out'"):
        worker.do({}, 100)


def test_a_broken_method_loses_only_its_row_and_databases_are_mapped_later(tmp_path, sift_repository):
    room, out = tmp_path / "sets/room", tmp_path / "out"
    poses = scene.save_views(room / "images", 4)
    lines = [" ".join(map(str, [name, *scene.CAMERA.flat, *pose.flat])) for name, pose in poses.items()]
    (room / "cameras.txt").write_text("\n".join(lines))
    (room / "overlap.txt").write_text("# A comment\nview1.png view0.png 99\n")
    common = [f"--data={tmp_path}", f"--repository={sift_repository}", "--methods", "hloc-aliked", "sift"]
    common += [f"--peer-python={tmp_path}/none", f"--peer-weights={tmp_path}"]

    assert reconstruction.main([*common, f"--out={out}", "--seeds=0", "--pairs-options=--max-keypoints 700"]) == 1
    moved = out.rename(tmp_path / "moved")
    reconstruction.main([*common, f"--out={moved}", "--seeds=1", "--map-only"])

    peer, ours = json.loads((moved / "results.json").read_text())
    assert peer["seconds"] is None and "did not get ready" in peer["notes"][0]
    assert ours["database"] == {
        "keypoints": 700,
        "pairs": 6,
        "verified": 6,
        "overlaps_tried": 1,
        "overlaps_verified": 1,
    }
    assert ours["models"]["0"]["registered"] == 4
    assert ours["models"]["0"]["auc_5"] > 70
    assert "| 4.0 of 4 |" in (moved / "results.md").read_text(encoding="utf-8")

    again = [*common, f"--out={moved}", "--seeds=1", "--pairs-options=--max-keypoints 700", "--overlap"]
    reconstruction.main([*again, "--redo", "sift"])
    _, redone = json.loads((moved / "results.json").read_text())
    assert (redone["database"], redone["models"]["0"]["registered"]) == (ours["database"], 4)
    assert redone["notes"][-1] == "timed beside other work" not in ours["notes"]
    assert "extraction" in redone["notes"][-2]


def test_the_camera_files_go_through_a_process_and_through_triton(tmp_path, sift_repository):
    scene.save_views(tmp_path / "sets/room/images", 2)
    (tmp_path / "camera").mkdir()
    cv2.imwrite(str(tmp_path / "camera/drone-a.jpg"), cv2.imread(str(tmp_path / "sets/room/images/view0.png")))
    arguments = [f"--data={tmp_path}", f"--repository={sift_repository}", f"--out={tmp_path}", "--methods=sift"]
    arguments += ["--focus=sift", "--camera-files=3", "--camera-keypoints=200", "--pairs-options=--resize 320"]
    assert reconstruction.main([*arguments, "--trials", "camera", "camera-triton"]) == 0
    own, served = ((tmp_path / f"logs/sift{end}.log").read_text() for end in ("", "--triton"))
    assert (own.count("3 of 3 pairs verified"), served.count("3 of 3 pairs verified")) == (2, 1)
    assert "private Triton" in served and "private Triton" not in own
