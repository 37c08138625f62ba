"""Projects that COLMAP and hloc made: their databases, features and cameras, by the command and from Python."""

import shutil
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import h5py
import numpy as np
import pycolmap
import pytest
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import IFDRational

from matchserve import Features, InputError
from matchserve.interop import colmap, hloc
from matchserve.interop.colmap_geometry import MODELS
from matchserve.photo_sets.inputs.headers import read_header
from matchserve.photo_sets.inputs.intrinsics import by_photo, read_intrinsics
from support import scene
from support.running import COMMAND, ROOT
from support.sets import (
    backed_up,
    copy_photos,
    files_in,
    gps_exif,
    index_of,
    kill_after,
    rows_of,
    run_pairs,
    summary_of,
)

OLD, NEW = ["view0.png", "view2.png", "view3.png", "view5.png"], ["view1.png", "view4.png"]
TABLES = "sqlite_master", "cameras", "images", "keypoints", "descriptors", "matches", "two_view_geometries"


@pytest.fixture(scope="module")
def made_by_colmap(room, tmp_path_factory):
    root = tmp_path_factory.mktemp("colmap")
    photos, database = copy_photos(room[0], root / "photos", OLD), root / "out/database.db"
    database.parent.mkdir()
    reader = {"camera_model": "PINHOLE", "camera_params": "520,520,240,180"}
    options = {"sift": {"max_num_features": 500, "first_octave": 0}}
    pycolmap.extract_features(database, photos, camera_mode="SINGLE", reader_options=reader, extraction_options=options)
    pycolmap.match_exhaustive(database)
    assert pycolmap.incremental_mapping(database, photos, root / "out/sparse")[0].num_reg_images() == len(OLD)
    return root


@pytest.fixture
def project(made_by_colmap, tmp_path):
    shutil.copytree(made_by_colmap, tmp_path, dirs_exist_ok=True)
    return tmp_path / "photos", tmp_path / "out"


def test_photos_are_added_to_colmaps_database_after_a_backup(url, room, project):
    photos, out = project
    copy_photos(room[0], photos, NEW)
    arguments = url, photos, out, "--exhaustive", "--format=colmap", "--camera-mode=single"
    original = files_in(out)
    refusal = run_pairs(*arguments, "--model=superglue-outdoor", status=2).stderr
    assert "holds features of another model" in refusal
    assert "--model sift" in refusal
    assert files_in(out) == original

    before = {table: rows_of(out / "database.db", table) for table in TABLES}
    run_pairs(*arguments)
    assert backed_up(out) == {("database.db", original["database.db"])}
    assert all(set(rows) <= set(rows_of(out / "database.db", table)) for table, rows in before.items())
    assert (summary_of(out)["verified_pairs"], len(rows_of(out / "database.db", "cameras"))) == (15, 1)
    assert "15 pairs were done" in run_pairs(*arguments).stdout
    assert len(backed_up(out)) == 1

    # COLMAP's own matcher can use the descriptors that were added.
    model = pycolmap.incremental_mapping(out / "database.db", photos, out / "more", input_path=out / "sparse/0")[0]
    assert (model.num_reg_images(), model.compute_mean_reprojection_error() < 1) == (6, True)
    with pycolmap.Database.open(out / "database.db") as database:
        database.clear_matches()
        database.clear_two_view_geometries()
    pycolmap.match_exhaustive(out / "database.db")
    assert len(colmap.read_matches(out / "database.db", NEW[0], OLD[0], verified=True)) > 100


def test_adding_to_colmaps_database_is_killed_and_resumed(url, room, project, tmp_path):
    photos, out = project
    copy_photos(room[0], photos, NEW)
    unbroken, original = shutil.copytree(out, tmp_path / "unbroken"), (out / "database.db").read_bytes()
    (tmp_path / "cameras.txt").write_text("* PINHOLE 480 360 520 520 240 180")
    options = "--exhaustive", "--format=colmap", "--intrinsics", tmp_path / "cameras.txt", "--plot", "--in-flight=1"
    command = [*COMMAND, "pairs", photos, f"--url={url}", "--model=sift", "--out", out, *options]
    kill_after([*command, "--features", out / "database.db"], url, "sift_matcher", 8)
    for folder in out, unbroken:
        run_pairs(url, photos, folder, *options, "--features", folder / "database.db")
    for table in TABLES:
        assert rows_of(out / "database.db", table) == rows_of(unbroken / "database.db", table)
    assert (len(rows_of(out / "database.db", "matches")), len(rows_of(out / "database.db", "cameras"))) == (15, 1)
    assert ("database.db", original) in backed_up(out)
    assert (out / "match_graph.png").read_bytes() == (unbroken / "match_graph.png").read_bytes()


def test_the_example_localises_queries_where_they_were_taken(url, room, project, tmp_path):
    photos, out = project
    queries = copy_photos(room[0], tmp_path / "new", NEW[:1])
    Image.open(room[0] / NEW[1]).resize((400, 300)).save(queries / NEW[1])
    Image.new("L", (64, 48)).save(queries / "blank.png")
    options = f"--url={url}", "--model=sift", "--camera-mode=single"
    printed = subprocess.check_output(
        [sys.executable, ROOT / "examples/localise.py", photos, queries, out, *options], text=True
    )
    assert "new/blank.png: not localised" in printed
    anchor = pycolmap.Reconstruction(out / "sparse/0").find_image_with_name(OLD[0]).cam_from_world().rotation.matrix()
    poses = [line.split() for line in (out / "poses.txt").read_text().splitlines()]
    assert [pose[0] for pose in poses] == [f"new/{name}" for name in NEW]
    for name, (_, w, *rest) in zip(NEW, poses, strict=True):
        found = pycolmap.Rotation3d(np.array([*rest[:3], w], float)).matrix() @ anchor.T
        true = room[1][name][:3, :3] @ room[1][OLD[0]][:3, :3].T
        assert np.degrees(pycolmap.Rotation3d(found @ true.T).angle()) < 1


def test_a_databases_features_are_matched_into_another_with_its_cameras(url, project, tmp_path):
    photos, out = project
    source, target = out / "database.db", tmp_path / "other/database.db"
    before = source.read_bytes()
    run_pairs(url, photos, target.parent, "--features", source, "--exhaustive", "--format=colmap")
    assert source.read_bytes() == before
    assert rows_of(target, "cameras") == rows_of(source, "cameras")
    ours, theirs = (set(map(tuple, colmap.read_matches(one, *OLD[1:3], verified=True))) for one in (target, source))
    assert len(ours & theirs) > 0.9 * len(theirs) > 100


def test_masks_hold_for_the_photos_that_a_database_has_already(url, room, project, tmp_path):
    photos, out = project
    copy_photos(room[0], photos, NEW[:1])
    (masks := tmp_path / "masks").mkdir()
    width, height = scene.SIZE
    Image.fromarray(np.tile(np.arange(width) >= width // 2, (height, 1))).save(masks / OLD[0])
    Image.new("L", (width, height)).save(masks / OLD[1])
    Image.new("L", (height, width), 255).save(masks / OLD[2])
    before = rows_of(out / "database.db", "keypoints")
    said = run_pairs(url, photos, out, "--exhaustive", "--format=colmap", "--masks", masks, status=2).stderr
    assert f"{OLD[2]} has a mask, {masks / OLD[2]}, that is {height}x{width}, and the features are of" in said
    assert set(before) < set(rows_of(out / "database.db", "keypoints"))
    keypoints = colmap.read_features(out / "database.db")[OLD[0]].keypoints
    fitting = colmap.read_matches(out / "database.db", OLD[0], NEW[0], verified=True)
    assert len(fitting) > 30
    assert keypoints[colmap.read_matches(out / "database.db", OLD[0], NEW[0])[:, 0], 0].min() >= width // 2 - 0.5
    assert len(colmap.read_matches(out / "database.db", OLD[1], NEW[0])) == 0


@pytest.fixture
def features_file(room, client, tmp_path):
    """As hloc's extract_features writes it, in half precision, with 12,000 weak keypoints before the real ones."""
    random = np.random.default_rng(0)
    (tmp_path / "out").mkdir()
    copy_photos(room[0], tmp_path / "photos", OLD[1:3])
    with h5py.File(tmp_path / "out/features.h5", "w") as file:
        for name, filler in zip(OLD[1:3], (40_000, 12_000), strict=True):
            real = client.extract(room[0] / name, "sift", max_keypoints=300)
            noise = random.random((128, filler)) ** 4
            file[f"{name}/keypoints"] = np.r_[random.uniform(0, 359, (filler, 2)), real.keypoints].astype(np.float16)
            file[f"{name}/keypoint_scores"] = np.r_[np.zeros(filler), np.ones(len(real))].astype(np.float16)
            file[f"{name}/descriptors"] = np.c_[noise / np.linalg.norm(noise, axis=0), real.descriptors].astype(
                np.float16
            )
            file[f"{name}/image_size"] = scene.SIZE
    return tmp_path / "out/features.h5"


def test_the_best_of_hlocs_features_are_matched_by_the_files_own_indices(url, features_file, tmp_path):
    out, before = features_file.parent, dict(hloc.read_features(features_file))
    (tmp_path / "list.txt").write_text(f"{OLD[2]} {OLD[1]}")
    arguments = (
        url,
        tmp_path / "photos",
        out,
        "--features",
        features_file,
        "--pairs",
        tmp_path / "list.txt",
        "--format=hloc",
    )
    assert "up to 40300 keypoints, of which the best 8192 are matched" in run_pairs(*arguments).stderr
    assert summary_of(out)["verified_pairs"] == 1
    matches, _ = hloc.read_matches(out / "matches.h5", *OLD[1:3])
    assert np.count_nonzero((matches >= (40_000, 12_000)).all(axis=1)) > max(100, 0.9 * len(matches))
    for name, features in hloc.read_features(features_file).items():
        np.testing.assert_array_equal(features.descriptors, before[name].descriptors)

    files = files_in(out)
    assert "2 photos and 1 pair were done" in run_pairs(*arguments).stdout
    assert "--overwrite would take away" in run_pairs(*arguments, "--overwrite", status=2).stderr
    assert files_in(out) == files


def test_features_of_another_model_of_the_same_width_are_refused(url, room, client, tmp_path):
    real = {name: client.extract(room[0] / name, "sift", max_keypoints=200) for name in OLD}
    mixing = np.linalg.qr(np.random.default_rng(0).normal(size=(128, 128)))[0]
    hloc.write_features(
        tmp_path / "other.h5", {name: replace(one, descriptors=mixing @ one.descriptors) for name, one in real.items()}
    )
    hloc.write_features(tmp_path / "elsewhere.h5", {"db/view0.png": real[OLD[0]]})
    (tmp_path / "text.h5").write_text("no features")
    for file, message in (
        ("other", "descriptors unlike those that sift finds"),
        ("elsewhere", "has none of the photos"),
        ("text", "as HDF5"),
    ):
        result = run_pairs(
            url, room[0], tmp_path / "out", "--features", tmp_path / f"{file}.h5", "--exhaustive", status=2
        )
        assert message in result.stderr.splitlines()[-1]

    hloc.write_features(tmp_path / "own.h5", real)
    said = run_pairs(url, room[0], tmp_path / "out", "--features", tmp_path / "own.h5", "--sequential=1").stderr
    assert "and extracting those of view1.png, view4.png" in said
    np.testing.assert_array_equal(
        np.load(index_of(tmp_path / "out")[OLD[0], NEW[0]])["keypoints0"], real[OLD[0]].keypoints
    )


def test_what_python_writes_colmap_and_hloc_read(room, client, tmp_path):
    features = {f"db/{name}": client.extract(room[0] / name, "sift", max_keypoints=300) for name in OLD[1:3]}
    second, first = features
    matches = client.match_features(features[first], features[second], "sift")
    expected = np.c_[np.flatnonzero(matches.matches0 >= 0), matches.matches0[matches.matches0 >= 0]]
    for module, files in (hloc, ("features.h5", "matches.h5")), (colmap, ("new.db", "new.db")):
        for write, file, content in zip(
            (module.write_features, module.write_matches), files, (features, {(first, second): matches}), strict=True
        ):
            write(tmp_path / file, content)
            before = (tmp_path / file).read_bytes()
            with pytest.raises(InputError, match=first + "|" + second):
                write(tmp_path / file, content)
            assert (tmp_path / file).read_bytes() == before
        read = module.read_features(tmp_path / files[0])[first]
        np.testing.assert_allclose(read.keypoints, features[first].keypoints, atol=1e-4)
        np.testing.assert_allclose(read.descriptors, features[first].descriptors, atol=1 / 1000)
    np.testing.assert_array_equal(hloc.read_matches(tmp_path / "matches.h5", second, first)[0], expected[:, ::-1])
    np.testing.assert_array_equal(colmap.read_matches(tmp_path / "new.db", first, second), expected)
    with closing(pycolmap.Database.open(tmp_path / "new.db")) as database:
        np.testing.assert_array_equal(database.read_keypoints(2), features[first].keypoints + 0.5)
        np.testing.assert_array_equal(database.read_matches(2, 1), expected)
        assert len(database.read_two_view_geometry(2, 1).inlier_matches) > 0.8 * len(expected)


def test_learned_descriptors_in_a_colmap_4_database_are_read(tmp_path):
    rows = np.random.default_rng(0).normal(size=(3, 128)).astype(np.float32)
    with pycolmap.Database.open(tmp_path / "aliked.db") as database:
        camera = database.write_camera(pycolmap.Camera(model="SIMPLE_PINHOLE", width=9, height=8, params=[9, 4, 4]))
        image = database.write_image(pycolmap.Image(name="a.png", camera_id=camera))
        database.write_keypoints(image, np.array([[1, 1, 2, 0], [2, 2, 9, 1], [3, 3, 4, 2]], np.float32))
        floats = pycolmap.FeatureDescriptorsFloat(pycolmap.FeatureExtractorType.ALIKED_N16ROT, rows)
        database.write_descriptors(image, pycolmap.FeatureDescriptors.from_float(floats))
    features = colmap.read_features(tmp_path / "aliked.db")["a.png"]
    assert isinstance(features, Features)
    assert (features.image_size, list(features.scores)) == ((9, 8), [2, 9, 4])
    np.testing.assert_array_equal(features.descriptors, rows.T)


@pytest.mark.parametrize(("size", "focal"), [((120, 90), 100), ((60, 45), 50), ((45, 60), 50), ((90, 90), 100)])
def test_the_focal_length_shrinks_with_a_photo_that_kept_its_exif_but_not_with_a_crop(tmp_path, size, focal):
    tags, exif = ExifTags.Base, Image.Exif()
    lens = {tags.FocalLength: IFDRational(5), tags.FocalPlaneXResolution: IFDRational(200)}
    lens |= {tags.FocalPlaneResolutionUnit: 3, tags.ExifImageWidth: 120, tags.ExifImageHeight: 90}
    exif.get_ifd(ExifTags.IFD.Exif).update(lens)
    exif[tags.Make] = "Maker"
    Image.new("L", size).save(tmp_path / "a.jpg", exif=exif)
    assert read_header(tmp_path / "a.jpg").focal_pixels == pytest.approx(focal)


@pytest.mark.parametrize("mode", ["auto", "per-folder", "per-image"])
def test_cameras_from_headers_are_those_of_colmaps_own_import(url, small, tmp_path, mode):
    tags = ExifTags.Base
    lenses = [
        ("Maker", "A", {tags.FocalLengthIn35mmFilm: 28}),
        ("Maker", "B", {tags.FocalLength: 4.3, tags.FocalPlaneXResolution: 1500.0, tags.FocalPlaneResolutionUnit: 2}),
        ("Canon", "Canon PowerShot S100", {tags.FocalLength: 5.2}),
        ("Canon", "Canon PowerShot S100", {tags.FocalLength: 10.4}),
        ("Maker", "A", {tags.FocalLengthIn35mmFilm: 28}),
        ("Maker", "Unknown", {tags.FocalLength: 5.2}),
        ("Maker", "C", {}),
        ("Maker", "C", {}),
    ]
    for index, (make, model, lens) in enumerate(lenses):
        exif = gps_exif(index, 0)
        exif[tags.Make], exif[tags.Model] = make, model
        exif.get_ifd(ExifTags.IFD.Exif).update(
            {tag: IFDRational(x) if type(x) is float else x for tag, x in lens.items()}
        )
        (tmp_path / f"photos/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(small[0][index:, index:][:90, :120]).save(
            tmp_path / f"photos/{index % 2}/{index}.jpg", exif=exif
        )
    run_pairs(
        url,
        tmp_path / "photos",
        tmp_path,
        "--sequential=1",
        "--format=colmap",
        f"--camera-mode={mode}",
        "--max-keypoints=16",
    )
    pycolmap.Database.open(tmp_path / "theirs.db").close()
    pycolmap.import_images(tmp_path / "theirs.db", tmp_path / "photos", mode.upper().replace("-", "_"))

    def contents(name):
        with pycolmap.Database.open(tmp_path / name) as database:
            cameras = [[*camera.params, camera.has_prior_focal_length] for camera in database.read_all_cameras()]
            images = [(image.name, image.camera_id) for image in database.read_all_images()]
            return images, cameras, [prior.position for prior in database.read_all_pose_priors()]

    ours, theirs = contents("database.db"), contents("theirs.db")
    assert ours[0] == theirs[0]
    np.testing.assert_allclose(ours[1], theirs[1], rtol=1e-6)
    np.testing.assert_allclose(ours[2], theirs[2], rtol=1e-7)


def test_known_intrinsics(url, room, tmp_path):
    (tmp_path / "photos").mkdir()
    for name, some in ("cam0", OLD[:2]), ("cam 1", OLD[2:]), ("other", NEW):
        copy_photos(room[0], tmp_path / "photos" / name, some)
    lines = [
        "cam0/ PINHOLE 480 360 520 521 240 180",
        "cam 1 RADIAL 480 360 500 240 180 0.1 0",
        "*1.png PINHOLE 960 720 1 1 1 1",
    ]
    (tmp_path / "cameras.txt").write_text("\n".join(lines))
    options = "--sequential=1", "--format=colmap", "--max-keypoints=16", "--intrinsics", tmp_path / "cameras.txt"
    said = run_pairs(url, tmp_path / "photos", tmp_path / "out", *options, status=2).stderr
    assert "other/view1.png was refused by COLMAP: it is 480x360, and its camera 960x720" in said
    assert "their cameras are guessed: other/view4.png" in said
    copy_photos(room[0], tmp_path / "photos/cam0", NEW[1:])
    run_pairs(url, tmp_path / "photos", tmp_path / "out", *options, status=2)
    with pycolmap.Database.open(tmp_path / "out/database.db") as database:
        assert [image.camera_id for image in database.read_all_images()] == [1, 1, 2, 2, 3, 2]
        cameras = [
            (one.model.name, list(one.params), one.has_prior_focal_length) for one in database.read_all_cameras()
        ]
    assert cameras[:2] == [("RADIAL", [500, 240, 180, 0.1, 0], True), ("PINHOLE", [520, 521, 240, 180], True)]


@pytest.mark.parametrize(
    "text",
    [
        "# Cameras\n\nday 1/a.jpg SIMPLE_RADIAL 640 480 500.5 320 240 -0.1  # checked\n",
        'name,model,width,height,params\r\n"day 1\\a.jpg",simple-radial,640,480,500.5,320,240,-1e-1\r\n',
        "./day 1;SIMPLE_RADIAL;640;480;500,5;320;240;-0,1",
        "*.jpg\tSIMPLE_RADIAL\t640\t480\t500.5, 320, 240, -0.1",
    ],
)
def test_intrinsics_as_people_type_them(tmp_path, text):
    (tmp_path / "cameras.txt").write_bytes(text.encode("utf-16"))
    (camera,) = by_photo(read_intrinsics(tmp_path / "cameras.txt", MODELS), ["day 1/a.jpg", "b.png"]).values()
    assert (camera.model, camera.size, camera.params) == ("SIMPLE_RADIAL", (640, 480), (500.5, 320, 240, -0.1))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("b.jpg PINHOLE 640 480 500 320 240", "fx, fy, cx, cy"),
        ("b.jpg PINHOLES 640 480 500 500 320 240", "MODEL is one of"),
        ("b.jpg SIMPLE_PINHOLE 640 480 0 320 240", "impossible"),
        ("a.jpg SIMPLE_PINHOLE 640 480 500 320 240", "again, after line 1"),
    ],
)
def test_a_bad_line_of_intrinsics_is_named(tmp_path, line, message):
    (tmp_path / "cameras.txt").write_text(f"a.jpg SIMPLE_PINHOLE 640 480 500 320 240\n{line}")
    with pytest.raises(InputError, match=f"line 2 .*{message}"):
        read_intrinsics(tmp_path / "cameras.txt", MODELS)
