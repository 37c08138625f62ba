"""The parts of `matchserve pairs` that need no server: pairs files, pairings, file names and the store."""

import io
import os
import re
import shutil
import sqlite3
import time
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
from matchserve.files import replacing
from matchserve.interop import hloc_files
from matchserve.photo_sets.formats import MatchedPair, Photos, hloc
from matchserve.photo_sets.formats.npz import FileNames
from matchserve.photo_sets.formats.snapping import counterparts
from matchserve.photo_sets.inputs.name_order import in_natural_order
from matchserve.photo_sets.inputs.pairs_file import read_pairs, turns_by_photo
from matchserve.photo_sets.inputs.photo_set import PhotoSet
from matchserve.photo_sets.output import store
from matchserve.photo_sets.output.folder import open_output
from matchserve.photo_sets.pairing import orders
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


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("1 a.jpg 2 b.jpg\n2 b.jpg a.jpg", [("1 a.jpg", "2 b.jpg"), ("2 b.jpg", "a.jpg")]),
        ("0 a.jpg b.gif\n1 b.gif a.jpg", [("a.jpg", "b.gif"), ("b.gif", "a.jpg")]),
        ('"a.jpg copy.jpg",a.jpg,the same place by the old lake', [("a.jpg copy.jpg", "a.jpg")]),
    ],
)
def test_a_list_is_split_alike_whichever_photos_exist(tmp_path, text, names):
    for name in names[0]:
        (tmp_path / name).touch()
    assert [pair.names for pair in read(tmp_path, text)] == names
    for name in "a.jpg", "1 a.jpg", "b.jpg", "0 a.jpg", "1 b.gif", "copy.jpg":
        (tmp_path / name).touch()
    assert [pair.names for pair in read(tmp_path, text)] == names


def test_decimal_commas(folder):
    (pair,) = read(folder, ";".join([*PLAIN[:2], *(field.replace(".", ",") for field in TRUTH)]))
    assert pair.truth == tuple(map(float, TRUTH[2:]))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a.jpg", "does not start with two"),
        ("a b", "does not start with two"),
        ("a.jpg sub/b.PNG 0 90", "quarter turns"),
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
    first_turns = " 0 0" if "otherwise" in message else ""
    with pytest.raises(InputError, match=f"pairs.txt, line 3 .*{message}"):
        turns_by_photo(
            read(folder, f"a.jpg sub/b.PNG{first_turns}\n\n{line}\n".encode("latin-1")), folder / "pairs.txt"
        )


@pytest.mark.parametrize(
    ("columns", "turns"),
    [
        (["0 2", "0 1"], [(0, 2), (0, 1)]),
        (["0 2 0.93", ""], [(0, 2), (0, 0)]),
        (["0.0 2.0", "0.00e+00 1.00e+00"], [(0, 2), (0, 1)]),
        (["1.0 1.0", "0.9 0.8"], [(0, 0), (0, 0)]),
        (["153 87", "2 same"], [(0, 0), (0, 0)]),
    ],
)
def test_two_further_columns_are_rotations_unless_they_are_scores(folder, columns, turns):
    listed = read(folder, "".join(f"a.jpg {name} {more}\n" for name, more in zip(PLAIN[1:], columns, strict=True)))
    assert [pair.turns for pair in listed] == turns


def test_columns_that_may_or_may_not_be_rotations_are_refused(folder):
    with pytest.raises(InputError, match=r"line 2 has rotations 7 and 1; .* remove these columns"):
        read(folder, "a.jpg sub/b.PNG 0 2\na.jpg a.jpg 7 1\n")
    with pytest.raises(InputError, match="line 2 has one rotation"):
        read(folder, "a.jpg,sub/b.PNG,0,2\na.jpg,a.jpg,,1\n")


@pytest.mark.parametrize(
    "text",
    [
        ',image0,image1\n0,a.jpg,#3.jpg\n1,"one, two.jpg",sub/b.PNG\n2,gone.jpg,a.jpg\n',
        "\t0\t1\tscore\n0\ta.jpg\t#3.jpg\t0.5\n1\tone, two.jpg\tsub/b.PNG\t0.4\n2\tgone.jpg\ta.jpg\t0.3\n",
        '"","x","y"\n"1","a.jpg","#3.jpg"\n"2","one, two.jpg","sub/b.PNG"\n"3","gone.jpg","a.jpg"\n',
    ],
    ids=["pandas", "pandas with tabs", "R"],
)
def test_rows_may_start_with_their_number(folder, text):
    progress = Progress()
    names = [pair.names for pair in read(folder, text, progress)]
    assert names == [("a.jpg", "#3.jpg"), ("one, two.jpg", "sub/b.PNG"), ("gone.jpg", "a.jpg")]
    assert list(progress.skipped) == ["gone.jpg"]


@pytest.mark.parametrize("filler", [" ", ",", "\t;", " x.jpg"])
def test_a_long_line_is_quick(folder, filler):
    start = time.process_time()
    with pytest.raises(InputError, match="line 2 "):
        read(folder, f"a.jpg{' ' * 100_000}sub/b.PNG\na.jpg{filler * (100_000 // len(filler))}b\n")
    assert time.process_time() - start < 2


def test_a_huge_file_is_not_read_whole(folder, tmp_path):
    with (tmp_path / "video.mp4").open("wb") as file:
        file.truncate(3 * 10**9)
    with pytest.raises(InputError, match="line 1 is over the limit of 1,000,000 characters"):
        read_pairs(tmp_path / "video.mp4", folder, Progress())


@pytest.mark.parametrize(
    "stems",
    [
        "9 9.85 9.9 9.95 10.0 10.05 10.1",
        "t_9.85 t_9.9 t_10.0",
        "1305031102.175 1305031102.2 1305031102.211214 1305031103.04",
        "9.80 9.85 9.90 10.00 10.05",
        "v1.2 v1.10 v1.11 v2.0",
        "v1.2 v1.11",
        "scan1.2 scan1.9 scan1.10 scan1.11",
        "2024.1.9 2024.1.11 2024.2.1",
        "frame2 Frame3 frame10",
        "day2/10 day10/9.85 day10/9.9",
    ],
)
def test_names_sort_as_a_person_would(stems):
    names = [f"{stem}.png" for stem in stems.split()]
    assert in_natural_order(names[::-1]) == in_natural_order(sorted(names)) == names


def test_each_old_keypoint_stands_for_its_nearest_new_one():
    old = np.array([(10, 10), (10, 10), (50, 50), (90, 90)], np.float32)
    new = np.array([(51, 50), (50.2, 50), (10.3, 10), (10.3, 10), (92, 90)], np.float32)
    assert list(counterparts(new, old, 1)) == [-1, 2, 0, 1, -1]
    assert list(counterparts(new, old, 2)) == [-1, 2, 0, 1, 3]


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_file_that_is_replaced_keeps_its_mode_throughout(tmp_path, mode):
    (path := tmp_path / "private.npz").write_text("old")
    path.chmod(mode)
    with replacing(path) as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 == mode
        file.write(b"new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", mode)


def test_a_file_that_appears_or_changes_during_a_run_is_kept(tmp_path):
    with open_output(tmp_path) as output:
        output.write("a.npz", b"first")
        output.write("a.npz", b"second")
        assert output.backup is None
        with output.appending("features.h5") as copy:
            copy.write_text("ours")
            for name in "a.npz", "b.npz", "features.h5":
                (tmp_path / name).write_text(f"the user's {name}")
        output.write("a.npz", b"third")
        output.write("b.npz", b"third")
    assert {path.read_text() for path in output.backup.iterdir()} == {
        "the user's a.npz",
        "the user's b.npz",
        "the user's features.h5",
    }


def test_the_wrong_folder_is_noticed_at_once(folder):
    with pytest.raises(InputError, match=r"line 1 names b\.PNG, which is not in .* give the folder"):
        read(folder, "b.PNG c.jpg\nb.PNG d.jpg")


@given(count=st.integers(0, 90), neighbours=st.integers(1, 100), room=st.integers(1, 100))
def test_pairings(count, neighbours, room):
    names = [f"{index:02}" for index in range(count)]
    assert sorted(orders.exhaustive(names, room)) == list(combinations(names, 2))
    near = [pair for pair in combinations(names, 2) if int(pair[1]) - int(pair[0]) <= neighbours]
    assert list(orders.sequential(neighbours)(names, room)) == near


def test_exhaustive_pairs_load_a_photo_once_for_each_block(tmp_path, monkeypatch):
    def numbered(index):
        return Features(np.ones((1, 2)), [index], np.ones((4, 1)), (9, 9), View((9, 9), np.eye(2, 3)))

    with open_output(tmp_path) as output:
        ids = [output.store.add_features(str(index), numbered(index)) for index in range(100)]
        size = output.store.outline(ids[0]).loaded_bytes
    monkeypatch.setattr(store, "LOADED_BYTES", 22 * size)
    with open_output(tmp_path) as output:
        used = [one for pair in orders.exhaustive(ids, 20) for one in pair]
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
    monkeypatch.setattr(hloc_files, "MOST_BLANKS", 3)
    random = np.random.default_rng(0)
    pairs = [
        MatchedPair((f"é{index % 7}", str(index)), random.integers(-1, 4096, count), random.random(count), 0)
        for index, count in enumerate(random.choice([0, 1, 5, 300, 4096], 60))
    ]
    with open_output(tmp_path) as output:
        hloc.Hloc().write(Photos(PhotoSet(tmp_path, []), {}, output.store), pairs, output, Progress())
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


def test_a_store_that_is_killed_keeps_what_was_committed(tmp_path, monkeypatch):
    """With more uncommitted than SQLite holds in memory, so that it has begun to change the file."""
    features = Features(np.ones((999, 2)), np.ones(999), np.ones((256, 999)), (9, 9), View((9, 9), np.eye(2, 3)))
    with open_output(tmp_path / "running") as output:
        for key in "abcdefgh":
            monkeypatch.setattr(store, "SECONDS_BETWEEN_COMMITS", 0 if key == "a" else 1000)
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
    sqlite3.connect(path).execute("PRAGMA user_version = 5").connection.close()
    assert "format version 5, from a later matchserve" in refusal()
    path.write_text("no database" * 100)
    assert "delete it to start afresh" in refusal()
