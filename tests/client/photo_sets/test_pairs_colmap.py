"""database.db as COLMAP's users use it: with their own version, their edits, and more photos later."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pycolmap
import pytest
from PIL import ExifTags, Image

from matchserve.photo_sets.formats.colmap_verification import close_fits
from support import scene
from support.running import installed_apart
from support.sets import copy_photos, rows_of, run_pairs

OPTIONS = "--exhaustive", "--format=colmap", "--camera-mode=single", "--max-keypoints=300"
FIRST, LATER = ["view0.png", "view2.png", "view3.png", "view5.png"], ["view1.png", "view4.png"]
TABLES = "cameras", "images", "keypoints", "matches", "two_view_geometries"


@pytest.fixture
def folder(room, tmp_path):
    return copy_photos(room[0], tmp_path / "photos", FIRST)


@pytest.fixture
def database(out):
    return out / "database.db"


def schema_of(database):
    return [row[4] for row in rows_of(database, "sqlite_master")], rows_of(database, "pragma_user_version")


def test_the_mapper_goes_on_after_photos_are_added_between(url, room, folder, out, database):
    run_pairs(url, folder, out, *OPTIONS)
    calibrated = np.array([scene.CAMERA[0, 0], 240, 180, 0], np.float64)
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("UPDATE cameras SET params = ?, prior_focal_length = 1", (calibrated.tobytes(),))
    assert pycolmap.incremental_mapping(database, folder, out / "sparse")[0].num_reg_images() == len(FIRST)
    schema, before = schema_of(database), {table: rows_of(database, table) for table in TABLES}

    run_pairs(url, copy_photos(room[0], folder, LATER), out, *OPTIONS)
    assert schema_of(database) == schema
    assert all(set(rows) <= set(rows_of(database, table)) for table, rows in before.items())
    assert [row[:3] for row in rows_of(database, "images")] == [(n, name, 1) for n, name in enumerate(FIRST + LATER, 1)]
    assert len(rows_of(database, "two_view_geometries")) == 15
    model = pycolmap.incremental_mapping(database, folder, out / "more", input_path=out / "sparse/0")[0]
    assert model.num_reg_images() == 6
    assert model.compute_mean_reprojection_error() < 1


def with_exif(source, target, camera, latitude):
    exif = Image.Exif()
    exif[ExifTags.Base.Make], exif[ExifTags.Base.Model] = "Maker", camera
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = 39
    exif.get_ifd(ExifTags.IFD.GPSInfo).update({1: "N", 2: (latitude, 0, 0), 3: "E", 4: (8, 30, 0), 5: b"\0", 6: 400})
    Image.open(source).save(target, exif=exif, quality=95)


@pytest.mark.parametrize("history", ["untouched", "opened", "with rigs"])
def test_later_photos_get_their_cameras_and_positions_in_any_schema(url, room, tmp_path, out, database, history):
    (folder := tmp_path / "photos").mkdir()
    options = "--exhaustive", "--format=colmap", "--max-keypoints=100"
    for index, camera in enumerate("AAAB"):
        with_exif(room[0] / f"view{index}.png", folder / f"{index}.jpg", camera, 40 + index)
        if index == 1:
            run_pairs(url, folder, out, *options)
            if history != "untouched":
                with pycolmap.Database.open(database) as opened:
                    if history == "with rigs":
                        pycolmap.apply_rig_config([], opened)
                        assert opened.num_frames() == 2
            schema = schema_of(database)
    run_pairs(url, folder, out, *options)
    assert schema_of(database) == schema

    with pycolmap.Database.open(database) as opened:
        assert [image.camera_id for image in opened.read_all_images()] == [1, 1, 1, 2]
        assert all(camera.has_prior_focal_length for camera in opened.read_all_cameras())
        positions = {prior.corr_data_id.id: list(prior.position) for prior in opened.read_all_pose_priors()}
        assert positions == {index + 1: [40 + index, 8.5, 400] for index in range(4)}
        assert pycolmap.DatabaseCache.create(opened, pycolmap.DatabaseCacheOptions()).num_images() == 4


OPEN_IT = """
import json, sys, pycolmap
database = pycolmap.Database(sys.argv[1])
print(json.dumps([pycolmap.__version__, database.num_images, database.num_inlier_matches]))
"""


def test_a_new_database_opens_in_older_versions(url, folder, out, database, tmp_path):
    run_pairs(url, folder, out, *OPTIONS)
    inliers = sum(row[1] for row in rows_of(database, "two_view_geometries"))
    # COLMAP 3.8, which Debian has, prepares statements that name these.
    assert len(rows_of(database, "images WHERE coalesce(prior_qw, prior_qz, prior_tx, prior_tz) IS NULL")) == 4
    older = os.environ | {"PYTHONPATH": str(installed_apart("pycolmap==3.11.1"))}
    printed = subprocess.check_output([sys.executable, "-c", OPEN_IT, database], env=older)
    assert json.loads(printed) == ["3.11.1", 4, inliers]
    assert inliers > 100


def test_another_photo_under_an_old_name_is_skipped(url, folder, out, database):
    run_pairs(url, folder, out, *OPTIONS)
    before = database.read_bytes()
    shutil.copy(folder / FIRST[1], folder / FIRST[0])
    assert "view0.png has other keypoints in database.db" in run_pairs(url, folder, out, *OPTIONS, status=2).stderr
    assert database.read_bytes() == before


def test_a_database_that_is_being_written_is_left_alone(url, folder, out, database):
    run_pairs(url, folder, out, *OPTIONS)
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        assert "another program is using" in run_pairs(url, folder, out, *OPTIONS, status=2).stderr


def test_only_matches_that_are_loose_for_their_own_pair_are_dropped():
    """The camera moves along x, so a match's error is its step along y."""
    random, sideways = np.random.default_rng(0), np.array([[0, 0, 0], [0, 0, -1], [0, 1, 0.0]])
    points = random.uniform(0, 1000, (400, 2))
    partners = points + np.c_[random.uniform(0, 80, 400), random.uniform(-0.3, 0.3, 400)]
    partners[:20, 1] += 2
    assert close_fits(points, partners, sideways, 0.5).tolist() == [False] * 20 + [True] * 380
    assert close_fits(points[:99], partners[:99], sideways, 0.5).all()
    partners[:, 1] = points[:, 1] + random.uniform(-3, 3, 400)
    assert close_fits(points, partners, sideways, 0.5).all()
