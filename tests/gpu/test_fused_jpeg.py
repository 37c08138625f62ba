"""JPEG decoding on the GPU against OpenCV's libjpeg: the same pixels, or a refusal."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image

from matchserve_plugins.fused import jpeg
from matchserve_runtime.fused.jpeg import undecoded_view
from matchserve_runtime.imaging.images import load_view
from support.gpu import Gpu

pytestmark = pytest.mark.gpu


def saved(image, **options):
    file = io.BytesIO()
    image.save(file, "JPEG", **options)
    return file.getvalue()


@pytest.fixture(params=[1, 3], ids=["grey", "RGB"])
def channels(request):
    return request.param


def decoded_on_gpu(files, channels, height=504, width=744):
    """The pixels of each, or None where the host or the kernels refuse it."""
    views = [undecoded_view(file, (), "photo") for file in files]
    taken = [view.pixels for view in views if view and view.pixels.shape[0] <= height and view.pixels.shape[1] <= width]
    tile = np.full((len(taken), height * width * channels), 255, np.uint8)
    for row, image in zip(tile, taken, strict=True):
        row[: len(image.scan.data)] = image.scan.data
    gpu, decoder, shape = Gpu(), jpeg.Decoder(channels), (len(taken), height, width)
    descriptions = np.frombuffer(b"".join(image.scan.description for image in taken), np.uint8)
    gpu.give(tile=tile, jpegs=descriptions, extent=np.int32([image.shape[::-1] for image in taken]))
    gpu.reserve(verdicts=4 * jpeg.VERDICT_FIELDS * len(taken), **decoder.sizes(*shape))
    decoder.enqueue(gpu.at, *shape, gpu.stream.handle)
    verdicts = gpu.read("verdicts", (len(taken), jpeg.VERDICT_FIELDS), np.int32)
    tiles, found = gpu.read("tile", (*shape, channels), np.uint8), {}
    for image, pixels, verdict in zip(taken, tiles, verdicts, strict=True):
        if jpeg.succeeded(verdict):
            found[image.encoded] = inside = pixels[: image.shape[0], : image.shape[1]].squeeze()
            assert channels == 1 or np.count_nonzero(pixels) == np.count_nonzero(inside)
    return [found.get(file) for file in files]


@pytest.fixture(scope="module")
def photo(photos):
    return Image.open(photos[0]).convert("RGB")


def test_ordinary_files_give_libjpegs_pixels(photo, channels):
    random, files = np.random.default_rng(0), [saved(photo, quality=90), saved(photo.convert("L"), quality=100)]
    for _ in range(24):
        part = photo.resize(random.integers(16, 400, 2).tolist()).convert(random.choice(["RGB", "RGB", "L"]))
        options = {"quality": random.integers(5, 96), "subsampling": random.integers(3), "optimize": random.integers(2)}
        files.append(saved(part, **{name: int(value) for name, value in options.items()}))
    tall = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_440]
    files.append(cv2.imencode(".jpg", np.asarray(photo)[:99, :77], tall)[1].tobytes())
    mode = cv2.IMREAD_GRAYSCALE if channels == 1 else cv2.IMREAD_COLOR_RGB
    for file, found in zip(files, decoded_on_gpu(files, channels), strict=True):
        assert np.array_equal(found, cv2.imdecode(np.frombuffer(file, np.uint8), mode))


def test_other_kinds_and_blank_images_are_left_to_libjpeg(photo, channels):
    small = photo.resize((160, 120))
    others = [{"progressive": True}, {"restart_marker_rows": 1}, {"keep_rgb": True}]
    files = [saved(small), saved(small) + b"\0", saved(small.convert("CMYK")), saved(Image.new("L", (99, 77), 9))]
    found = decoded_on_gpu(files + [saved(small, **options) for options in others], channels)
    assert [pixels is not None for pixels in found] == [True] + [False] * 6


def test_a_damaged_file_is_refused_or_gives_libjpegs_pixels(photo, channels):
    random, sound, files = np.random.default_rng(1), saved(photo.resize((88, 56)), quality=90), []
    for _ in range(300):
        start, added = random.integers(2, len(sound) - 2), random.bytes(random.choice([0, 1, 1, 1, 5]))
        files.append(sound[:start] + added + sound[min(start + random.choice([1, 1, 1, 40]), len(sound) - 2) :])
    results = zip(files, decoded_on_gpu(files, channels, 64, 96), strict=True)
    accepted = [(file, found) for file, found in results if found is not None]
    assert 20 < len(accepted) < 280
    for file, found in accepted:
        assert np.array_equal(found, load_view(file, (), "photo", colour=channels == 3).pixels)
