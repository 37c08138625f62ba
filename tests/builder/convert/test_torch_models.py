"""PyTorch models that TensorRT refuses as exported: from either exporter to PyTorch's results, at three sizes."""

import numpy as np
import onnx
import pytest

from matchserve_builder.convert import repairs
from matchserve_builder.convert.convert import convert
from matchserve_builder.convert.original import Original
from matchserve_runtime.model import open_program
from support.graphs import outputs_of
from support.torch_models import CASES, EXPORTERS, exported

pytestmark = [pytest.mark.parametrize("exporter", EXPORTERS)]


def assert_as_in_pytorch(case, run):
    for size in case.requests:
        inputs = case.inputs(size)
        for found, expected in zip(run(inputs).values(), case.expected(inputs), strict=True):
            assert found.shape == expected.shape
            np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4, equal_nan=False, err_msg=str(size))


@pytest.mark.parametrize("name", CASES)
def test_results(tmp_path, name, exporter, engine):
    file, samples = exported(name, exporter)
    result = convert(file, tmp_path, name=name, inputs=samples, engine=engine)
    assert_as_in_pytorch(CASES[name], open_program(result, result.program, tmp_path / name / "1").run)


def test_one_sample_does_not_fix_how_many_a_mask_selects(tmp_path, exporter):
    file, (sample, *_) = exported("pillars", exporter)
    result = convert(file, tmp_path, name="m", inputs=[sample], engine="onnxruntime")
    inputs = CASES["pillars"].inputs(CASES["pillars"].samples[0])
    inputs["cells"][:, 0], inputs["cells"][:, 1:] = 1, np.argwhere(np.ones((8, 8)))[: len(inputs["cells"])]
    (found,) = open_program(result, result.program, tmp_path / "m/1").run(inputs).values()
    np.testing.assert_array_equal(found, *CASES["pillars"].expected(inputs))


@pytest.mark.parametrize("name", ["pillars", "masked"])
def test_the_fixed_shapes_that_tensorrt_gets_give_them_too(name, exporter):
    original = Original(onnx.load(exported(name, exporter)[0]))
    model, _ = repairs.apply(repairs.FOR_ANY_ENGINE + repairs.FOR_TENSORRT, original.model)
    assert "NonZero" not in {node.op_type for node in model.graph.node}
    assert_as_in_pytorch(CASES[name], lambda inputs: outputs_of(model, **inputs))
