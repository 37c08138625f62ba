"""A server that is told to stop answers what it has taken, and one that is paused or broken does not stay ready."""

import contextlib
import signal
import time
from concurrent.futures import Future

import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from matchserve import Features
from matchserve.tensors import feature_tensors
from support.counting import requests_to
from support.gate import Gate, wait_until
from support.plain import inputs_of
from support.serving import is_ready, serving, stubs_of, triton_of


@pytest.fixture
def gate(sift_repository):
    (sift_repository / "tuning.toml").write_text("[sift_matcher]\nmax_batch_size = 3\n")
    # The batches behind it then take far longer than the quiet that ends the launcher's wait.
    return Gate(sift_repository, "sift_matcher", seconds=0.5)


@pytest.fixture(scope="module")
def request_inputs():
    random = np.random.default_rng(0)
    descriptors = random.random((128, 20), np.float32)
    side = Features(
        random.random((20, 2), np.float32) * 99,
        np.ones(20, np.float32),
        descriptors / np.linalg.norm(descriptors, axis=0),
        (100, 100),
    )
    return inputs_of(feature_tensors(side, 0) | feature_tensors(side, 1))


def send(process, plain, inputs, count):
    """Returns once all have passed the first step. Each future gives a result or an error."""
    futures = [Future() for _ in range(count)]
    for future in futures:
        plain.async_infer("sift_features", inputs, lambda result, error, to=future: to.set_result(error or result))
    wait_until(lambda: requests_to(process.url, "sift_pad") == count)
    return futures


def refusal(plain, inputs):
    """The first step refuses this request whether or not the server is stopping, so it never reaches the gate."""
    with pytest.raises(InferenceServerException) as refused:
        plain.infer("sift_features", inputs, parameters={"match_threshold": "high"})
    return refused.value


def test_sigterm_answers_every_request_in_flight(sift_repository, gate, request_inputs):
    with serving(sift_repository) as process, triton.InferenceServerClient(process.url) as plain:
        assert is_ready(process)
        with gate.closed():
            in_flight = send(process, plain, request_inputs, 24)
            process.send_signal(signal.SIGTERM)
            wait_until(lambda: not is_ready(process))
            wait_until(lambda: "is stopping" in refusal(plain, request_inputs).message())
            with pytest.raises(InferenceServerException, match="is stopping") as refused:
                plain.infer("sift_features", request_inputs)
            assert refused.value.status() == "StatusCode.UNAVAILABLE"
            assert not any(future.done() for future in in_flight)
        answers = [future.result(60) for future in in_flight]
        assert [answer for answer in answers if isinstance(answer, Exception)] == []
        assert all(answer.as_numpy("matches0").tolist() == [list(range(20))] for answer in answers)
        assert process.wait(60) == 0


def test_the_wait_can_be_set(sift_repository, gate, request_inputs):
    with serving(sift_repository, "--drain-seconds=1") as process, triton.InferenceServerClient(process.url) as plain:
        with gate.closed():
            in_flight = send(process, plain, request_inputs, 48)
            process.send_signal(signal.SIGTERM)
        # The default wait would be long enough for them all.
        assert process.wait(60) == 0
        cut_off = [answer for future in in_flight if isinstance(answer := future.result(60), Exception)]
    assert {error.status() for error in cut_off} == {"StatusCode.UNAVAILABLE"}


def test_a_paused_model_ends_the_server(sift_repository):
    with serving(sift_repository) as process:
        stubs_of(process)[0].suspend()
        assert process.wait(60) == 1
        assert not is_ready(process)
        assert "a model's process did not go on after a pause" in process.stderr.read()


def test_an_idle_server_outlives_a_pause_and_a_crash_after_one_is_put_down_to_it(sift_repository, request_inputs):
    with serving(sift_repository) as process, triton.InferenceServerClient(process.url) as plain:
        paused = [triton_of(process), *stubs_of(process)]
        for child in paused:
            child.suspend()
        time.sleep(3.5)
        for child in reversed(paused):
            child.resume()
        assert plain.infer("sift_features", request_inputs).as_numpy("matches0").size == 20
        # Whether a busy Triton aborts depends on the instant, so this does what it would.
        with contextlib.suppress(psutil.NoSuchProcess):
            paused[0].send_signal(signal.SIGABRT)
        assert process.wait(60) == 1
        said = process.stderr.read().splitlines()[-1]
    assert "tritonserver stopped after a pause" in said
    assert "memory" not in said
