"""`matchserve doctor`."""

import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

import msgspec

from matchserve_builder.build import build
from support.running import ROOT, matchserve


def test_versions_and_whether_each_model_loads(sift_repository):
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    build("sift", sift_repository, name="damaged", engine="onnxruntime")
    (sift_repository / "damaged_matcher/1/matcher.onnx").write_bytes(b"")
    matchserve("build", "--name=planned", "--engine=tensorrt-rtx", "--repository", sift_repository, env=hidden)
    found = json.loads(matchserve("doctor", "--json", "--repository", sift_repository, env=hidden).stdout)
    software, models = found["software"], found["models"]
    for package in "onnxruntime", "tensorrt-rtx":
        assert software[package] == {"ok": True, "detail": importlib.metadata.version(package), "remedy": None}
    assert software["triton"]["detail"].startswith("2.51.0, ")
    assert not found["hardware"]["gpu"]["ok"]
    assert {name: model["ok"] for name, model in models.items()} == {"damaged": False, "planned": False, "sift": True}
    assert "no NVIDIA GPU is visible" in models["planned"]["detail"]
    assert f"--name damaged --engine onnxruntime --repository={sift_repository}`" in models["damaged"]["remedy"]


def test_it_works_when_only_the_manifests_reader_is_installed(tmp_path, sift_repository):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    (packages,) = tmp_path.glob("bare/lib/*/site-packages")
    (packages / "ours.pth").write_text(
        "\n".join(str(ROOT / part) for part in ("builder", "cli", "client", "plugins", "runtime", "server"))
    )
    (packages / "msgspec").symlink_to(Path(msgspec.__file__).parent)
    (packages / "matchserve-1.dist-info").mkdir()
    (packages / "matchserve-1.dist-info/METADATA").write_text("Name: matchserve\nVersion: 1\n")
    command = [tmp_path / "bare/bin/python", "-m", "matchserve_cli", "doctor"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    lines = {line.split()[1]: line for line in result.stdout.splitlines() if line.startswith("  ")}
    for name in "numpy", "triton", "onnxruntime", "sift":
        assert "not installed; run `pip install '.[cpu]'`" in lines[name]
    assert "pip install '.[rtx]'" in lines["tensorrt-rtx"]
