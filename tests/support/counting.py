"""What a server has been asked to do."""

import re
import time
import urllib.request
from collections import Counter

import tritonclient.grpc as triton

from support.gate import wait_until


def statistics_now(url, model):
    with triton.InferenceServerClient(url) as client:
        (found,) = client.get_inference_statistics(model).model_stats
    return found


def statistics(url, model):
    """Once they have stopped changing. The Python backend counts a batch only after it has sent the answers."""
    readings = [statistics_now(url, model)]

    def is_still():
        time.sleep(0.2)
        readings.append(statistics_now(url, model))
        return readings[-1] == readings[-2]

    wait_until(is_still)
    return readings[-1]


def requests_to(url, model):
    """For watching a model at work. The latest answers may not be counted yet."""
    return statistics_now(url, model).inference_count


def scrape(port):
    """Each series' name, labels and value, once the server has published them."""
    time.sleep(1.2)
    wait_until(lambda: _is_published(series_now(port)))
    return series_now(port)


def _is_published(series):
    """Whether our steps have told Triton of every batch that it gave them."""
    ours = totals(series, "matchserve_batch_seconds_count", "model", stage="whole")
    tritons = totals(series, "nv_inference_exec_count", "model")
    return all(ours[model] >= tritons[model] for model in totals(series, "matchserve_build_info", "model"))


def series_now(port):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as page:
        series = re.findall(r"^(\w+){(.*)} (\S+)$", page.read().decode(), re.MULTILINE)
    return [(name, dict(re.findall(r'(\w+)="([^"]*)"', labels)), float(value)) for name, labels, value in series]


def totals(series, name, by, **wanted):
    """As Prometheus's `sum by`."""
    sums = Counter()
    for found, labels, value in series:
        if found == name and wanted.items() <= labels.items():
            sums[labels[by]] += value
    return sums


def metrics_of(port, model):
    """Our counters for one Triton model, by their stage or decoder."""
    series = scrape(port)
    stages = totals(series, "matchserve_stage_seconds_total", "stage", model=model)
    return stages + totals(series, "matchserve_photos_total", "decoder", model=model)
