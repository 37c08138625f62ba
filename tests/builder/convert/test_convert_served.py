"""Converted models through a real Triton, on the CPU and on the GPU."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import tritonclient.grpc as triton

from matchserve import InputError
from matchserve_runtime.checks import samples
from matchserve_runtime.errors import Failure
from matchserve_runtime.store.conversion import Conversion
from matchserve_server.launch.server import running_server
from support import graphs
from support.manual import code_blocks
from support.running import all_at_once, matchserve

TABLE = np.arange(32, dtype=np.float32).reshape(8, 4)

# Names as TensorFlow and careless people give them, float64, bool, and an output that is only a shape.
ODD = """odd (double[n] "in \\"put\\":0", bool[n] keep) => (double[n] "out}put", int64[1] length, bool[n] same) {
    zero = Constant <value = double {0}> ()
    "out}put" = Where(keep, "in \\"put\\":0", zero)
    length = Shape(keep)
    same = Identity(keep)
}"""
MODELS = {
    "row": (graphs.ROW_PICKER, graphs.ROW_PICKER_FLAGS, {}),
    "histogram": (graphs.HISTOGRAM, graphs.HISTOGRAM_FLAGS, graphs.HISTOGRAM_WEIGHTS),
    "top": (graphs.TOP_K, graphs.TOP_K_FLAGS, {}),
    "odd": (ODD, ['--shape=in "put":0:1:3:9'], {}),
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory, engine):
    """Moved after it was made, and with the ONNX files gone."""
    folder = tmp_path_factory.mktemp("sources")

    def convert(name):
        text, flags, weights = MODELS[name]
        file = graphs.saved(folder / f"{name}.onnx", text, **weights)
        return matchserve("convert", file, *flags, "--engine", engine, cwd=folder)

    with ThreadPoolExecutor() as pool:
        for result in pool.map(convert, MODELS):
            print(result.stdout, result.stderr)
    moved = shutil.move(folder / "model_repository", tmp_path_factory.mktemp("elsewhere") / "models")
    shutil.rmtree(folder)
    return moved


@pytest.fixture(scope="module")
def url(repository):
    with running_server(repository) as server:
        yield server.url


def pick(client, index, table=TABLE, gain=2.0):
    return client.infer("row", {"table": table, "index": index, "gain": gain})


@pytest.mark.parametrize("index", [3, 5, 0, -1, -8, 7])
def test_a_picked_row_and_scalars_keep_their_rank(client, index):
    found = pick(client, index)
    assert {name: array.shape for name, array in found.items()} == {"row": (4,), "total": (), "next": ()}
    assert found["row"].tolist() == (TABLE[index] * 2).tolist()
    assert (found["total"], found["next"]) == (TABLE[index].sum() * 2, index + 1)
    assert (found["total"].dtype, found["next"].dtype) == (np.float32, np.int64)


@pytest.mark.parametrize("index", [8, -9, 2**32 + 1, -(2**63)])
def test_an_index_out_of_range_is_an_error(client, index):
    with pytest.raises(InputError, match="an index is out of range in Gather node"):
        pick(client, index)
    assert pick(client, 1)["row"].tolist() == (TABLE[1] * 2).tolist()


def test_the_manuals_example(url, capsys):
    (example,) = code_blocks("docs/how-to/convert-a-model.md", "python")
    exec(example.replace("localhost:8001", url), {})
    assert capsys.readouterr().out == "(4,) ()\n"


def test_concurrent_calls_with_changing_dimensions(client):
    random = np.random.default_rng(0)
    cases = [(int(random.integers(-rows - 3, rows + 3)), random.random((rows, 4))) for rows in range(1, 65)]
    results = all_at_once([partial(pick, client, index, table, 1) for index, table in cases])
    for (index, table), result in zip(cases, results, strict=True):
        if -len(table) <= index < len(table):
            assert result["row"].tolist() == table[index].astype(np.float32).tolist()
        else:
            assert isinstance(result, InputError)


def test_plain_triton_sends_a_scalar_as_one_element_and_gets_rank_0(url):
    arrays = {"table": TABLE, "index": np.array([3]), "gain": np.array([1], np.float32)}
    types = "FP32", "INT64", "FP32"
    inputs = [
        triton.InferInput(name, array.shape, kind).set_data_from_numpy(array)
        for (name, array), kind in zip(arrays.items(), types, strict=True)
    ]
    with triton.InferenceServerClient(url) as client:
        result = client.infer("row", inputs)
    assert (result.as_numpy("row").shape, result.as_numpy("total").shape) == ((4,), ())


@pytest.mark.parametrize(("rows", "count"), [(8, 200_000), (256, 1000), (9, 1), (20, 0), (64, 200_000)])
def test_scatters_with_repeated_indices_give_onnx_runtimes_result(client, rows, count):
    random = np.random.default_rng(count)
    data, updates = (random.integers(0, 5, (length, 16)).astype(np.float32) for length in (rows, count))
    inputs = {"data": data, "at": random.integers(-rows, rows, (count, 1)), "updates": updates}
    expected = graphs.outputs_of(graphs.model_of(graphs.HISTOGRAM, **graphs.HISTOGRAM_WEIGHTS), **inputs)
    for name, found in client.infer("histogram", inputs).items():
        np.testing.assert_array_equal(found, expected[name])


@pytest.mark.parametrize(("count", "k"), [(4096, 1), (20_000, 100), (7001, 37)])
def test_top_k_above_the_limit_and_a_k_given_at_run_time(client, count, k):
    scores = np.random.default_rng(k).permutation(count).astype(np.float32)
    found = client.infer("top", {"scores": scores, "k": [k]})
    assert found["at"].tolist() == np.argsort(-scores)[:k].tolist()
    assert found["many"].tolist() == np.sort(scores)[::-1][:4096].tolist()


def test_odd_names_and_types(client):
    found = client.infer("odd", {'in "put":0': [1.5, 2.5], "keep": [False, True]})
    assert {name: x.tolist() for name, x in found.items()} == {
        "out}put": [0, 2.5],
        "length": [2],
        "same": [False, True],
    }
    assert found["out}put"].dtype == np.float64


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        ("histogram", {"at": [[8], [0]]}, "out of range in ScatterND node"),
        ("histogram", {"data": np.zeros((300, 16))}, r"\[300, 16\], and the model takes \[8, 16\] to \[256, 16\]"),
        ("histogram", {"at": [[0]]}, r"updates \(2, 16\)"),
        ("histogram", {"at": [[0.5], [1]]}, "at has values that int64 cannot hold"),
        ("histogram", {"extra": 1}, "takes data, at, updates, and was given"),
        ("nothing", {}, "its converted ones are histogram, odd, row, top"),
    ],
)
def test_bad_requests(client, model, changes, message):
    good = {"data": np.zeros((8, 16)), "at": [[0], [0]], "updates": np.ones((2, 16))}
    with pytest.raises(InputError, match=message):
        client.infer(model, good | changes)
    assert client.infer("histogram", good)["summed"].sum() == 64


def test_shapes_that_contradict_each_other_are_bad_input(client):
    with pytest.raises(InputError, match="do not fit the model"):
        client.infer("odd", {'in "put":0': [1, 2, 3], "keep": [True, False]})
    assert client.infer("odd", {'in "put":0': [1], "keep": [True]})["length"] == 1


def test_the_server_repeats_the_check_and_the_doctor_agrees(repository, tmp_path):
    for name in "row", "top":
        shutil.copytree(repository / name, tmp_path / name)
    conversion = Conversion.read(folder := tmp_path / "row" / "1")
    assert conversion.check.keys() == {"row", "total", "next"}
    stored = samples.read_samples(conversion, folder)
    stored[-1].outputs["row"] += 1
    (folder / samples.FILE_NAME).write_bytes(samples.to_bytes(stored, conversion))
    with pytest.raises(Failure, match=r"^row failed its check: row is off by"), running_server(tmp_path, only=["row"]):
        pass
    found = json.loads(matchserve("doctor", "--json", "--repository", tmp_path).stdout)
    print(found["hardware"], found["software"])
    assert {name: model["ok"] for name, model in found["models"].items()} == {"row": False, "top": True}
