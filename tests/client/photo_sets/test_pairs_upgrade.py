"""Folders that earlier releases wrote open whole, are adopted after a backup, and are recomputed by a newer build."""

import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from matchserve.photo_sets.output import store
from matchserve.photo_sets.output.folder import file_digest, open_output
from support.running import FIXTURES
from support.sets import FORMATS, arrays_in, backed_up, files_in, rows_of, run_pairs

# Each photo shows the scene of the one before, this far to the left and up.
SHIFT = np.array([6, 4])
FEW = "--max-keypoints=24"


@pytest.fixture(params=["version-1", "version-2", "version-3"])
def stored(request, tmp_path, client):
    """Each format's run has the pairs a, b and b, c, from another build than the server's."""
    shutil.unpack_archive(FIXTURES / f"{request.param}.tar.gz", tmp_path)
    fingerprint = client.identify("sift")[1]
    for form in FORMATS:
        summary = tmp_path / form / "run.json"
        # Should today's build be the very one that made the fixture, the copy gets another's fingerprint and keys.
        if fingerprint in summary.read_text():
            summary.write_text(summary.read_text().replace(fingerprint, "an earlier build"))
            with closing(sqlite3.connect(tmp_path / form / store.STORE)) as connection, connection:
                connection.execute("UPDATE features SET key = 'earlier ' || key")
                if request.param == "version-3":
                    connection.execute("UPDATE recipe SET facts = replace(facts, ?, 'an earlier build')", [fingerprint])
                    connection.execute("INSERT INTO written VALUES (?, ?)", [b"run.json", file_digest(summary)])
    return tmp_path


@pytest.fixture
def store_version(request):
    return 2 if request.node.callspec.params["stored"] == "version-3" else 1


def test_the_store_is_migrated_whole(stored, store_version):
    path = stored / "npz" / store.STORE
    assert rows_of(path, "pragma_user_version") == [(store_version,)]
    before = rows_of(path, "features"), rows_of(path, "matches")
    with open_output(stored / "npz") as output, np.load(stored / "npz/a_b_matches.npz") as saved:
        np.testing.assert_array_equal(output.store.features(1).keypoints, saved["keypoints0"])
        np.testing.assert_array_equal(output.store.matches(output.store.pair_number((1, 2, "{}")))[0], saved["matches"])
    assert rows_of(path, "pragma_user_version") == [(4,)]
    assert (rows_of(path, "features"), rows_of(path, "matches")) == before


@pytest.mark.parametrize("form", FORMATS)
def test_a_run_is_adopted_and_recomputed(stored, store_version, url, client, form):
    out, options = stored / form, ("--exhaustive", FEW, f"--format={form}")
    before = files_in(out)
    result = run_pairs(url, stored / "photos", out, *options)
    assert ("Adopting the files of an earlier matchserve" in result.stderr) == (store_version == 1)
    assert "recomputing" in result.stderr
    assert "earlier run" not in result.stdout
    if store_version == 1:
        assert files_in(out / ".matchserve-backups/1") == before

    then, now = json.loads(before["run.json"]), json.loads((out / "run.json").read_text())
    assert then.keys() <= now.keys()
    assert (now["pairs"], now["fingerprint"]) == (3, client.identify("sift")[1])
    if form != "colmap":
        run_pairs(url, stored / "photos", stored / "fresh", *options)
        np.testing.assert_equal(arrays_in(out), arrays_in(stored / "fresh"))

    backups = backed_up(out)
    again = run_pairs(url, stored / "photos", out, *options)
    assert "3 photos and 3 pairs were done by an earlier run" in again.stdout
    assert "recomputing" not in again.stderr
    assert backed_up(out) == backups


def test_keypoints_in_a_database_stay_and_new_matches_point_at_them(stored, store_version, url):
    database = stored / "colmap/database.db"
    tables = "sqlite_master", "cameras", "images", "keypoints", "matches", "two_view_geometries"
    before = {table: rows_of(database, table) for table in tables}
    # Whatever the detector does today, this photo now gives other keypoints than it gave.
    Image.open(stored / "photos/a.png").point(lambda grey: 255 - grey).save(stored / "photos/a.png")
    Image.open(stored / "photos/c.png").point(lambda grey: 255 - grey).save(stored / "photos/c.png")
    shutil.copy(stored / "photos/c.png", stored / "photos/bc.png")
    result = run_pairs(url, stored / "photos", stored / "colmap", "--exhaustive", FEW, "--format=colmap")
    assert "database.db keeps its keypoints" in result.stderr
    assert all(set(rows) <= set(rows_of(database, table)) for table, rows in before.items())

    keypoints = {row[0]: np.frombuffer(row[3], "<f4").reshape(-1, 2) for row in rows_of(database, "keypoints")}
    matches = {divmod(row[0], 2**31 - 1): np.frombuffer(row[3] or b"", "<u4") for row in rows_of(database, "matches")}
    assert (len(keypoints), len(matches)) == (4, 6)
    for first, second, shift in (1, 3, 2 * SHIFT), (1, 4, 2 * SHIFT), (3, 4, 0):
        moves = keypoints[first][matches[first, second][::2]] - keypoints[second][matches[first, second][1::2]]
        assert np.count_nonzero(abs(moves - shift).max(axis=1) < 1) > 0.8 * len(moves)
        # Today's sift ranks by area, and shares only 8 to 12 of a photo's 24 keypoints with the one in the fixtures.
        assert len(moves) >= 5
    # Only the earlier releases wrote a database with rigs and frames.
    if store_version == 1:
        assert len(rows_of(database, "frames")) == 4


def test_pairs_that_the_new_run_does_not_list(stored, url):
    """hloc's are recomputed, and a pair's own file moves to the backup, so that no old result passes for a new one."""
    (stored / "list.txt").write_text("a.png c.png")
    for form in "npz", "hloc":
        run_pairs(url, stored / "photos", stored / form, "--pairs", stored / "list.txt", FEW, f"--format={form}")
    assert [path.name for path in stored.glob("npz/*.npz")] == ["a_c_matches.npz"]
    assert dict(backed_up(stored / "npz")).keys() - {"index.csv", "run.json"} == {"a_b_matches.npz", "b_c_matches.npz"}
    run_pairs(url, stored / "photos", stored / "fresh", "--exhaustive", FEW, "--format=hloc")
    np.testing.assert_equal(arrays_in(stored / "hloc"), arrays_in(stored / "fresh"))


def test_its_settings_are_known(stored, url):
    result = run_pairs(url, stored / "photos", stored / "colmap", "--exhaustive", "--format=colmap", status=2)
    assert "holds results of --max-keypoints 24" in result.stderr


@pytest.mark.parametrize("stored", ["version-1", "version-2"], indirect=True)
def test_an_unfinished_run_is_adopted_but_not_the_users_file_in_it(stored, url):
    out = stored / "npz"
    for name in "run.json", "index.csv":
        (out / name).unlink()
    np.savez(out / "a_c_matches.npz", keypoints0=np.ones((2, 2)), keypoints1=np.ones((2, 2)))
    assert "a_c_matches.npz exists" in run_pairs(url, stored / "photos", out, "--exhaustive", FEW, status=2).stderr
    assert "recomputing" in run_pairs(url, stored / "photos", out, "--sequential=1", FEW).stderr
    assert dict(backed_up(out)).keys() == {"a_b_matches.npz", "b_c_matches.npz"}


def test_a_failed_run_has_no_claim_on_the_database_that_it_named(stored, url):
    with closing(sqlite3.connect(stored / "colmap" / store.STORE)) as connection:
        connection.executescript("DELETE FROM features; DELETE FROM matches")
    (stored / "colmap/run.json").unlink()
    before = files_in(stored / "colmap")
    result = run_pairs(url, stored / "photos", stored / "colmap", "--exhaustive", FEW, "--format=colmap", status=2)
    assert "database.db exists and matchserve did not write it" in result.stderr
    assert files_in(stored / "colmap") == before
