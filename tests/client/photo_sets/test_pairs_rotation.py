"""`matchserve pairs --rotation auto`, with a learned model on a survey whose strips were flown both ways."""

import errno
import json
import sqlite3
from contextlib import closing
from functools import partial
from itertools import product
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from matchserve import Client
from matchserve.photo_sets.inputs.tilting import tilted_picture
from matchserve.photo_sets.output.overwriting import OverwritePlan
from matchserve.photo_sets.output.store import STORE
from matchserve.photo_sets.rotation.angles import Angle, clear_winner, fit_angle, wrapped
from matchserve.photo_sets.rotation.sift_angles import SiftAngles
from matchserve.photo_sets.rotation.solving import choose_angles
from matchserve.results import View
from support import scene
from support.in_process import matchserve_here
from support.running import COMMAND
from support.sets import files_in, index_of, kill_after, run_pairs, save_aerial, summary_of

MODEL, SIZE = "xfeat", (288, 224)
OPTIONS = f"--model={MODEL}", "--max-keypoints=400"


@pytest.fixture(scope="module")
def url(url_of):
    return url_of(MODEL)


@pytest.fixture
def fly(tmp_path, greys):
    def save(headings):
        """One strip of three photos for each heading. The result maps each photo's pixels to the ground's."""
        return {
            (name := f"{strip}-{step}.jpg"): save_aerial(
                tmp_path / "photos" / name, greys[0], (300 + 50 * step, 210 + 40 * strip), heading, SIZE
            )
            for (strip, heading), step in product(enumerate(headings), range(3))
        }

    return save


@pytest.fixture
def pairs(url, tmp_path, out):
    return partial(run_pairs, url, tmp_path / "photos", out, *OPTIONS)


def correct_matches(out, to_ground):
    counts = {}
    for pair, path in index_of(out).items():
        with np.load(path) as saved:
            matched = saved["matches"] >= 0
            points = saved["keypoints0"][matched], saved["keypoints1"][saved["matches"][matched]]
        first, second = (np.c_[xy, np.ones(len(xy))] @ to_ground[name].T for name, xy in zip(pair, points, strict=True))
        counts[pair] = np.count_nonzero(np.linalg.norm(first - second, axis=1) < 3)
    return counts


@pytest.mark.parametrize("way", ["--nearby=3", "--similar=3", "--exhaustive"])
def test_strips_at_any_heading_are_matched_in_stored_pixels(pairs, fly, out, way):
    to_ground = fly([40, 225, 50])
    assert "Turned 3 of 9 photos" in pairs(way).stdout
    assert summary_of(out)["turns"] == {name: 2 * (name[0] == "1") for name in to_ground}
    counts = correct_matches(out, to_ground)
    assert sum(first[0] != second[0] and "1" in (first[0], second[0]) for first, second in counts) >= 5
    assert min(counts.values()) > 30


def test_strips_between_quarter_turns_are_tilted_under_their_masks_and_stay_so(pairs, fly, out, tmp_path):
    to_ground = fly([0, 130, 0, 215])
    (tmp_path / "masks").mkdir()
    for name in to_ground:
        Image.fromarray(np.tile(np.arange(SIZE[0]) > 30, (SIZE[1], 1))).save(tmp_path / "masks" / f"{name}.png")
    options = "--nearby=4", "--masks", tmp_path / "masks"
    pairs(*options)
    for name, degrees in summary_of(out)["angles"].items():
        assert abs(wrapped(degrees + [0, 130, 0, 215][int(name[0])])) <= 5
    assert min(correct_matches(out, to_ground).values()) > 30
    for path in index_of(out).values():
        with np.load(path) as saved:
            keypoints = np.vstack([saved["keypoints0"], saved["keypoints1"]])
        assert ((keypoints > (30, -1)) & (keypoints < SIZE)).all()
    before = files_in(out)
    pairs(*options)
    assert files_in(out) == before


@pytest.mark.parametrize("degrees", [-45, 20])
def test_a_tilted_picture_maps_back_to_the_stored_pixels(degrees):
    """The view is shrunk and mirrored, as EXIF may ask."""
    y, x = np.mgrid[:300, :400]
    spot = Image.fromarray((255 * np.exp(-((x - 250) ** 2 + (y - 90) ** 2) / 72)).astype(np.uint8)).convert("RGB")
    picture = tilted_picture(spot, x < 300, View((150, 200), np.array([[0, 2, 0.5], [2, 0, 0.5]])), degrees)
    y, x = np.nonzero(picture.allowed)
    stored, weights = np.c_[x, y, np.ones(len(x))] @ picture.to_image.T, np.asarray(picture.pixels)[y, x, 0]
    assert np.average(stored, 0, weights) == pytest.approx((250, 90), abs=0.1)
    assert stored.min() > 10
    assert 290 < stored[:, 0].max() < 299


def test_an_upright_sequence_needs_no_previews_and_a_turned_one_is_still_found(pairs, fly, out, monkeypatch):
    names = fly([0])
    calls, extract = [], Client.extract
    monkeypatch.setattr(Client, "extract", lambda *given, **named: calls.append(named) or extract(*given, **named))
    pairs("--sequential=2")
    assert ["resize" in named for named in calls] == [False] * len(names)
    names = fly([0, 180])
    pairs("--sequential=2", "--overwrite")
    assert summary_of(out)["angles"] == {name: 180 * int(name[0]) for name in names}


def test_an_upright_set_gives_the_same_matches_for_one_small_extraction_more(
    pairs, url, fly, out, tmp_path, monkeypatch
):
    names = fly([0, 5])
    calls, extract = [], Client.extract
    monkeypatch.setattr(Client, "extract", lambda *given, **named: calls.append(named) or extract(*given, **named))
    pairs("--nearby=3")
    assert sorted("resize" in named for named in calls) == [False] * len(names) + [True] * len(names)
    run_pairs(url, tmp_path / "photos", tmp_path / "plain", *OPTIONS, "--nearby=3", "--rotation=none")
    turned, plain = files_in(out), files_in(tmp_path / "plain")
    assert [json.loads(one.pop("run.json"))["settings"]["rotation"] for one in (turned, plain)] == ["auto", "none"]
    assert turned == plain


def test_a_stored_turn_never_changes_and_a_listed_one_wins(pairs, fly, out, tmp_path, greys):
    fly([90])
    pairs("--exhaustive", "--format=hloc")
    # The newcomers are more, and still it is they who turn.
    fly([90, 0, 0])
    assert "Replaced" not in pairs("--nearby=3", "--format=hloc").stderr
    assert [*summary_of(out)["turns"].values()] == [0] * 3 + [1] * 6
    save_aerial(tmp_path / "new/q.jpg", greys[0], (350, 250), 180, SIZE)
    pairs("--similar=2", "--queries", tmp_path / "new", "--format=hloc")
    assert (summary_of(out)["turns"]["new/q.jpg"], summary_of(out)["verified_pairs"]) == (3, 2)

    (tmp_path / "list.txt").write_text("0-0.jpg 1-0.jpg 2 0\n0-1.jpg 0-2.jpg\n0-1.jpg 0-0.jpg")
    pairs("--pairs", tmp_path / "list.txt", "--out", tmp_path / "listed")
    assert summary_of(tmp_path / "listed")["turns"] == {"0-0.jpg": 2, "1-0.jpg": 0, "0-1.jpg": 2, "0-2.jpg": 2}


def test_an_overwrite_that_stops_before_its_backup_leaves_the_turns(pairs, fly, out, monkeypatch):
    fly([90])
    pairs("--exhaustive", "--format=hloc")
    fly([90, 0, 0])
    with monkeypatch.context() as patch:
        patch.setattr(OverwritePlan, "clear", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
        pairs("--nearby=3", "--format=hloc", "--overwrite", status=1)
    assert "Replaced" not in pairs("--nearby=3", "--format=hloc").stderr
    assert [*summary_of(out)["turns"].values()] == [0] * 3 + [1] * 6
    pairs("--nearby=3", "--format=hloc", "--overwrite")
    pairs("--nearby=3", "--format=hloc")
    assert [*summary_of(out)["turns"].values()] == [3] * 3 + [0] * 6


@pytest.mark.parametrize(("count", "is_tried"), [(8, True), (9, False)])
def test_sift_is_spared_two_large_scenes(builds, greys, out, tmp_path, monkeypatch, count, is_tried):
    noise = np.random.default_rng(0).integers(0, 256, (60, 90), np.uint8)
    other = np.asarray(Image.fromarray(noise).resize((720, 480), Image.Resampling.BICUBIC))
    for (name, ground), step in product({"a": greys[0], "b": other}.items(), range(count)):
        save_aerial(tmp_path / "photos" / f"{name}{step}.jpg", ground, (250 + 10 * step, 210), 0, SIZE)
    tried, between = [], SiftAngles.between
    monkeypatch.setattr(
        SiftAngles, "between", lambda self, pairs, views: tried.extend(pairs) or between(self, pairs, views)
    )
    which = *OPTIONS, "--repository", builds.of(MODEL).repository
    assert matchserve_here("pairs", tmp_path / "photos", "--exhaustive", "--out", out, *which).returncode == 0
    assert bool(tried) == is_tried


def test_a_folder_made_with_the_earlier_defaults_keeps_them(url, fly, out, tmp_path, client):
    fly([0, 180])
    arguments = url, tmp_path / "photos", out, f"--model={MODEL}", "--sequential=1", "--format=colmap"
    default = client.describe(MODEL).max_keypoints
    run_pairs(*arguments, f"--max-keypoints={default}", "--rotation=none")
    # An earlier release recorded only the settings that it was given.
    with closing(sqlite3.connect(out / STORE)) as connection, connection:
        connection.execute("UPDATE recipe SET facts = json_set(facts, '$.settings', json('{}'))")
    before = (out / "database.db").read_bytes()
    assert f"keeps them: {default} keypoints and --rotation none" in run_pairs(*arguments).stderr
    assert (out / "database.db").read_bytes() == before
    assert "the default --rotation" in run_pairs(*arguments, "--rotation=auto", status=2).stderr
    run_pairs(*arguments, "--overwrite")
    assert summary_of(out)["settings"].items() >= {"max_keypoints": 4096, "rotation": "auto"}.items()


def test_killed_in_each_stage_and_resumed(url, fly, out, tmp_path):
    (tmp_path / "masks").mkdir()
    for name in fly([0, 180, 90]):
        Image.fromarray(np.tile(np.arange(SIZE[0]) > 30, (SIZE[1], 1))).save(tmp_path / "masks" / f"{name}.png")
    (tmp_path / "new").mkdir()
    (tmp_path / "photos/1-1.jpg").rename(tmp_path / "new/q.jpg")
    ways = "--similar=2", "--nearby=2", "--masks", tmp_path / "masks", "--format=colmap", "--in-flight=1"
    # The stops are among the previews, among the trials of turns, and then in the run with queries.
    stops = [(f"{MODEL}~direct", 25), (f"{MODEL}_matcher", 15), (f"{MODEL}_matcher", 3)]
    for more, own_stops in ((), stops[:2]), (("--queries", tmp_path / "new"), stops[2:]):
        run_pairs(url, tmp_path / "photos", tmp_path / "unbroken", *OPTIONS, *ways, *more)
        command = [*COMMAND, "pairs", tmp_path / "photos", f"--url={url}", "--out", out, *OPTIONS, *ways, *more]
        for model, requests in own_stops:
            kill_after(command, url, model, requests)
        run_pairs(url, tmp_path / "photos", out, *OPTIONS, *ways, *more)
        assert files_in(out) == files_in(tmp_path / "unbroken")


def test_eval_turns_a_photo_only_when_asked(url, room, tmp_path):
    (first, pose0), (second, pose1) = list(room[1].items())[2:4]
    Image.open(room[0] / first).save(tmp_path / first)
    Image.open(room[0] / second).rotate(180).save(tmp_path / second)
    pose = np.diag([-1, -1, 1, 1]) @ pose1 @ np.linalg.inv(pose0)
    numbers = [*scene.CAMERA.flat, *scene.CAMERA.flat, *pose.flat]
    (tmp_path / "pairs.txt").write_text(" ".join(map(str, [first, second, 0, 0, *numbers])))
    arguments = "eval", tmp_path, "--pairs", tmp_path / "pairs.txt", f"--url={url}", *OPTIONS, "--json"
    plain, turned = (json.loads(matchserve_here(*arguments, *more).stdout) for more in ([], ["--rotation=auto"]))
    assert [report["per_pair"][0]["turns"] for report in (plain, turned)] == [0, 2]
    assert turned["precision"] > 70 > 35 > plain["precision"]


@given(st.floats(-179, 179), st.floats(0.6, 1.6))
@settings(max_examples=20)
def test_the_angle_is_found_among_mostly_wrong_matches(degrees, zoom):
    random = np.random.default_rng(0)
    cosine, sine = zoom * np.cos(np.radians(degrees)), zoom * np.sin(np.radians(degrees))
    points = random.uniform(0, 600, (300, 2))
    # Anticlockwise on the screen takes a point on the right upwards, to a smaller y.
    turned = (points - 300) @ np.array([[cosine, -sine], [sine, cosine]]) + 300 + random.normal(0, 2, (300, 2))
    turned[80:] = random.uniform(0, 600, (220, 2))
    angle = fit_angle(points, turned, 600)
    assert abs(wrapped(angle.degrees - degrees)) < 2
    assert 70 <= angle.support < 90
    # As few as chance aligns among this many count for nothing.
    assert fit_angle(points[40:], turned[40:], 600).support == 0


def test_false_matches_of_an_upside_down_photo_lose_to_the_true_ones():
    assert clear_winner([Angle(2, 74), Angle(0, 0), Angle(178, 300), Angle(0, 5)]).degrees == 178
    assert clear_winner([Angle(2, 74), Angle(178, 80)]) is None
    assert clear_winner([Angle(44, 74), Angle(46, 80)]).support == 80


@given(st.floats(0, 360), st.integers(0, 99))
@settings(max_examples=20)
def test_turns_survive_wrong_angles_at_any_heading(heading, seed):
    random = np.random.default_rng(seed)
    true = {
        f"{x}{y}": heading + 90 * random.integers(4) + random.uniform(-12, 12) for x, y in product(range(5), repeat=2)
    }
    near = [
        (a, b)
        for a, b in product(true, true)
        if a < b and all(abs(int(i) - int(j)) < 2 for i, j in zip(a, b, strict=True))
    ]
    angles = {(a, b): Angle(wrapped(true[b] - true[a]), 60) for a, b in near}
    for index in random.choice(len(near), 4):
        angles[near[index]] = Angle(wrapped(angles[near[index]].degrees + 180), 25)
    chosen = choose_angles(list(true), ["22"], angles, near, can_tilt=False)
    assert chosen["22"] == 0
    assert {degrees % 90 for degrees in chosen.values()} == {0}
    assert max(abs(wrapped(true[name] + chosen[name] - true["22"])) for name in true) < 25


@given(st.integers(0, 99))
@settings(max_examples=20)
def test_scattered_headings_are_brought_together_despite_a_wrong_angle(seed):
    random = np.random.default_rng(seed)
    true = {str(index): random.uniform(0, 360) for index in range(20)}
    near = [(a, b) for a, b in product(true, true) if 0 < int(b) - int(a) <= 4]
    angles = {(a, b): Angle(wrapped(true[b] - true[a] + random.normal(0, 2)), 60) for a, b in near}
    angles["8", "12"] = Angle(wrapped(angles["8", "12"].degrees + 180), 55)
    chosen = choose_angles(list(true), [], angles, near)
    assert max(abs(wrapped(true[b] + chosen[b] - true[a] - chosen[a])) for a, b in near) < 22


def test_a_walk_round_an_object_is_left_upright_but_for_the_photo_that_is_turned():
    """Seen from above, the ground turns a little from each photo to the next, and that adds up."""
    names = list(map(str, range(36)))
    near = [(names[index], names[(index + step) % 36]) for index in range(36) for step in (1, 2, 3)]
    angles = {(a, b): Angle(5 + 90 * ((b == "7") - (a == "7")), 80) for a, b in near[::3]}
    assert choose_angles(names, [], angles, near) == dict.fromkeys(names, 0) | {"7": 270}


def test_drift_along_a_walk_tilts_no_photo_towards_one_that_only_looks_alike():
    names = list(map(str, range(19)))
    likely = [(a, b) for a, b in product(names, names) if int(a) < int(b)]
    near = [(a, b) for a, b in likely if int(b) - int(a) <= 2]
    angles = {(a, b): Angle(3 * (int(b) - int(a)) + 90 * ((b == "7") - (a == "7")), 200) for a, b in near}
    assert choose_angles(names, [], angles, likely) == dict.fromkeys(names, 0) | {"7": 270}


def test_a_false_pair_between_two_scenes_tilts_neither():
    scenes = [[f"{letter}{index}" for index in range(12)] for letter in "ab"]
    names = [*scenes[0], *scenes[1]]
    near = [(own[first], own[second]) for own in scenes for first in range(12) for second in range(first + 1, 12)]
    angles = {(a, b): Angle(180 * ((b == "b5") - (a == "b5")), 200) for a, b in near} | {("a0", "b0"): Angle(-44, 40)}
    assert choose_angles(names, [], angles, [*near, *product(*scenes)]) == dict.fromkeys(names, 0) | {"b5": 180}
