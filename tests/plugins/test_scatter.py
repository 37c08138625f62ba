"""The CUDA kernels through the plugin's `enqueue` on a GPU, and what stands in for them on the CPU."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from matchserve_plugins import ScatterError
from matchserve_plugins.kernels import compile_source
from matchserve_plugins.operators import REDUCTIONS, VALUE_TYPES
from matchserve_plugins.scatter import SOURCE, DeviceTensor, Scatter
from matchserve_runtime.engines import cpu_stages
from matchserve_runtime.errors import BadInput
from support import scatters
from support.scatters import KINDS, Case, one_at_a_time, out_of_range, random_case


@pytest.fixture(scope="module")
def gpu():
    return scatters.OnGpu()


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def scatter(request):
    if request.param == "gpu":
        return request.getfixturevalue("gpu")
    return lambda case: cpu_stages.scatter(*case[:3], **case.fields)


def nd(data, indices, updates, reduction="none"):
    return Case(data, indices, updates, {"operator": "ScatterND", "reduction": reduction, "axis": 0})


def test_onnx_node_tests(scatter):
    tests = scatters.node_tests()
    assert {"test_scatternd_add", "test_scatter_elements_with_negative_indices"} <= tests.keys()
    for name, (case, expected) in tests.items():
        found = scatter(case)
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, rtol=1e-6, err_msg=name)
    print(f"{len(tests)} of ONNX's node tests")


@pytest.mark.parametrize("kind", KINDS, ids="-".join)
def test_random_cases(scatter, kind):
    for seed in range(14):
        case = random_case(seed, *kind)
        np.testing.assert_array_equal(scatter(case), one_at_a_time(case), err_msg=f"seed {seed}")
        if case.indices.size:
            with pytest.raises((ScatterError, BadInput), match="out of range"):
                scatter(out_of_range(case, seed))


@pytest.mark.parametrize("rows", [50, 5_000_000], ids=["a slot for each row", "hashed"])
def test_the_last_of_many_repeats_wins_every_time(scatter, rows):
    random = np.random.default_rng(0)
    indices = random.choice(random.integers(0, rows, 20_000), (500_000, 1))
    expected = np.full(rows, -1, np.int32)
    np.maximum.at(expected, indices[:, 0], np.arange(len(indices), dtype=np.int32))
    case = nd(np.full(rows, -1, np.int32), indices, np.arange(len(indices), dtype=np.int32))
    for _ in range(5):
        np.testing.assert_array_equal(scatter(case), expected)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_nan_and_infinity_spread_as_in_numpy(scatter, reduction, dtype):
    data, updates = np.array([1, np.nan, 2, 3], dtype), np.array([np.nan, 5, np.inf, -np.inf], dtype)
    case = nd(data, np.arange(4)[:, None], updates, reduction)
    np.testing.assert_array_equal(scatter(case), one_at_a_time(case))


@pytest.mark.gpu
def test_a_bad_index_is_skipped_and_a_captured_graph_reports_it_afterwards(gpu):
    case = nd(np.zeros(3, np.float32), np.array([[0], [3], [-1]]), np.array([1, 2, 3], np.float32))
    plugin, enqueue, output = gpu.prepare(case)
    with pytest.raises(ScatterError, match="for update 1;"):
        enqueue()
    assert gpu.download(output, case.data).tolist() == [1, 0, 3]
    recording = gpu.stream.record(enqueue)
    plugin.scatter.raise_for_bad_index()
    gpu.stream.replay(recording)
    gpu.stream.wait()
    with pytest.raises(ScatterError, match="for update 1;"):
        plugin.scatter.raise_for_bad_index()


@pytest.mark.gpu
def test_compute_sanitizer_is_clean():
    assert shutil.which("compute-sanitizer"), "it comes with the CUDA toolkit"
    command = ["compute-sanitizer", "--tool=memcheck", "--error-exitcode=1", sys.executable, scatters.__file__]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    print(result.stdout[-3000:], result.stderr[-3000:])
    assert result.returncode == 0
    assert f"ran {len(KINDS)} kinds" in result.stdout
    assert "ERROR SUMMARY: 0 errors" in result.stdout


@pytest.mark.parametrize("dtype", VALUE_TYPES)
def test_the_kernels_compile_with_no_gpu_or_toolkit(dtype):
    for architecture, scatter in ("sm_75", Scatter("ScatterND", "mul")), ("sm_120", Scatter("ScatterElements")):
        code = compile_source(SOURCE, scatter.definitions(np.dtype(dtype), np.dtype("int64")), architecture)
        assert code.startswith(b"\x7fELF")
        assert b"apply_updates" in code


@pytest.mark.parametrize(
    ("operator", "shapes", "message"),
    [
        ("ScatterND", [(4, 3), (2, 1), (2, 4)], r"indices.shape\[:-1\]"),
        ("ScatterND", [(4,), (2, 2), (2,)], r"indices.shape\[:-1\]"),
        ("ScatterElements", [(4, 3), (2, 4), (2, 4)], "must fit in the data"),
        ("ScatterElements", [(4, 3), (2, 3), (3, 3)], "the shape of indices"),
        ("ScatterND", [(), (1,), ()], "1 to 8 axes"),
    ],
)
def test_shapes_that_do_not_fit_are_refused_before_any_launch(operator, shapes, message):
    tensors = [DeviceTensor(0, shape, np.dtype("int64")) for shape in shapes]
    with pytest.raises(ScatterError, match=message):
        Scatter(operator).launch(*tensors, 0, 0, 0)
