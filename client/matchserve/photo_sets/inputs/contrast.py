"""Raises the contrast of faint photos. ALIKED's descriptors depend on it, and LightGlue then finds no match at all."""

import numpy as np
from PIL import Image, ImageStat

from matchserve.results import Features

# ALIKED's median score is about 0.6 on a building, and 0.02 on a bare field.
FAINT_SCORE = 0.15
# Of the grey levels. A small gain is not worth a second extraction, and a large one shows only noise.
WANTED_DEVIATION, LEAST_GAIN, MOST_GAIN = 45, 1.5, 4
MIDDLE = 128


def has_faint_scores(features: Features) -> bool:
    return len(features) > 0 and float(np.median(features.scores)) < FAINT_SCORE


def stretched(photo: Image.Image) -> Image.Image:
    """The very same RGB picture, if it has contrast enough."""
    gain = min(WANTED_DEVIATION / max(ImageStat.Stat(photo.convert("L")).stddev[0], 1), MOST_GAIN)
    if gain < LEAST_GAIN:
        return photo
    levels = MIDDLE + gain * (np.arange(256) - np.array(ImageStat.Stat(photo).mean)[:, None])
    return photo.point(np.rint(levels).clip(0, 255).astype(int).ravel().tolist())
