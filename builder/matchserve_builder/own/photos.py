"""Real photos and features to try a user's models on."""

from dataclasses import replace

import cv2
import numpy as np

from matchserve_builder import reference
from matchserve_runtime import check
from matchserve_runtime.arrays import Array
from matchserve_runtime.extractors.sift import DESCRIPTOR_WIDTH, RootSift
from matchserve_runtime.features import Features

# About what each view holds at its own size.
KEYPOINTS_IN_A_VIEW = 2048


def views(keypoints: int = 0) -> list[Array]:
    """Two RGB views of one scene, large enough to hold this many keypoints."""
    scale = 2 if keypoints > KEYPOINTS_IN_A_VIEW else 1
    return [cv2.resize(view, None, fx=scale, fy=scale) for view in reference.views(colour=True)]


def stand_in_features(images: list[Array], width: int, count: int) -> list[Features]:
    """For a matcher that comes without its extractor: SIFT, centred and turned into unit vectors of its width.

    Learned matchers mostly compare descriptors with each other, so they find real matches in these too.
    """
    found = RootSift().extract([(image, replace(check.SETTINGS, max_keypoints=count)) for image in images])
    mean = np.hstack([features.descriptors for features in found]).mean(axis=1, keepdims=True)
    size = max(width, DESCRIPTOR_WIDTH)
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((size, size)))[0][:width, :DESCRIPTOR_WIDTH]
    turned = [(rotation @ (features.descriptors - mean)).astype(np.float32) for features in found]
    return [
        replace(features, descriptors=descriptors / np.linalg.norm(descriptors, axis=0))
        for features, descriptors in zip(found, turned, strict=True)
    ]
