"""Tensors that are on the GPU already, through the kernels' own source on the lanes of support/lanes.py."""

import gc
import pickle
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from matchserve import Features, InputError, LocalMatcher
from matchserve.local.runners import MatchingRunner
from matchserve.local.transport import LocalTransport, Opened
from matchserve.local.worker import Worker
from matchserve_builder.families import PRESETS
from matchserve_plugins.kernels import compile_source
from matchserve_plugins.staging.launching import kernel
from matchserve_runtime.description import describe
from matchserve_runtime.devices.foreign import Foreign
from matchserve_runtime.imaging.depth import eight_bit
from matchserve_runtime.imaging.image_file import LIBPNG_LUMA, grey_of
from matchserve_runtime.imaging.views import view_of
from matchserve_runtime.ops.kernel_staging import KernelStaging
from matchserve_runtime.ops.staging import Source
from matchserve_runtime.store.manifest import Manifest
from matchserve_runtime.store.repository import version_folder
from support import authors
from support.lanes import queued_pipeline, staged

STREAM = 7
FEW = {"resize": 96, "resize_filter": "linear", "max_keypoints": 60}


class OnGpu(np.ndarray):
    """It answers as a CuPy array does, and notes each copy to the host."""

    downloads = []  # noqa: RUF012

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream):
        assert stream == STREAM
        return np.ndarray.__dlpack__(self)

    def get(self):
        self.downloads.append(self.shape)
        return np.array(self)


def on_gpu(array):
    return array.copy(order="K").view(OnGpu)


@pytest.fixture(scope="module")
def colours(photos):
    return [cv2.imread(str(photo))[100:300, 200:480, ::-1].copy() for photo in photos]


def test_the_kernels_compile():
    own = kernel("foreign.cu", "to_pixels")
    sizes = "static_assert(sizeof(Strided) == 48 && sizeof(Census) == 20);"
    assert compile_source(own.source + sizes, own.definitions, "sm_75").startswith(b"\x7fELF")


def pixels_from(tensor, channels=3):
    device, staging = staged("queued")
    image = Foreign.of(tensor.__dlpack__()).as_image()
    (picture,), _ = staging.load(1, [Source(image, view_of(image.shape[1::-1]))], channels)
    return device.feeders[1].download({"pixels": picture.pixels}).result()["pixels"].squeeze()


LAYOUTS = {
    "as it is": lambda x: x,
    "channels first": lambda x: x.transpose(2, 0, 1).copy()[None],
    "every other column, with alpha": lambda x: np.dstack([x, x[:, :, 0]]).repeat(2, axis=1)[:, ::2],
    "negative steps": lambda x: x[::-1, :, ::-1].copy()[::-1, :, ::-1],
    "float32": lambda x: (x / 255).astype("f").transpose(2, 0, 1),
    "float16": lambda x: (x / 255).astype("e"),
    "float64": lambda x: x / 255,
    "levels as floats": lambda x: x.astype("f"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_copy_of_a_photo_gives_its_pixels(colours, layout):
    photo = colours[0][:37, :53]
    np.testing.assert_array_equal(pixels_from(LAYOUTS[layout](photo)), photo)
    np.testing.assert_array_equal(pixels_from(LAYOUTS[layout](photo), 1), grey_of(photo, LIBPNG_LUMA))


def test_bfloat16_gives_what_the_host_does(colours):
    import torch

    tensor = (torch.tensor(colours[0][:37, :53]) / 255).bfloat16()
    np.testing.assert_array_equal(pixels_from(tensor), eight_bit(tensor.float().numpy()))


@pytest.mark.parametrize(("low", "high"), [(-2.1, 2.6), (290, 300), (0, 0.01), (-9, -3)])
def test_other_floats_are_stretched_over_their_range(low, high):
    shares = np.random.default_rng(0).random((41, 29))
    shares[0, :3] = 0, 1, np.nan
    found = pixels_from((low + shares * (high - low)).astype("f"))
    assert np.abs(found - np.nan_to_num(shares) * 255).max() < 0.51
    assert not pixels_from(np.full((9, 9), high + 0.3, "f")).any()


@pytest.fixture(scope="module")
def opened(builds):
    """A matcher on the queued lanes, and its pipeline."""
    preset, manifest = PRESETS["xfeat"], Manifest.read(version_folder(builds.of("xfeat").repository, "xfeat"))
    graphs = preset.graphs(preset.load_weights(authors.weights_of("xfeat")), "float32", True)
    pipeline = queued_pipeline(manifest, graphs, [[96, 96, 2]])
    facts = Opened(manifest, 0, describe(manifest), SimpleNamespace(handle=STREAM), KernelStaging.renders)
    runner = MatchingRunner(pipeline, facts.forgotten)
    with LocalMatcher(lambda: LocalTransport(Worker(lambda: (runner, facts))), 300) as matcher:
        yield matcher, pipeline


def test_images_stay_on_the_device_and_are_copied_as_they_are_read(opened, colours):
    def frames():
        for image in colours * 6:
            buffer[...] = image.transpose(2, 0, 1) / 255
            yield first, buffer

    matcher, first, buffer = opened[0], on_gpu(colours[0]), on_gpu(np.zeros((3, 200, 280), "f"))
    expected = [matcher.match(colours[0], image, rotation="none", **FEW).to_dict() for image in colours]
    assert expected[1]["num_matches"] > 10
    OnGpu.downloads.clear()
    assert matcher.match(first, on_gpu(colours[1]), rotation="none", **FEW).to_dict() == expected[1]
    assert [x.to_dict() for x in matcher.match_many(frames(), rotation="none", **FEW)] == expected * 6
    assert OnGpu.downloads == []
    with pytest.raises(InputError, match=r"image1 has shape \(7, 7, 7\)"):
        matcher.match(first, on_gpu(np.ones((7, 7, 7), "f")))


def as_record(features, place=on_gpu):
    rows = np.ascontiguousarray(features.descriptors.T)[None]
    return {"keypoints": features.keypoints[None], "descriptors": place(rows), "image_size": features.image_size}


def test_descriptors_stay_on_the_device_until_they_are_read(opened, colours):
    matcher, found = opened[0], [opened[0].extract(image, **FEW) for image in colours]
    expected = matcher.match(*(Features(as_record(x, np.array))[5:] for x in found))
    OnGpu.downloads.clear()
    records = list(map(as_record, found))
    first, second = (Features(record)[5:] for record in records)
    records[0]["descriptors"][...] = 0
    assert "64-wide" in repr(first)
    for matches in matcher.match(first, second), *matcher.match_many([(first, second)] * 3):
        assert matches.to_dict() == expected.to_dict()
    assert len(expected) > 10
    assert OnGpu.downloads == []
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(first)).descriptors, found[0].descriptors[:, 5:])
    assert not first.descriptors.flags.writeable
    with pytest.raises(InputError, match="descriptors1 holds NaN"):
        matcher.match(first, as_record(found[1], lambda x: on_gpu(x * np.nan)))
    with pytest.raises(InputError, match="descriptors0 has width 32"):
        matcher.match(as_record(found[0], lambda x: on_gpu(x[:, :, :32])), second)


def test_features_leave_the_device_when_they_are_dropped(opened, colours):
    matcher, pipeline = opened
    keyframe = matcher.extract(colours[0], **FEW)

    def track(frames):
        for _ in range(frames):
            matcher.match(keyframe, keyframe[1:])
        gc.collect()
        return len(pipeline.model.device.allocations)

    assert track(3) == track(20)
