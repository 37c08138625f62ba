"""`build --version`, `model_version=` and `matchserve versions`, against a real server."""

import shutil

import pytest
import tritonclient.grpc as triton
import tritonclient.http
from tritonclient.utils import InferenceServerException

import matchserve
from matchserve import Client, InputError
from matchserve.tensors import feature_tensors
from matchserve_builder.triton import ownership
from matchserve_runtime.errors import Failure
from matchserve_server.launch.server import running_server
from support.compare import best
from support.in_process import matchserve_here
from support.plain import PublicClient, inputs_of
from support.running import FIXTURES, linked_copy, snapshot
from support.serving import http_port, serving
from support.traffic import build_with_every_step_changed, changes, tiny, traffic


def summary(matches):
    return matches.fingerprint, matches.matches0.tobytes(), matches.matching_scores0.round(3).tobytes()


@pytest.fixture(scope="module")
def two_versions(tmp_path_factory, builds):
    repository = linked_copy(builds.of("sift").repository, tmp_path_factory.mktemp("versions"))
    build_with_every_step_changed(repository, version=2)
    return repository


@pytest.fixture
def versioned(two_versions, tmp_path):
    return linked_copy(two_versions, tmp_path / "repository")


def test_a_version_is_added_and_rolled_back_under_traffic(sift_repository, small):
    def until(line):
        verdict = next(said for said in process.stderr if said.startswith((line, "Could not", "Only")))
        assert verdict.startswith(line)

    def plain_call(model, version):
        inputs = inputs_of(feature_tensors(pair[0], 0) | feature_tensors(pair[1], 1))
        return plain.infer(model, inputs, model_version=version).as_numpy("fingerprint").item().decode()

    images = tiny(small)
    with (
        serving(sift_repository, "--reload") as process,
        Client(process.url) as client,
        PublicClient(process.url, reconnect_seconds=0) as public,
        triton.InferenceServerClient(process.url) as plain,
    ):
        pair = [best(client.extract(image), 4096) for image in images]
        calls = {
            "images": lambda: summary(client.match(*images)),
            "public images": lambda: summary(public.match(*images)),
            "features": lambda: summary(public.match_features(*pair)),
            "cached": lambda: summary(*client.match_many([pair])),
            "pinned images": lambda: summary(client.match(*images, model_version=1)),
            "pinned features": lambda: summary(public.match_features(*pair, "sift", model_version="1")),
        }
        with traffic(calls, 0.2) as answers:
            build_with_every_step_changed(sift_repository, version=2)
            until("Now serving sift (onnxruntime fp16)")
            first, second = (client.identify(model_version=version)[1] for version in (1, 2))
            while client.match(*images).fingerprint != second:
                pass
            assert client.models() == ["sift"]
            assert len(client.match(*images, mask0=images[0] > 100)) < len(client.match(*images))
            assert [plain_call("sift_features", version) for version in ("", "2")] == [second, second]
            assert plain_call("sift~v1_features", "") == first
            with tritonclient.http.InferenceServerClient(f"127.0.0.1:{http_port(process)}") as over_http:
                assert over_http.is_model_ready("sift~v1_features")
            with pytest.raises(InferenceServerException, match="'sift_features' version 1"):
                plain_call("sift_features", "1")
            with pytest.raises(InputError, match=r"no version 3 of sift \(it has sift, sift~v1, sift~v2\)"):
                client.match(*images, model_version=3)

            assert matchserve_here("versions", "sift", "--default=1", "--repository", sift_repository).returncode == 0
            until("Now serving sift (onnxruntime fp32)")
            assert plain_call("sift_features", "1") == first
            assert client.extract(images[0], model_version=2).fingerprint == second
            while client.match(*images).fingerprint != first:
                pass

    old, new = dict.fromkeys(answers["images"])
    assert all(before != after for before, after in zip(old, new, strict=True))
    for name, given in answers.items():
        assert changes(given) == ([old] if name.startswith("pinned") else [old, new, old]), name


def test_commands_and_load_take_a_version(versioned, photos, tmp_path):
    def computed_by(*flags):
        result = matchserve_here("match", *photos, "--resize=160", "--repository", versioned, *flags)
        assert result.returncode == 0, result.stderr
        return "fp16" if "fp16" in result.stdout else "fp32"

    assert [computed_by(), computed_by("--model-version=1"), computed_by("--model=sift~v1")] == ["fp16", "fp32", "fp32"]
    assert computed_by("--model-version=1", "--triton") == "fp32"
    result = matchserve_here("match", *photos, "--repository", versioned, "--model-version=3")
    assert (result.returncode, "no version 3 of sift (it offers 1, 2)" in result.stderr) == (2, True)
    with matchserve.load("sift", repository=versioned, model_version=1) as matcher:
        assert matcher.describe(model_version=1).computed_by == "onnxruntime fp32"
        assert matcher.describe("sift").rebuild_command.startswith("matchserve build sift --version 1 ")
        with pytest.raises(InputError, match="it has sift~v1"):
            matcher.describe(model_version=2)
        for bad in 0, True, 1.5, "latest":
            with pytest.raises(InputError, match="give a whole number"):
                matcher.describe(model_version=bad)


def test_a_run_goes_on_under_its_version_after_an_update(sift_repository, versioned, photos, tmp_path):
    def pairs(repository, *flags):
        options = "--exhaustive", "--resize=160", "--out", tmp_path / "out", "--repository", repository
        return matchserve_here("pairs", folder, *options, *flags)

    (folder := tmp_path / "photos").mkdir()
    shutil.copy(photos[0], folder / "a.png")
    shutil.copy(photos[1], folder / "b.png")
    assert pairs(sift_repository).returncode == 0
    shutil.copy(photos[1], folder / "c.png")
    result = pairs(versioned, "--model-version=1", "--triton")
    assert result.returncode == 0, result.stderr
    assert "sift~v1 (onnxruntime fp32)" in result.stdout
    assert "were done by an earlier run" in result.stdout


def test_versions_are_listed_chosen_and_removed(versioned):
    def versions(*flags):
        return matchserve_here("versions", "sift", "--repository", versioned, *flags)

    assert [line.partition(",")[0] for line in versions().stdout.splitlines()] == [
        "1: onnxruntime fp32",
        "2 (default): onnxruntime fp16",
    ]
    before = snapshot(versioned)
    assert "first choose another" in versions("--remove=2").stderr
    assert "no version 7 of sift (it has 1, 2)" in versions("--default=7").stderr
    assert "add `--version 3`" in matchserve_here("build", "sift", "--repository", versioned).stderr
    assert snapshot(versioned) == before

    # Building an earlier version again leaves the default where it is.
    result = matchserve_here("build", "sift", "--version=1", "--engine=onnxruntime", "--repository", versioned)
    assert "who name no version get version 2" in result.stdout, result.stderr
    (versioned / "sift~v2_pad/notes.txt").write_text("mine")
    assert versions("--default=1", "--remove=2").stdout.splitlines()[-1].startswith("1 (default)")
    assert not list(versioned.glob("sift~v2*"))
    assert len(list(versioned.glob("sift.backup-*.tar"))) == 1


@pytest.mark.parametrize("release", [1, 3])
def test_a_stored_model_becomes_version_1_with_its_edits(tmp_path, release, small):
    shutil.unpack_archive(FIXTURES / f"version-{release}.tar.gz", tmp_path)
    repository = next(tmp_path.rglob("sift_pad")).parent
    with matchserve.load("sift", repository=repository) as matcher:
        before = summary(matcher.match(*tiny(small)))
    with (repository / "sift_pad/config.pbtxt").open("a") as config:
        config.write("# Mine.\n")
    build_with_every_step_changed(repository, version=2)

    assert (repository / "sift~v1_pad/config.pbtxt").read_text().endswith("# Mine.\n")
    if release == 3:
        assert ownership.take_inventory(repository / "sift~v1_pad").edited == {"config.pbtxt"}
        assert not ownership.take_inventory(repository / "sift~v1_matcher").edited
    assert matchserve_here("versions", "sift", "--default=1", "--repository", repository).returncode == 0
    with running_server(repository, only=["sift", "sift_features"]) as server, Client(server.url) as client:
        assert summary(client.match(*tiny(small), "sift")) == before


def test_a_step_of_another_build_in_a_folder_made_by_hand_is_refused(sift_repository, two_versions):
    shutil.copytree(two_versions / "sift~v2_matcher/1", sift_repository / "sift_matcher/2")
    with pytest.raises(Failure, match="would run version 2 of sift_matcher"), running_server(sift_repository):
        pass
