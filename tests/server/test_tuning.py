"""tuning.toml reaches Triton's configs, keeps the ensembles valid, and is touched by no build."""

import shlex
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from matchserve import Client
from matchserve.tensors import feature_tensors
from matchserve_server.launch.server import running_server
from matchserve_server.launch.triton_configs import read_config
from support.in_process import matchserve_here
from support.plain import inputs_of
from support.running import all_at_once, port_options

TUNING = """\ufeffmax_queue_size = 50
cache_mb = 2

[sift]
max_batch_size = 4
max_queue_delay_ms = 0.5

["sift~direct"]
max_batch_size = 32
instances = 2

[sift_pad]
instances = 3
"""


def test_it_outlives_a_build_and_every_instance_knows_each_key(sift_repository, small):
    def cached(tensors, keys):
        return plain.infer("sift_cached", inputs_of(tensors | {"keys": np.array([keys], object)}))

    (sift_repository / "tuning.toml").write_text(TUNING, "utf-8")
    rebuilt = matchserve_here("build", "sift", "--force", "--engine=onnxruntime", "--repository", sift_repository)
    assert rebuilt.returncode == 0, rebuilt.stderr
    with (
        running_server(sift_repository) as server,
        Client(server.url) as client,
        triton.InferenceServerClient(server.url) as plain,
    ):
        configs = {path.name: plain.get_model_config(path.name).config for path in sift_repository.glob("sift*")}
        large = "sift", "sift_extract", "sift~direct"
        assert all(config.max_batch_size == (32 if name in large else 4) for name, config in configs.items())
        steps = {name: config for name, config in configs.items() if config.backend}
        counts = {name: config.instance_group[0].count for name, config in steps.items()}
        assert counts == {"sift~direct": 2, "sift_pad": 3, "sift_matcher": 1, "sift_unpad": 1}
        for batching in (config.dynamic_batching for config in steps.values()):
            assert (batching.max_queue_delay_microseconds, batching.default_queue_policy.max_queue_size) == (500, 50)

        pair = [client.extract(image) for image in small]
        tensors = feature_tensors(pair[0], 0) | feature_tensors(pair[1], 1)
        first = cached(tensors, [b"", b""])
        keys = first.as_numpy("cached_keys")[0].tolist()
        for again in all_at_once([lambda: cached({}, keys)] * 24):
            np.testing.assert_array_equal(again.as_numpy("matches0"), first.as_numpy("matches0"))

        # Each round adds about 0.5 MB.
        for width in range(1000, 1060):
            cached(
                tensors | {f"image_size{side}": np.array([[width, 999 + side]], np.int32) for side in (0, 1)}, [b""] * 2
            )
        with pytest.raises(InferenceServerException, match="not in the cache"):
            cached({}, keys)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("instances = 0", "Expected `int` >= 1"),
        ("[sift]\nbatch = 4", "in [sift]: Object contains unknown field `batch`"),
        ("[sift~direct]", "quote a name"),
        ("[sfit]\ninstances = 2", "[sfit], which names no model of ours"),
        ("[sift_features]\ninstances = 2", "is an ensemble; choose from sift, sift_matcher, sift_pad"),
    ],
)
def test_a_mistake_is_named_before_triton_starts(sift_repository, tmp_path, text, message):
    (path := tmp_path / "mine.toml").write_text(text)
    result = matchserve_here("serve", "--repository", sift_repository, "--tuning", path, *port_options())
    assert result.returncode == 2
    assert message in result.stderr


def test_the_printed_command_serves_the_tuned_configs(sift_repository):
    (sift_repository / "tuning.toml").write_text("max_batch_size = 2")
    words = shlex.split(matchserve_here("serve", "--repository", sift_repository, "--print-command").stdout)
    (models,) = (Path(word.partition("=")[2]) for word in words if word.startswith("--model-repository="))
    assert [read_config(folder).max_batch_size for folder in models.iterdir()] == [2] * 8
    assert (models / "sift_matcher/1/matcher.onnx").samefile(sift_repository / "sift_matcher/1/matcher.onnx")
