"""The plugins inside plans, which takes TensorRT for RTX 1.7. It is kept apart from the other tests' 1.6."""

import json
import os
import subprocess
import sys

import pytest

from matchserve_plugins import PluginError, register
from matchserve_runtime.engines import tensorrt_library
from matchserve_runtime.store.conversion import Conversion
from support import graphs, torch_models
from support.running import ROOT, installed_apart, matchserve

VERSION = "1.7.1.116"


@pytest.fixture(scope="module")
def environment():
    folder = installed_apart(*(f"tensorrt-rtx-cu13{part}=={VERSION}" for part in ("", "-libs", "-bindings")))
    return os.environ | {"PYTHONPATH": str(folder)}


def python(environment, *arguments):
    result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_convert_builds_one_plan_that_holds_the_plugin(environment, tmp_path):
    file = graphs.saved(tmp_path / "histogram.onnx", graphs.HISTOGRAM, **graphs.HISTOGRAM_WEIGHTS)
    words = "convert", file, *graphs.HISTOGRAM_FLAGS, "--engine=tensorrt-rtx"
    result = matchserve(*words, cwd=tmp_path, env=environment)
    assert "our plugin, because it reduces with add" in result.stdout, result.stderr
    folder = tmp_path / "model_repository/histogram/1"
    conversion = Conversion.read(folder)
    assert (conversion.engine_version, conversion.program.holds_plugins) == (VERSION, True)
    assert list(conversion.program.files) == ["model.plan"]
    assert b"MatchserveScatterND" in (folder / "model.plan").read_bytes()


CONVERT_ALL = """
import json, sys
from pathlib import Path
from matchserve_builder.convert.convert import convert

for name, (file, *samples) in json.loads(sys.argv[1]).items():
    options = {"name": name, "inputs": list(map(Path, samples)), "engine": "tensorrt-rtx"}
    program = convert(Path(file), Path(sys.argv[2]), **options).program
    print(name, len(program.stages), program.holds_plugins)
"""


@pytest.mark.parametrize("exporter", torch_models.EXPORTERS)
def test_pytorch_models_become_one_plan_each(environment, tmp_path, exporter):
    files = {name: torch_models.exported(name, exporter) for name in torch_models.CASES}
    given = json.dumps({name: [file, *samples] for name, (file, samples) in files.items()}, default=str)
    lines = python(environment, "-c", CONVERT_ALL, given, tmp_path).splitlines()
    assert lines[-len(files) :] == [f"{name} 1 {name in ('index-add', 'graph', 'pillars')}" for name in files]


def test_the_example(environment, tmp_path):
    python(environment, ROOT / "examples/plugin.py", tmp_path / "histogram.plan")
    assert b"MatchserveScatterND" in (tmp_path / "histogram.plan").read_bytes()


SAVE = """
import json, onnx.parser, tensorrt_rtx as trt, matchserve_plugins
from matchserve_builder.plans.compiler import ParsedGraph
from matchserve_plugins import plugin

matchserve_plugins.register(trt)
for kind in "float", "float16", "int32", "int64", "bool":
    model = onnx.parser.parse_model(f'''<ir_version: 8, opset_import: ["": 18]>
        g ({kind}[5, 4] d, int32[n, 4] i, {kind}[n, 4] u) => ({kind}[5, 4] y) {{
            y = ScatterElements <axis = -2, reduction = "mul"> (d, i, u)
        }}''')
    matchserve_plugins.use_plugins(model)
    shapes = dict.fromkeys("iu", [[0, 4], [2, 4], [9, 4]])
    plan = ParsedGraph("tensorrt-rtx", model.SerializeToString()).build("g", shapes, {}, "fp32")
    assert b"MatchserveScatterElements" in plan and b"mul" in plan
fields = plugin._alive[-1].get_fields_to_serialize()
print(json.dumps([(field.name, field.data.tobytes().hex(), field.type.name) for field in fields]))
"""
LOAD = """
import json, sys, numpy as np, tensorrt_rtx as trt, matchserve_plugins

matchserve_plugins.register(trt)
types = {"CHAR": np.int8, "INT64": np.int64}
saved = [(name, np.frombuffer(bytes.fromhex(data), types[kind]), kind) for name, data, kind in json.loads(sys.argv[1])]
fields = trt.PluginFieldCollection([trt.PluginField(n, data, getattr(trt.PluginFieldType, k)) for n, data, k in saved])
creator = trt.get_plugin_registry().get_creator("MatchserveScatterElements", "1", "")
scatter = creator.create_plugin("node", fields, trt.TensorRTPhase.RUNTIME).attach_to_context(None).scatter
print(scatter.operator, scatter.reduction, scatter.axis)
"""


def test_every_type_builds_and_the_fields_survive_into_a_fresh_process(environment):
    """Loading a plan needs a GPU, so the serialised fields are handed to the creator as TensorRT would."""
    saved = python(environment, "-c", SAVE).splitlines()[-1]
    assert python(environment, "-c", LOAD, saved).split() == ["ScatterElements", "mul", "-2"]


def test_the_doctor_sees_them_register(environment, tmp_path):
    found = json.loads(matchserve("doctor", "--json", cwd=tmp_path, env=environment).stdout)
    assert found["software"]["tensorrt-rtx"]["detail"] == VERSION
    assert [plugin["ok"] for plugin in found["plugins"].values()] == [True, True]


def test_a_version_without_plugins_says_what_to_use():
    with pytest.raises(PluginError, match=r"1\.6.* takes no Python plugins; use tensorrt 10"):
        register(tensorrt_library.load("tensorrt-rtx").api)
