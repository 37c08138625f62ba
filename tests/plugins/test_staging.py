"""Each staging kernel against its twin: libjpeg and OpenCV, or NumPy. They run emulated, and with `-m gpu` on a GPU."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image

from matchserve_plugins.kernels import compile_source
from matchserve_plugins.staging import jpeg, slots
from matchserve_plugins.staging.launching import kernel
from matchserve_plugins.staging.scans import read_scan
from matchserve_runtime.devices import Spec, Tensor
from matchserve_runtime.errors import BadInput
from matchserve_runtime.features import Features
from matchserve_runtime.imaging.jpeg_header import read_jpeg_header
from matchserve_runtime.imaging.photos import open_photo
from matchserve_runtime.imaging.views import view_of
from matchserve_runtime.ops.staging import Picture, Placing, Source, pair_inputs, tile_inputs
from matchserve_runtime.plan import Tile
from matchserve_runtime.settings import Settings
from matchserve_runtime.slots import Lease, Slots
from matchserve_runtime.tiles import Span
from support.lanes import staged

DEFAULTS = Settings(1024, 0, 0.2)
SAMPLINGS = [getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{name}") for name in (420, 422, 440, 444)]


@pytest.fixture(scope="module", params=["queued", pytest.param("gpu", marks=pytest.mark.gpu)])
def kernels(request):
    return staged(request.param)


@pytest.fixture(params=[1, 3], ids=["grey", "RGB"])
def channels(request):
    return request.param


@pytest.fixture(scope="module")
def photo(photos):
    return Image.open(photos[0]).convert("RGB")


def saved(image, **options):
    file = io.BytesIO()
    image.save(file, "JPEG", **options)
    return file.getvalue()


def on(device, **arrays):
    tensors = {name: Tensor(device.allocate(x.nbytes), 0, Spec(x.shape, x.dtype.name)) for name, x in arrays.items()}
    for name, tensor in tensors.items():
        device.compute.upload(tensor.memory, 0, arrays[name])
    return tensors


def poisoned(device, specs):
    return on(device, **{name: np.full(spec.shape, 77, spec.dtype) for name, spec in specs.items()})


def decoded(kernels, files, channels):
    """The stored pixels of each, or None where the header or the kernels refuse it."""
    device, staging = kernels
    scanned = {}
    for file in files:
        try:
            opened = open_photo(file, DEFAULTS, "photo")
        except BadInput:
            continue
        if scan := staging.scan(opened):
            scanned[file] = scan, opened.view
    pictures, verdicts = staging.load(0, [Source(*source) for source in scanned.values()], channels)
    arrays = device.feeders[0].download({"verdicts": verdicts} | {n: x.pixels for n, x in enumerate(pictures)}).result()
    found = {
        file: arrays[index][:, : view.image_size[0]].squeeze()
        for index, (file, (_, view)) in enumerate(scanned.items())
        if staging.decoded(arrays["verdicts"][index])
    }
    return [found.get(file) for file in files]


def by_libjpeg(file, channels):
    mode = cv2.IMREAD_GRAYSCALE if channels == 1 else cv2.IMREAD_ANYCOLOR
    pixels = cv2.imdecode(np.frombuffer(file, np.uint8), mode | cv2.IMREAD_IGNORE_ORIENTATION)
    return pixels if pixels.ndim == 2 else pixels[:, :, ::-1]


def test_baseline_files_give_libjpegs_pixels(kernels, photo, channels):
    random, files = np.random.default_rng(0), [saved(photo, quality=90), saved(photo.convert("L"), quality=100)]
    for index in range(40):
        pixels = np.asarray(photo.resize(random.integers(5, 300, 2).tolist()).convert("RGB" if index % 5 else "L"))
        options = {
            cv2.IMWRITE_JPEG_QUALITY: random.integers(5, 96),
            cv2.IMWRITE_JPEG_SAMPLING_FACTOR: SAMPLINGS[index % 4],
            cv2.IMWRITE_JPEG_OPTIMIZE: random.integers(2),
            cv2.IMWRITE_JPEG_RST_INTERVAL: random.choice([0, 1, 2, 7, 50, 5000]),
        }
        file = cv2.imencode(".jpg", pixels, [int(x) for option in options.items() for x in option])[1].tobytes()
        files.append(file + (b"", files[-1][:9000], bytes(99))[index % 3])
    for file, found in zip(files, decoded(kernels, files, channels), strict=True):
        assert np.array_equal(found, by_libjpeg(file, channels))


def test_a_flat_sky_in_which_guesses_never_fall_into_step_is_decoded(kernels, photo):
    pixels = np.full((2400, 3000, 3), 255, np.uint8)
    pixels[:40, :741], pixels[-500:, :741] = np.asarray(photo)[:40], photo
    files = [saved(Image.fromarray(pixels), subsampling=subsampling) for subsampling in (0, 2)]
    for file, found in zip(files, decoded(kernels, files, 1), strict=True):
        assert np.array_equal(found, by_libjpeg(file, 1))


def test_other_kinds_are_left_to_libjpeg(kernels, photo):
    small = photo.resize((160, 120))
    others = [saved(small.convert("CMYK")), saved(small, progressive=True), saved(small, keep_rgb=True)]
    found = decoded(kernels, [saved(small), *others, saved(small)[:-9], saved(small, restart_marker_rows=1)[:-600]], 3)
    assert [pixels is not None for pixels in found] == [True] + [False] * 5


@pytest.mark.parametrize("restarts", [0, 3])
def test_a_damaged_file_is_refused_or_gives_libjpegs_pixels(kernels, photo, channels, restarts):
    random, sound = np.random.default_rng(1), saved(photo.resize((88, 56)), quality=90, restart_marker_blocks=restarts)
    files, frame = [], sound.index(b"\xff\xc0")
    while len(files) < 300:
        start, added = random.integers(2, len(sound) - 2), random.bytes(random.choice([0, 1, 1, 1, 5]))
        file = sound[:start] + added + sound[min(start + random.choice([1, 1, 1, 40]), len(sound) - 2) :]
        # A larger size would only make every other file's grid as large.
        files += [file] * (sound[frame + 5 : frame + 9] in file)
    accepted = [pair for pair in zip(files, decoded(kernels, files, channels), strict=True) if pair[1] is not None]
    assert 20 < len(accepted) < 280
    for file, found in accepted:
        assert np.array_equal(found, open_photo(file, DEFAULTS, "photo").decode(channels == 3))


def placed(staged_device, sources, channels, canvas, tile=None):
    """All that placing writes, and whether each view has two colours."""
    device, staging = staged_device
    pictures, _ = staging.load(0, [Source(*source) for source in sources], channels)
    device.compute.after(device.feeders[0].mark())
    whole = [[Span(0, side, 4, side) for side in view.size] for _, view, *_ in sources]
    jobs = [
        Placing(Tile(0, *(tile or spans), True), picture, Settings(9 + row, 0.5, 0), None, None)
        for row, (picture, spans) in enumerate(zip(pictures, whole, strict=True))
    ]
    lengths = {"batch": len(jobs), "height": canvas[0], "width": canvas[1]}
    at = poisoned(device, tile_inputs(lengths) | {"canvas": Spec((len(jobs), *canvas, channels), "uint8")})
    staging.place(jobs, at)
    return device.compute.download(at | {f"varied{row}": x.varied for row, x in enumerate(pictures)}).result()


def placed_by_the_host(sources, *arguments):
    return placed(
        staged("host"), [(view.render(x), view_of(view.size), *mask) for x, view, *mask in sources], *arguments
    )


@pytest.mark.parametrize(("resize_filter", "levels"), [("linear", 0), ("area", 1)])
def test_turning_and_resizing_give_opencvs_pixels(kernels, photo, channels, resize_filter, levels):
    random = np.random.default_rng(2)
    for resize in (-1,), (97,), (60, 31), (150, 20), (160,), (55, 40):
        # Grey photos go to colour models too.
        modes = random.choice(["L", "RGB"] if channels == 3 else ["L"], 8)
        stored = [np.asarray(photo.resize((110, 80)).convert(mode)) for mode in modes]
        sources = [(x, view_of((110, 80), turn, resize, resize_filter)) for turn, x in enumerate(stored, 1)]
        found, expected = (
            placed(kernels, sources, channels, (160, 168)),
            placed_by_the_host(sources, channels, (160, 168)),
        )
        difference = abs(found.pop("canvas").astype(int) - expected.pop("canvas"))
        assert difference.max() <= levels
        assert difference.mean() < 0.01
        np.testing.assert_equal(found, expected)


def test_a_tile_gets_its_part_of_the_mask(kernels, greys):
    mask = np.random.default_rng(5).integers(0, 2, (80, 110), np.uint8)
    sources = [(greys[0][:80, :110].copy(), view_of((110, 80)), own) for own in (mask, None)]
    tile = Span(16, 100, 20, 96), Span(8, 80, 12, 76)
    found = placed(kernels, sources, 1, (96, 96), tile)
    np.testing.assert_equal(found, placed_by_the_host(sources, 1, (96, 96), tile))
    assert np.array_equal(found["mask"][0, :72, :84], mask[8:, 16:100])
    assert found["mask"][1].sum() == 72 * 84


def test_a_tile_is_its_part_of_the_view_and_one_odd_pixel_is_not_blank(kernels, greys):
    blank, spotted, halves = (np.full((500, 741), 9, np.uint8) for _ in range(3))
    spotted[200:204, 300:304], halves[:, 8:] = 250, 10
    sources = [(x, view_of((741, 500), 3, (400,), "linear")) for x in (greys[0], blank, spotted, halves[:, ::-1])]
    tile = Span(200, 301, 204, 290), Span(120, 190, 128, 190)
    found = placed(kernels, sources, 1, (72, 104), tile)
    np.testing.assert_equal(found, placed_by_the_host(sources, 1, (72, 104), tile))
    assert [found[f"varied{row}"][0] for row in range(4)] == [1, 0, 1, 1]


def test_camera_files_are_decoded_and_shrunk_as_on_the_cpu(kernels, data, channels):
    _, staging = kernels
    files = sorted((data / "camera").iterdir())
    assert len(files) == 5
    # Emulated, the second drone photo would take seconds and show nothing new, nor would the first in colour.
    for path in files[(0 if type(kernels[0]).__name__ == "GpuDevice" else 1 + channels // 3) :]:
        opened = open_photo(path.read_bytes(), DEFAULTS, path.name)
        canvas = opened.view.size[::-1]
        found = placed(kernels, [(staging.scan(opened), opened.view)], channels, canvas)["canvas"][0]
        difference = abs(found.squeeze().astype(int) - opened.decode(channels == 3))
        print(f"{path.name}: {difference.mean():.4f} grey levels from the CPU's on average")
        assert difference.max() <= 1


def random_features(random, count, dtype):
    """With many equal scores."""
    scores = -np.sort(-random.integers(0, 200, count).astype(np.float32) / 100)
    return Features(random.random((count, 2), "f"), scores, random.normal(size=(40, count)).astype(dtype), (99, 77))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_best_keypoints_of_several_tiles_are_kept(kernels, dtype):
    def kept(device, staging):
        random, lease = np.random.default_rng(3), Lease(Slots(device.allocate, 0))
        settings = [Settings(300, 0, 0), Settings(512, 1.5, 0), Settings(1, 0, 0), Settings(99, 9, 0), DEFAULTS]
        varied, best = on(device, varied=np.int32([[1], [1], [1], [1], [0]]))["varied"], [None] * len(settings)
        for turn in range(3):
            parts = [random_features(random, 1024, "float32") for _ in settings]
            at = on(
                device, **{x: np.stack([getattr(y, x) for y in parts]) for x in ("keypoints", "scores", "descriptors")}
            )
            targets = [lease.take(one.max_keypoints, 40, dtype, (99, 77)) for one in settings]
            pictures = [Picture(None, None, varied.row(row), None) for row in range(len(settings))]
            staging.keep(
                list(map(Placing, [Tile(0, None, None, turn == 2)] * 5, pictures, settings, best, targets)), at
            )
            device.compute.wait()
            best = targets
        return [vars(slot.download(device.compute).result()) for slot in best]

    found = kept(*kernels)
    np.testing.assert_equal(found, kept(*staged("host")))
    assert [len(one["scores"]) for one in found] == [300, 512, 1, 0, 0]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_slots_of_either_precision_are_padded(kernels, dtype):
    def gathered(device, staging):
        random, lease = np.random.default_rng(4), Lease(Slots(device.allocate, 0))
        counts = zip((512, 301, 0, 7, 1, 257), ["float32", "float16"] * 3, strict=True)
        sides = [lease.upload(random_features(random, *side), device.compute) for side in counts]
        at = poisoned(device, pair_inputs({"batch": 4, "bucket": 512}) | {"descriptors": Spec((4, 2, 40, 512), dtype)})
        staging.gather(list(zip(sides[::2], sides[1::2], (0.1, 0.2, 0.3), strict=True)), at)
        return device.compute.download(at).result()

    found = gathered(*kernels)
    np.testing.assert_equal(found, gathered(*staged("host")))
    assert found["counts"].tolist() == [[512, 301], [0, 0], [1, 257], [0, 0]]


@pytest.mark.parametrize(
    "one",
    [
        kernel("jpeg.cu", "", CHANNELS=3, PIECE_BITS=jpeg.PIECE_BITS, SPAN_PIECES=jpeg.SPAN_PIECES),
        kernel("canvas.cu", "", CHANNELS=3),
        kernel("slots.cu", "", ROWS=slots.ROWS),
    ],
    ids=["jpeg", "canvas", "slots"],
)
def test_they_compile_for_the_oldest_gpu_that_tensorrt_takes(one):
    assert compile_source(one.source, one.definitions, "sm_75").startswith(b"\x7fELF")


def test_a_header_that_libjpeg_refuses_is_not_left_for_the_kernels_and_none_makes_the_reader_raise(small):
    def is_taken(file):
        return bool((header := read_jpeg_header(bytes(file))) and read_scan(memoryview(file), header.segments))

    file, random = cv2.imencode(".jpg", np.dstack([small[0][:16, :16]] * 3))[1].tobytes(), np.random.default_rng(0)
    frame, codes, scan = (file.index(bytes([0xFF, marker])) for marker in (0xC0, 0xC4, 0xDA))
    miscounted = bytearray(file)
    miscounted[frame + 9] = miscounted[scan + 4] = 1
    overfull = b"\xff\xc4" + (19 + 320).to_bytes(2, "big") + b"\x03" + bytes([20] * 16) + bytes(320)
    assert list(map(is_taken, [file, miscounted, file[:codes] + overfull + file[codes:]])) == [True, False, False]
    changed = [file[:at] + random.bytes(1) + file[at + 1 :] for at in np.repeat(range(len(file)), 3)]
    assert 0 < sum(map(is_taken, changed)) < len(changed)
