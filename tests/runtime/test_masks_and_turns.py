"""A mask keeps keypoints out before the best are chosen, and a turn changes only what the detector sees."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from matchserve_builder.families import PRESETS
from matchserve_builder.reference import InFp32
from matchserve_runtime.errors import BadInput
from matchserve_runtime.imaging.photos import Photo, open_photo
from matchserve_runtime.imaging.views import view_of
from support import authors
from support.image_files import encoded

SIZES = st.tuples(st.integers(1, 40), st.integers(1, 40))


@given(SIZES, st.integers(1, 8), st.integers(-4, 4))
def test_a_turned_view_is_the_view_turned(size, orientation, turns):
    stored = np.random.default_rng(0).integers(0, 256, size[::-1], np.uint8)
    view = view_of(size, orientation)
    seen = view.turned(turns).render(stored)
    assert np.array_equal(seen, np.rot90(view.render(stored), turns))
    ys, xs = np.indices(seen.shape).reshape(2, -1)
    x, y = view.turned(turns).in_image(np.stack([xs, ys], axis=1)).astype(int).T
    assert np.array_equal(stored[y, x], seen.ravel())


@given(SIZES, SIZES, st.integers(1, 8), st.integers(0, 3), st.integers(0, 99))
def test_all_of_an_allowed_pixel_of_the_view_is_allowed_as_stored(size, resize, orientation, turns, seed):
    random = np.random.default_rng(seed)
    mask = random.random(size[::-1]) > 0.1
    photo = replace(Photo.of_pixels(mask), view=view_of(size, orientation, resize)).masked(mask).turned(turns)
    assert photo.mask.shape[::-1] == photo.view.size
    allowed = np.argwhere(photo.mask)[:, ::-1]
    x, y = np.rint(photo.view.in_image(allowed + random.uniform(-0.49, 0.49, allowed.shape))).astype(int).T
    assert mask[y, x].all()
    assert photo.masked(np.ones_like(mask)).mask.all()


def test_a_mask_of_another_size_is_refused(small):
    with pytest.raises(BadInput, match="the mask of image is 216x320, and the image is stored as 320x216"):
        Photo.of_pixels(small[0]).masked(small[0].T)


@pytest.mark.parametrize("name", ["sift", "superglue-outdoor", "lightglue-disk", "lightglue-aliked", "xfeat"])
def test_the_best_keypoints_inside_a_mask_are_chosen(name, small):
    preset = PRESETS[name]
    tensors = preset.load_weights(authors.weights_of(name)) if preset.load_weights else {}
    graphs = preset.graphs(tensors, "float32", False)
    graphs = {role: graph for role, graph in graphs.items() if role == "extractor"}
    pipeline = InFp32(preset.detector, preset.descriptor_width, graphs).pipeline
    pixels = small[0][:150, :221]
    mask = cv2.circle(np.zeros_like(pixels), (150, 80), 60, 255, cv2.FILLED)
    # EXIF turns this file, and the mask stays in its stored pixels.
    photo = open_photo(encoded(pixels, "PNG", orientation=6), preset.defaults, "image")
    jobs = [(photo, 8192), (photo.masked(mask), 30), (photo.masked(mask * 0), 30)]
    every, masked, none = pipeline.extract([(x, replace(preset.defaults, max_keypoints=n)) for x, n in jobs]).result()

    def inside(features):
        x, y = np.rint(photo.view.in_image(features.keypoints)).astype(int).T
        return mask[y, x] > 0

    assert (len(masked), len(none)) == (30, 0)
    assert inside(masked).all()
    assert not inside(every[:30]).all()
    # ALIKED masks its peaks, which may then move across the mask's edge.
    assert np.isin(every[inside(every)].scores[:30], masked.scores).sum() >= 30 - (name == "lightglue-aliked")
