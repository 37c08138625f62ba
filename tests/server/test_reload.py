"""`matchserve serve --reload` takes up a rebuilt model under traffic, and keeps the old one if the new is bad."""

import itertools
import time

import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from matchserve import Client, MatchserveError
from matchserve_runtime.store.replacement import replace_folders
from support.compare import best
from support.in_process import matchserve_here
from support.plain import PublicClient
from support.serving import serving
from support.sums import SUM, install_sum
from support.traffic import build_with_every_step_changed, changes, tiny, traffic


def verdict(process):
    """The next thing that the server says about how a reload ended."""
    return next(line for line in process.stderr if line.startswith(("Now", "No longer", "Could not", "Only")))


def test_a_reload_under_load_fails_no_request_and_mixes_no_builds(sift_repository, small):
    def summary(matches):
        return matches.computed_by, matches.matches0.tobytes(), matches.matching_scores0.round(3).tobytes()

    images = tiny(small)
    with (
        serving(sift_repository, "--reload") as process,
        Client(process.url, reconnect_seconds=0) as client,
        PublicClient(process.url, reconnect_seconds=0) as public,
        triton.InferenceServerClient(process.url) as plain,
    ):
        pair, fingerprints = [client.extract(image) for image in images], {client.identify()}
        # A run that began with the old build must not go on with the new.
        across, unmarked = client.match_many(itertools.repeat(pair), in_flight=1), [best(side, 4096) for side in pair]
        next(across)
        calls = {
            "images": lambda: summary(client.match(*images)),
            "public images": lambda: summary(public.match(*images)),
            "features": lambda: summary(public.match_features(*pair)),
            "cached": lambda: summary(*client.match_many([unmarked])),
            "extract": lambda: client.extract(images[0]).computed_by,
            "ready": plain.is_server_ready,
        }
        with traffic(calls) as answers:
            build_with_every_step_changed(sift_repository)
            assert "Loading sift\n" in process.stderr
            assert next(process.stderr) == "Now serving sift (onnxruntime fp16)\n"
        fingerprints.add(client.identify())
        with pytest.raises(MatchserveError, match="sift was rebuilt or upgraded"):
            list(itertools.islice(across, 3))
        with pytest.raises(InferenceServerException, match="load / unload is not allowed"):
            plain.load_model("sift")

    print({name: len(given) for name, given in answers.items()}, "requests")
    old, new = changes(answers["images"])
    assert all(before != after for before, after in zip(old, new, strict=True))
    assert [changes(answers[name]) for name in ("public images", "features", "cached")] == [[old, new]] * 3
    assert changes(answers["extract"]) == ["onnxruntime fp32", "onnxruntime fp16"]
    assert changes(answers["ready"]) == [True]
    assert len(fingerprints) == 2


def test_a_reload_that_fails_leaves_the_old_model_serving(tmp_path, sift_repository):
    repository = tmp_path / "a user's own"
    install_sum(repository, 1, 10)
    options = "--reload", "--", "--disable-auto-complete-config"
    with serving(repository, *options) as process, Client(process.url, reconnect_seconds=0) as client:
        with traffic({"sum": lambda: client.infer("sum", {"x": [0]})["y"].item()}) as answers:
            install_sum(repository, 2, 20, fails="True")
            assert "Could not load sum, and the old one goes on serving" in verdict(process)
            assert changes(answers["sum"]) == [11]

            (sift_repository / "sift~direct/1/matcher.onnx").write_bytes(b"damaged")
            (sift_repository / "sift~direct").rename(repository / "sift~direct")
            assert "is missing or damaged; rebuild it with `matchserve build sift " in verdict(process)

            # This passes its trial, serves through its stand-ins, and fails at the last step.
            install_sum(repository, 3, 30, fails="live and arguments['model_name'] == 'sum_unpad'")
            assert "the old one goes on serving: Triton has not loaded sum_unpad" in verdict(process)
        assert changes(answers["sum"]) == [11, 33, 11]

        replace_folders(repository, SUM, lambda _: None)
        assert verdict(process) == "No longer serving sum\n"
        with triton.InferenceServerClient(process.url) as plain:
            while any(map(plain.is_model_ready, SUM)):
                time.sleep(0.05)
        install_sum(repository, 4, 40)
        assert verdict(process) == "Now serving sum\n"
        assert client.infer("sum", {"x": [0]})["y"] == 44


@pytest.mark.parametrize("options", [["--print-command"], ["--", "--model-control-mode=explicit"]])
def test_options_that_would_undo_it_are_refused(sift_repository, options):
    result = matchserve_here("serve", "--repository", sift_repository, "--reload", *options)
    assert result.returncode == 2
    assert "leave out one of the two" in result.stderr
