"""`matchserve pairs`, as a user runs it."""

import csv
import json
import os
import random
import re
import shutil
import signal
import subprocess
import time
import tracemalloc
from itertools import combinations, pairwise, product

import cv2
import h5py
import numpy as np
import pycolmap
import pytest
from PIL import ExifTags, Image

from matchserve import Client
from matchserve.photo_sets.model import ServedModel
from matchserve.photo_sets.output.store import STORE, ResultStore
from support import scene
from support.counting import requests_to, statistics
from support.in_process import matchserve_here as matchserve
from support.running import COMMAND, snapshot
from support.sets import files_in, index_of, rows_of, run_pairs

NAMES = ["a/é1.png", "a/é2.jpg", "a/é10.png", "b/é1.png"]


@pytest.fixture
def folder(tmp_path, room):
    """Equal names in two folders, and clutter that is no photo."""
    root = tmp_path / "it's a 100% $folder"
    for name, source in zip(NAMES, room[1], strict=False):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.open(room[0] / source).save(root / name)
    for name in "a/._é1.png", "notes.txt":
        (root / name).write_text("not a photo")
    (root / "b/loop").symlink_to(root)
    return root


@pytest.fixture
def pairs(url, tmp_path):
    def run(source, *arguments, status=0):
        fixed = "--url", url, "--model", "sift", "--max-keypoints", 300, "--out", tmp_path / "out"
        result = matchserve("pairs", source, *fixed, *arguments)
        assert result.returncode == status, result.stderr
        assert "Traceback" not in result.stderr
        return result

    return run


def assert_saved(path, matches):
    with np.load(path) as saved:
        assert set(saved) == {"keypoints0", "keypoints1", "matches", "match_confidence"}
        np.testing.assert_array_equal(saved["keypoints0"], matches.keypoints0)
        np.testing.assert_array_equal(saved["keypoints1"], matches.keypoints1)
        np.testing.assert_array_equal(saved["matches"], matches.matches0)
        np.testing.assert_allclose(saved["match_confidence"], matches.matching_scores0, atol=1e-4)


@pytest.fixture
def extracted(monkeypatch):
    """The calls to `Client.extract`. The server's own count would include those that only offer it shared memory."""
    calls, extract = [], Client.extract
    monkeypatch.setattr(Client, "extract", lambda *given, **named: calls.append(given) or extract(*given, **named))
    return calls


def test_each_photo_is_extracted_once_and_each_file_is_what_match_gives(extracted, pairs, folder, out, client):
    result = pairs(folder, "--exhaustive", "--resize", 400, 300, "--match-threshold", 0.3)
    assert len(extracted) == len(NAMES)
    assert "6/6" in result.stderr
    assert "1 with .txt" in result.stderr
    files = index_of(out)
    assert list(files) == list(combinations(NAMES, 2))
    assert files["a/é1.png", "b/é1.png"].name == "a-é1_b-é1_matches.npz"
    settings = {"resize": (400, 300), "max_keypoints": 300, "match_threshold": 0.3}
    expected = {pair: client.match(*(folder / name for name in pair), "sift", **settings) for pair in files}
    for pair, path in files.items():
        assert len(expected[pair]) > 30
        assert_saved(path, expected[pair])
    summary = json.loads((out / "run.json").read_text())
    assert (summary["format_version"], summary["computed_by"]) == (1, "onnxruntime fp32")
    assert summary["matches"] == sum(map(len, expected.values()))


def test_neighbours_are_matched_during_extraction_and_not_again(pairs, folder, out, monkeypatch):
    matched, add = [], ResultStore.add_matches
    monkeypatch.setattr(ResultStore, "add_matches", lambda *given: matched.append(given[1][:2]) or add(*given))
    result = pairs(folder, "--sequential", 2)
    assert matched == [(1, 2), (2, 3), (3, 4), (1, 3), (2, 4)]
    assert list(index_of(out)) == [pair for pair in combinations(NAMES, 2) if pair != (NAMES[0], NAMES[3])]
    assert "earlier run" not in result.stdout


def test_bad_photos_are_skipped_and_the_sequence_closes_over_them(pairs, folder, out):
    (folder / "a/é3.png").write_bytes((folder / NAMES[0]).read_bytes()[:5000])
    (folder / "a/é4.jpg").touch()
    (folder / "a/é5.jpg").symlink_to("gone.jpg")
    result = pairs(folder, "--sequential", 1, status=2)
    for report in "a/é3.png is truncated", "a/é4.jpg is empty", "a/é5.jpg cannot be read", "skipped 3 photos":
        assert report in result.stderr
    assert list(index_of(out)) == [tuple(NAMES[index : index + 2]) for index in range(3)]
    assert list(json.loads((out / "run.json").read_text())["skipped"]) == ["a/é3.png", "a/é4.jpg", "a/é5.jpg"]


@pytest.mark.parametrize("way", ["--sequential=1", "--sequential=2", "--exhaustive"])
def test_matching_ahead_as_on_a_gpu_computes_the_same_pairs_and_no_others(url, folder, tmp_path, monkeypatch, way):
    (folder / "a/é3.jpg").touch()
    for on_gpu in False, True:
        monkeypatch.setattr(ServedModel, "on_gpu", on_gpu)
        run_pairs(url, folder, out := tmp_path / str(on_gpu), way, "--max-keypoints=300", status=2)
        assert len(rows_of(out / STORE, "matches")) == len(index_of(out))
    assert files_in(tmp_path / "True") == files_in(tmp_path / "False")


def test_huge_files_and_pipes_are_skipped_unread(pairs, folder, out):
    for name in "huge1.jpg", "huge2.tif":
        with (folder / name).open("wb") as file:
            file.truncate(3 * 10**9)
    os.mkfifo(folder / "pipe.jpg")
    tracemalloc.start()
    try:
        result = pairs(folder, "--sequential", 1, status=2)
        assert tracemalloc.get_traced_memory()[1] < 10**8
    finally:
        tracemalloc.stop()
    assert "huge2.tif has 3,000,000,000 bytes, over the limit" in result.stderr
    assert "pipe.jpg is not a regular file" in result.stderr
    assert len(index_of(out)) == 3


def test_mpo_files_and_names_that_would_break_a_spreadsheet(pairs, out, small, tmp_path):
    names = ["+1.png", "-2.png", "=cmd().png", "@a.png", "stereo.MPO", "two\rlines.png"]
    (tmp_path / "photos").mkdir()
    first, second = map(Image.fromarray, small)
    for name in names:
        more = {"save_all": True, "append_images": [second]} if name.endswith("MPO") else {}
        first.save(tmp_path / "photos" / name, **more)
    pairs(tmp_path / "photos", "--sequential", 1)
    with (out / "index.csv").open(newline="") as file:
        _, *rows = csv.reader(file)
    assert [tuple(map(os.path.normpath, row[:2])) for row in rows] == list(pairwise(names))
    assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row)
    assert all((out / row[2]).is_file() and int(row[3]) > 100 for row in rows)


def test_rot_counts_from_the_stored_pixels_whatever_the_exif_says(pairs, out, small, tmp_path, client):
    """SIFT finds other keypoints at each turn, so equal ones show that the detector saw the photo upright."""
    upright, lines = small[0], []
    (folder := tmp_path / "photos").mkdir()
    Image.fromarray(upright).save(folder / "upright.png")
    others = ("webp", 8, 3), ("png", 3, 1), ("tif", 1, 3), ("tif", 6, 3)
    for suffix, orientation, turns in [*product(["png"], (1, 5, 6), (2, 3)), *others]:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        name = f"{orientation}-{turns}.{suffix}"
        Image.fromarray(np.rot90(upright, -turns)).save(folder / name, exif=exif, lossless=True)
        lines.append(f"upright.png {name} 0 {turns}")
    cv2.imwrite(str(folder / "deep-1.png"), np.dstack([np.rot90(upright, -1)] * 3) * np.uint16(257))
    (tmp_path / "list.txt").write_text("\n".join([*lines, "upright.png deep-1.png 0 1"]))
    pairs(folder, "--pairs", tmp_path / "list.txt")

    expected = client.extract(upright, "sift", max_keypoints=300).keypoints
    assert len(index_of(out)) == 11
    for (_, name), path in index_of(out).items():
        turned, size = expected, upright.shape
        # A TIFF's keypoints are in the picture as its tag turns it.
        for _ in range(0 if name == "6-3.tif" else int(name.partition(".")[0][-1])):
            turned, size = np.c_[size[0] - 1 - turned[:, 1], turned[:, 0]], size[::-1]
        np.testing.assert_allclose(np.load(path)["keypoints1"], turned, atol=1e-3, err_msg=name)


def test_a_list_counts_a_pair_and_its_reverse_once(pairs, folder, out, tmp_path):
    lines = ["query,map", "b\\é1.png,a\\é1.png", "a/é1.png,./b/é1.png", "", "a/é2.jpg,gone.png", "a/é2.jpg,a/é2.jpg"]
    (tmp_path / "list.csv").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    result = pairs(folder, "--pairs", tmp_path / "list.csv", status=2)
    assert "gone.png is named on line 5" in result.stderr
    assert list(index_of(out)) == [("b/é1.png", "a/é1.png"), ("a/é2.jpg", "a/é2.jpg")]


def test_a_run_redoes_only_what_has_changed(extracted, pairs, folder, out, client, url, room):
    def work(*arguments):
        # An empty pair asks for the fingerprint, and another for the description.
        before = statistics(url, "sift_matcher").inference_count + 2
        extracted.clear()
        pairs(folder, "--exhaustive", *arguments)
        return [len(extracted), statistics(url, "sift_matcher").inference_count - before]

    assert work() == [4, 6]
    untouched = snapshot(out)
    assert work() == [0, 0]
    assert all(snapshot(out)[path] == untouched[path] for path in out.glob("*.npz"))

    # The same name and time, with other content.
    changed, times = folder / NAMES[0], (folder / NAMES[0]).stat()
    shutil.copy(room[0] / "view5.png", changed)
    os.utime(changed, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert work() == [1, 3]
    assert_saved(index_of(out)[NAMES[0], NAMES[1]], client.match(changed, folder / NAMES[1], "sift", max_keypoints=300))
    assert work("--match-threshold", 0.5) == [0, 6]
    assert work("--resize", 200) == [4, 6]
    assert work("--resize", 200, "--format", "hloc") == [0, 0]
    assert work("--overwrite") == [0, 0]


def test_this_process_and_a_private_server_write_the_same_files(folder, tmp_path):
    written = []
    for name, flags in ("here", []), ("served", ["--triton"]):
        result = matchserve("pairs", folder, "--sequential", 1, "--out", name, "--resize", 160, *flags, cwd=tmp_path)
        assert "in 3 pairs of 4 photos\nsift (onnxruntime fp32)" in result.stdout
        assert ("Starting a private Triton" in result.stderr) == bool(flags)
        written.append({path.name: path.read_bytes() for path in (tmp_path / name).glob("*.npz")})
    assert written[0] == written[1]
    assert len(written[0]) == 3


def test_hloc_layout(pairs, folder, out, client):
    """As hloc 1.5 writes and reads it, in extract_features.py, match_features.py and utils/."""
    Image.new("L", (64, 48)).save(folder / "blank.png")
    pairs(folder, "--sequential", 1, "--format", "hloc", "--resize", 240)
    names = [*NAMES, "blank.png"]
    assert (out / "pairs.txt").read_bytes().decode() == "".join(f"{names[i]} {names[i + 1]}\n" for i in range(4))
    first, second = (client.extract(folder / name, "sift", resize=240, max_keypoints=300) for name in NAMES[:2])
    with h5py.File(out / "features.h5") as file:
        group = file["a"]["é1.png"]
        assert set(group) == {"keypoints", "scores", "descriptors", "image_size"}
        for name in group:
            np.testing.assert_array_equal(group[name], getattr(first, name))
        assert group["descriptors"].shape == (128, len(first))
        assert list(group["image_size"]) == [480, 360]
        assert group["keypoints"].attrs["uncertainty"] == 2
        assert file["blank.png/keypoints"].shape == (0, 2)
    expected = client.match_features(first, second, "sift")
    with h5py.File(out / "matches.h5") as file:
        assert set(file) == {name.replace("/", "-") for name in NAMES}
        group = file["a-é1.png"]["a-é2.jpg"]
        assert {name: group[name].dtype for name in group} == {"matches0": np.int16, "matching_scores0": np.float16}
        np.testing.assert_array_equal(group["matches0"], expected.matches0)
        np.testing.assert_allclose(group["matching_scores0"], expected.matching_scores0, atol=1e-3)
        assert set(file["b-é1.png/blank.png/matches0"]) == {-1}


def test_colmap_database(pairs, folder, out, client, tmp_path):
    Image.open(folder / NAMES[0]).save(folder / "refused.webp")
    Image.new("L", scene.SIZE).save(folder / "blank.png")
    # The first runs against the order of COLMAP's ids, in which it stores a pair.
    listed = [NAMES[1::-1], NAMES[2:], [NAMES[0]] * 2, [NAMES[0], "refused.webp"], [NAMES[0], "blank.png"]]
    (tmp_path / "list.txt").write_text("\n".join(map(" ".join, listed)), "utf-8")
    cameras = "--camera-mode", "single", "--camera-model", "pinhole", "--camera-params", "520, 520, 240, 180"
    result = pairs(folder, "--pairs", tmp_path / "list.txt", "--format", "colmap", *cameras, status=2)
    assert "refused.webp was refused by COLMAP" in result.stderr

    summary = json.loads((out / "run.json").read_text())
    assert (summary["photos"], summary["pairs"], list(summary["skipped"])) == (5, 3, ["refused.webp"])

    expected = client.match(folder / NAMES[1], folder / NAMES[0], "sift", max_keypoints=300)
    with pycolmap.Database.open(out / "database.db") as database:
        (camera,) = database.read_all_cameras()
        assert (camera.model.name, list(camera.params)) == ("PINHOLE", [520, 520, 240, 180])
        assert (database.num_images(), database.num_matched_image_pairs()) == (5, 3)
        ids = [database.read_image_with_name(name).image_id for name in NAMES[1::-1]]
        keypoints = [database.read_keypoints(image) for image in ids]
        matches, geometry = database.read_matches(*ids), database.read_two_view_geometry(*ids)
    np.testing.assert_array_equal(keypoints[0][matches[:, 0]], expected.points0 + 0.5)
    np.testing.assert_array_equal(keypoints[1][matches[:, 1]], expected.points1 + 0.5)
    assert geometry.config == pycolmap.TwoViewGeometryConfiguration.CALIBRATED
    assert 0.8 * len(matches) < len(geometry.inlier_matches) <= len(matches)


def test_a_video(pairs, room, out, tmp_path, client):
    writer = cv2.VideoWriter(str(tmp_path / "clip.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 10, scene.SIZE)
    for name in room[1]:
        writer.write(cv2.imread(str(room[0] / name)))
    writer.release()
    video = (tmp_path / "clip.mp4").rename(tmp_path / "concat:é %03d.mp4")
    pairs(video, "--sequential", 1, "--every", 2)
    files = index_of(out)
    assert list(files) == [("000000.jpg", "000002.jpg"), ("000002.jpg", "000004.jpg")]
    same_view = client.match(out / "frames/000004.jpg", room[0] / "view4.png", "sift")
    assert np.median(np.linalg.norm(same_view.points0 - same_view.points1, axis=1)) < 0.5
    frames = [out / "frames" / name for name in ("000000.jpg", "000002.jpg")]
    assert_saved(files["000000.jpg", "000002.jpg"], client.match(*frames, "sift", max_keypoints=300))
    assert "3 photos and 2 pairs were done" in pairs(video, "--sequential", 2, "--every", 2).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gone", "--exhaustive"], "gone does not exist"),
        (["b/é1.png", "--exhaustive"], "gave one frame"),
        (["notes.txt", "--exhaustive"], "is not a video"),
        (["empty", "--exhaustive"], "holds no photos"),
        ([".", "--sequential", "0"], "from 1 up"),
        ([".", "--exhaustive", "--every", "2"], "is for a video"),
        ([".", "--pairs", "notes.txt"], "holds no pairs (line 1 is 'not a photo')"),
        ([".", "--exhaustive", "--model", "superglue"], "no model 'superglue' (it has"),
        ([".", "--exhaustive", "--out", "notes.txt"], "cannot write to notes.txt"),
        ([".", "--exhaustive", "--out", ".", "--format", "colmap"], "database.db exists and matchserve did not write"),
        (["..", "--exhaustive", "--format", "hloc"], "has a space in its name"),
        ([".", "--exhaustive", "--format", "hloc"], "both a/é1.png and a-é1.png"),
        ([".", "--exhaustive", "--camera-mode", "single"], "is for --format colmap"),
        ([".", "--exhaustive", "--reconnect-seconds", "-1"], "give a number of seconds"),
        ([".", "--exhaustive", "--format", "colmap", "--camera-params", "1,2"], "f, cx, cy, k"),
    ],
)
def test_bad_input_gets_status_2_and_loses_nothing(url, folder, out, arguments, message):
    (folder / "empty").mkdir()
    (folder / "database.db").write_text("the user's own")
    shutil.copy(folder / NAMES[0], folder / "a-é1.png")
    result = matchserve("pairs", "--url", url, "--model", "sift", "--out", out, *arguments, cwd=folder)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr.splitlines()[-1]
    assert (folder / "database.db").read_text() == "the user's own"


def visible_files(out):
    return {path.name: path.read_bytes() for path in out.glob("[!.]*")}


@pytest.mark.parametrize("form", ["npz", "hloc", "colmap"])
def test_killed_at_random_points_and_resumed(url, tmp_path, greys, form):
    chance, folder = random.Random(form), tmp_path / "photos"
    folder.mkdir()
    for index in range(20):
        Image.fromarray(greys[index % 2][100 + 3 * index :, 200 + 5 * index :][:120, :160]).save(
            folder / f"{index}.png"
        )
    arguments = ["pairs", folder, "--exhaustive", "--format", form, "--url", url, "--model", "sift"]
    arguments += ["--max-keypoints", "64", "--out"]
    assert matchserve(*arguments, tmp_path / "unbroken").returncode == 0
    expected, out = visible_files(tmp_path / "unbroken"), tmp_path / "out"

    # Points in the work, not in time: among the 190 pairs, and once among the 20 photos, which no format affects.
    stops = [("sift_matcher", 40, signal.SIGINT), ("sift_matcher", 80, signal.SIGKILL)]
    if form == "npz":
        stops = [("sift~direct", 16, signal.SIGKILL), ("sift_matcher", 40, signal.SIGKILL), *stops]
    for model, most, number in stops:
        target = requests_to(url, model) + chance.randint(most // 4, most)
        # Few at once, so that the signal comes before the end.
        command = [*COMMAND, *arguments, out, "--in-flight", "4"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
            while requests_to(url, model) < target and process.poll() is None:
                time.sleep(0.01)
            process.send_signal(number)
            assert "Traceback" not in process.stderr.read()
        assert process.returncode == (130 if number == signal.SIGINT else -number)
        assert visible_files(out).items() < expected.items()

    result = matchserve(*arguments, out)
    # Neighbours are matched while photos are still being extracted, so a stop may come before the last photo.
    assert re.search(r"\n[1-9]\d* photos? and [1-9]\d* pairs? were done", result.stdout)
    assert visible_files(out) == expected
    assert [path.name for path in (out / ".matchserve").iterdir()] == ["store.db"]
