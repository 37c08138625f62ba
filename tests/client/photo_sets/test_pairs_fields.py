"""Fields are hard: bare ones are faint, and over rows of crops small previews give false angles."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance

from matchserve.photo_sets.inputs import contrast
from matchserve.photo_sets.output.store import STORE
from matchserve.photo_sets.rotation.angles import wrapped
from support.in_process import matchserve_here
from support.sets import copy_photos, index_of, summary_of

MODEL = "lightglue-aliked"


@pytest.mark.parametrize(("numbers", "degrees"), [((455, 456), 130), ((467, 470), 124)])
def test_fields_whose_previews_give_no_angle_get_one_from_sift(builds, data, out, tmp_path, numbers, degrees):
    """The aircraft turned between these photos, which overlap only at an edge."""
    first, second = names = [f"IMG_{number:04}.jpg" for number in numbers]
    folder = copy_photos(data / "sets/seneca/images", tmp_path / "photos", names)
    which = "--model=xfeat", "--repository", builds.of("xfeat").repository
    result = matchserve_here("pairs", folder, "--exhaustive", "--out", out, *which)
    assert result.returncode == 0, result.stderr
    angles = summary_of(out)["angles"]
    assert abs(wrapped(angles[second] - angles[first] - degrees)) <= 15


def test_faint_ground_fills_the_count_of_keypoints(builds, data, out, tmp_path):
    """One small part has contrast, since with no keypoint over its threshold ALIKED would lower that itself."""
    (folder := tmp_path / "photos").mkdir()
    with Image.open(data / "sets/seneca/images/IMG_0447.jpg") as photo:
        faint = ImageEnhance.Contrast(photo).enhance(0.05)
        faint.paste(photo.crop((300, 300, 340, 340)), (300, 300))
    for name, left in ("a.png", 0), ("b.png", 200):
        faint.crop((left, 0, left + 640, 480)).save(folder / name)
    which = f"--model={MODEL}", "--repository", builds.of(MODEL).repository, "--max-keypoints=512", "--rotation=none"

    def matches(output, *options):
        result = matchserve_here("pairs", folder, "--exhaustive", "--out", output, *which, *options)
        assert result.returncode == 0, result.stderr
        with np.load(index_of(output)["a.png", "b.png"]) as pair:
            return len(pair["keypoints0"]), summary_of(output)["matches"]

    (count, ours), (authors_count, authors) = matches(out), matches(tmp_path / "authors", "--keypoint-threshold=0.2")
    assert (count, authors_count < 256) == (512, True)
    assert ours > 2 * authors


@pytest.mark.parametrize(("model", "own", "low"), [(MODEL, 0.2, 0.01), ("superglue-outdoor", 0.005, 0.0002)])
def test_a_folder_made_at_the_models_own_threshold_keeps_it(builds, data, out, tmp_path, model, own, low):
    (folder := tmp_path / "photos").mkdir()
    with Image.open(data / "sets/seneca/images/IMG_0447.jpg") as photo:
        for name, left in ("a.png", 0), ("b.png", 60):
            photo.crop((left, 0, left + 320, 240)).save(folder / name)
    which = f"--model={model}", "--repository", builds.of(model).repository, "--rotation=none"

    def run(*options):
        result = matchserve_here("pairs", folder, "--exhaustive", "--out", out, *which, *options)
        assert result.returncode == 0, result.stderr
        return result.stderr, summary_of(out)

    _, first = run(f"--keypoint-threshold={own}")
    # An earlier release recorded only the settings that it was given.
    with closing(sqlite3.connect(out / STORE)) as connection, connection:
        connection.execute("UPDATE recipe SET facts = json_remove(facts, '$.settings.keypoint_threshold')")
    notes, again = run()
    assert f"keeps them: a keypoint threshold of {own}." in notes
    assert (again["settings"]["keypoint_threshold"], again["matches"]) == (pytest.approx(own), first["matches"])
    _, anew = run("--overwrite")
    assert anew["settings"]["keypoint_threshold"] == low
    assert anew["matches"] > first["matches"]


def test_a_faint_photo_gets_more_contrast_and_keeps_its_coordinates(builds, data, out, tmp_path, monkeypatch):
    (folder := tmp_path / "photos").mkdir()
    with Image.open(data / "sets/seneca/images/IMG_0482.jpg") as photo:
        faint = ImageEnhance.Contrast(photo).enhance(0.12)
    for name, left in ("a.png", 0), ("b.png", 150):
        faint.crop((left, 0, left + 480, 360)).save(folder / name)
    which = f"--model={MODEL}", "--repository", builds.of(MODEL).repository, "--max-keypoints=1024", "--rotation=none"

    def right_matches(output):
        result = matchserve_here("pairs", folder, "--exhaustive", "--out", output, *which)
        assert result.returncode == 0, result.stderr
        with np.load(index_of(output)["a.png", "b.png"]) as pair:
            matched = pair["matches"] >= 0
            shifts = pair["keypoints0"][matched] - pair["keypoints1"][pair["matches"][matched]]
        return np.count_nonzero(np.linalg.norm(shifts - (150, 0), axis=1) < 2)

    ours = right_matches(out)
    monkeypatch.setattr(contrast, "FAINT_SCORE", 0)
    as_it_is = right_matches(tmp_path / "plain")
    print(f"{ours} right matches, and {as_it_is} from the photos as they are")
    assert ours > max(200, 2 * as_it_is)


@given(st.integers(0, 255), st.floats(0, 1), st.sampled_from([(1, 1), (40, 30)]))
def test_stretching_keeps_the_order_of_levels_and_leaves_a_vivid_photo_alone(level, spread, size):
    noise = np.random.default_rng(level).uniform(-127, 127, (*size[::-1], 1))
    photo = Image.fromarray((level + spread * noise).clip(0, 255).astype(np.uint8).repeat(3, axis=2))
    before, after = (np.asarray(one)[..., 0].ravel().astype(int) for one in (photo, contrast.stretched(photo)))
    assert (np.diff(after[before.argsort()]) >= 0).all()
    assert np.ptp(after) <= contrast.MOST_GAIN * np.ptp(before) + 1
    if before.std() > 31:
        assert np.array_equal(before, after)
