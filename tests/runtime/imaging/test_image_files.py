"""The TIFFs of mapping and science, and JPEGs that are odd but whole."""

import io
import re
import struct
import subprocess
import sys
import time

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from matchserve_runtime.errors import BadInput
from matchserve_runtime.imaging.decoding import open_image
from matchserve_runtime.imaging.jpeg_file import MAX_SCANS, MAX_SEGMENTS
from matchserve_runtime.imaging.tiff_file import MAX_CHUNKS
from support.image_files import ORIENTATION, deep, encoded, upright
from support.running import ROOT

END_OF_IMAGE, START_OF_SCAN = b"\xff\xd9", b"\xff\xda"


@pytest.fixture(scope="module")
def photo(photos):
    return np.asarray(Image.open(photos[0]))[100:367, 200:511]


def decoded(content, colour=True):
    return open_image(content).decode(colour)


def tiff(pixels, photometric="rgb", **options):
    tifffile.imwrite(file := io.BytesIO(), pixels, photometric=photometric, **options)
    return file.getvalue()


def with_bands(photo, count):
    return np.dstack([photo, *[~photo[:, :, 0]] * count])


def with_tag(content, name, value):
    with tifffile.TiffFile(file := io.BytesIO(content)) as opened:
        opened.pages.first.tags[name].overwrite(value)
    return file.getvalue()


COLOUR_TIFFS = {
    "near infrared that GDAL calls alpha": lambda x: tiff(with_bands(x, 1), extrasamples=["unassalpha"]),
    "near infrared": lambda x: tiff(with_bands(x, 1), extrasamples=["unspecified"], compression="lzw"),
    "5 bands": lambda x: tiff(with_bands(x, 2), planarconfig="contig"),
    "5 deep bands called grey": lambda x: tiff(deep(with_bands(x, 2)), "minisblack", planarconfig="contig"),
    "deep planes": lambda x: tiff(deep(x).transpose(2, 0, 1), planarconfig="separate"),
    "zstd": lambda x: encoded(x, "TIFF", compression="zstd"),
    "lzma": lambda x: encoded(x, "TIFF", compression="lzma"),
    "zstd floats with a predictor": lambda x: tiff(x / np.float32(255), compression="zstd", predictor=True),
    "webp": lambda x: tiff(x, compression="webp", compressionargs={"lossless": True}, tile=(128, 128)),
    "tiles of 16": lambda x: tiff(x, tile=(16, 16)),
    "tiles of 240": lambda x: tiff(x, tile=(240, 240)),
    "cmyk": lambda x: tiff(np.dstack([~x, 0 * x[:, :, 0]]), "separated", compression="zstd"),
}
GREY_TIFFS = {
    "deep with white as zero": lambda x: tiff(deep(~x), "miniswhite"),
    "deep with alpha": lambda x: tiff(deep(np.dstack([x, ~x])), "minisblack", extrasamples=["unassalpha"]),
    "tiles of 16": lambda x: tiff(x, "minisblack", tile=(16, 16)),
}
AS_OPENCV_READS = {
    "jpeg": lambda x: tiff(x, compression="jpeg", tile=(64, 64)),
    "jpeg of three grey bands": lambda x: with_tag(
        tiff(x, compression="jpeg", subsampling=(1, 1)), "PhotometricInterpretation", 1
    ),
    "palette": lambda x: encoded(Image.fromarray(x).convert("P"), "TIFF"),
    "one bit": lambda x: encoded(Image.fromarray(x).convert("1"), "TIFF"),
    "fax": lambda x: encoded(Image.fromarray(x).convert("1"), "TIFF", compression="group4"),
    "ycbcr": lambda x: encoded(Image.fromarray(x).convert("YCbCr"), "TIFF"),
    "cmyk": lambda x: tiff(with_bands(x, 1), "separated"),
}


@pytest.mark.parametrize("form", COLOUR_TIFFS)
def test_a_sound_tiff_gives_its_first_three_bands(photo, form):
    content = COLOUR_TIFFS[form](photo)
    np.testing.assert_array_equal(decoded(content), photo)
    np.testing.assert_array_equal(decoded(content, False), decoded(tiff(photo), False))


@pytest.mark.parametrize("form", GREY_TIFFS)
def test_a_sound_grey_tiff_gives_its_grey(small, form):
    np.testing.assert_array_equal(decoded(GREY_TIFFS[form](small[0])), small[0])


@pytest.mark.parametrize("form", AS_OPENCV_READS)
def test_the_older_kinds_of_tiff_give_opencvs_pixels(photo, form):
    content = AS_OPENCV_READS[form](photo)
    expected = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_GRAYSCALE)
    np.testing.assert_array_equal(decoded(content, False), expected)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("compression", ["zlib", "jpeg"])
def test_a_tiff_in_tiles_is_turned_as_a_whole(photo, compression, orientation):
    options = {"compression": compression, "tile": (64, 64)}
    file = open_image(tiff(photo, extratags=[(ORIENTATION, "H", 1, orientation)], **options))
    expected = upright(decoded(tiff(photo, **options)), orientation)
    assert (file.height, file.width, file.orientation) == (*expected.shape[:2], 1)
    np.testing.assert_array_equal(file.decode(True), expected)


def test_the_keypoints_of_a_turned_tiff_fit_the_pixels_of_pillow_and_opencv(client, small):
    content = encoded(small[0], "TIFF", 6)
    found = client.extract(content, "sift")
    assert len(found) > 100
    flags = cv2.IMREAD_GRAYSCALE | cv2.IMREAD_IGNORE_ORIENTATION
    for pixels in Image.open(io.BytesIO(content)), cv2.imdecode(np.frombuffer(content, np.uint8), flags):
        expected = client.extract(pixels, "sift")
        assert found.image_size == expected.image_size
        np.testing.assert_array_equal(found.keypoints, expected.keypoints)


def nesting_a_larger_jpeg(photo):
    planes = with_bands(photo, 2).transpose(2, 0, 1)
    content = tiff(planes, "minisblack", compression="jpeg", tile=(64, 64), planarconfig="separate")
    return content.replace(struct.pack(">BHHB", 8, 64, 64, 1), struct.pack(">BHHB", 8, 60_000, 60_000, 1))


REFUSED_TIFFS = {
    "jpeg 2000": (lambda x: tiff(x, compression="jpeg2000"), "with compression JPEG2000"),
    "complex": (lambda x: tiff(x[:, :, 0].astype("c8"), "minisblack"), "neither integers nor floats"),
    "a sensor's mosaic": (lambda x: tiff(deep(x[:, :, 0]), "cfa"), "camera's raw file"),
    "cut in its tiles": (lambda x: tiff(x, compression="jpeg", tile=(64, 64))[:-2000], "tiles are missing"),
    "too few strips": (lambda x: with_tag(tiff(x, rowsperstrip=16), "ImageLength", 500), "tiles are missing"),
    "too many strips": (lambda x: with_tag(tiff(x[:9, :9], rowsperstrip=1), "ImageLength", 2**21), "over the limit"),
    "a tile that is a bomb": (nesting_a_larger_jpeg, "larger than its tags say"),
}


@pytest.mark.parametrize("form", REFUSED_TIFFS)
@pytest.mark.parametrize("pillows_limit", [None, 89_478_485], ids=["in a server", "in a user's process"])
def test_a_tiff_that_is_refused_gets_its_true_cause(photo, form, pillows_limit, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillows_limit)
    make, cause = REFUSED_TIFFS[form]
    with pytest.raises(BadInput, match=cause):
        decoded(make(photo))


@pytest.mark.parametrize("compression", [None, "zlib", "lzw"])
@given(st.integers(4, 250), st.binary(min_size=1, max_size=2))
def test_a_damaged_tiff_gives_an_image_of_its_stated_size_or_a_message(compression, position, damage):
    whole = tiff(np.ones((20, 24, 3), np.uint16), compression=compression, tile=(16, 16))
    try:
        file = open_image(whole[:position] + damage + whole[position + len(damage) :])
        if file.width * file.height * file.pixel_bytes < 1e7:
            assert file.decode(False).shape == (file.height, file.width)
    except BadInput as error:
        assert re.fullmatch(".+; .+", str(error))


def test_without_imagecodecs_and_with_pillows_globals_untouched(photo, tmp_path):
    for compression in "tiff_lzw", "lzma", "zstd":
        (tmp_path / compression).write_bytes(encoded(photo, "TIFF", compression=compression))
    script = """
import pathlib, sys, warnings
from PIL import Image
sys.modules["imagecodecs"], limit = None, Image.MAX_IMAGE_PIXELS
from matchserve_runtime.imaging.decoding import open_image
assert Image.MAX_IMAGE_PIXELS == limit and "PIL" not in str(warnings.filters)
for name in "tiff_lzw", "lzma", "zstd":
    print(open_image(pathlib.Path(name).read_bytes()).decode(True).sum())
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.split() == [str(photo.sum())] * 2
    assert result.stderr.endswith("run `pip install imagecodecs` there\n")


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_last_marker_and_nothing_more(photo, mode, progressive):
    whole = encoded(Image.fromarray(photo).convert(mode), "JPEG", progressive=progressive)
    for lost in 1, 2:
        np.testing.assert_array_equal(decoded(whole[:-lost]), decoded(whole))
    for content in whole[:-12], whole[: whole.rindex(START_OF_SCAN)], whole[:-500] + bytes(5000):
        with pytest.raises(BadInput, match="truncated"):
            decoded(content)


FLAWS = {
    "stray bytes": lambda jpeg: jpeg[:20] + b"ab" + jpeg[20:],
    "an unknown version": lambda jpeg: jpeg.replace(b"JFIF\0\x01", b"JFIF\0\x07"),
    "a scan of no coefficients": lambda jpeg: jpeg.replace(b"\x03\x11\x00\x3f\x00", b"\x03\x11\x00\x00\x00"),
}


@pytest.mark.parametrize("flaw", FLAWS)
def test_a_harmless_flaw_in_a_jpegs_header_hides_no_loss(photo, flaw):
    whole = encoded(photo, "JPEG")
    flawed = FLAWS[flaw](whole)
    assert flawed != whole
    for content in flawed, flawed[:-2]:
        np.testing.assert_array_equal(decoded(content), decoded(whole))
    with pytest.raises(BadInput, match="truncated, damaged"):
        decoded(flawed[:3000] + flawed[9000:])


def test_a_jpeg_of_10_000_scans_is_refused_at_once():
    whole = encoded(np.zeros((3000, 4000), np.uint8), "JPEG", progressive=True)
    scan = whole[whole.rindex(START_OF_SCAN) : -2]
    start = time.process_time()
    with pytest.raises(BadInput, match=f"more than {MAX_SCANS} scans"):
        decoded(whole[:-2] + scan * 10_000 + END_OF_IMAGE)
    assert time.process_time() - start < 0.5
    # A phone's video after the photo may hold any bytes.
    assert not decoded(whole + scan * 10_000).any()


def test_so_is_one_of_endless_segments(photo):
    whole = encoded(photo, "JPEG")
    with pytest.raises(BadInput, match=f"more than {MAX_SEGMENTS:,} segments"):
        decoded(whole[:2] + b"\xff\xfe\x00\x02" * 10**6 + whole[2:])


def test_the_manual_states_these_limits():
    page = (ROOT / "docs/reference/limits.md").read_text("utf-8")
    for limit in f"{MAX_SCANS} scans", f"{MAX_SEGMENTS:,} segments", f"{MAX_CHUNKS:,} strips":
        assert limit in page
