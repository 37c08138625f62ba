"""The manifests fit Kubernetes' schema and each other, and a real Prometheus gets their metric from a real Triton."""

import http.client
import json
import re
import subprocess
import time
from urllib.parse import urlencode

import kubernetes_validate
import pytest
import yaml

from matchserve import Client
from matchserve_cli.main import parser
from matchserve_server.launch.endpoints import LOOPBACK, free_port
from matchserve_server.launch.supervisor import DRAIN_SECONDS
from support.containers import here, output_of, serving, tool
from support.running import ROOT, all_at_once, matchserve

ALERTS = ROOT / "deploy/monitoring/alerts.yaml"
(RULE,) = yaml.safe_load((ROOT / "deploy/prometheus-adapter.yaml").read_bytes())["rules"]["custom"]


@pytest.fixture(scope="module")
def objects():
    return {one["kind"]: one for one in yaml.safe_load_all(output_of("kustomize", "build", "deploy/kubernetes"))}


@pytest.fixture(scope="module")
def pod(objects):
    return objects["Deployment"]["spec"]["template"]["spec"]


def build_arguments(pod, variables):
    return [
        re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], word) for word in pod["initContainers"][0]["args"]
    ]


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_every_object_fits_the_schema(objects, version):
    assert len(objects) == 6
    for one in objects.values():
        kubernetes_validate.validate(one, version, strict=True)


def test_the_objects_name_each_other(objects, pod):
    deployment, (builder,), (server,) = objects["Deployment"], pod["initContainers"], pod["containers"]
    service, policy, scaler = (
        objects[kind]["spec"] for kind in ("Service", "NetworkPolicy", "HorizontalPodAutoscaler")
    )
    labels = deployment["spec"]["template"]["metadata"]["labels"]
    assert service["selector"] == policy["podSelector"]["matchLabels"] == labels
    assert objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    assert service["clusterIP"] == "None"
    assert scaler["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    assert scaler["metrics"][0]["pods"]["metric"]["name"] == RULE["name"]["as"]
    assert builder["envFrom"][0]["configMapRef"]["name"] == objects["ConfigMap"]["metadata"]["name"]
    assert (builder["image"], builder["resources"]) == (server["image"], server["resources"])

    served = parser().parse_args(server["args"])
    ports = {port["name"]: port["containerPort"] for port in server["ports"]}
    assert ports == {name: getattr(served, f"{name}_port") for name in ("http", "grpc", "metrics")}
    assert all(port["port"] == ports[port["targetPort"]] for port in service["ports"])
    built = parser().parse_args(build_arguments(pod, objects["ConfigMap"]["data"]))
    assert (built.repository, built.backend) == (served.repository, "python")
    pause = int(server["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > pause + DRAIN_SECONDS


def get(port, path):
    connection = http.client.HTTPConnection(LOOPBACK, port, timeout=30)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


@pytest.fixture(scope="module")
def replica(pod, objects, tmp_path_factory):
    models = tmp_path_factory.mktemp("replica")
    built = matchserve(*here(build_arguments(pod, objects["ConfigMap"]["data"]), models))
    assert "Installed sift" in built.stdout, built.stderr
    with serving(pod["containers"][0]["args"], models) as ports:
        yield ports


def test_the_probes_pass(pod, replica):
    for kind in "startup", "readiness", "liveness":
        probe = pod["containers"][0][f"{kind}Probe"]["httpGet"]
        assert get(getattr(replica, probe["port"]), probe["path"])[0] == 200


def test_a_replica_refuses_the_apis_that_reach_other_callers(replica):
    for path in "systemsharedmemory/status", "logging", "trace/setting":
        assert get(replica.http, f"/v2/{path}")[0] == 403


def test_triton_has_the_metrics_that_the_manual_names(replica):
    named = set(re.findall(r"\bnv_\w+", (ROOT / "docs/reference/metrics.md").read_text("utf-8")))
    without_gpu = {name for name in named if not name.startswith("nv_gpu_")}
    assert len(without_gpu) > 5
    assert without_gpu <= set(re.findall(r"^nv_\w+", get(replica.metrics, "/metrics")[1], re.MULTILINE))


@pytest.fixture
def ask_prometheus(replica, tmp_path):
    """Gives a function that waits until a query has a result."""
    target = {"targets": [f"{LOOPBACK}:{replica.metrics}"], "labels": {"namespace": "default", "pod": "one"}}
    job = {"job_name": "pods", "scrape_interval": "200ms", "static_configs": [target]}
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump({"scrape_configs": [job], "rule_files": [str(ALERTS)]}))
    port = free_port()

    def ask(query):
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            time.sleep(0.2)
            try:
                status, body = get(port, f"/api/v1/query?{urlencode({'query': query})}")
            except ConnectionError:
                continue
            assert status in (200, 503), body
            if status == 200 and (result := json.loads(body)["data"]["result"]):
                return result
        pytest.fail(f"Prometheus has no result for {query}")

    command = [tool("prometheus"), f"--web.listen-address={LOOPBACK}:{port}", "--log.level=error"]
    with subprocess.Popen(command, cwd=tmp_path) as prometheus:
        try:
            yield ask
        finally:
            prometheus.kill()


def test_the_autoscalers_metric_is_zero_at_rest_and_rises_with_a_queue(replica, ask_prometheus, small):
    series = ask_prometheus(RULE["seriesQuery"])[0]["metric"]["__name__"]
    query = RULE["metricsQuery"]
    # What the adapter fills in for a request about one pod.
    for field, text in ("Series", series), ("LabelMatchers", 'namespace="default",pod=~"one"'), ("GroupBy", "pod"):
        query = query.replace(f"<<.{field}>>", text)
    (at_rest,) = ask_prometheus(query)
    assert (at_rest["metric"], float(at_rest["value"][1])) == ({"pod": "one"}, 0)

    with Client(f"{LOOPBACK}:{replica.grpc}") as client:
        all_at_once([lambda: client.match(*small, "sift")] * 8)
    (busy,) = ask_prometheus(f"{query} > 0")
    # No more can wait than were sent.
    assert float(busy["value"][1]) < 8


def test_every_panel_of_the_dashboard_has_data(replica, ask_prometheus, small):
    """Prometheus would not start with a rule that it cannot read."""
    panels = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_bytes())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"] if "nv_gpu" not in target["expr"]]
    assert len(queries) > 10
    with Client(f"{LOOPBACK}:{replica.grpc}") as client:
        features = [client.extract(grey, "sift") for grey in small]
        ask_prometheus("matchserve_keypoints_count")
        for _ in range(2):
            list(client.match_many([features] * 40, "sift"))
            client.match(*small, "sift")
            # A rate needs a series to have been scraped before it rises.
            ask_prometheus("count_over_time(matchserve_matches_count[1m]) > 1")
    for query in queries:
        filled = re.sub(r"\$(build|instance)", ".*", query).replace("$__rate_interval", "1m")
        ask_prometheus(f"({filled}) >= 0")
    served = set(re.findall(r"^\w+", get(replica.metrics, "/metrics")[1], re.MULTILINE))
    assert set(re.findall(r"\b(?:matchserve|nv)_\w+", ALERTS.read_text("utf-8"))) <= served
    manual = (ROOT / "docs/reference/metrics.md").read_text("utf-8")
    ours = {re.sub("_(bucket|sum|count)$", "", name) for name in served if name.startswith("matchserve_")}
    assert set(re.findall(r"`(matchserve_\w+)", manual)) == ours
    assert re.findall(r"`(Matchserve\w+)", manual) == re.findall(r"alert: (\w+)", ALERTS.read_text("utf-8"))


def test_each_alert_fires_on_its_trouble_and_not_on_a_sound_server():
    tool("promtool", remedy="Debian's package prometheus has it")
    output_of("promtool", "check", "rules", ALERTS)
    output_of("promtool", "test", "rules", "tests/project/alerts_test.yaml")
