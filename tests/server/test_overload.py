"""A server with 4 GB a process lives through more than it can do, delivers what it computes, and gives memory back."""

from collections import Counter

import cv2
import psutil
import pytest

from matchserve_runtime.settings import CPU_QUEUE_LENGTH, MAX_IMAGE_BYTES
from matchserve_server.launch.tritonserver import MALLOC
from overload import CAP_BYTES, capped_server, measure, pair_request
from support.counting import requests_to, statistics, statistics_now
from support.gate import Gate, wait_until
from support.running import linked_copy
from support.serving import triton_at


@pytest.fixture(scope="module")
def gated(builds, tmp_path_factory):
    repository = linked_copy(builds.of("sift").repository, tmp_path_factory.mktemp("gated") / "models")
    return repository, Gate(repository, "sift~direct")


@pytest.fixture(scope="module")
def capped(gated):
    with pytest.MonkeyPatch.context() as patch:
        # They are the defaults where there is no GPU.
        for name, value in MALLOC.items():
            patch.setenv(name, value)
        with capped_server(gated[0], ["sift"]) as url_and_server:
            yield url_and_server


def padded(grey, size):
    """A file that is quick to match, however much room it takes."""
    return cv2.imencode(".pgm", grey)[1].tobytes().ljust(size, b"\0")


def test_a_wave_of_camera_files_is_answered_or_refused_and_its_memory_comes_back(capped, gated, small):
    url, server = capped
    request = pair_request("sift", [padded(grey, 4_000_000) for grey in small], resize="200")
    with server.watching() as one_batch:
        server.in_turn(request, 2, 0)
    before = statistics(url, "sift").inference_stats.fail.count
    with gated[1].closed():
        waiting = [server.send(request) for _ in range(100)]
        wait_until(lambda: statistics_now(url, "sift").inference_stats.fail.count - before >= 50)
    statuses = Counter(wait().status for wait in waiting)
    assert statuses.keys() == {"OK", "UNAVAILABLE"}
    assert statuses["OK"] >= CPU_QUEUE_LENGTH
    assert server.call(request).status == "OK"
    assert server.memory() < 2 * max(one_batch)


def test_the_benchmark_accounts_for_every_request(capped, small):
    figures = measure(capped[1], pair_request("sift", [padded(grey, 0) for grey in small]), 0.5, 0)
    assert (figures["failed"], figures["answers_afterwards"]) == (0, True)
    assert figures["answered"] + figures["refused"] == figures["sent"] > 0


def test_a_cpu_takes_two_requests_at_a_time_and_none_whose_time_in_the_queue_is_up(capped, greys, small):
    url, server = capped
    before = statistics(url, "sift~direct").inference_count
    slow = pair_request("sift", [padded(grey, 0) for grey in greys])
    hurried = pair_request("sift", [padded(grey, 0) for grey in small], queue_seconds=0.001)
    waiting = [server.send(slow) for _ in range(6)]
    wait_until(lambda: requests_to(url, "sift~direct") > before)
    assert [wait().status for wait in [server.send(hurried) for _ in range(4)]] == ["UNAVAILABLE"] * 4
    assert {wait().status for wait in waiting} == {"OK"}
    wait_until(lambda: requests_to(url, "sift~direct") >= before + 6)
    after = statistics(url, "sift~direct")
    assert after.inference_count - before == 6
    assert {batch.batch_size for batch in after.batch_stats} == {1, 2}


def test_files_that_would_outgrow_the_memory_in_the_queue_are_told_to_come_again(capped, gated, greys):
    url, server = capped
    front = triton_at(url)
    tiny, large = (pair_request("sift", [padded(x[:50, :50], size) for x in greys]) for size in (0, 20_000_000))
    at_rest = front.memory_info().rss
    front.rlimit(psutil.RLIMIT_DATA, (front.memory_info().data + 1_500_000_000, psutil.RLIM_INFINITY))
    try:
        with gated[1].closed():
            waiting = [server.send(tiny)]
            gated[1].wait_for_a_batch()
            # The queue has places for all. Even without the batch in hand, they take far more memory than they leave.
            waiting += [server.send(large) for _ in range(25)]
            wait_until(lambda: front.memory_info().rss - at_rest > 24.5 * len(large))
        statuses = [wait().status for wait in waiting]
    finally:
        server.cap(CAP_BYTES)
    assert set(statuses) == {"OK", "UNAVAILABLE"}
    assert server.call(large).status == "OK"


def test_two_files_of_the_largest_size_are_served(capped, small):
    with capped[1].watching() as readings:
        assert capped[1].call(pair_request("sift", [padded(x, MAX_IMAGE_BYTES) for x in small])).status == "OK"
    assert max(readings) < CAP_BYTES
