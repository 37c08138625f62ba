"""An image gives the same features however it is stored or passed, in the pixels of the file as stored."""

import io

import cv2
import numpy as np
import psutil
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from matchserve_builder.presets import PRESETS
from matchserve_server.errors import BadInput
from matchserve_server.extractors.sift import RootSift
from matchserve_server.images import load_view, make_view
from matchserve_server.jpeg_header import read_jpeg_header
from support.compare import assert_same_features, rescaled

ORIENTATION = ExifTags.Base.Orientation


def encoded(pixels, kind, orientation=None, **options):
    file = io.BytesIO()
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][ORIENTATION] = orientation
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(file, kind, **options)
    return file.getvalue()


def upright(pixels, orientation):
    """Pillow's reading of the orientation, as the oracle."""
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(encoded(pixels, "PNG", orientation)))))


GREY_FORMS = {
    "png": lambda x: encoded(x, "PNG"),
    "bytearray": lambda x: bytearray(encoded(x, "PNG")),
    "palette": lambda x: encoded(Image.fromarray(x).convert("P"), "PNG"),
    "rgba": lambda x: encoded(Image.fromarray(x).convert("RGBA"), "PNG"),
    "16-bit png": lambda x: encoded(x.astype(np.uint16) * 257, "PNG"),
    "12 bits in 16": lambda x: encoded(x.astype(np.uint16) * 16, "TIFF"),
    "float tiff": lambda x: encoded(x / np.float32(255), "TIFF"),
    "bmp": lambda x: encoded(x, "BMP"),
    "webp": lambda x: encoded(x, "WEBP", lossless=True),
    "float array": lambda x: x / 255,
    "float array to 255": lambda x: x.astype(np.float32),
    "int64 array": lambda x: x.astype(np.int64),
    "uint16 array": lambda x: x.astype(np.uint16) * 257,
    "one channel": lambda x: x[:, :, None],
    "channels first": lambda x: np.stack([x] * 3),
    "pillow image": lambda x: Image.fromarray(x).convert("P"),
    "torch batch": lambda x: torch.tensor(x / 255)[None, None],
    "column-major": np.asfortranarray,
}


@pytest.mark.parametrize("form", GREY_FORMS)
def test_every_form_gives_the_same_features(client, small, form):
    assert_same_features(client.extract(GREY_FORMS[form](small[0]), "sift"), client.extract(small[0], "sift"), 0)


def test_path_bytes_and_rgb_array_agree(client, photos, tmp_path):
    renamed = tmp_path / "ein Foto é.JPG"
    renamed.write_bytes(photos[0].read_bytes())
    expected = client.extract(photos[0], "sift")
    for image in str(renamed), photos[0].read_bytes(), np.asarray(Image.open(photos[0])):
        assert_same_features(client.extract(image, "sift"), expected, 0)


@pytest.mark.parametrize(("mode", "options"), [("RGB", {"progressive": True}), ("CMYK", {}), ("L", {})])
def test_jpeg_variants_decode_to_the_picture(small, mode, options):
    jpeg = encoded(Image.fromarray(small[0]).convert(mode), "JPEG", quality=98, **options)
    assert np.abs(load_view(jpeg + b"trailing data", (), "image").pixels.astype(int) - small[0]).mean() < 2


def test_a_jpeg_gives_opencvs_pixels_even_with_a_harmless_flaw(photos):
    jpeg = encoded(Image.open(photos[0]), "JPEG")
    expected = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_GRAYSCALE)
    for content in jpeg, jpeg[:-2] + bytes(40) + jpeg[-2:]:
        np.testing.assert_array_equal(load_view(content, (), "image").pixels, expected)


@given(
    size=st.tuples(st.integers(1, 300), st.integers(1, 300)),
    mode=st.sampled_from(["L", "RGB"]),
    progressive=st.booleans(),
    byte_order=st.sampled_from("<>"),
    tags=st.fixed_dictionaries({}, optional={ExifTags.Base.Make: st.just("A"), ORIENTATION: st.integers(0, 9)}),
)
def test_the_quick_jpeg_header_says_what_pillow_wrote(size, mode, progressive, byte_order, tags):
    exif = Image.Exif()
    exif.endian = byte_order
    exif.update(tags)
    options = {"progressive": progressive, "icc_profile": bytes(70_000), "exif": exif if tags else b""}
    jpeg = encoded(Image.new(mode, size), "JPEG", **options)
    assert read_jpeg_header(jpeg) == (*size, mode == "RGB", tags.get(ORIENTATION, 1))


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.integers(0, 250), st.binary(min_size=1, max_size=4))
def test_a_damaged_jpeg_header_gives_an_image_or_a_message(position, damage):
    jpeg = encoded(np.eye(16, dtype=np.uint8), "JPEG", 6)
    for content in jpeg[:position], jpeg[:position] + damage + jpeg[position + len(damage) :]:
        try:
            assert load_view(content, (8, 8), "image").pixels.shape == (8, 8)
        except BadInput as error:
            assert str(error).startswith("image is ")


def test_an_orientation_in_xmp_alone_is_applied(small):
    xmp = b'http://ns.adobe.com/xap/1.0/\0<rdf:Description tiff:Orientation="6"/>'
    jpeg = encoded(small[0], "JPEG")
    tagged = jpeg[:20] + b"\xff\xe1" + (len(xmp) + 2).to_bytes(2, "big") + xmp + jpeg[20:]
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(tagged)))
    assert expected.size == (216, 320)
    np.testing.assert_array_equal(load_view(tagged, (), "image").pixels, expected)


COLOUR_FORMS = {
    "png": lambda x: encoded(x, "PNG"),
    "rgba": lambda x: encoded(Image.fromarray(x).convert("RGBA"), "PNG"),
    "palette": lambda x: encoded(Image.fromarray(x).convert("P"), "PNG"),
    "jpeg": lambda x: encoded(x, "JPEG"),
    "flawed jpeg": lambda x: encoded(x, "JPEG")[:-2] + bytes(40) + b"\xff\xd9",
    "cmyk jpeg": lambda x: encoded(Image.fromarray(x).convert("CMYK"), "JPEG"),
    "grey jpeg": lambda x: encoded(x[:, :, 0], "JPEG"),
    "grey png": lambda x: encoded(x[:, :, 0], "PNG"),
    "grey and alpha": lambda x: encoded(Image.fromarray(x).convert("LA"), "PNG"),
    "16-bit png": lambda x: cv2.imencode(".png", x.astype(np.uint16) * 257)[1].tobytes(),
    "webp": lambda x: encoded(x, "WEBP"),
    "bmp": lambda x: encoded(x, "BMP"),
    "turned jpeg": lambda x: encoded(x, "JPEG", 6),
    "turned png": lambda x: encoded(x, "PNG", 7),
    "turned tiff": lambda x: encoded(x, "TIFF", 8),
}


@pytest.mark.parametrize("form", COLOUR_FORMS)
def test_colour_is_opencvs_in_rgb_order(photos, form):
    content = COLOUR_FORMS[form](np.asarray(Image.open(photos[0]))[100:223, 200:377])
    view = load_view(content, (), "image", colour=True)
    expected = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)[:, :, ::-1]
    np.testing.assert_array_equal(view.pixels, expected)
    assert view.image_size == (177, 123)


def test_images_that_would_decode_to_the_wrong_picture_are_refused(photos):
    jpeg, planar = encoded(Image.open(photos[0]), "JPEG", quality=90), io.BytesIO()
    planes = np.asarray(Image.open(photos[0])).transpose(2, 0, 1).astype(np.uint16) * 257
    tifffile.imwrite(planar, planes, photometric="rgb", planarconfig="separate")
    third = len(jpeg) // 3
    for content in jpeg[:third] + jpeg[third + 8192 :], jpeg[:third] + jpeg[-2:], planar.getvalue():
        with pytest.raises(BadInput, match=r"damaged|separate planes"):
            load_view(content, (), "image")


def test_sift_refuses_an_image_that_would_exhaust_memory():
    side = int((psutil.virtual_memory().total / 100) ** 0.5)
    with pytest.raises(BadInput, match="smaller resize"):
        RootSift().extract([(np.broadcast_to(np.uint8(0), (side, side)), PRESETS["sift"].defaults)])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(small, kind, orientation):
    stored = load_view(encoded(small[0], kind), (), "image").pixels
    view = load_view(encoded(small[0], kind, orientation), (), "image")
    np.testing.assert_array_equal(view.pixels, upright(stored, orientation))
    assert view.image_size == (320, 216)


def test_a_turned_photo_is_matched_upright_and_reported_as_stored(client, small):
    turned = encoded(np.rot90(small[0]), "PNG", orientation=6)
    plain, found = (client.match(image, small[1], "superglue-outdoor") for image in (small[0], turned))
    assert found.image_size0 == (216, 320)
    np.testing.assert_array_equal(found.matches0, plain.matches0)
    np.testing.assert_array_equal(found.keypoints0, np.c_[plain.keypoints0[:, 1], 319 - plain.keypoints0[:, 0]])


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 8), st.integers(0, 2**32 - 1))
def test_a_position_in_the_view_maps_to_the_same_stored_pixel(width, height, orientation, seed):
    stored = np.random.default_rng(seed).integers(0, 256, (height, width), np.uint8)
    view = make_view(stored, orientation, (-1,))
    x, y = view.in_image(np.argwhere(np.ones_like(view.pixels))[:, ::-1]).astype(int).T
    np.testing.assert_array_equal(stored[y, x], view.pixels.ravel())


@given(
    st.integers(1, 300), st.integers(1, 300), st.integers(1, 8), st.lists(st.integers(1, 300), min_size=1, max_size=2)
)
def test_the_edges_of_a_resized_view_map_to_the_edges_of_the_image(width, height, orientation, resize):
    view = make_view(np.zeros((height, width), np.uint8), orientation, tuple(resize))
    corners = view.in_image(np.array([(0, 0), view.pixels.shape[::-1]]) - 0.5)
    np.testing.assert_allclose(np.sort(corners, axis=0), [(-0.5, -0.5), (width - 0.5, height - 0.5)], atol=1e-3)


@pytest.mark.parametrize(
    ("size", "resize", "seen"),
    [((741, 500), None, (741, 500)), ((3200, 400), None, (1600, 200)), ((3200, 400), -1, (3200, 400)),
     ((741, 500), 300, (300, 202)), ((200, 300), 600, (400, 600)), ((741, 500), [320.0, 320], (320, 320))],
)  # fmt: skip
def test_resize(client, greys, size, resize, seen):
    image = cv2.resize(greys[0], size)
    found = client.extract(image, "sift", resize=resize)
    expected = client.extract(cv2.resize(image, seen), "sift", resize=-1)
    assert (found.image_size, found.view.size) == (size, seen)
    np.testing.assert_allclose(found.keypoints, rescaled(expected.keypoints, seen, size), atol=1e-3)


@pytest.mark.parametrize("model", ["sift", "superglue-outdoor"])
@pytest.mark.parametrize(("shape", "level"), [((240, 320), 0), ((240, 320), 128), ((240, 320), 255), ((1, 1), 9)])
def test_a_blank_image_gives_no_matches(client, small, model, shape, level):
    blank = np.full(shape, level, np.uint8)
    assert len(client.match(blank, blank, model)) == 0
    matches = client.match(small[0], blank, model)
    assert matches.keypoints1.shape == matches.points0.shape == (0, 2)
    assert len(matches.matches0) > 100
    assert (matches.matches0 == -1).all()
