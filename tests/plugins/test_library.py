"""The plugins as a shared library. MATCHSERVE_TENSORRT_HEADERS names the include folder of TensorRT 11."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from matchserve_plugins import PluginError
from matchserve_plugins.library import PluginLibrary, compile_library
from matchserve_plugins.operators import OPERATORS
from matchserve_runtime.engines.gpu import compute_capability
from matchserve_runtime.store.conversion import Conversion
from support import graphs, scatters
from support.outside import clean_environment, printed_line, shell, succeeds
from support.running import ROOT, installed_apart, matchserve

RTX_WITH_PLUGINS = [f"tensorrt-rtx-cu13{part}==1.7.1.116" for part in ("", "-libs", "-bindings")]
# The numbers of nvinfer1::DataType.
TYPES = {"float32": 0, "float16": 1, "int32": 3, "bool": 4, "int64": 8}


@pytest.fixture(scope="module")
def headers():
    if not (folder := os.environ.get("MATCHSERVE_TENSORRT_HEADERS")):
        pytest.skip("no package has TensorRT's headers; set MATCHSERVE_TENSORRT_HEADERS to a folder of them")
    return Path(folder).absolute()


def compiled(folder, headers, environment):
    architecture = "".join(map(str, compute_capability() or (9, 0)))
    result = matchserve(
        "plugins", "--headers", headers, "--architecture", architecture, "--out", folder, env=environment
    )
    assert result.returncode == 0, result.stderr
    return PluginLibrary(folder)


@pytest.fixture(scope="module")
def environment(headers):
    return clean_environment() | {"PYTHONPATH": str(installed_apart(*RTX_WITH_PLUGINS))}


@pytest.fixture(scope="module")
def library(headers, environment, tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("plugins") / "a user's, own", headers, environment)


@pytest.fixture
def convert(library, environment, tmp_path):
    graphs.saved(tmp_path / "m.onnx", graphs.HISTOGRAM, **graphs.HISTOGRAM_WEIGHTS)

    def run(*flags):
        words = "convert", "m.onnx", *graphs.HISTOGRAM_FLAGS, "--engine=tensorrt-rtx", "--plugins", library.folder
        result = matchserve(*words, *flags, cwd=tmp_path, env=environment)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


def test_plain_polygraphy_builds_a_plan_through_it(convert, environment, tmp_path):
    line = printed_line(convert("--out=repaired.onnx"), "Polygraphy")
    assert "Plugin not found" in shell(line.partition(" --plugins")[0], tmp_path, environment).stdout
    succeeds(line, tmp_path, environment)
    assert b"MatchserveScatterND" in (tmp_path / "repaired.plan").read_bytes()


@pytest.mark.parametrize("embedded", [False, True])
def test_convert_builds_one_plan_that_names_it_or_holds_it(convert, library, tmp_path, embedded):
    output = convert("--out=m.plan", *["--embed-plugins"] * embedded)
    plan = (tmp_path / "m.plan").read_bytes()
    assert b"MatchserveScatterND" in plan
    assert (library.embeddable.read_bytes() in plan) == embedded
    assert ("--plugins" in printed_line(output, "Polygraphy")) != embedded


STOCK = """
import sys
from matchserve_builder.plans import engine_choice
from matchserve_cli.main import main

engine_choice._stock_engine = lambda _: engine_choice.choose_engine("tensorrt-rtx")
sys.exit(main())
"""


def test_with_it_a_model_with_scatters_is_one_plan_on_the_stock_backend(library, environment, tmp_path):
    """TensorRT for RTX stands in for `tensorrt`, which builds only on a GPU."""
    file = graphs.saved(tmp_path / "m.onnx", graphs.HISTOGRAM, **graphs.HISTOGRAM_WEIGHTS)
    words = "convert", file, *graphs.HISTOGRAM_FLAGS, "--backend=tensorrt", "--plugins", library.folder
    subprocess.run([sys.executable, "-c", STOCK, *words], cwd=tmp_path, env=environment, check=True)
    folder = tmp_path / "model_repository/m/1"
    stored = Conversion.read(folder)
    assert (stored.backend, list(stored.program.files), stored.program.guards) == ("tensorrt", ["model.plan"], {})
    assert (folder / stored.plugin_library).read_bytes() == library.self_registering.read_bytes()
    assert 'platform: "tensorrt_plan"' in (folder.parent / "config.pbtxt").read_text()


@pytest.mark.parametrize(
    ("major", "file", "message"),
    [
        (10, "libnvinfer.so.11", "from TensorRT 10, .* give the headers of TensorRT 11"),
        (10, "libtensorrt_rtx.so.1", "give the headers of TensorRT for RTX, or of TensorRT 11"),
        (8, "libnvinfer.so.8", "older than TensorRT 10"),
        (10, "libcudart.so.13", "is not TensorRT's library"),
    ],
)
def test_headers_that_would_crash_the_library_are_refused(tmp_path, major, file, message):
    (tmp_path / "NvInferVersion.h").write_text(f"#define NV_TENSORRT_MAJOR {major}\n")
    (tmp_path / file).touch()
    with pytest.raises(PluginError, match=message):
        compile_library(tmp_path / "out", tmp_path, tmp_path / file)
    assert not (tmp_path / "out").exists()


class Tensor(ctypes.Structure):
    _fields_ = (
        ("values", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("bytes", "type", "rank")),
        ("lengths", ctypes.c_int64 * 8),
    )


def harness_for(library, headers, folder):
    source, file = ROOT / "tests/support/enqueue_harness.cpp", folder / "harness.so"
    flags = "-std=c++17", "-shared", "-Xcompiler=-fPIC", "-Xlinker=--exclude-libs=ALL", "-isystem", headers
    subprocess.run(["nvcc", *flags, source, "-o", file], check=True)
    run = ctypes.CDLL(str(file)).run
    run.restype = ctypes.c_char_p

    def enqueue(case):
        """The output, or what went wrong."""
        arrays = [np.asarray(array, order="C") for array in (*case[:3], np.empty_like(case.data))]
        tensors = (Tensor * 4)(*(Tensor(x.ctypes.data, x.nbytes, TYPES[x.dtype.name], x.ndim, x.shape) for x in arrays))
        texts = str(library.embeddable), OPERATORS[case.fields["operator"]], case.fields["reduction"]
        fault = run(*map(str.encode, texts), ctypes.c_int64(case.fields["axis"]), tensors)
        return fault.decode() if fault else arrays[3]

    return enqueue


def test_every_kind_is_created_stored_and_restored(library, headers, tmp_path):
    enqueue = harness_for(library, headers, tmp_path)
    for kind in scatters.KINDS:
        found = enqueue(scatters.random_case(0, *kind))
        assert isinstance(found, np.ndarray) or found == "no GPU"
    assert enqueue(scatters.random_case(0, "ScatterND", "mean", "bool")) == "types refused"
    assert enqueue(scatters.random_case(0, "ScatterND", "median", "float32")) == "no plugin"


@pytest.mark.gpu
def test_its_enqueue_agrees_with_numpy(headers, tmp_path):
    enqueue = harness_for(compiled(tmp_path / "plugins", headers, os.environ), headers, tmp_path)
    for kind in scatters.KINDS:
        for seed in range(7):
            case = scatters.random_case(seed, *kind)
            found = enqueue(case)
            assert isinstance(found, np.ndarray), (found, kind, seed)
            np.testing.assert_array_equal(found, scatters.one_at_a_time(case), f"{kind} {seed}")

    at, updates = np.array([[1], [4], [-5], [1], [2**40], [-1]]), np.arange(6, dtype=np.float32)[:, None]
    for operator in OPERATORS:
        case = scatters.Case(
            np.zeros((4, 1), np.float32), at, updates, {"operator": operator, "reduction": "none", "axis": 0}
        )
        assert enqueue(case).ravel().tolist() == [0, 3, 0, 5]
        assert enqueue(case._replace(updates=updates[:3])) == "enqueue refused"
