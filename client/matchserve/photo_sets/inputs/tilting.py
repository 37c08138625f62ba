"""Shows the detector a photo at any angle. A server makes only quarter turns, so the client draws this picture."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageStat

from matchserve.results import DEFAULT_LONG_SIDE, Features, View

# A detector takes the photo's own edge for a feature, so no keypoint may lie within this many pixels of it.
BORDER = 6


class TiltedPicture(NamedTuple):
    pixels: Image.Image
    allowed: NDArray[np.bool_]
    # From these pixels to the stored ones.
    to_image: NDArray[np.float64]
    # The corners make the picture larger than the view, and a model may not take more than this on a side.
    longest: int

    @property
    def resize(self) -> int:
        return self.longest if max(self.pixels.size) > self.longest else -1

    def in_photo(self, features: Features, image_size: tuple[int, int]) -> Features:
        """This picture's features as the photo's, with the view in which a matcher must see them."""
        assert features.view
        keypoints = features.keypoints @ self.to_image[:, :2].T + self.to_image[:, 2]
        view = View(features.view.size, self.to_image @ _square(features.view.to_image))
        return replace(features, keypoints=keypoints, image_size=image_size, view=view)


def tilted_picture(stored: Image.Image, mask: NDArray[np.bool_] | None, view: View, degrees: float) -> TiltedPicture:
    """All of `view`, at its own scale, turned anticlockwise. `mask` is in the stored pixels."""
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    turn, own = np.array([[cosine, -sine], [sine, cosine]]), np.array(view.size)
    width, height = np.ceil(abs(turn) @ own - 1e-6).astype(int).tolist()
    to_view = np.c_[turn, (own - 1) / 2 - turn @ [(width - 1) / 2, (height - 1) / 2]]
    to_image = view.to_image @ _square(to_view)

    # An affine transform does not average, so the photo is shrunk first.
    across, down = np.rint(stored.size / view.pixel_size).astype(int).tolist()
    shrunk = stored.resize((across, down), Image.Resampling.BOX) if across < stored.width else stored
    # A plain background of the mean colour makes the faintest edge.
    background = tuple(map(round, ImageStat.Stat(shrunk).mean))

    def drawn(source: Image.Image, resample: Image.Resampling, fill: Any) -> Image.Image:
        # Pillow puts (0, 0) at the corner of the first pixel.
        from_corner = np.c_[to_image[:, :2], to_image @ [-0.5, -0.5, 1] + 0.5]
        matrix = from_corner * np.divide(source.size, stored.size)[:, None]
        return source.transform((width, height), Image.Transform.AFFINE, [*matrix.flat], resample, fillcolor=fill)

    inside = np.zeros((down, across), bool)
    inside[BORDER:-BORDER, BORDER:-BORDER] = True
    if mask is None:
        allowed = np.asarray(drawn(Image.fromarray(inside), Image.Resampling.NEAREST, 0))
    else:
        # A pixel is refused if any part of it is, also where a keypoint is refined to between two pixels.
        refused = Image.fromarray((~mask).astype(np.float32)).resize((across, down), Image.Resampling.BILINEAR)
        refused = Image.fromarray((~inside | (np.asarray(refused) > 0)).astype(np.float32))
        allowed = np.asarray(drawn(refused, Image.Resampling.BILINEAR, 1)) == 0
    pixels = drawn(shrunk, Image.Resampling.BICUBIC, background)
    return TiltedPicture(pixels, allowed, to_image, max(DEFAULT_LONG_SIDE, *view.size))


def _square(affine: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.vstack([affine, [0, 0, 1]])
