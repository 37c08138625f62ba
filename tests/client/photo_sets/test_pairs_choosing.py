"""How `matchserve pairs` chooses pairs and masks photos, and what it reports."""

import re
from functools import partial
from itertools import combinations, product

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from matchserve.photo_sets.inputs.gathering import gather_photos
from matchserve.photo_sets.inputs.photo_set import PhotoSet
from matchserve.photo_sets.pairing import neighbours, orders
from matchserve.photo_sets.pairing.chooser import PairChooser
from matchserve.photo_sets.pairing.groups import connected_groups
from matchserve.photo_sets.progress import Progress
from matchserve.photo_sets.request import PairsRequest
from support.sets import files_in, index_of, run_pairs, save_aerial, summary_of

# Along one line, with the gaps growing, so that each photo's nearest is the one before it. The names give no hint.
STRIP = dict(zip(["d.jpg", "a.jpg", "e.jpg", "c.jpg", "b.jpg"], [150, 180, 220, 270, 330], strict=True))


@pytest.fixture
def folder(tmp_path, greys):
    for name, east in STRIP.items():
        save_aerial(tmp_path / "photos" / name, greys[0], (east, 250))
    return tmp_path / "photos"


@pytest.fixture
def pairs(url, folder, out):
    return partial(run_pairs, url, folder, out, "--max-keypoints=256")


def chosen(out):
    return {"".join(sorted(name.rpartition("/")[2][0] for name in pair)) for pair in index_of(out)}


def test_nearby_goes_by_gps_and_combines_with_the_other_ways(pairs, out, tmp_path):
    pairs("--nearby=1")
    assert chosen(out) == {"ad", "ae", "ce", "bc"}
    (tmp_path / "list.txt").write_text("d.jpg b.jpg\nd.jpg a.jpg")
    pairs("--nearby=1", "--sequential=1", "--pairs", tmp_path / "list.txt")
    assert chosen(out) == {"ad", "ae", "ce", "bc", "ab", "cd", "de", "bd"}
    assert summary_of(out)["pairs"] == 8
    assert summary_of(out)["pairing"] == {"pairs": True, "sequential": 1, "nearby": 1}


def test_islands_of_gps_are_joined(pairs, folder, out, greys):
    save_aerial(folder / "f.jpg", greys[0], (430, 250))
    save_aerial(folder / "g.jpg", greys[0], (440, 250))
    pairs("--nearby=1")
    assert chosen(out) == {"ad", "ae", "ce", "bc", "fg", "bf"}


def test_a_photo_without_gps_is_paired_by_its_looks(pairs, url, folder, out, greys, room):
    save_aerial(folder / "x.jpg", greys[0], (335, 252), gps=False)
    assert "No GPS position, so paired with the most similar photos instead: x.jpg" in pairs("--nearby=1").stderr
    assert chosen(out) == {"ad", "ae", "ce", "bc", "bx"}
    refusal = run_pairs(url, room[0], out / "none", "--nearby=3", status=2).stderr
    assert re.search("has a GPS position .* use --similar 3", refusal)
    assert not (out / "none").exists()


def test_similar_joins_what_belongs_together_and_reports_the_rest(pairs, folder, out, greys, photos):
    gravel = cv2.imread(str(photos[0].with_name("gravel.png")), cv2.IMREAD_GRAYSCALE)
    for name, east in ("x.jpg", 200), ("y.jpg", 230):
        save_aerial(folder / name, gravel, (east, 250))
    # These twins are most like each other, and so make an island.
    for name, east in ("m.jpg", 400), ("n.jpg", 402):
        save_aerial(folder / name, greys[0], (east, 250))
    Image.new("L", (200, 160)).save(folder / "z$_^.jpg")
    report = pairs("--similar=1", "--plot").stdout
    summary = summary_of(out)
    assert summary["groups"] == [[*sorted(STRIP), "m.jpg", "n.jpg"], ["x.jpg", "y.jpg"]]
    assert summary["unmatched"] == ["z$_^.jpg"]
    assert summary["verified_pairs"] < summary["pairs"] < 16
    for words in "2 connected groups of 7, 2 photos", "Group 2: x.jpg, y.jpg", "No good pair: z$_^.jpg", "--similar 20":
        assert words in report
    colours = Image.open(out / "match_graph.png").convert("RGB").getcolors(10**6)
    assert {(31, 119, 180), (255, 127, 14), (214, 39, 40)} <= {colour for _, colour in colours}

    before = files_in(out)
    assert f"10 photos and {summary['pairs']} pairs were done" in pairs("--similar=1", "--plot").stdout
    assert files_in(out) == before


def test_a_photo_that_looks_like_strangers_is_tried_with_its_partners_partners(url, out, photos, tmp_path):
    ground = cv2.imread(str(photos[0].with_name("grass.png")), cv2.IMREAD_GRAYSCALE)
    for name, east in zip("wabcd", (100, 235, 260, 300, 320), strict=True):
        save_aerial(tmp_path / f"field/{name}.jpg", ground, (east, 250))
    # The strangers are shuffled tiles of what only w shows. Its other end is in a and b.
    tiles = ground[170:330, :128].reshape(10, 16, 8, 16).swapaxes(1, 2)
    for seed, name in enumerate("xyz"):
        shuffled = np.random.default_rng(seed).permutation(tiles.reshape(-1, 16, 16)).reshape(tiles.shape)
        Image.fromarray(shuffled.swapaxes(1, 2).reshape(160, 128)).save(tmp_path / f"field/{name}.png")
    run_pairs(url, tmp_path / "field", out, "--similar=2", "--max-keypoints=1000")
    assert {"aw", "bw"} <= chosen(out)


@pytest.mark.parametrize("way", ["--exhaustive", "--similar=1", "--nearby=1", "--sequential=1", "--pairs"])
def test_queries_are_matched_with_the_set_only(pairs, folder, out, greys, tmp_path, way):
    queries = (folder if way == "--exhaustive" else tmp_path) / "new"
    for name, east in ("a.jpg", 325), ("c2.jpg", 328):
        save_aerial(queries / name, greys[0], (east, 250))
    (tmp_path / "list.txt").write_text("c2.jpg b.jpg\nnew/a.jpg b.jpg\na.jpg b.jpg\n")
    pairs("--queries", queries, way, *[tmp_path / "list.txt"] * (way == "--pairs"))
    names = ["new/a.jpg", "new/c2.jpg"]
    expected = {
        "--exhaustive": product(names, STRIP),
        "--sequential=1": [(names[0], "a.jpg"), (names[0], "b.jpg"), (names[1], "b.jpg"), (names[1], "c.jpg")],
    }
    assert set(index_of(out)) == set(expected.get(way, product(names, ["b.jpg"])))
    assert (sorted(summary_of(out)["queries"]), summary_of(out)["unmatched"]) == (names, [])


def test_exhaustive_says_first_how_many_pairs_and_how_long(pairs):
    assert re.match(r"--exhaustive makes 10 pairs of 5 photos, .* about \d+ seconds", pairs("--exhaustive").stderr)


def test_defaults_are_recorded_and_a_refused_setting_stops_the_run(url, folder, out):
    run_pairs(url, folder, out, "--sequential=1")
    settings = summary_of(out)["settings"]
    assert (settings["max_keypoints"], settings["rotation"], settings["resize_filter"]) == (8192, "none", "area")
    assert {"resize", "keypoint_threshold", "match_threshold"} < settings.keys()
    assert "4 pairs were done" in run_pairs(url, folder, out, "--sequential=1", "--max-keypoints=8192").stdout
    refusal = run_pairs(url, folder, out / "huge", "--sequential=1", "--resize=100000", status=2).stderr
    assert len(refusal.splitlines()) == 1
    assert "say which pairs to match" in run_pairs(url, folder, out, status=2).stderr


def test_masks(pairs, folder, out):
    (masks := folder / "masks").mkdir()
    left = np.tile(np.arange(200) < 120, (160, 1))
    Image.fromarray(left).save(masks / "a.jpg.png")
    Image.fromarray(~left).save(masks / "d.png")
    (masks / "b.jpg.png").write_text("no picture")
    Image.new("L", (160, 200), 255).save(masks / "c.jpg.png")
    said = pairs("--exhaustive", "--masks", masks, status=2).stderr
    assert "so used whole: e.jpg" in said
    assert f"b.jpg has a mask, {masks / 'b.jpg.png'}, that " in said
    assert re.search("c.jpg has a mask, .*160x200", said)
    with np.load(index_of(out)["a.jpg", "d.jpg"]) as saved:
        assert saved["keypoints0"][:, 0].max() < 120
        assert saved["keypoints1"][:, 0].min() > 119

    Image.fromarray(~left).save(masks / "a.jpg.png")
    assert "2 photos and 1 pair were done" in pairs("--exhaustive", "--masks", masks, status=2).stdout
    assert np.load(index_of(out)["a.jpg", "d.jpg"])["keypoints0"][:, 0].min() > 119
    assert "has no mask for any photo" in pairs("--exhaustive", "--masks", out, status=2).stderr


def test_masks_beside_their_photos_are_neither_photos_nor_queries(tmp_path, out):
    (new := tmp_path / "new").mkdir()
    for name in "a.jpg", "a.jpg.png", "b.jpg", "b.jpg.PNG", "new/c.jpg", "new/c.jpg.png":
        (tmp_path / name).touch()
    request = PairsRequest(tmp_path, out, exhaustive=True, queries=new, masks=tmp_path)
    photo_set, _ = gather_photos(request, None, [], Progress(bars=False))
    assert photo_set.names == list(photo_set.masks) == ["a.jpg", "b.jpg", "new/c.jpg"]
    assert list(photo_set.queries) == ["new/c.jpg"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("cam0/1.png cam0/2.png cam1/1.jpg cam1/2.jpg cam1/3.jpg", [(0, 2), (1, 3)]),
        ("cam0/data/1.png cam0/data/2.png cam1/data/1.png cam1/data/2.png", [(0, 2), (1, 3)]),
        ("left/left_1.png left/left_2.png right/right_1.png right/right_2.png", [(0, 2), (1, 3)]),
        ("may/1.png may/2.png may/3.png june/3.png june/4.png june/5.png", []),
        ("1.png 1.jpg 2.png 2.jpg", []),
    ],
)
def test_a_rigs_cameras_pair_by_name(names, expected):
    names = names.split()
    assert orders.rig_pairs(names) == [(names[first], names[second]) for first, second in expected]


def test_sequential_pairs_a_rig_by_name_and_in_time(url, out, greys, tmp_path):
    for camera, frame in product(range(2), range(3)):
        save_aerial(tmp_path / f"rig/cam{camera}/{frame}.jpg", greys[0], (200 + 20 * frame, 200 + 30 * camera))
    run_pairs(url, tmp_path / "rig", out, "--sequential=1", "--max-keypoints=64")
    in_time = {(f"cam{camera}/{frame}.jpg", f"cam{camera}/{frame + 1}.jpg") for camera in (0, 1) for frame in (0, 1)}
    by_name = {(f"cam0/{frame}.jpg", f"cam1/{frame}.jpg") for frame in range(3)}
    assert set(index_of(out)) == in_time | by_name | {("cam0/2.jpg", "cam1/0.jpg")}


@given(st.integers(1, 40), st.integers(1, 50), st.integers(0, 99))
def test_nearest_is_what_sorting_every_distance_gives(count, wanted, seed):
    vectors, names = np.random.default_rng(seed).normal(size=(count, 3)), list(map(str, range(count)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(neighbours, "ROWS_AT_ONCE", 7)
        found = neighbours.NeighbourIndex(names, vectors).nearest(names, names[::2], wanted)
    for row, name in enumerate(names):
        order = np.linalg.norm(vectors - vectors[row], axis=1).argsort()
        assert found[name] == [names[other] for other in order if other != row and other % 2 == 0][:wanted]


def test_places_are_near_across_the_date_line():
    index = neighbours.NeighbourIndex.of_places({"a": (-17, 179.9999), "b": (-17, 179.999), "c": (-17, -179.9999)})
    assert index.nearest("a", "abc", 1) == {"a": ["c"]}


@given(st.lists(st.lists(st.sampled_from(list(combinations("abcdef", 2))), max_size=8), min_size=1, max_size=3))
def test_a_union_has_each_pair_once_and_groups_are_closed_under_it(lists):
    pairings = [orders.listed(pair[:: (-1) ** index] for pair in one) for index, one in enumerate(lists)]
    united = list(orders.union(pairings)("abcdef", 2))
    assert sorted(tuple(sorted(pair)) for pair in united) == sorted({pair for one in lists for pair in one})
    joined = np.eye(6)
    for first, second in united:
        joined["abcdef".index(first), "abcdef".index(second)] = 1
    reached = np.linalg.matrix_power(joined + joined.T, 6) > 0
    assert set(map(tuple, connected_groups("abcdef", united))) == {tuple(np.array([*"abcdef"])[row]) for row in reached}


def test_similar_tries_turns_on_the_next_in_name_only_when_it_is_thorough(tmp_path):
    names = ["a.jpg", "b.jpg", "c.jpg", "d.jpg"]
    request = PairsRequest(tmp_path, tmp_path, similar=1)
    chooser = PairChooser(request, PhotoSet(tmp_path, names), [], Progress())
    chooser.use(names, lambda: neighbours.NeighbourIndex(names, np.float32([(1, 0), (0, 1), (0, 1), (1, 0)])))
    assert chooser.likely_pairs(["a.jpg"], thorough=False) == {"a.jpg": ["d.jpg"]}
    assert chooser.likely_pairs(["a.jpg"], thorough=True) == {"a.jpg": ["d.jpg", "b.jpg", "c.jpg"]}
