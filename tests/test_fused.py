"""What can be checked of the fused kernels with no GPU. tests/gpu runs them."""

import dataclasses
import itertools
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from matchserve_builder import build as building
from matchserve_builder import fusing, layout
from matchserve_plugins.fused.operands import kernel
from matchserve_plugins.kernels import compile_source
from matchserve_runtime.engines import compiled, requirements
from matchserve_runtime.errors import Failure
from matchserve_runtime.fused.arena import Arena
from matchserve_runtime.fused.jpeg import undecoded_view
from matchserve_runtime.store.manifest import Manifest
from matchserve_runtime.store.repository import Role, version_folder
from matchserve_server.steps.base import Request
from matchserve_server.steps.from_features import PadStep

MODEL = "superglue-outdoor"
SOURCES = {
    "assignment.cu": {"BUCKET": 256},
    "attention.cu": {},
    "convolution.cu": {"FROM_PIXELS": True, "POOLED": True},
    "jpeg.cu": {"CHANNELS": 3},
    "keypoints.cu": {"RADIUS": 4, "SLOTS": 4096},
    "padding.cu": {},
    "perceptron.cu": {"ROW_TILES": 2, "NORMALISED": True},
}


@pytest.mark.parametrize("file", SOURCES)
def test_the_kernels_compile_for_the_oldest_gpu_that_gets_them(file):
    one = kernel(file, "", **SOURCES[file])
    assert compile_source(one.source, one.definitions, "sm_80").startswith(b"\x7fELF")


@pytest.fixture(scope="module")
def fused(tmp_path_factory, weights):
    folder = tmp_path_factory.mktemp("fused")
    return building.build(MODEL, folder, weights=weights, engine="tensorrt-rtx"), folder


def config_of(manifest, role):
    return text_format.Parse(layout.config_text(manifest, role), model_config_pb2.ModelConfig())


def test_an_fp16_build_has_kernels_in_every_model_that_runs_a_network(fused):
    manifest, repository = fused
    assert manifest.computed_by == f"tensorrt-rtx {manifest.engine_version}+kernels fp16"
    for role in Role.MATCH, Role.MATCHER, Role.CACHED:
        assert Manifest.read(version_folder(repository, MODEL, role)) == manifest
        assert (version_folder(repository, MODEL, role) / "matcher.safetensors").is_file()
        assert config_of(manifest, role).backend == "python"
    assert config_of(manifest, Role.FEATURES).platform == "ensemble"


def test_low_memory_runs_one_instance_of_each_part_and_is_rebuilt_so(fused):
    small = dataclasses.replace(fused[0], low_memory=True)
    assert config_of(fused[0], Role.MATCH).instance_group[0].count > 1
    assert {group.count for role in Role for group in config_of(small, role).instance_group} == {1}
    assert " --low-memory " in small.rebuild_command


def test_damaged_kernel_weights_make_a_model_out_of_date(fused):
    manifest, repository = fused
    path = version_folder(repository, MODEL) / "extractor.safetensors"
    sound = path.read_bytes()
    path.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
    assert layout.installed_manifest(repository, MODEL) is None
    path.write_bytes(sound)
    assert layout.installed_manifest(repository, MODEL) == manifest


@pytest.mark.parametrize("count", [0, 1, 2, 300, 512])
def test_the_pad_step_rounds_descriptors_as_numpy_does(fused, count):
    random = np.random.default_rng(0)
    side = {"keypoints": np.ones((1, count, 2), "f4"), "scores": np.ones((1, count), "f4")}
    side |= {"descriptors": random.normal(0, 0.06, (1, 256, count)).astype("f4"), "image_size": np.int32([(9, 9)])}
    request = Request({f"{name}{index}": array for name, array in side.items() for index in (0, 1)}, {})
    (padded,) = PadStep(version_folder(fused[1], MODEL, Role.PAD), 0).answer([request])
    assert padded["descriptors"].dtype == np.float16
    assert np.array_equal(padded["descriptors"][:, 1, :, :count], side["descriptors"].astype(np.float16))


def test_an_older_gpu_gets_whole_plans_and_refuses_kernels(fused, weights, tmp_path, monkeypatch):
    for module in fusing, requirements:
        monkeypatch.setattr(module, "compute_capability", lambda: (7, 5))
    monkeypatch.setattr(requirements, "gpu_name", lambda: "Tesla T4")
    with pytest.raises(Failure, match=r"8\.0, and the Tesla T4 is older; rebuild it on this machine"):
        requirements.require_engine(fused[0])

    lines = []
    monkeypatch.setattr(building, "assemble", lambda manifest, *_, **__: manifest)
    assert not building.build(MODEL, tmp_path, weights=weights, engine="tensorrt-rtx", report=lines.append).is_fused
    assert "Fused kernels: no, because they need compute capability 8.0" in lines


def test_only_a_jpeg_that_is_seen_as_stored_is_left_for_the_gpu(small):
    file = cv2.imencode(".jpg", small[0])[1].tobytes()
    assert np.array_equal(undecoded_view(file, (), "photo").pixels, cv2.imdecode(np.frombuffer(file, np.uint8), 0))
    assert undecoded_view(file, (320,), "photo")
    progressive = cv2.imencode(".jpg", small[0], [cv2.IMWRITE_JPEG_PROGRESSIVE, 1])[1].tobytes()
    for other, resize in (file, (200,)), (file, (10**5, 10**5)), (file[:-9], ()), (progressive, ()), (b"", ()):
        assert undecoded_view(other, resize, "photo") is None


def test_what_libjpeg_refuses_is_not_left_for_the_gpu(small):
    file = cv2.imencode(".jpg", np.dstack([small[0][:16, :16]] * 3))[1].tobytes()
    frame, codes, scan = (file.index(bytes([0xFF, marker])) for marker in (0xC0, 0xC4, 0xDA))
    miscounted = bytearray(file)
    miscounted[frame + 9] = miscounted[scan + 4] = 1
    overfull = b"\xff\xc4" + (19 + 320).to_bytes(2, "big") + b"\x03" + bytes([20] * 16) + bytes(320)
    assert undecoded_view(file, (), "photo")
    for damaged in bytes(miscounted), file[:codes] + overfull + file[codes:], file[:-2] + b"\xff\xff\xd9":
        assert undecoded_view(damaged, (), "photo") is None


def test_no_header_makes_the_reader_raise(small):
    file, random = bytearray(cv2.imencode(".jpg", np.dstack([small[0][:16, :16]] * 3))[1]), np.random.default_rng(0)
    taken = 0
    for at in np.repeat(range(len(file)), 3):
        taken += bool(undecoded_view(bytes(file[:at] + random.bytes(1) + file[at + 1 :]), (), "photo"))
    assert 0 < taken < 3 * len(file)


def test_an_arena_lends_its_memory_again_only_once_every_loan_is_dropped():
    addresses = itertools.count(0, 10_000)
    arena = Arena(lambda size: SimpleNamespace(address=next(addresses), size=size), 1024)
    first, second, too_large = arena.lend(9), arena.lend(300), arena.lend(300)
    assert (first.address, second.address, too_large.address) == (0, 256, 10_000)
    del first
    assert arena.lend(9).address == 768
    del second
    assert arena.lend(1024).address == 0


def test_damaged_compiled_code_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compiled.write("key", b"machine code")
    assert (compiled.read("key"), compiled.read("other")) == (b"machine code", None)
    (path,) = tmp_path.rglob("key")
    path.write_bytes(path.read_bytes()[:-1])
    assert compiled.read("key") is None
