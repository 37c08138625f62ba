"""`verify` finds the inliers that are there, whatever the order of the matches."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import matchserve
from matchserve.consensus import CONFIDENCE, MOST_ITERATIONS, Fitter
from matchserve.geometry import estimate

CAMERA = np.diag([900.0, 900, 1])


def on_the_drone_pair(builds, data, model):
    with matchserve.load(model, repository=builds.of(model).repository) as matcher:
        return matcher.match(*(data / f"camera/drone-{name}.jpg" for name in "ab"), rotation="none")


def counts_in_40_orders(matches):
    random = np.random.default_rng(0)
    orders = (random.permutation(len(matches)) for _ in range(40))
    pairs = ((matches.points0[order], matches.points1[order]) for order in orders)
    return [estimate("fundamental", *pair, None, matches.pixel_size).num_inliers for pair in pairs]


def test_the_order_of_a_real_pairs_matches_hardly_matters(builds, data, monkeypatch):
    """Its trees give many matches that are a few pixels off."""
    matches = on_the_drone_pair(builds, data, "lightglue-aliked")
    refined = counts_in_40_orders(matches)
    assert min(refined) >= 0.98 * max(refined) > 300
    monkeypatch.setattr("matchserve.consensus.REFIT_REACHES", ())
    assert min(counts_in_40_orders(matches)) < 0.95 * max(refined)


def test_refits_seldom_stay_at_a_second_best_matrix(builds, data, monkeypatch):
    """DISK's few matches there fit two matrices, one of which has 5% fewer inliers."""
    matches = on_the_drone_pair(builds, data, "lightglue-disk")
    refined = np.array(counts_in_40_orders(matches))
    monkeypatch.setattr("matchserve.consensus.REFIT_REACHES", (3,) * 8)
    only_near, enough = np.array(counts_in_40_orders(matches)), 0.97 * np.median(refined)
    assert np.mean(refined < enough) <= 0.05 < np.mean(only_near < enough)


def noisy_views(seed, is_flat):
    random = np.random.default_rng(seed)
    points = np.c_[random.uniform(-2, 2, (150, 2)), np.full(150, 5) if is_flat else random.uniform(4, 8, 150)]
    moved = points @ cv2.Rodrigues(random.normal(0, 0.1, 3))[0] + (1, 0.2, 0.3)
    views = ((x @ CAMERA)[:, :2] / x[:, 2:] for x in (points, moved))
    return [(view + random.standard_t(2, view.shape)).astype(np.float32) for view in views]


@pytest.mark.parametrize("kind", ["homography", "fundamental", "essential"])
@given(st.integers(0, 999))
def test_inliers_are_opencvs_and_a_refit_is_never_worse(kind, seed):
    views = noisy_views(seed, kind == "homography")
    if kind == "essential":
        _, mask = cv2.findEssentialMat(*views, CAMERA, cv2.USAC_MAGSAC, CONFIDENCE, 3, MOST_ITERATIONS)
    else:
        find = cv2.findHomography if kind == "homography" else cv2.findFundamentalMat
        _, mask = find(*views, cv2.USAC_MAGSAC, 3, confidence=CONFIDENCE, maxIters=MOST_ITERATIONS)
    fitter = Fitter(kind, *views, 3, np.array([CAMERA, CAMERA]) if kind == "essential" else None)
    first = fitter.fit()
    # OpenCV measures in fp32.
    is_clear = abs(first.errors - 1) > 1e-3
    np.testing.assert_array_equal(first.inliers[is_clear], mask.ravel()[is_clear])
    assert 0 < first.inliers.sum() < 150
    assert fitter.refined(first, lambda _: True).cost <= first.cost
    assert fitter.refined(first, lambda _: False) is first
