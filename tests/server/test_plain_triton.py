"""The repository works with nothing of ours outside it: a bare tritonserver, and plain `tritonclient`."""

import json
import os
import pickle
import re
import subprocess
import sys
import time

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from matchserve import Client, Features, MatchserveError
from matchserve_server.launch.endpoints import free_port
from support.running import ROOT, all_at_once, committed_repository, port_options
from support.serving import triton_at


def stand_in(folder):
    """A folder with the `tritonserver` script that pip writes."""
    module, function = re.search(r'tritonserver = "(.+):(.+)"', (ROOT / "pyproject.toml").read_text("utf-8")).groups()
    folder.mkdir()
    (folder / "tritonserver").write_text(f"#!{sys.executable}\nfrom {module} import {function}\n{function}()\n")
    (folder / "tritonserver").chmod(0o755)
    return folder


@pytest.fixture(scope="module")
def addresses(tmp_path_factory):
    """The committed repository, under NVIDIA's own command line."""
    repository = committed_repository(tmp_path_factory.mktemp("clone"))
    ports = port_options()
    loopback = [f"--{service}-address=127.0.0.1" for service in ("grpc", "http", "metrics")]
    command = ["tritonserver", "--model-repository", "model_repository", *ports, *loopback]
    environment = os.environ | {"PATH": f"{stand_in(repository.parent / 'bin')}{os.pathsep}{os.environ['PATH']}"}
    grpc, http, _ = (f"127.0.0.1:{option.partition('=')[2]}" for option in ports)
    with subprocess.Popen(command, cwd=repository.parent, env=environment) as server, Client(grpc) as client:
        try:
            for _ in range(600):
                try:
                    client.models()
                    break
                except MatchserveError:
                    assert server.poll() is None
                    time.sleep(0.1)
            yield {tritonclient.grpc: grpc, tritonclient.http: http}
        finally:
            server.terminate()


@pytest.fixture(params=[tritonclient.grpc, tritonclient.http], ids=["grpc", "http"])
def infer(request, addresses):
    def call(model, tensors, **parameters):
        inputs = [
            request.param.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
            for name, array in tensors.items()
        ]
        return client.infer(model, inputs, parameters=parameters).as_numpy

    with request.param.InferenceServerClient(addresses[request.param]) as client:
        yield call


def file_tensor(path):
    return np.array([[path.read_bytes()]], object)


def test_the_three_public_models(infer, photos):
    whole = infer("sift", {"image0": file_tensor(photos[0]), "image1": file_tensor(photos[1])}, max_keypoints=700)
    assert (whole("matches0") >= 0).sum() > 200
    assert whole("image_size1").tolist() == [[741, 500]]

    features = {}
    for side, photo in enumerate(photos):
        found = infer("sift_extract", {"image": file_tensor(photo)}, max_keypoints=700, keypoint_threshold=0.01)
        features |= {f"{name}{side}": found(name) for name in ("keypoints", "scores", "descriptors", "image_size")}
    twice = infer("sift_features", {name: array.repeat(2, axis=0) for name, array in features.items()})
    for name in "matches0", "matches1":
        np.testing.assert_array_equal(twice(name), whole(name).repeat(2, axis=0))
    assert twice("computed_by").tolist() == [[b"onnxruntime fp32"]] * 2

    with pytest.raises(InferenceServerException, match="700 keypoints, 699 scores"):
        infer("sift_features", features | {"scores1": features["scores1"][:, 1:]})


def test_mistakes_get_our_messages(infer, photos):
    image = file_tensor(photos[0])
    with pytest.raises(InferenceServerException, match="unknown request parameter 'max_keypoint'"):
        infer("sift_extract", {"image": image}, max_keypoint=5)
    with pytest.raises(InferenceServerException, match="send one to a request"):
        infer("sift_extract", {"image": image.repeat(2, axis=0)})
    with pytest.raises(InferenceServerException, match="image is empty"):
        infer("sift_extract", {"image": np.array([[b""]], object)})


def test_an_errors_last_line_is_for_programs(infer, photos):
    def last_line(model, tensors, **parameters):
        with pytest.raises(InferenceServerException) as caught:
            infer(model, tensors, **parameters)
        return caught.value.message().splitlines()[-1]

    images = {"image0": file_tensor(photos[0]), "image1": np.array([[b"junk"]], object)}
    keys = {"keys": np.array([[b"", b"gone"], [b"gone", b"@0"]], object)}
    assert json.loads(last_line("sift", images)) == {"matchserve": {"code": "bad_image", "image": "image1"}}
    assert json.loads(last_line("sift", images, resize=0)) == {"matchserve": {"code": "bad_input"}}
    assert json.loads(last_line("sift_cached", keys)) == {"matchserve": {"code": "not_cached", "entries": [1, 2]}}
    assert "matchserve" not in last_line("surf_cached", keys)


def test_the_clients_errors_have_codes_and_survive_pickling(addresses, photos, tmp_path):
    (junk := tmp_path / "a photo.jpg").write_text("junk")
    with Client(addresses[tritonclient.grpc]) as client:
        narrow = Features(np.ones((2, 2)), np.ones(2), np.ones((64, 2)), (9, 9))
        errors = all_at_once(
            [
                lambda: client.match(photos[0], junk),
                lambda: client.match_features(narrow, narrow),
                lambda: client.match(*photos, "surf"),
                lambda: client.match(*photos, timeout=1e-6),
                lambda: Client(f"127.0.0.1:{free_port()}").models(),
            ]
        )
    copies = pickle.loads(pickle.dumps(errors))
    assert [x.code for x in copies] == ["bad_image", "bad_input", "unknown_model", "deadline_exceeded", "unreachable"]
    assert (copies[0].image, f"{junk} {copies[0].problem}") == (str(junk), str(errors[0]))
    assert str(errors[1]).startswith("descriptors0 has width 64, and sift takes descriptors of width 128")
    assert not any("{" in str(error) for error in errors[:3])


def test_the_client_finds_the_only_model(addresses, photos):
    with Client(addresses[tritonclient.grpc]) as client:
        assert client.match(*photos).model == client.extract(photos[0]).model == "sift"


def test_both_ways_of_starting_triton_keep_its_batchers_from_preempting(addresses, url):
    if subprocess.run(["chrt", "--batch", "0", "true"], check=False).returncode:
        pytest.skip("this kernel has no SCHED_BATCH")
    for address in addresses[tritonclient.grpc], url:
        assert {os.sched_getscheduler(thread.id) for thread in triton_at(address).threads()} == {os.SCHED_BATCH}


def test_the_tritonserver_command_gives_way_to_a_real_installation(tmp_path):
    ours = stand_in(tmp_path / "ours")
    (tmp_path / "tritonserver").write_text('#!/bin/sh\necho "real $*"\n')
    (tmp_path / "tritonserver").chmod(0o755)
    # The second stands for another environment that has matchserve.
    path = os.pathsep.join(map(str, [ours, stand_in(tmp_path / "other"), tmp_path]))
    assert subprocess.check_output(["tritonserver", "--id", "a"], env={"PATH": path}, timeout=60) == b"real --id a\n"
