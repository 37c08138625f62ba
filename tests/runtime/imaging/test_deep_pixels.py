"""A scene gives its matches whatever range its pixels are stored in, from a file and from an array."""

import sys

import cv2
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from matchserve import InputError, images
from matchserve_runtime.imaging.decoding import open_image
from support.image_files import by_opencv, deep, encoded, tiff

GDAL_NO_DATA = 42113


def decoded(content, colour=False):
    return open_image(content).decode(colour)


def sensed(photo, low, high, dtype):
    """With the fractions of a level that a real sensor has, so that it is no copy of the 8 bits."""
    levels = (photo + np.random.default_rng(0).uniform(-0.5, 0.5, photo.shape)).clip(0, 255)
    return (low + levels * ((high - low) / 255)).astype(dtype)


def patched(pixels, value, side=8):
    pixels[:side, :side] = value
    return pixels


def bordered(pixels, value):
    return np.pad(pixels, 40, constant_values=value)


SCENES = {
    "floats with a highlight": lambda x: patched(sensed(x, 0, 1, "f4"), 3),
    "10 bits with pixels at 1024": lambda x: patched(sensed(x, 0, 1023, "u2"), 1024),
    "thermal counts": lambda x: sensed(x, 7800, 8400, "u2"),
    "centikelvin": lambda x: sensed(x, 28815, 30315, "u2"),
    "a wide thermal range": lambda x: sensed(x, 7000, 13000, "u2"),
    "thermal with a hot engine": lambda x: patched(
        sensed(x, 7800, 8400, "u2"), sensed(x[:24, :24], 2e4, 6e4, "u2"), 24
    ),
    "celsius": lambda x: sensed(x, -12, 31, "f4"),
    "radiance": lambda x: sensed(x, 0, 1e-7, "f4"),
    "signed": lambda x: sensed(x, -400, 2500, "i2"),
    "32 bits": lambda x: sensed(x, 1e6, 2e6, "u4"),
    "a border of nan": lambda x: bordered(sensed(x, 15, 35, "f4"), np.nan),
    "a border of -9999": lambda x: bordered(sensed(x, 15, 35, "f4"), -9999),
    "a border of zeros": lambda x: bordered(sensed(x, 7800, 8400, "u2"), 0),
}


@pytest.mark.parametrize("scene", SCENES)
def test_any_range_gives_the_matches_of_the_8_bit_scene(client, small, scene):
    plain = [bordered(photo, 0) for photo in small] if "border" in scene else small
    stored = [SCENES[scene](photo) for photo in small]
    found = client.match(*map(tiff, stored), "sift")
    assert len(found) == pytest.approx(len(client.match(*plain, "sift")), rel=0.1)
    np.testing.assert_array_equal(decoded(images.encode(stored[0], "photo")), decoded(tiff(stored[0])))


@pytest.mark.parametrize(("white", "dtype"), [(1, "f4"), (1023, "u2")])
def test_no_brightness_of_a_highlight_is_a_cliff(small, white, dtype):
    scene = sensed(small[0], 0, white, dtype)
    clean = decoded(tiff(scene)).astype(int)
    for times in np.geomspace(1, 60, 25):
        assert np.abs(decoded(tiff(patched(scene.copy(), times * white))) - clean)[8:].max() <= 8


COPIES = {
    "scaled to 16 bits": deep,
    "shifted to 16 bits": lambda x: deep(x, 256),
    "scaled to 12 bits": lambda x: np.rint(x * (4095 / 255)).astype("u2"),
    "unscaled": lambda x: x.astype("i4"),
    "floats": lambda x: x / np.float32(255),
    "half floats": lambda x: (x / 255).astype("f2"),
}


@pytest.mark.parametrize("copy", COPIES)
def test_a_copy_of_a_dull_photo_is_that_photo_even_with_a_highlight(small, copy):
    photo = small[0] // 3 + 70
    stored = COPIES[copy](photo)
    np.testing.assert_array_equal(decoded(tiff(stored)), photo)
    np.testing.assert_array_equal(decoded(tiff(patched(stored, stored.max() * 1.7)))[8:], photo[8:])


@pytest.mark.parametrize("suffix", [".png", ".ppm", ".tif"])
def test_a_deep_colour_file_gives_the_grey_of_its_8_bit_twin(photos, suffix):
    photo = cv2.imread(str(photos[0]))
    expected = cv2.imdecode(np.frombuffer(by_opencv(photo, suffix), np.uint8), cv2.IMREAD_GRAYSCALE)
    for stored in photo, deep(photo), deep(photo, 16):
        np.testing.assert_array_equal(decoded(by_opencv(stored, suffix)), expected)


@pytest.mark.parametrize(
    ("copy", "no_data", "declared"),
    [
        (lambda x: deep(x, 16), 65535, "65535"),
        (COPIES["floats"], np.finfo("f4").max, "3.40282346638529e+38"),
        (COPIES["floats"], np.nan, "nan"),
    ],
)
def test_no_data_is_black_and_leaves_the_scale_alone(small, copy, no_data, declared):
    content = tiff(bordered(copy(small[0]), no_data), extratags=[(GDAL_NO_DATA, "s", 0, declared)])
    np.testing.assert_array_equal(decoded(content), bordered(small[0], 0))


def test_a_blank_image_stays_blank():
    rounded = cv2.resize(np.full((37, 41), 0.3, np.float32), (100, 90), interpolation=cv2.INTER_CUBIC)
    for pixels in rounded, np.full((9, 9), 7801, np.uint16), np.full((9, 9), np.nan):
        assert np.ptp(decoded(tiff(pixels))) == 0


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(arrays(st.sampled_from(["i1", "u2", "i4", "u8", "f2", "f4", "f8"]), array_shapes(min_dims=2, max_dims=2)))
def test_a_higher_value_is_never_darker(pixels):
    finite = np.isfinite(pixels)
    levels = decoded(tiff(pixels))[finite][np.argsort(pixels[finite])]
    assert (np.diff(levels.astype(int)) >= 0).all()


@pytest.mark.parametrize(
    "tensor",
    [
        lambda x: torch.tensor(x).requires_grad_(),
        lambda x: torch.tensor(x).bfloat16(),
        lambda x: torch.tensor(x).bfloat16().requires_grad_().permute(2, 0, 1)[None],
        lambda x: x.astype(ml_dtypes.bfloat16),
    ],
    ids=["gradient", "bfloat16", "both", "numpy's bfloat16"],
)
def test_a_tensor_from_a_training_loop_is_its_photo(photos, tensor):
    photo = np.asarray(Image.open(photos[0]))[:200, :200] // 2
    np.testing.assert_array_equal(decoded(images.encode(tensor(photo / np.float32(255)), "photo"), True), photo)


def test_an_array_of_nothing_but_nan_is_refused():
    with pytest.raises(InputError, match="photo has only NaN"):
        images.encode(np.full((9, 9), np.nan), "photo")


@pytest.mark.parametrize("alone", [False, True], ids=["beside the server", "a client alone"])
def test_a_drawing_shows_what_was_matched(small, monkeypatch, alone):
    files = encoded(SCENES["thermal counts"](small[0]), "PNG"), encoded(SCENES["celsius"](small[0]), "TIFF", 6)
    if alone:
        monkeypatch.setitem(sys.modules, "matchserve_runtime.imaging.decoding", None)
    for content in files:
        shown, orientation = images.for_display(content, "photo")
        assert orientation == open_image(content).orientation
        np.testing.assert_array_equal(shown.convert("L"), decoded(content))
