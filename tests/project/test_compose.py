"""Compose reads its file as we mean it, and the containers' commands work. None of this needs a Docker engine."""

import json
import os
import re
import subprocess
import sys

import pytest

from matchserve_cli.main import parser
from matchserve_server.launch.supervisor import DRAIN_SECONDS
from support.containers import here, output_of, serving
from support.running import ROOT, matchserve

DOCKERFILE = (ROOT / "Dockerfile").read_text("utf-8")


def services(*arguments, **variables):
    environment = {"PATH": os.environ["PATH"], **variables}
    return json.loads(output_of("docker-compose", *arguments, "--format=json", env=environment))["services"]


@pytest.fixture(scope="module")
def every():
    return services("--profile=*", "config")


@pytest.mark.parametrize(
    ("arguments", "started"),
    [
        (["config"], {"builder", "triton"}),
        (["--profile=cpu", "config"], {"cpu-builder", "cpu-triton"}),
        (["--profile=bench", "config"], {"builder", "triton", "bench"}),
        (["config", "bench"], {"builder", "triton", "bench"}),
    ],
)
def test_a_profile_starts_its_own_services_alone(arguments, started):
    assert set(services(*arguments)) == started


@pytest.mark.parametrize(("prefix", "gpus"), [("", [-1]), ("cpu-", [])])
def test_a_server_follows_its_build_in_the_same_image_and_on_loopback(every, prefix, gpus):
    builder, server = every[f"{prefix}builder"], every[f"{prefix}triton"]
    assert builder["build"] == server["build"]
    assert f" AS {server['build']['target']}\n" in DOCKERFILE
    assert server["depends_on"][f"{prefix}builder"]["condition"] == "service_completed_successfully"
    assert all(volume in builder["volumes"] for volume in server["volumes"])
    for service in builder, server:
        reserved = service.get("deploy", {}).get("resources", {}).get("reservations", {}).get("devices", [])
        assert [device["count"] for device in reserved] == gpus
    assert {port["host_ip"] for port in server["ports"]} == {"127.0.0.1"}
    assert int(server["stop_grace_period"].removesuffix("s")) > DRAIN_SECONDS


def test_the_variables_reach_the_build_as_they_were_typed(every):
    usual = parser().parse_args(every["builder"]["command"])
    assert (usual.preset, usual.backend, usual.weights) == ("sift", "python", None)
    assert every["builder"]["build"]["target"] == "pip"
    folder = "/my weights: é"
    builder = services("config", PRESET="lightglue-disk", BACKEND="tensorrt", IMAGE="nvidia", WEIGHTS=folder)["builder"]
    options = parser().parse_args(builder["command"])
    assert (options.preset, options.backend, builder["build"]["target"]) == ("lightglue-disk", "tensorrt", "nvidia")
    assert [volume["source"] for volume in builder["volumes"] if volume["target"] == str(options.weights)] == [folder]


def test_shared_memory_is_opened_only_on_request(every):
    for server, opened in (every["triton"], False), (services("config", SHARED_MEMORY="1")["triton"], True):
        assert parser().parse_args(server["command"]).shared_memory == opened


def test_the_dockerfile_passes_hadolint_and_gets_the_files_that_it_uses():
    output_of("hadolint", "Dockerfile")
    admitted = set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text("utf-8"), re.MULTILINE))
    packages = {path.parts[-3] for path in ROOT.glob("*/matchserve*/__init__.py")}
    assert packages | set(re.findall(r"/src/(\S+)", DOCKERFILE)) <= admitted


def test_the_commands_build_serve_report_health_and_bench(every, analyzer, tmp_path):
    built = matchserve(*here(every["cpu-builder"]["command"], tmp_path))
    assert "Installed sift" in built.stdout, built.stderr
    assert every["triton"]["command"] == every["cpu-triton"]["command"]

    def is_healthy(port):
        _, _, *probe = (word.replace("8000", str(port)) for word in every["triton"]["healthcheck"]["test"])
        return subprocess.run([sys.executable, *probe], capture_output=True).returncode == 0

    with serving(every["triton"]["command"], tmp_path) as ports:
        assert is_healthy(ports.http)
        bench = [word.replace("triton:8001", f"127.0.0.1:{ports.grpc}") for word in every["bench"]["command"]]
        short = ["--input=features", "--concurrency=1", "--seconds=1", "--max-keypoints=100"]
        measured = matchserve(*bench, *short, "--json", "--perf-analyzer", analyzer)
        assert measured.returncode == 0, measured.stderr
        (row,) = json.loads(measured.stdout)
        assert (row["shared_memory"], row["requests"] > 0) == (False, True)
        assert "refuses shared memory; run `matchserve serve --shared-memory`" in measured.stderr
    assert not is_healthy(ports.http)
