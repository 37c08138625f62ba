"""What can be checked of the fused kernels with no GPU. tests/plugins/test_fused_kernels.py runs them."""

import numpy as np
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from matchserve_builder import build as building
from matchserve_builder.plans import fusing
from matchserve_builder.request import Request as BuildRequest
from matchserve_builder.triton import configs
from matchserve_builder.triton.installer import Installer
from matchserve_runtime.engines import compiled, requirements
from matchserve_runtime.errors import Failure
from matchserve_runtime.store import manifest as manifests
from matchserve_runtime.store.manifest import Manifest
from matchserve_runtime.store.repository import Role, version_folder
from matchserve_server.steps.base import Request
from matchserve_server.steps.from_features import PadStep
from support.running import linked_copy

MODEL = "superglue-outdoor"


@pytest.fixture(scope="module")
def fused(tmp_path_factory, weights):
    folder = tmp_path_factory.mktemp("fused")
    return building.build(MODEL, folder, weights=weights, engine="tensorrt-rtx"), folder


def config_of(manifest, role):
    return text_format.Parse(configs.config_text(manifest, role), model_config_pb2.ModelConfig())


def test_an_fp16_build_has_kernels_in_every_model_that_runs_a_network(fused):
    manifest, repository = fused
    assert manifest.computed_by == f"tensorrt-rtx {manifest.engine_version}+kernels fp16"
    for role in Role.DIRECT, Role.MATCHER, Role.CACHED:
        assert Manifest.read(version_folder(repository, MODEL, role)) == manifest
        assert (version_folder(repository, MODEL, role) / "matcher.safetensors").is_file()
        assert config_of(manifest, role).backend == "python"
    assert config_of(manifest, Role.FEATURES).platform == "ensemble"


def test_tuning_makes_a_build_out_of_date_and_leaves_its_fingerprint(fused, weights, tmp_path, monkeypatch):
    monkeypatch.setitem(configs.FUSED_INSTANCES, Role.DIRECT, 5)
    tuned = building.build(MODEL, linked_copy(fused[1], tmp_path), weights=weights, engine="tensorrt-rtx")
    assert "count: 5" in (version_folder(tmp_path, MODEL, Role.DIRECT).parent / "config.pbtxt").read_text()
    assert tuned.result_fingerprint == fused[0].result_fingerprint
    monkeypatch.setattr(manifests, "PIPELINE_VERSION", manifests.PIPELINE_VERSION + 1)
    later = tuned.result_fingerprint
    monkeypatch.undo()
    assert later != tuned.result_fingerprint


def test_damaged_kernel_weights_make_a_model_out_of_date(fused):
    manifest, repository = fused
    path = version_folder(repository, MODEL, Role.DIRECT) / "extractor.safetensors"
    sound = path.read_bytes()
    path.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
    installer = Installer(repository, MODEL, lambda *_: True, overwrite=False)
    assert installer.installed() is None
    path.write_bytes(sound)
    assert installer.installed() == manifest


@pytest.mark.parametrize("count", [0, 1, 2, 300, 512])
def test_the_pad_step_rounds_descriptors_as_numpy_does(fused, count):
    random = np.random.default_rng(0)
    side = {"keypoints": np.ones((1, count, 2), "f4"), "scores": np.ones((1, count), "f4")}
    side |= {"descriptors": random.normal(0, 1 / 16, (1, 256, count)).astype("f4"), "image_size": np.int32([(9, 9)])}
    side["descriptors"] /= np.linalg.norm(side["descriptors"], axis=1, keepdims=True)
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
    older = building.PresetBuild(MODEL, tmp_path, weights, BuildRequest(engine="tensorrt-rtx", report=lines.append))
    assert not older._described[0].is_fused
    assert "Fused kernels: no, because they need compute capability 8.0" in lines


def test_damaged_compiled_code_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compiled.write("key", b"machine code")
    assert (compiled.read("key"), compiled.read("other")) == (b"machine code", None)
    (path,) = tmp_path.rglob("key")
    path.write_bytes(path.read_bytes()[:-1])
    assert compiled.read("key") is None
