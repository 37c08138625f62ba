"""COLMAP's verification, less the pairs that it would accept by chance and the inliers that are loose."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matchserve.consensus import sampson_errors
from matchserve.interop.colmap_database import USELESS_CONFIGS
from matchserve.interop.colmap_geometry import COLMAP_FEWEST_TRIALS, COLMAP_PIXELS, pycolmap, two_view_geometry
from matchserve.photo_sets.formats import Side, show_overlap
from matchserve.photo_sets.report import verification
from matchserve.results import Floats

# COLMAP spends ten times as long on matches that are all wrong as on good ones, and then accepts some by chance.
# So it is spared the pairs where a quick search, as long as its own, finds no more agreement than chance gives.
SCREENING_ITERATIONS, CHANCE_INLIERS = 10_000, 12
# A network can give thousands of matches that are nearly all right, and each sample is tested on them all.
# From this many, the search may end after so few samples, if it has COLMAP's confidence by then.
MANY_MATCHES, FEWEST_TRIALS = 500, 10
# A fundamental matrix describes these models well enough for that.
NEARLY_PINHOLE = ("SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "FULL_OPENCV")
# The median error of normal noise is 0.6745 deviations.
LOOSE_DEVIATIONS, MEDIAN_IN_DEVIATIONS = 3, 0.6745
# Most matches lie within a fraction of a pixel, and the loose ones bend the poses. A network's are dropped from
# calibrated and uncalibrated pairs that have some to spare, but never within this share of the tolerance.
EPIPOLAR_CONFIGS, FEWEST_TO_TRIM, LEAST_SHARE_TO_TRIM = (2, 3), 100, 0.25
# Without focal lengths, the geometry of a facade can bend to take in SIFT's matches between different windows.
# Trimming would keep those, so such a pair is fitted again more tightly, down to this share of the tolerance.
FEWEST_TO_REFIT, LEAST_SHARE_TO_REFIT = 30, 0.5


def verified(
    first: Side,
    second: Side,
    cameras: Sequence[pycolmap.Camera],
    keypoints: Sequence[NDArray[Any]],
    matches: NDArray[Any],
    confidence: Floats,
) -> pycolmap.TwoViewGeometry:
    def points_of(some: NDArray[Any]) -> tuple[Floats, Floats]:
        return keypoints[0][some[:, 0]], keypoints[1][some[:, 1]]

    tolerance = max(first.tolerance, second.tolerance)
    are_pinholes = all(camera.model.name in NEARLY_PINHOLE for camera in cameras)
    if verification.IS_POSSIBLE and are_pinholes and _is_chance(*points_of(matches), confidence, tolerance):
        return two_view_geometry(cameras, keypoints, matches[:0])
    trials = FEWEST_TRIALS if first.is_learned and len(matches) >= MANY_MATCHES else COLMAP_FEWEST_TRIALS
    geometry = two_view_geometry(cameras, keypoints, matches, fewest_trials=trials)
    fitting = geometry.inlier_matches
    points = points_of(fitting)
    if len(fitting) and not show_overlap(first, second, *points, confidence[np.isin(matches[:, 0], fitting[:, 0])]):
        return two_view_geometry(cameras, keypoints, matches[:0])
    if not are_pinholes or int(geometry.config) in USELESS_CONFIGS or geometry.F is None or not geometry.F.any():
        return geometry
    if first.is_learned:
        if int(geometry.config) in EPIPOLAR_CONFIGS:
            geometry.inlier_matches = fitting[close_fits(*points, geometry.F, LEAST_SHARE_TO_TRIM * tolerance)]
    elif len(fitting) >= FEWEST_TO_REFIT and not all(camera.has_prior_focal_length for camera in cameras):
        pixels = _loose_from(sampson_errors(*points, geometry.F), LEAST_SHARE_TO_REFIT * tolerance)
        if pixels < COLMAP_PIXELS:
            tighter = two_view_geometry(cameras, keypoints, matches, pixels)
            if 2 * len(tighter.inlier_matches) >= len(fitting) and int(tighter.config) not in USELESS_CONFIGS:
                return tighter
    return geometry


def close_fits(points0: Floats, points1: Floats, fundamental: NDArray[np.float64], least: float) -> NDArray[np.bool_]:
    """Which inliers have a Sampson error within three of the pair's own deviations, or within `least` pixels."""
    if len(points0) < FEWEST_TO_TRIM:
        return np.ones(len(points0), bool)
    errors = sampson_errors(points0, points1, fundamental)
    return errors <= _loose_from(errors, least)


def _is_chance(points0: Floats, points1: Floats, confidence: Floats, tolerance: float) -> bool:
    # Chance gives dozens among the hundreds of matches of nearest neighbours, so those get the full test.
    is_many = len(points0) >= verification.MOST_TESTED // 2
    pixels = max(tolerance, 0 if is_many else COLMAP_PIXELS)
    fit = verification.quick_fit(points0, points1, confidence, pixels, SCREENING_ITERATIONS)
    return not (fit.holds if is_many else fit.agreeing > CHANCE_INLIERS)


def _loose_from(errors: NDArray[np.float64], least: float) -> float:
    return max(least, LOOSE_DEVIATIONS * float(np.median(errors)) / MEDIAN_IN_DEVIATIONS)
