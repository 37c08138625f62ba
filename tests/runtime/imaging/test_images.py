"""An image gives the same features however it is stored or passed, in the pixels of the file as stored."""

import io
import re
import struct
import sys
from itertools import product

import cv2
import numpy as np
import psutil
import pytest
import torch
import tritonclient.grpc as triton
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps
from tritonclient.utils import InferenceServerException

from matchserve import Features, InputError, images
from matchserve.photo_sets.inputs.headers import read_header
from matchserve.results import View
from matchserve_builder.families import PRESETS
from matchserve_runtime.errors import BadInput
from matchserve_runtime.extractors.sift import RootSift
from matchserve_runtime.imaging.jpeg_header import read_jpeg_header
from support.compare import assert_same_features, rescaled
from support.image_files import ORIENTATION, by_opencv, deep, encoded, tiff, upright
from support.plain import file_tensor, inputs_of
from support.views import load_view, make_view


def heic(pixels, **options):
    from pillow_heif import from_pillow

    file = io.BytesIO()
    from_pillow(Image.fromarray(pixels)).save(file, quality=95, **options)
    return file.getvalue()


def half(content):
    return content[: len(content) // 2]


def rgb(grey):
    return np.dstack([grey] * 3)


def with_hot_pixels(pixels, level):
    """Where the `picture` is white anyway."""
    pixels[0, :3] = level
    return pixels


@pytest.fixture(scope="module")
def picture(small):
    return with_hot_pixels(small[0][40:168, 80:256].copy(), 255)


@pytest.fixture(scope="module")
def clean(client, picture):
    features = client.extract(encoded(picture, "PNG"), "sift")
    assert len(features) > 100
    return features


@pytest.fixture(scope="module", params=["matchserve", "tritonclient"])
def extract_file(request, client, url, tmp_path_factory):
    """Features from a file's content. Our client gets it under a misleading name."""
    path = tmp_path_factory.mktemp("forms") / "ein Foto é 写真.JPG"

    def through_ours(content):
        path.write_bytes(content)
        return client.extract(path, "sift")

    def through_nvidias(content):
        answer = raw.infer("sift_extract", inputs_of({"image": file_tensor(content)}))
        *arrays, size = (answer.as_numpy(name)[0] for name in ("keypoints", "scores", "descriptors", "image_size"))
        return Features(*arrays, tuple(size))

    with triton.InferenceServerClient(url) as raw:
        yield through_ours if request.param == "matchserve" else through_nvidias


LOSSLESS_FILES = {
    "palette png": lambda x: encoded(Image.fromarray(x).convert("P"), "PNG"),
    "rgba png": lambda x: encoded(np.dstack([rgb(x), x // 2]), "PNG"),
    "grey and alpha png": lambda x: encoded(Image.fromarray(x).convert("LA"), "PNG"),
    "16-bit png": lambda x: encoded(deep(x), "PNG"),
    "16-bit rgb png": lambda x: by_opencv(deep(rgb(x)), ".png"),
    "12 bits in a png": lambda x: encoded(deep(x, 16), "PNG"),
    "12 bits and hot pixels": lambda x: encoded(with_hot_pixels(deep(x, 16), 65535), "PNG"),
    "12-bit rgb and hot pixels": lambda x: by_opencv(with_hot_pixels(deep(rgb(x), 16), 65535), ".png"),
    "png with garbled exif": lambda x: encoded(x, "PNG", exif=b"Exif\0\0garbled"),
    "lzw tiff": lambda x: encoded(rgb(x), "TIFF", compression="tiff_lzw"),
    "16-bit tiff": lambda x: tiff(deep(x), byteorder=">"),
    "16-bit rgb bigtiff in tiles": lambda x: tiff(deep(rgb(x)), bigtiff=True, tile=(64, 64)),
    "12 bits in a tiff": lambda x: tiff(deep(x, 16)),
    "signed tiff": lambda x: tiff(x.astype(np.int16) * 64),
    "float tiff": lambda x: tiff(x / np.float32(255)),
    "float rgb tiff": lambda x: tiff(rgb(x) / np.float32(255)),
    "double tiff and hot pixels": lambda x: tiff(with_hot_pixels(x / 255, 900)),
    "whole numbers in a float tiff": lambda x: tiff(x.astype(np.float32)),
    "tiff of two pages": lambda x: encoded(x, "TIFF", save_all=True, append_images=[Image.fromarray(~x)]),
    "webp": lambda x: encoded(x, "WEBP", lossless=True),
    "bmp": lambda x: encoded(x, "BMP"),
    "pgm": lambda x: encoded(x, "PPM"),
    "text pgm with no last newline": lambda x: by_opencv(x, ".pgm", cv2.IMWRITE_PXM_BINARY, 0).rstrip(),
    "10-bit pgm": lambda x: b"P5\n# a comment\n176 128\n1023\n" + deep(x, 4).astype(">u2").tobytes(),
    "ppm": lambda x: encoded(rgb(x), "PPM"),
}
LOSSY_FILES = {
    "jpeg": lambda x: encoded(rgb(x), "JPEG", quality=98),
    "grey jpeg and trailing data": lambda x: encoded(x, "JPEG", quality=98) + b"trailing data",
    "progressive jpeg": lambda x: encoded(rgb(x), "JPEG", quality=98, progressive=True),
    "cmyk jpeg": lambda x: encoded(Image.fromarray(x).convert("CMYK"), "JPEG", quality=98),
    "jpeg of two pictures": lambda x: encoded(x, "MPO", quality=98, save_all=True, append_images=[Image.fromarray(~x)]),
    "lossy webp": lambda x: encoded(x, "WEBP", quality=98),
}
IN_MEMORY = {
    "bytearray": lambda x: bytearray(encoded(x, "PNG")),
    "grey": lambda x: x,
    "rgba": lambda x: np.dstack([rgb(x), x // 2]),
    "float": lambda x: x / 255,
    "float and hot pixels": lambda x: with_hot_pixels(x / 255, 50),
    "float to 255": lambda x: x.astype(np.float32),
    "float to 255 with alpha to 1": lambda x: np.dstack([rgb(x), np.ones(x.shape)]),
    "int64": lambda x: x.astype(np.int64),
    "uint16": deep,
    "uint16 rgb": lambda x: deep(rgb(x)),
    "big-endian 12 bits and hot pixels": lambda x: with_hot_pixels(deep(x, 16), 65535).astype(">u2"),
    "one channel": lambda x: x[:, :, None],
    "channels first": lambda x: np.stack([x] * 3),
    "torch batch": lambda x: torch.tensor(x / 255)[None, None],
    "column-major": np.asfortranarray,
    "strided and reversed": lambda x: rgb(x[::-1]).repeat(2, axis=1)[::-1, ::2],
    "pillow palette": lambda x: Image.fromarray(x).convert("P"),
    "pillow 16-bit pgm": lambda x: Image.open(io.BytesIO(by_opencv(deep(x), ".pgm"))),
}
REFUSED_FILES = {
    "gif": (lambda x: encoded(x, "GIF"), "not an image that matchserve reads"),
    # As in a DNG or NEF file, the first image is marked as a reduced one.
    "camera raw": (lambda x: tiff(x, subfiletype=1), "small preview"),
    "half a png": (lambda x: half(encoded(x, "PNG")), "truncated"),
    "half a jpeg": (lambda x: half(encoded(x, "JPEG")), "truncated"),
    "half a cmyk jpeg": (lambda x: half(LOSSY_FILES["cmyk jpeg"](x)) + b"\xff\xd9", "truncated"),
    "half a tiff": (lambda x: half(LOSSLESS_FILES["lzw tiff"](x)), "truncated"),
    "half a heic": (lambda x: half(heic(x)), "truncated"),
}


@pytest.mark.parametrize("form", LOSSLESS_FILES)
def test_every_lossless_file_gives_the_same_features(extract_file, picture, clean, form):
    assert_same_features(extract_file(LOSSLESS_FILES[form](picture)), clean, 0)


@pytest.mark.parametrize("form", LOSSY_FILES)
def test_every_lossy_file_gives_the_features_of_opencvs_pixels(extract_file, picture, form):
    content = LOSSY_FILES[form](picture)
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_GRAYSCALE)
    assert np.abs(pixels.astype(int) - picture).mean() < 2
    assert_same_features(extract_file(content), extract_file(encoded(pixels, "PNG")), 0)


@pytest.mark.parametrize("form", IN_MEMORY)
def test_every_form_in_memory_gives_the_same_features(client, picture, clean, form):
    assert_same_features(client.extract(IN_MEMORY[form](picture), "sift"), clean, 0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("form", REFUSED_FILES)
def test_a_file_that_is_ambiguous_or_damaged_gets_its_cause(extract_file, picture, form):
    make, cause = REFUSED_FILES[form]
    with pytest.raises((InputError, InferenceServerException), match=f"(JPG|image) .*{cause}"):
        extract_file(make(picture))


def test_pixels_that_cannot_be_read_get_their_cause(picture):
    cut = Image.open(io.BytesIO(half(encoded(picture, "PNG"))))
    for image, cause in (cut, "truncated"), (torch.ones(9, 9, device="meta"), "meta tensor"):
        with pytest.raises(InputError, match=f"photo has pixels that cannot be read .*{cause}"):
            images.encode(image, "photo")


def test_a_dim_16_bit_image_with_a_highlight_keeps_its_range():
    pixels = np.full((200, 200), 2560, np.uint16)
    pixels[:3, :3] = 51200
    assert np.unique(load_view(encoded(pixels, "PNG"), (), "image").pixels).tolist() == [10, 200]


def test_heic_is_read_and_drawn_upright(extract_file, picture):
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    content = heic(np.rot90(picture), exif=exif.tobytes())
    shown = np.asarray(images.for_display(content, "photo")[0].convert("L"))
    assert np.abs(shown.astype(int) - picture).mean() < 1
    assert_same_features(extract_file(content), extract_file(encoded(shown, "PNG")), 0)


def test_heic_without_its_extra_names_it(monkeypatch, picture):
    content = heic(picture[:64, :64])
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(BadInput, match=r"image is HEIC.*pip install '\.\[heic\]'"):
        load_view(content, (), "image")


def test_hot_pixels_do_not_darken_a_drawing(picture):
    shown, _ = images.for_display(LOSSLESS_FILES["12 bits and hot pixels"](picture), "photo")
    assert np.abs(np.asarray(shown.convert("L"), int) - picture).mean() < 5


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_turned_jpeg_is_detected_upright_and_reported_as_stored(client, extract_file, small, orientation):
    content = encoded(small[0][:120, :160], "JPEG", orientation)
    stored = np.asarray(Image.open(io.BytesIO(content)))
    found, expected = extract_file(content), client.extract(upright(stored, orientation), "sift")
    assert found.image_size == (160, 120)
    np.testing.assert_array_equal(found.descriptors, expected.descriptors)
    # Pillow turns a ramp of each coordinate, and the ramps then tell where an upright position was stored.
    ramps = np.dstack([upright(ramp, orientation) for ramp in np.indices(stored.shape, np.uint8)[::-1]])
    x, y = np.rint(expected.keypoints).astype(int).T
    np.testing.assert_allclose(found.keypoints, ramps[y, x], atol=0.501)
    assert_same_features(client.extract(Image.open(io.BytesIO(content)), "sift"), found, 0)


def test_one_pixel_has_no_keypoints(extract_file):
    found = extract_file(encoded(np.full((1, 1), 9, np.uint8), "JPEG"))
    assert (len(found), found.image_size) == (0, (1, 1))


def test_a_long_strip_is_not_shrunk_to_nothing(extract_file, greys):
    strip = np.zeros((50, 20000), np.uint8)
    strip[:, 19000:19741] = greys[0][200:250]
    found = extract_file(encoded(strip, "PNG"))
    assert found.image_size == (20000, 50)
    assert len(found) > 100
    assert ((found.keypoints > (18950, 0)) & (found.keypoints < (19790, 50))).all()


@pytest.fixture(scope="module")
def fifty_megapixels(client, greys):
    """A JPEG, and the features of its pixels as OpenCV reads them at half their size and shrinks them."""
    content = by_opencv(cv2.resize(greys[0], (8688, 5792)), ".jpg")
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_REDUCED_GRAYSCALE_2)
    return content, client.extract(cv2.resize(pixels, (1600, 1067), interpolation=cv2.INTER_AREA), "sift")


def test_fifty_megapixels(extract_file, fifty_megapixels):
    content, expected = fifty_megapixels
    found = extract_file(content)
    assert (found.image_size, len(found)) == ((8688, 5792), 4096)
    np.testing.assert_allclose(found.keypoints, rescaled(expected.keypoints, (1600, 1067), (8688, 5792)), atol=1e-2)


def test_path_bytes_and_rgb_array_agree(client, photos, tmp_path):
    renamed = tmp_path / "ein Foto é.JPG"
    renamed.write_bytes(photos[0].read_bytes())
    expected = client.extract(photos[0], "sift")
    for image in str(renamed), photos[0].read_bytes(), np.asarray(Image.open(photos[0])):
        assert_same_features(client.extract(image, "sift"), expected, 0)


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
    assert read_jpeg_header(jpeg)[:4] == (*size, tags.get(ORIENTATION, 1), len(mode))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "BMP", "PPM"])
@given(st.integers(0, 250), st.binary(min_size=1, max_size=4))
def test_a_damaged_header_gives_an_image_or_a_message(kind, position, damage):
    whole = encoded(np.eye(16, dtype=np.uint8), kind, 6)
    for content in whole[:position], whole[:position] + damage + whole[position + len(damage) :]:
        try:
            assert load_view(content, (8, 8), "image").pixels.shape == (8, 8)
        except BadInput as error:
            assert re.fullmatch("image .+; .+", str(error))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_an_orientation_of_any_type_and_length_leaves_a_photo_readable(kind, tmp_path):
    for tag_type, count, offset in product(range(20), [0, 1, 3, 2**24], [0, 2**18]):
        exif = b"Exif\0\0MM\0*" + struct.pack(">IHHHIII", 8, 1, ORIENTATION, tag_type, count, offset, 0)
        Image.new("L", (24, 16)).save(path := tmp_path / "photo", kind, exif=exif)
        assert read_header(path).size == (24, 16)
        with Image.open(path) as opened:
            for content in path.read_bytes(), images.encode(opened, "image"):
                assert load_view(content, (), "image").pixels.shape == (16, 24)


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
    assert view.image_size == ((123, 177) if form == "turned tiff" else (177, 123))


def test_a_jpeg_that_has_lost_data_is_refused(photos):
    jpeg = encoded(Image.open(photos[0]), "JPEG", quality=90)
    third = len(jpeg) // 3
    for content in jpeg[:third] + jpeg[third + 8192 :], jpeg[:third] + jpeg[-2:]:
        with pytest.raises(BadInput, match="damaged"):
            load_view(content, (), "image")


@pytest.mark.parametrize(("resize", "sigma"), [(None, 8), (640, 25), (1600, 60)])
def test_sift_finds_a_round_spot_at_its_centre(client, resize, sigma):
    across, down = (np.exp(-0.5 * ((np.arange(side) - side / 2) / sigma) ** 2) for side in (4000, 3000))
    found = client.extract(np.rint(np.outer(down, 255 * across)).astype(np.uint8), "sift", resize=resize)
    np.testing.assert_allclose(found.keypoints[0], (2000, 1500), atol=0.15 * 4000 / found.view.size[0])


def test_sift_refuses_an_image_that_would_exhaust_memory():
    side = int((psutil.virtual_memory().total / 100) ** 0.5)
    with pytest.raises(BadInput, match="smaller resize"):
        RootSift().extract(np.broadcast_to(np.uint8(0), (side, side)), PRESETS["sift"].defaults)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(small, kind, orientation):
    stored = load_view(encoded(small[0], kind), (), "image").pixels
    view = load_view(encoded(small[0], kind, orientation), (), "image")
    np.testing.assert_array_equal(view.pixels, upright(stored, orientation))
    # Every reader turns a TIFF as it loads it.
    assert view.image_size == Image.open(io.BytesIO(encoded(small[0], kind, orientation))).size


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


SIDES = st.integers(8, 200)


@given(SIDES, SIDES, st.integers(1, 8), st.lists(SIDES, min_size=1, max_size=2))
def test_a_resized_pixel_maps_to_where_it_was_sampled(width, height, orientation, resize):
    # Each pixel holds its own position, and interpolating a ramp is exact away from the edges.
    positions = np.indices((height, width), np.float32)[::-1].transpose(1, 2, 0)
    view = make_view(positions, orientation, tuple(resize))
    mapped = view.in_image(np.argwhere(np.ones(view.pixels.shape[:2]))[:, ::-1].astype(np.float32))
    np.testing.assert_allclose(mapped.clip(0, (width - 1, height - 1)), view.pixels.reshape(-1, 2), atol=1e-3)


@given(SIDES, SIDES, st.integers(1, 8), st.lists(SIDES, max_size=2), st.integers(0, 2**32 - 1))
def test_the_client_maps_keypoints_back_into_the_view(width, height, orientation, resize, seed):
    view = make_view(np.zeros((height, width), np.uint8), orientation, tuple(resize))
    size = view.pixels.shape[::-1]
    keypoints = np.random.default_rng(seed).uniform(0, size, (20, 2)).astype(np.float32)
    np.testing.assert_allclose(View(size, view.to_image).from_image(view.in_image(keypoints)), keypoints, atol=1e-3)


@pytest.mark.parametrize(
    ("size", "resize", "seen"),
    [((741, 500), None, (741, 500)), ((3200, 400), None, (1600, 200)), ((3200, 400), -1, (3200, 400)),
     ((741, 500), 300, (300, 202)), ((200, 300), 600, (400, 600)), ((741, 500), [320.0, 320], (320, 320))],
)  # fmt: skip
def test_resize(client, greys, size, resize, seen):
    image = cv2.resize(greys[0], size)
    found = client.extract(image, "sift", resize=resize)
    interpolation = cv2.INTER_AREA if seen[0] < size[0] else cv2.INTER_LINEAR
    expected = client.extract(cv2.resize(image, seen, interpolation=interpolation), "sift", resize=-1)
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
