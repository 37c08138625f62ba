"""What a server has been asked to do."""

import re
import time
import urllib.request
from collections import Counter

import tritonclient.grpc as triton


def requests_to(url, model):
    with triton.InferenceServerClient(url) as client:
        (statistics,) = client.get_inference_statistics(model).model_stats
    return statistics.inference_count


def metrics_of(port, model):
    """Our counters for one Triton model, by their stage or decoder, once the server has published them."""
    time.sleep(1.2)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as page:
        lines = [line for line in page.read().decode().splitlines() if f'model="{model}"' in line]
    totals = Counter()
    for line in lines:
        if label := re.search(r'(?:stage|decoder)="(\w+)"', line):
            totals[label[1]] += float(line.split()[-1])
    return totals
