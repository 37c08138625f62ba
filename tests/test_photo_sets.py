"""The parts of `matchserve pairs` that need no server: pairs files, pairings, file names and the store."""

import io
import os
import re
import shutil
import sqlite3
import unicodedata
import zipfile
from itertools import combinations, product

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from matchserve import Features, InputError, MatchserveError, View, npz
from matchserve.photo_sets import pairing, store
from matchserve.photo_sets.formats import MatchedPair, Photos, hloc
from matchserve.photo_sets.formats.npz import FileNames
from matchserve.photo_sets.output import open_output
from matchserve.photo_sets.pairs_file import read_pairs, turns_by_photo
from matchserve.photo_sets.progress import Progress

PLAIN = ["a.jpg", "sub/b.PNG", "sub/café_写真.jpg"]
AWKWARD = ["IMG 1 (copy).jpg", "one, two.jpg", "#3.jpg", "it's; #4.jpg"]
TRUTH = ["0", "1", *(f"{number}.5" for number in range(-4, 30))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    (root / "sub").mkdir()
    for name in PLAIN + AWKWARD:
        (root / name).touch()
    return root


def read(folder, content, progress=None):
    path = folder / "pairs.txt"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_pairs(path, folder, progress or Progress())


@given(
    pairs=st.lists(st.tuples(*[st.sampled_from(PLAIN + AWKWARD)] * 2), min_size=1, max_size=4),
    extra=st.sampled_from([[], ["0.93"], TRUTH]),
    separator=st.sampled_from([" ", "   ", "\t", ",", ", ", ";", " \t"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", " \n\n", "\n# a.jpg gone.jpg\n", "  # checked\n"]),
    header=st.sampled_from([[], ["image0", "image1"], ["Pairs for the May survey"]]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    spelling=st.sampled_from(["{}", '"{}"', "./{}", "FOLDER/{}"]),
    slash=st.sampled_from("/\\"),
    accents=st.sampled_from(["NFC", "NFD"]),
)
def test_a_list_reads_as_the_clean_one(
    folder, pairs, extra, separator, newline, header, encoding, spelling, slash, accents
):
    def typed(name):
        path = spelling.format(unicodedata.normalize(accents, name)).replace("FOLDER", str(folder))
        return path.replace("/", slash)

    rows = [header, *([*map(typed, pair), *extra] for pair in pairs)]
    progress = Progress()
    listed = read(folder, "".join(separator.join(row) + newline for row in rows).encode(encoding), progress)
    assert [pair.names for pair in listed] == pairs
    assert not progress.skipped
    expected = ((0, 1), tuple(map(float, TRUTH[2:]))) if extra == TRUTH else ((0, 0), ())
    assert {(pair.turns, pair.truth) for pair in listed} == {expected}


@given(st.lists(st.sampled_from([*PLAIN, *AWKWARD, *" \t\n\r,;#\"'\\/.\0\ufeff", "..", "1e999", "gone.jpg"])))
def test_any_text_is_read_or_refused_by_name(folder, pieces):
    progress, outcome = Progress(), None
    try:
        listed = read(folder, "".join(["a.jpg sub/b.PNG\n", *pieces]), progress)
    except InputError as error:
        outcome = str(error)
    if outcome:
        assert re.match(rf"{folder}/pairs.txt, line \d+ .*; ", outcome, re.DOTALL)
    else:
        assert listed[0].names == ("a.jpg", "sub/b.PNG")
        assert {name for pair in listed for name in pair.names} <= {*PLAIN, *AWKWARD, *progress.skipped}


def test_decimal_commas(folder):
    (pair,) = read(folder, ";".join([*PLAIN[:2], *(field.replace(".", ",") for field in TRUTH)]))
    assert pair.truth == tuple(map(float, TRUTH[2:]))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a.jpg", "does not start with two"),
        ("a b", "does not start with two"),
        ("a.jpg a.jpg sub/b.PNG", "more than two photos"),
        ("a.jpg ../a.jpg", "outside"),
        ("a.jpg caf\xe9.jpg", "not UTF-8"),
        (" ".join(["a.jpg a.jpg", *TRUTH[1:]]), "has 37 fields"),
        (" ".join(["a.jpg a.jpg 90", *TRUTH[1:]]), "quarter turns"),
        (" ".join(["a.jpg a.jpg", *TRUTH[:-1], "1,163"]), "'1,163' in field 38"),
        (" ".join(["a.jpg a.jpg", *TRUTH[:-1], "nan"]), "'nan' in field 38"),
        (" ".join(["a.jpg a.jpg 0 0 #DIV/0!", *TRUTH[3:]]), "'#DIV/0!' in field 5"),
        (" ".join(["a.jpg a.jpg", *TRUTH]), "turns a.jpg otherwise"),
    ],
)
def test_a_bad_line_is_named(folder, line, message):
    with pytest.raises(InputError, match=f"pairs.txt, line 3 .*{message}"):
        turns_by_photo(read(folder, f"a.jpg sub/b.PNG\n\n{line}\n".encode("latin-1")), folder / "pairs.txt")


def test_the_wrong_folder_is_noticed_at_once(folder):
    with pytest.raises(InputError, match=r"line 1 names b\.PNG, which is not in .* give the folder"):
        read(folder, "b.PNG c.jpg\nb.PNG d.jpg")


@given(count=st.integers(0, 90), neighbours=st.integers(1, 100), room=st.integers(1, 100))
def test_pairings(count, neighbours, room):
    names = [f"{index:02}" for index in range(count)]
    assert sorted(pairing.exhaustive(names, room)) == list(combinations(names, 2))
    near = [pair for pair in combinations(names, 2) if int(pair[1]) - int(pair[0]) <= neighbours]
    assert list(pairing.sequential(neighbours)(names, room)) == near


def test_exhaustive_pairs_load_a_photo_once_for_each_block(tmp_path, monkeypatch):
    def numbered(index):
        return Features(np.ones((1, 2)), [index], np.ones((4, 1)), (9, 9), View((9, 9), np.eye(2, 3)))

    with open_output(tmp_path) as output:
        ids = [output.store.add_features(str(index), numbered(index)) for index in range(100)]
        size = output.store.largest_features_bytes(ids)
    monkeypatch.setattr(store, "LOADED_BYTES", 22 * size)
    with open_output(tmp_path) as output:
        used = [one for pair in pairing.exhaustive(ids, 20) for one in pair]
        loaded = list(map(output.store.features, used))
    assert [features.scores[0] for features in loaded] == [one - ids[0] for one in used]
    assert 100 < len(set(loaded)) <= 100 + 80 + 60 + 40 + 20


@given(
    st.dictionaries(
        st.text("abc_0", min_size=1, max_size=5),
        arrays(st.sampled_from(["<f4", ">f8", "<i8", "?"]), array_shapes(min_dims=0, min_side=0)).map(np.transpose),
        max_size=4,
    )
)
def test_numpy_and_zipfile_read_our_npz_files(given_arrays):
    content = io.BytesIO(npz.archive(given_arrays))
    assert zipfile.ZipFile(content).testzip() is None
    content.seek(0)
    with np.load(content) as saved:
        assert list(saved) == list(given_arrays)
        for name, array in given_arrays.items():
            np.testing.assert_array_equal(saved[name], array, strict=True)


def test_hloc_pairs_of_any_counts_keep_their_own_arrays(tmp_path, monkeypatch):
    monkeypatch.setattr(hloc, "MOST_BLANKS", 3)
    random = np.random.default_rng(0)
    pairs = [
        MatchedPair((f"é{index % 7}", str(index)), random.integers(-1, 4096, count), random.random(count), 0)
        for index, count in enumerate(random.choice([0, 1, 5, 300, 4096], 60))
    ]
    with open_output(tmp_path) as output:
        hloc.Hloc().write(Photos(tmp_path, {}, output.store), pairs, output, Progress())
    with h5py.File(tmp_path / "matches.h5") as file:
        for pair in pairs:
            group = file["/".join(pair.names)]
            np.testing.assert_array_equal(group["matches0"], pair.matches0)
            np.testing.assert_array_equal(group["matching_scores0"], pair.matching_scores0.astype(np.float16))


@given(
    st.sets(
        st.builds(
            str.__add__,
            st.text("aA_-/é", min_size=1, max_size=3) | st.just("é" * 120),
            st.sampled_from([".jpg", ".png"]),
        ),
        max_size=12,
    )
)
def test_no_two_pairs_share_a_file(names):
    file_names = FileNames(names)
    files = [file_names.of(pair) for pair in product(names, repeat=2)]
    assert len({file.lower() for file in files}) == len(names) ** 2
    assert all("/" not in file and len(os.fsencode(file)) <= 255 for file in files)


def test_files_have_superglues_names_unless_they_would_clash():
    file_names = FileNames(["scene_0.jpg", "scene_1.jpg", "a.jpg", "a_b.jpg", "b_c.jpg", "c.jpg"])
    assert file_names.of(("scene_0.jpg", "scene_1.jpg")) == "scene_0_scene_1_matches.npz"
    assert file_names.of(("a.jpg", "b_c.jpg")) != file_names.of(("a_b.jpg", "c.jpg"))


def test_a_store_that_is_killed_keeps_what_was_committed(tmp_path):
    """With more uncommitted than SQLite holds in memory, so that it has begun to change the file."""
    features = Features(np.ones((999, 2)), np.ones(999), np.ones((256, 999)), (9, 9), View((9, 9), np.eye(2, 3)))
    with open_output(tmp_path / "running") as output:
        for keys in "ab", "cdefgh":
            output.store.commit()
            output.store.begin()
            for key in keys:
                output.store.add_features(key, features)
        shutil.copytree(tmp_path / "running", tmp_path / "killed")
    assert (tmp_path / "killed/.matchserve/store.db").stat().st_size > 4 * features.descriptors.nbytes
    with open_output(tmp_path / "killed") as output:
        ids = output.store.feature_ids()
        assert list(ids) == ["a", "b"]
        np.testing.assert_array_equal(output.store.features(ids["b"]).descriptors, features.descriptors)


def test_a_store_in_use_damaged_or_from_a_later_release_is_refused(tmp_path):
    def refusal():
        with pytest.raises(MatchserveError) as error, open_output(tmp_path):
            pass
        return str(error.value)

    with open_output(tmp_path) as output:
        assert "another run is using" in refusal()
        assert output.scratch.is_dir()
    path = tmp_path / ".matchserve/store.db"
    sqlite3.connect(path).execute("PRAGMA user_version = 2").connection.close()
    assert "format version 2, from a later matchserve" in refusal()
    path.write_text("no database" * 100)
    assert "delete it to start afresh" in refusal()
