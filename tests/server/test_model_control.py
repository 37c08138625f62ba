"""Under Triton's explicit model control, reports are true, and a model that is built later can be loaded."""

import shutil

import pytest
import tritonclient.grpc as triton

from matchserve import Client
from support.in_process import matchserve_here
from support.serving import serving
from support.sums import install_sum


@pytest.mark.parametrize("tuned", [False, True])
def test_reports_are_true_and_later_builds_load(sift_repository, photos, tmp_path, tuned):
    if tuned:
        (sift_repository / "tuning.toml").write_text("max_queue_size = 7")
    (folder := tmp_path / "photos").mkdir()
    for photo in photos:
        shutil.copy(photo, folder)
    options = "--", "--model-control-mode=explicit", "--load-model", "sift"
    with serving(sift_repository, *options) as process, triton.InferenceServerClient(process.url) as plain:
        assert process.ready.endswith(
            ": sift (onnxruntime fp32); not loaded: sift_extract, sift_features, sift_cached\n"
        )
        pairs = "pairs", folder, "--exhaustive", "--resize=160", "--out", tmp_path / "out", "--url", process.url
        if not tuned:
            assert (
                "has not loaded sift_cached; start it with --load-model=sift_cached" in matchserve_here(*pairs).stderr
            )
            for model in "sift_extract", "sift_features", "sift_cached":
                plain.load_model(model)
            assert (result := matchserve_here(*pairs)).returncode == 0, result.stderr

        install_sum(sift_repository, 1, 10)
        while tuned and len({model.name for model in plain.get_model_repository_index().models}) < 11:
            assert process.poll() is None
        plain.load_model("sum")
        with Client(process.url) as client:
            assert client.infer("sum", {"x": [0]})["y"] == 11
            assert client.infer("sum", {"x": [1]}, model_version=1)["y"] == 12
