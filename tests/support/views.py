"""What a detector sees of a file or of stored pixels, as the CPU renders it."""

from types import SimpleNamespace

import numpy as np

from matchserve_runtime.imaging.photos import open_photo
from matchserve_runtime.imaging.views import view_of
from matchserve_runtime.settings import Settings


def _seen(view, pixels):
    return SimpleNamespace(pixels=pixels, image_size=view.image_size, to_image=view.to_image, in_image=view.in_image)


def load_view(content, resize, label, colour=False):
    photo = open_photo(content, Settings(1, 0, 0, resize), label)
    pixels = photo.decode(colour)
    # Staging repeats a grey photo's one channel for a colour model.
    return _seen(photo.view, np.dstack([pixels] * 3) if colour and pixels.ndim == 2 else pixels)


def make_view(stored, orientation, resize, resize_filter="linear"):
    view = view_of(stored.shape[1::-1], orientation, resize, resize_filter)
    return _seen(view, view.render(stored))
