"""Real photos and features to try a user's models on."""

from dataclasses import replace

import cv2
import numpy as np

from matchserve_builder import reference
from matchserve_runtime.arrays import Array
from matchserve_runtime.checks import agreement
from matchserve_runtime.exports.dense import unit_columns
from matchserve_runtime.extractors.sift import DESCRIPTOR_WIDTH, RootSift
from matchserve_runtime.features import Features

# Each view holds about this many keypoints at its own size.
KEYPOINTS_IN_A_VIEW = 2048
# How far a copied keypoint moves in the ranking, the norms of its noise, and the share that is not copied.
RANK_CHANGE, NOISE, UNMATCHED = 20, (0.1, 0.7), 0.25


def views(keypoints: int = 0) -> list[Array]:
    """Two RGB views of one scene, large enough to hold this many keypoints."""
    scale = 2 if keypoints > KEYPOINTS_IN_A_VIEW else 1
    return [cv2.resize(view, None, fx=scale, fy=scale) for view in reference.views(colour=True)]


def stand_in_features(images: list[Array], width: int, count: int) -> list[Features]:
    """For a matcher that comes without its extractor: SIFT, centred and turned into unit vectors of its width.

    Weights trained on another detector match little of that between real views. So most of the second view is a
    moved copy of the first, with more or less noise, and the rest is its own and has no partners.
    """
    random = np.random.default_rng(0)
    found = [RootSift().extract(image, replace(agreement.SETTINGS, max_keypoints=count)) for image in images]
    mean = np.hstack([features.descriptors for features in found]).mean(axis=1, keepdims=True)
    size = max(width, DESCRIPTOR_WIDTH)
    rotation = np.linalg.qr(random.standard_normal((size, size)))[0][:width, :DESCRIPTOR_WIDTH]
    length = min(map(len, found))
    first, second = (replace(one, descriptors=_unit(rotation @ (one.descriptors - mean)))[:length] for one in found)

    copy = first[np.argsort(np.arange(length) + random.normal(0, RANK_CHANGE, length))]
    noise = _unit(random.standard_normal((width, length))) * random.uniform(*NOISE, length)
    turn = cv2.getRotationMatrix2D((second.image_size[0] / 2, second.image_size[1] / 2), 6, 0.75)
    is_own = random.random(length) < UNMATCHED
    keypoints = np.where(is_own[:, None], second.keypoints, cv2.transform(copy.keypoints[None], turn)[0])
    descriptors = np.where(is_own, second.descriptors, _unit(copy.descriptors + noise))
    # Learned detectors' scores are mostly probabilities, and SIFT's are far smaller.
    scores = first.scores / first.scores.max() / 2
    return [replace(first, scores=scores), Features(keypoints, scores, descriptors, second.image_size)]


def _unit(columns: Array) -> Array:
    return unit_columns(columns).astype(np.float32)
