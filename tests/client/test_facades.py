"""Rows of windows match upside down too, so many coherent matches do not show that a photo is upright."""

import cv2
import numpy as np
import pytest

import matchserve
from matchserve_runtime.coherence import coherence
from support.in_process import matchserve_here
from support.sets import index_of

pytestmark = pytest.mark.parametrize("model", ["lightglue-aliked", "lightglue-disk"])


@pytest.fixture
def facades(data):
    """Two neighbours, at the size at which their false matches are most."""
    photos = (
        cv2.imread(str(data / f"sets/castle/images/{number:04}.jpg"), cv2.IMREAD_COLOR_RGB) for number in (13, 14)
    )
    return [cv2.resize(photo, (640, 427), interpolation=cv2.INTER_AREA) for photo in photos]


def test_match_turns_a_facade_that_is_upside_down(builds, facades, model):
    first, second = facades
    with matchserve.load(model, repository=builds.of(model).repository) as matcher:
        false, found = (matcher.match(first, np.rot90(second, 2), rotation=way) for way in ("none", "auto"))
        upright = matcher.match(first, second)
    assert not false.is_weak
    assert coherence(false.points0, false.points1).turned < 0.1 * false.num_coherent
    assert (found.turns, upright.turns) == (2, 0)
    np.testing.assert_allclose(found.points1, (639, 426) - upright.points1, atol=1e-3)


def test_pairs_turns_it_too(builds, facades, model, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for index, photo in enumerate(facades):
        cv2.imwrite(str(folder / f"{index}.png"), np.rot90(photo, 2 * index)[..., ::-1])
    which = f"--model={model}", "--repository", builds.of(model).repository, "--max-keypoints=1024"
    result = matchserve_here("pairs", folder, "--sequential=1", "--out", tmp_path / "out", *which)
    assert result.returncode == 0, result.stderr
    (path,) = index_of(tmp_path / "out").values()
    with np.load(path) as saved:
        matched = saved["matches"] >= 0
        shown = coherence(saved["keypoints0"][matched], saved["keypoints1"][saved["matches"][matched]])
    assert shown.turned > max(200, 0.9 * shown.matches)
