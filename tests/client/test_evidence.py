"""Photos of different fields do not overlap, however well a learned matcher's guesses fit one matrix."""

from itertools import chain

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import matchserve
from matchserve.evidence import is_convincing
from support.in_process import matchserve_here
from support.sets import copy_photos, summary_of

MODEL, KEYPOINTS = "lightglue-aliked", 2048
NEIGHBOURS = ["IMG_0466.jpg", "IMG_0467.jpg"]
# By their GPS these were taken over 200 m apart, and a photo spans about 100.
STRANGERS = [["IMG_0452.jpg", "IMG_0469.jpg"], ["IMG_0467.jpg", "IMG_0473.jpg"]]
PAIRS = [NEIGHBOURS, *STRANGERS]


@pytest.fixture
def fields(data, tmp_path):
    return copy_photos(data / "sets/seneca/images", tmp_path / "fields", sorted(set(chain(*PAIRS))))


def test_verify_finds_no_geometry_between_them(builds, fields, monkeypatch):
    with matchserve.load(MODEL, repository=builds.of(MODEL).repository) as matcher:
        features = {path.name: matcher.extract(path, max_keypoints=KEYPOINTS) for path in fields.iterdir()}
        true, *false = (matcher.match_features(features[first], features[second]) for first, second in PAIRS)
    assert true.verify("fundamental", threshold=3)
    assert not any(matches.verify("fundamental", threshold=3) for matches in false)
    monkeypatch.setattr("matchserve.evidence.PLENTY", 0)
    assert any(matches.verify("fundamental", threshold=3) for matches in false)


@pytest.mark.parametrize("form", ["hloc", "colmap"])
def test_pairs_does_not_join_them(builds, fields, tmp_path, monkeypatch, form):
    listed = tmp_path / "pairs.txt"
    listed.write_text("".join(f"{first} {second}\n" for first, second in PAIRS))

    def groups(*more):
        model = f"--model={MODEL}", "--repository", builds.of(MODEL).repository, f"--max-keypoints={KEYPOINTS}"
        way = "--pairs", listed, "--rotation=none", f"--format={form}"
        result = matchserve_here("pairs", fields, "--out", tmp_path / "out", *model, *way, *more)
        assert result.returncode == 0, result.stderr
        return summary_of(tmp_path / "out")["groups"]

    assert groups() == [NEIGHBOURS]
    monkeypatch.setattr("matchserve.evidence.PLENTY", 0)
    assert len([*chain(*groups("--overwrite"))]) > len(NEIGHBOURS)


@given(st.integers(0, 10**6), st.integers(15, 50), st.sampled_from([1, 2.5, 6]))
@settings(max_examples=30)
def test_few_inliers_need_confidence_or_exactness(seed, count, pixel_size):
    random = np.random.default_rng(seed)
    points = random.uniform(0, 1000, (count, 2))
    exact = points @ random.normal(np.eye(2), 0.2) + random.normal(0, 0.3, points.shape)
    rough = exact + random.normal(0, 50, points.shape)

    def convinces(partners, confidence):
        return is_convincing(points * pixel_size, partners * pixel_size, np.full(count, confidence), pixel_size, 15)

    assert convinces(exact, 0.2)
    assert convinces(rough, 0.9)
    assert not convinces(rough, 0.2)
