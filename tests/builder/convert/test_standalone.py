"""Graphs that need nothing of ours around them, against the specification's own loop."""

import numpy as np
import onnx
import pytest
from onnx import helper

from matchserve_builder.convert.profiles import Profile
from matchserve_builder.convert.scatters import Trials
from matchserve_builder.convert.standalone import make_standalone
from matchserve_builder.plans.compiler import ParsedGraph
from matchserve_runtime.errors import BadInput
from support import graphs, scatters

KINDS = [kind for kind in scatters.KINDS if kind[1] != "mean"]


def in_native_layers(case, opset=18):
    inputs = dict(zip("diu", case[:3], strict=True))
    described = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in (inputs | {"y": case.data}).items()
    ]
    fields = dict(case.fields)
    if (operator := fields.pop("operator")) == "ScatterND":
        del fields["axis"]
    graph = helper.make_graph(
        [helper.make_node(operator, "diu", "y", "it", **fields)], "g", described[:3], described[3:]
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)])
    result, _ = make_standalone(model, {"y"}, Trials(Profile({}, {}), lambda: [inputs]), with_plugins=False)
    onnx.checker.check_model(result, full_check=True)
    assert not any(one.name == "reduction" for node in result.graph.node for one in node.attribute)
    return result, inputs


@pytest.mark.parametrize("kind", KINDS, ids="-".join)
def test_native_layers_give_what_the_specification_does(kind):
    for seed in range(7):
        case = scatters.random_case(seed, *kind)
        if kind[0] == "ScatterND" and not case.indices.shape[-1]:
            with pytest.raises(BadInput, match="empty index tuples"):
                in_native_layers(case)
            continue
        if kind[2] == "int64" and kind[1] == "add":
            # ONNX Runtime, which runs the layers here, sums integers as doubles.
            case = case._replace(data=case.data >> 24, updates=case.updates >> 24)
        elif kind[2] == "int32" and kind[1] == "add":
            case = case._replace(data=case.data >> 8, updates=case.updates >> 8)
        model, inputs = in_native_layers(case, 17 if seed % 2 and kind[1] in ("none", "add") else 18)
        np.testing.assert_array_equal(graphs.outputs_of(model, **inputs)["y"], scatters.one_at_a_time(case), str(seed))


@pytest.mark.parametrize("rows", [3, 50])
@pytest.mark.parametrize("reduction", ["none", "add", "max"])
@pytest.mark.parametrize("operator", ["ScatterND", "ScatterElements"])
def test_a_bad_index_drops_its_update_and_an_infinity_stays_in_its_row(operator, reduction, rows):
    at = np.array([1, rows, -rows - 1, 1, 2**40, -1, -(2**63), 0])[:, None]
    updates = np.array([1, 2, 3, 4, 5, 6, 7, np.inf], np.float32)[:, None]
    case = scatters.Case(
        np.ones((rows, 1), np.float32), at, updates, {"operator": operator, "reduction": reduction, "axis": 0}
    )
    kept = [0, 3, 5, 7]
    expected = scatters.one_at_a_time(case._replace(indices=at[kept], updates=updates[kept]))
    model, inputs = in_native_layers(case)
    np.testing.assert_array_equal(graphs.outputs_of(model, **inputs)["y"], expected)


def test_a_bad_index_gathers_the_nearest_entry_also_in_a_branch():
    model = graphs.model_of("""g (float[3, 2] x, int64[4] at, int64[2, 2] pairs, bool c)
        => (float[4, 2] y, float[2] z) {
        y = Gather(x, at)
        z = If(c) <then_branch = a () => (float[2] p) { p = GatherND(x, pairs) },
                   else_branch = b () => (float[2] q) { q = Constant <value_floats = [0.0, 0.0]> () }>
    }""")
    bounded, _ = make_standalone(model, (), Trials(Profile({}, {}), list), with_plugins=False)
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    found = graphs.outputs_of(
        bounded, x=x, at=np.array([3, -4, -1, 2**40]), pairs=np.array([[9, 0], [1, -9]]), c=np.array(True)
    )
    assert list(found) == ["y", "z"]
    np.testing.assert_array_equal(found["y"], x[[2, 0, 2, 2]])
    np.testing.assert_array_equal(found["z"], [x[2, 0], x[1, 0]])


@pytest.mark.parametrize("dtype", ["float16", "int64", "bool"])
@pytest.mark.parametrize(("operator", "reduction"), [("ScatterND", "none"), ("ScatterElements", "max")])
def test_tensorrt_builds_them_in_each_type(operator, reduction, dtype):
    fields = {"operator": operator, "reduction": reduction, "axis": 0}
    case = scatters.Case(np.ones((4, 1), dtype), np.zeros((6, 1), np.int64), np.ones((6, 1), dtype), fields)
    assert ParsedGraph("tensorrt-rtx", in_native_layers(case)[0].SerializeToString()).build("g", {}, {}, "fp32")


def test_one_too_large_is_refused_with_the_node_and_the_remedy():
    fields = {"operator": "ScatterND", "reduction": "none", "axis": 0}
    case = scatters.Case(np.ones(9, np.float32), np.zeros((20000, 1), np.int64), np.ones(20000, np.float32), fields)
    with pytest.raises(BadInput, match=r"ScatterND node 'it' needs 400,000,000 comparisons.*`matchserve plugins`"):
        in_native_layers(case)
