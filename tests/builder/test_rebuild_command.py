"""The command that an error offers makes the same model again, and descriptions of every version are read."""

import dataclasses
import json
import shlex

import pytest

from matchserve_cli.main import parser
from matchserve_runtime.errors import Failure
from matchserve_runtime.store.manifest import FILE_NAME, FORMAT_VERSION, Manifest
from support.running import ROOT

FOLDER = ROOT / "model_repository/sift/1"


def parsed(command):
    return parser().parse_args(shlex.split(command)[1:])


def test_the_command_carries_the_flags_of_the_build():
    flags = {"name": "mine", "weights": "/my (own) weights; é", "engine": "tensorrt", "precision": "fp32"}
    options = parsed(dataclasses.replace(Manifest.read(FOLDER), **flags).rebuild_command)
    assert {flag: str(getattr(options, flag)) for flag in flags} == flags


def test_another_engine_leaves_the_stock_backend_behind():
    stock = dataclasses.replace(Manifest.read(FOLDER), engine="tensorrt", precision="fp16", backend="tensorrt")
    assert stock.rebuild_with(precision="fp32").endswith("--engine tensorrt --precision fp32 --backend tensorrt")
    assert stock.rebuild_with(engine="onnxruntime", precision="fp32") == "matchserve build sift --engine onnxruntime"


@pytest.mark.parametrize(
    ("version", "message"),
    [(FORMAT_VERSION + 1, "from a later matchserve"), *((bad, "not a format version") for bad in (0, "1", 1.5, True))],
)
def test_an_unknown_version_is_refused(tmp_path, version, message):
    fields = json.loads((FOLDER / FILE_NAME).read_bytes())
    (tmp_path / FILE_NAME).write_text(json.dumps(fields | {"format_version": version}))
    with pytest.raises(Failure, match=message):
        Manifest.read(tmp_path)
