"""What `matchserve pairs` does with the files that it finds in --out: it loses none, and mixes none."""

import shutil
import subprocess
from functools import partial

import h5py
import numpy as np
import pycolmap
import pytest
from PIL import Image

from support.running import COMMAND
from support.sets import FORMATS, arrays_in, backed_up, files_in, run_pairs


@pytest.fixture
def folder(tmp_path, greys):
    (root := tmp_path / "photos").mkdir()
    for index, name in enumerate("abcd"):
        Image.fromarray(greys[0][100 + 4 * index :, 200 + 6 * index :][:90, :120]).save(root / f"{name}.png")
    return root


@pytest.fixture
def pairs(url, folder, out):
    return partial(run_pairs, url, folder, out)


def assert_refused(pairs, out, *arguments, saying):
    before = files_in(out)
    message = pairs(*arguments, status=2).stderr.splitlines()[-1]
    assert saying in message
    assert "--overwrite" in message
    assert files_in(out) == before


def users_database(path):
    with pycolmap.Database.open(path) as database:
        camera = database.write_camera(pycolmap.Camera(model="SIMPLE_PINHOLE", width=9, height=9, params=[9, 4, 4]))
        image = database.write_image(pycolmap.Image(name="a.png", camera_id=camera))
        database.write_keypoints(image, np.ones((3, 2), np.float32))


def users_features(path):
    with h5py.File(path, "w") as file:
        file["a.png/keypoints"] = np.ones((3, 2))


def users_text(path):
    path.write_text("mine")


@pytest.mark.parametrize(
    ("first_run", "form", "name", "make"),
    [
        ("failed", "colmap", "database.db", users_database),
        ("finished", "colmap", "database.db", users_database),
        ("failed", "hloc", "features.h5", users_features),
        ("finished", "hloc", "matches.h5", users_features),
        ("failed", "hloc", "pairs.txt", users_text),
        ("failed", "npz", "a_b_matches.npz", users_text),
        ("finished", "npz", "a_b_matches.npz", users_text),
        ("finished", "npz", "index.csv", users_text),
    ],
)
def test_the_users_own_file_is_refused_or_backed_up(pairs, out, first_run, form, name, make):
    arguments = "--sequential=1", f"--format={form}"
    pairs(*arguments, *["--model=typo"] * (first_run == "failed"), status=2 * (first_run == "failed"))
    (out / name).unlink(missing_ok=True)
    make(out / name)
    mine = (out / name).read_bytes()
    assert_refused(pairs, out, *arguments, saying="exists and matchserve did not write it")

    pairs(*arguments, "--overwrite", "--model=typo", status=2)
    assert (out / name).read_bytes() == mine
    assert "Earlier files are kept in" in pairs(*arguments, "--overwrite").stderr
    assert (name, mine) in backed_up(out)
    assert (out / name).read_bytes() != mine


def test_files_that_are_not_in_the_way_stay(pairs, out):
    pairs("--exhaustive")
    for name in "a_d_matches.npz", "x_y_matches.npz", "database.db":
        users_text(out / name)
    before = files_in(out)
    pairs("--sequential=1")
    assert {name for name, content in files_in(out).items() if content != before[name]} == {"index.csv", "run.json"}
    assert files_in(out).keys() == before.keys()


def test_a_pair_that_closes_a_gap_does_not_replace_the_users_file(pairs, folder, out):
    (folder / "b.png").write_text("damaged")
    out.mkdir()
    users_text(out / "a_c_matches.npz")
    assert_refused(pairs, out, "--sequential=1", saying="a_c_matches.npz exists")


@pytest.mark.parametrize("form", FORMATS)
def test_a_folder_never_mixes_two_settings(pairs, url, folder, out, tmp_path, form):
    pairs("--exhaustive", f"--format={form}", "--max-keypoints=50")
    other = "--sequential=1", f"--format={form}", "--max-keypoints=40"
    assert_refused(pairs, out, *other, saying="holds results of --max-keypoints 50")
    another_format = f"--format={FORMATS[FORMATS.index(form) - 1]}"
    assert_refused(pairs, out, *other, another_format, saying="holds results of --max-keypoints 50")

    pairs(*other, "--overwrite")
    run_pairs(url, folder, tmp_path / "fresh", *other)
    assert files_in(out) == files_in(tmp_path / "fresh")
    assert {name for name, _ in backed_up(out)} == {
        "npz": set(),
        "hloc": {"features.h5", "matches.h5"},
        "colmap": {"database.db"},
    }[form]


def test_other_cameras_are_not_ignored(pairs, out):
    pairs("--sequential=1", "--format=colmap")
    arguments = "--sequential=1", "--format=colmap", "--camera-model=PINHOLE"
    assert_refused(pairs, out, *arguments, saying="--camera-model SIMPLE_RADIAL")


@pytest.mark.parametrize("form", FORMATS)
def test_private_files_stay_private(pairs, folder, out, form):
    pairs("--exhaustive", f"--format={form}")
    for name in files_in(out):
        (out / name).chmod(0o600)
    shutil.copy(folder / "d.png", folder / "a.png")
    edited = ["--overwrite"] if form == "colmap" else []
    for more in edited, ["--max-keypoints=40", "--overwrite"]:
        pairs("--exhaustive", f"--format={form}", *more)
        assert {(out / name).stat().st_mode & 0o777 for name in files_in(out)} == {0o600}


def listing(path, *lines):
    path.write_text("".join(f"{a}.png {b}.png\n" for a, b in lines))
    return "--pairs", path


def test_hloc_files_are_added_to(pairs, url, folder, out, tmp_path):
    pairs(*listing(tmp_path / "map.txt", "ab", "ac", "bc"), "--format=hloc")
    with h5py.File(out / "features.h5", "a") as file:
        file["a.png/global_descriptor"] = [1.0, 2.0]
    before = arrays_in(out)
    pairs(*listing(tmp_path / "queries.txt", "da", "db", "ba"), "--format=hloc")
    assert (out / "pairs.txt").read_text() == listing(tmp_path / "all.txt", "ac", "bc", "da", "db", "ba")[1].read_text()

    run_pairs(url, folder, tmp_path / "fresh", *listing(tmp_path / "all.txt", "da", "db"), "--format=hloc")
    np.testing.assert_equal(arrays_in(out), arrays_in(tmp_path / "fresh") | before)
    assert not backed_up(out)


def test_hloc_matches_an_edited_photo_again_in_all_its_pairs(pairs, url, folder, out, tmp_path):
    (tmp_path / "map.txt").write_text("a.png b.png 0 1\na.png c.png 0 0\nb.png c.png 1 0\n")
    pairs("--pairs", tmp_path / "map.txt", "--format=hloc")
    before = files_in(out)
    Image.open(folder / "a.png").crop((10, 10, 110, 80)).save(folder / "a.png")
    assert "Replaced the features of 1 of" in pairs(*listing(tmp_path / "new.txt", "da"), "--format=hloc").stderr

    (tmp_path / "all.txt").write_text((tmp_path / "map.txt").read_text() + "d.png a.png")
    run_pairs(url, folder, tmp_path / "fresh", "--pairs", tmp_path / "all.txt", "--format=hloc")
    np.testing.assert_equal(arrays_in(out), arrays_in(tmp_path / "fresh"))
    assert backed_up(out) == {(name, before[name]) for name in ("features.h5", "matches.h5")}


def test_hloc_leaves_the_users_own_features_of_a_photo(pairs, out):
    pairs("--sequential=1", "--format=hloc")
    with h5py.File(out / "features.h5", "a") as file:
        file["a.png/keypoints"][0] = 1, 2
    before = arrays_in(out)
    assert "a.png has features in features.h5 that" in pairs("--exhaustive", "--format=hloc", status=2).stderr
    after = arrays_in(out)
    np.testing.assert_equal({name: after[name] for name in before}, before)
    assert {name.rpartition("/")[0] for name in after.keys() - before.keys()} == {"matches.h5/b.png/d.png"}


# On a small disk of its own, which only this script sees: add to a folder with little room, and then with enough.
ON_A_SMALL_DISK = """
disk=$1 room=$2; shift 2
mount -t tmpfs -o size=16m none "$disk" && cp -a out "$disk" || exit 99
head -c $(( $(df -B1 --output=avail "$disk" | tail -1) - room )) /dev/zero > "$disk/filler"
"$@" --out "$disk/out"; status=$?
cp -a "$disk/out" after
exit $status
"""


@pytest.mark.parametrize(("form", "room"), [("npz", 12_000), ("hloc", 50_000), ("colmap", 12_000)])
def test_a_full_disk_is_named_and_loses_nothing(pairs, url, folder, out, tmp_path, form, room):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("this system does not let a test mount a small disk of its own")
    # The store then has all that is needed, so that it is the format that meets the full disk.
    pairs("--exhaustive", "--format=hloc" if form == "npz" else "--format=npz")
    pairs(*listing(tmp_path / "map.txt", "ab"), f"--format={form}")
    (tmp_path / "disk").mkdir()
    arguments = "--exhaustive", f"--format={form}"
    command = *COMMAND, "pairs", folder, f"--url={url}", "--model=sift", "--no-progress", *arguments
    script = "unshare", "-rm", "bash", "-c", ON_A_SMALL_DISK, "-", "disk", str(room)
    result = subprocess.run([*script, *command], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    assert "the disk is full" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    kept = {name: content for name, content in files_in(out).items() if name not in ("run.json", "index.csv")}
    assert kept.items() <= files_in(tmp_path / "after").items()

    run_pairs(url, folder, tmp_path / "after", *arguments)
    pairs(*arguments)
    assert files_in(tmp_path / "after") == files_in(out)
