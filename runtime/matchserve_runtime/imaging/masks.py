"""Where a mask allows keypoints: as in COLMAP, wherever it is not zero. The client uses this, so it needs only NumPy.

Messages have no subject, which the caller puts in front.
"""

import numpy as np

from matchserve_runtime.arrays import Array
from matchserve_runtime.errors import BadInput

# By the number of channels, how many hold colour. Any other is alpha.
COLOUR_CHANNELS = {1: 1, 2: 1, 3: 3, 4: 3}


def allowed_by(pixels: Array) -> Array:
    """True where (height, width) or (height, width, channels) pixels of any depth are neither black nor transparent."""
    if pixels.dtype.kind not in "bfiu":
        raise BadInput(f"has {pixels.dtype} pixels; give booleans, integers or floats")
    if pixels.dtype.kind == "f" and np.isnan(pixels).any():
        raise BadInput("has NaN pixels; give 0 where no keypoint may lie")
    if pixels.ndim == 2:
        return np.asarray(pixels != 0)
    colours = COLOUR_CHANNELS[pixels.shape[2]]
    allowed = np.logical_or.reduce([pixels[:, :, channel] != 0 for channel in range(colours)])
    # Some programs write a fourth channel that they leave empty.
    if colours == pixels.shape[2] or (visible := pixels[:, :, colours] != 0).all() or not visible.any():
        return np.asarray(allowed)
    if not (allowed := allowed & visible).any():
        raise BadInput(
            "is black wherever it is not transparent, which could mean either part; "
            "save it without transparency, white where keypoints may lie and black elsewhere"
        )
    return np.asarray(allowed)
