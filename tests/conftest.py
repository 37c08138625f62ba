import contextlib
import ctypes
import functools
import os
import shutil
from pathlib import Path

import cv2

# It takes over the signals of a crash as it is imported. Here that is before pytest does, which then shows the stack.
import pycolmap  # noqa: F401
import pytest
from hypothesis import settings

from matchserve import Client
from matchserve_bench.perf_analyzer import OLD_WHEEL
from matchserve_builder.reference import sample_photos
from matchserve_runtime.engines import tf32
from matchserve_server.launch.server import running_server
from support import authors, scene
from support.builds import Builds
from support.plain import PublicClient
from support.running import ROOT, installed_apart

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Tests build and run plans in process as the command line does. Those of a user's process start another.
tf32.claim_process()

# The oracles' attention matrices are large, and glibc would otherwise fault each one in afresh.
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8
ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 1 << 30)

# The idle threads of PyTorch and OpenBLAS would otherwise spin on cores that other tests need.
os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_THREAD_TIMEOUT="4")

# These start first, so that no process is left running one while the others have finished.
SLOWEST = [
    "test_superglue_on_gpu.py",
    "test_disk_on_gpu.py",
    "test_rolling.py",
    "test_sanitizer.py",
    "test_authors_exports.py",
    "test_installation.py",
    "test_same_as_served.py",
    "test_aliked_and_xfeat.py",
    "test_build.py",
    "test_authors_matches.py",
    "test_lightglue_matches.py",
    "test_other_exports.py",
    "test_serve.py",
]


def pytest_configure(config):
    # pytest-xdist would start with the modules that have the most tests.
    config.option.loadscopereorder = False


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: SLOWEST.index(item.path.name) if item.path.name in SLOWEST else len(SLOWEST))


@pytest.fixture(scope="session")
def weights():
    return authors.fetch() / "weights"


@pytest.fixture(scope="session")
def data():
    """Image pairs with ground truth and the authors' results, which may not be passed on."""
    named = os.environ.get("MATCHSERVE_TEST_DATA")
    folder = Path(named or ROOT.parent / "shared" / "data")
    if not named and not folder.exists():
        pytest.skip(f"the reference pairs are not in {folder}; set MATCHSERVE_TEST_DATA")
    assert (folder / "settings.json").is_file(), f"{folder} does not hold the reference pairs"
    return folder


@pytest.fixture(scope="session")
def photos():
    return sample_photos()


@pytest.fixture(scope="session")
def greys(photos):
    return [cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in photos]


@pytest.fixture(scope="session")
def small(greys):
    """A pair that SuperGlue matches in a fraction of a second on a CPU."""
    return [cv2.resize(grey, (320, 216), interpolation=cv2.INTER_AREA) for grey in greys]


@pytest.fixture(scope="session")
def many_features(greys):
    """4096 real keypoints of each view, from the authors' SuperPoint."""
    return [authors.superpoint(cv2.resize(grey, (1040, 704)), 4096, keypoint_threshold=0) for grey in greys]


@pytest.fixture(scope="session")
def builds(tmp_path_factory, pytestconfig):
    own = tmp_path_factory.getbasetemp()
    # Each of pytest-xdist's processes has a folder within that of the run.
    return Builds((own.parent if hasattr(pytestconfig, "workerinput") else own) / "builds")


@pytest.fixture(scope="session")
def repository(tmp_path_factory, builds):
    """sift and both SuperGlues, on ONNX Runtime. Tests leave it unchanged."""
    folder = tmp_path_factory.mktemp("models") / "a (user's) repository; é"
    return builds.gather(folder, "sift", "superglue-outdoor", "superglue-indoor")


@pytest.fixture(scope="session")
def disk_repository(builds):
    """lightglue-disk, on ONNX Runtime. Tests leave it unchanged."""
    return builds.of("lightglue-disk").repository


@pytest.fixture
def sift_repository(tmp_path, builds):
    """One that a test may change."""
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(builds.of("sift").repository, tmp_path / "model_repository", ignore=ignored)


@pytest.fixture(scope="session")
def url(repository):
    with running_server(repository, shared_memory=True) as server:
        yield server.url


@pytest.fixture(scope="session")
def url_of(builds):
    """Gives the address of a server of one preset alone, which starts when it is first asked for."""
    with contextlib.ExitStack() as servers:
        yield functools.cache(lambda preset: servers.enter_context(running_server(builds.of(preset).repository)).url)


@pytest.fixture(scope="module")
def client(url):
    """Of a module's own server, if it has a `url`."""
    with Client(url, timeout=500) as connected:
        yield connected


@pytest.fixture(scope="module")
def public_client(url):
    with PublicClient(url, timeout=500) as connected:
        yield connected


@pytest.fixture(scope="module", params=["onnxruntime", pytest.param("tensorrt-rtx", marks=pytest.mark.gpu)])
def engine(request):
    return request.param


@pytest.fixture(scope="session")
def analyzer():
    """The perf_analyzer for older systems, which runs on newer ones too."""
    return installed_apart(OLD_WHEEL) / "bin" / "perf_analyzer"


@pytest.fixture(scope="session")
def room(tmp_path_factory):
    """A folder of rendered views, which tests leave unchanged, and the true pose of each."""
    folder = tmp_path_factory.mktemp("room")
    return folder, scene.save_views(folder, 6)
