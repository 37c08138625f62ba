"""SIFT's ranking, beside what OpenCV gives in one pass."""

import cv2
import numpy as np
import pytest

from matchserve_runtime.extractors.sift import BY_AREA, DETECTORS
from matchserve_runtime.settings import Settings

WORTH = {"sift": lambda point: point.response, BY_AREA: lambda point: point.response * point.size**2}


def extract(image, limit, mask=None, detector=BY_AREA):
    return DETECTORS[detector].extract(image, Settings(limit, 0.01, 0.2), mask)


@pytest.mark.parametrize("detector", DETECTORS)
@pytest.mark.parametrize("limit", [1, 20, 8192])
def test_the_best_have_opencvs_descriptors_at_any_limit(small, detector, limit):
    points, descriptors = cv2.SIFT_create(contrastThreshold=0.01).detectAndCompute(small[0], None)
    best = sorted(range(len(points)), key=lambda index: (-WORTH[detector](points[index]), points[index].angle))[:limit]
    found = extract(small[0], limit, detector=detector)
    np.testing.assert_array_equal(found.keypoints + 0.25, [points[index].pt for index in best])
    roots = np.sqrt(descriptors / descriptors.sum(axis=1, keepdims=True))
    np.testing.assert_allclose(found.descriptors.T, roots[best], atol=1e-6)
    assert (np.diff(found.scores) <= 0).all()


def test_harsh_fine_detail_does_not_take_every_place(small):
    twigs = cv2.resize(np.random.default_rng(0).integers(0, 2, (72, 60), np.uint8) * 255, (180, 216))
    image = np.hstack([small[0] // 3 + 80, twigs])
    by_contrast, by_area = ((extract(image, 300, detector=name).keypoints[:, 0] < 310).sum() for name in DETECTORS)
    assert by_contrast < 3 and by_area > 20


def test_a_mask_applies_before_the_best_are_chosen(small):
    mask = np.zeros(small[0].shape, bool)
    assert len(extract(small[0], 50, mask)) == 0
    mask[:, 200:] = True
    every = extract(small[0], 8192)
    expected, found = every[every.keypoints[:, 0] >= 199.5][:50], extract(small[0], 50, mask)
    assert len(found) == 50
    np.testing.assert_array_equal(found.keypoints, expected.keypoints)
    np.testing.assert_array_equal(found.descriptors, expected.descriptors)


@pytest.mark.parametrize("shape", [(1, 1), (3, 500), (64, 64)])
def test_a_blank_or_tiny_image_has_no_keypoints(shape):
    assert extract(np.zeros(shape, np.uint8), 50).descriptors.shape == (128, 0)
