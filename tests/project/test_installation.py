"""The package works when installed away from the checkout, and the client installs alone."""

import importlib.metadata
import json
import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from PIL import Image

from matchserve_builder.triton.ownership import link_or_copy
from matchserve_server.launch.endpoints import free_port
from support import authors
from support.manual import code_blocks
from support.running import ROOT, port_options


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def pip(environment, *words):
    run(sys.executable, "-m", "pip", "--python", environment / "bin/python", *words)


def install(environment, *requirements):
    """uv links others' packages from its cache in a moment. pip installs ours, and whatever uv could not."""
    for words in ["install", *requirements], ["uninstall", "matchserve"]:
        subprocess.run([sys.executable, "-m", "uv", "pip", *words, "--python", environment], capture_output=True)
    pip(environment, "install", "--no-compile", *requirements)


def new_environment(folder, *requirements):
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    install(folder, *requirements)
    return folder


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A git repository of the working tree's files, uncommitted changes included."""
    folder = tmp_path_factory.mktemp("clone")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "init", folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "Test", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, clone)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_only_our_own_names_and_no_models(wheel):
    names = [name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name]
    assert {name.split("/")[0] for name in names} == {
        "matchserve",
        "matchserve_bench",
        "matchserve_builder",
        "matchserve_cli",
        "matchserve_plugins",
        "matchserve_runtime",
        "matchserve_server",
    }
    sources = (path for path in ROOT.glob("plugins/matchserve_plugins/**/*") if path.suffix in (".cu", ".cpp"))
    kernels = {str(path.relative_to(ROOT / "plugins")) for path in sources}
    assert "matchserve_plugins/scatter.cu" in kernels
    assert {name for name in names if not name.endswith((".py", "py.typed"))} == kernels


def test_match_works_from_a_wheel_and_from_a_git_url(wheel, clone, photos, tmp_path):
    environment = new_environment(tmp_path / "an environment", f"{wheel}[cpu]")
    command = environment / "bin/matchserve"
    assert json.loads(run(command, "match", *photos, "--triton", "--json", cwd=tmp_path))["num_matches"] > 300

    pip(environment, "uninstall", "--yes", "matchserve")
    pip(environment, "install", "--no-compile", f"matchserve[cpu] @ git+file://localhost{clone}")
    assert not list(environment.glob("lib/*/site-packages/torch"))
    run(command, "build", "xfeat", "--weights", authors.weights_of("xfeat"), cwd=tmp_path)
    result = run(command, "match", *photos, "--model", "xfeat", "--resize", 400, "--json", cwd=tmp_path)
    assert json.loads(result)["num_matches"] > 200

    usage = subprocess.run([environment / "bin/tritonserver", "--help"], capture_output=True, text=True)
    assert "--model-repository" in usage.stderr + usage.stdout

    # An upgrade of NumPy is refused with the launcher and without it.
    plain = ["timeout", "60", *shlex.split(run(command, "serve", "--print-command", *port_options(), cwd=tmp_path))]
    pip(environment, "install", "--no-compile", "numpy>=2")
    for refused in [command, "serve", *port_options()], plain:
        result = subprocess.run(refused, capture_output=True, text=True, cwd=tmp_path)
        assert result.returncode == 1
        assert "pip install 'numpy<2'" in result.stdout + result.stderr


def link_installed(name, packages, linked):
    """Gives another environment one of this one's packages, and all that it needs. PyTorch is too large to fetch."""
    package = importlib.metadata.distribution(name)
    if package.name in linked:
        return
    linked.add(package.name)
    for file in package.files:
        if file.parts[0] != ".." and file.locate().is_file():
            (packages / file).parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(file.locate(), packages / file)
    for needed in map(Requirement, package.requires or []):
        if not needed.marker or needed.marker.evaluate({"extra": ""}):
            link_installed(needed.name, packages, linked)


def test_the_three_lines_and_the_notebook_beside_numpy_2_and_pytorch(wheel, clone, small, tmp_path):
    def versions():
        found = importlib.metadata.distributions(path=[str(packages)])
        return {package.name.lower().replace("_", "-"): package.version for package in found}

    environment = new_environment(tmp_path / "an environment", "numpy>=2", "ipykernel", "nbclient")
    python, (packages,) = environment / "bin/python", environment.glob("lib/*/site-packages")
    link_installed(
        "torch", packages, {package.name for package in importlib.metadata.distributions(path=[str(packages)])}
    )
    before = versions()
    install(environment, f"{wheel}[local]")
    assert before.items() <= versions().items()
    assert "nvidia-pytriton" not in versions()

    for name, pixels in zip(("a.jpg", "b.jpg"), small, strict=True):
        Image.fromarray(pixels).save(tmp_path / name)
    offline = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    options = {"cwd": tmp_path, "env": os.environ | offline | {"PATH": str(python.parent)}}

    def three_lines(arguments, before="", after="print(len(matches))"):
        lines = code_blocks("README.md", "python")[0].replace('"lightglue-aliked"', arguments)
        return run(python, "-c", f"{before}\n{lines}\n{after}", **options)

    count = int(three_lines('"sift"'))
    assert count > 100
    notebook = shutil.copy(ROOT / "examples/first_matches.ipynb", tmp_path)
    run(environment / "bin/jupyter-execute", "--inplace", notebook, **options)
    outputs = [
        output for cell in json.loads(Path(notebook).read_bytes())["cells"] for output in cell.get("outputs", [])
    ]
    assert [len(x["data"]["image/png"]) > 100_000 for x in outputs if "image/png" in x.get("data", {})] == [True]
    assert "".join(line for x in outputs for line in x.get("text", [])).count("matches, which moved") == 3

    pip(environment, "uninstall", "--yes", "matchserve")
    pip(environment, "install", "--no-compile", f"matchserve[local] @ git+file://localhost{clone}")
    learned = f'"xfeat", weights={str(authors.weights_of("xfeat"))!r}'
    after = "assert numpy.__version__ >= '2' and torch.equal(x @ x, product); print(len(matches))"
    assert int(three_lines(learned, "import numpy, torch; x = torch.rand(99, 99); product = x @ x", after)) > 100
    assert run(environment / "bin/matchserve", "match", "a.jpg", "b.jpg", **options).startswith(f"{count} matches")


def test_only_the_extras_that_say_so_bring_opencv(wheel):
    def brought(extra):
        needs = map(Requirement, package.requires)
        needs = [x for x in needs if not x.marker or x.marker.evaluate({"extra": extra})]
        return {x.name for x in needs}.union(*(brought(y) for x in needs if x.name == "matchserve" for y in x.extras))

    (package,) = importlib.metadata.distributions(path=[str(wheel)])
    assert brought("local-rtx") - brought("local-core") - brought("rtx-core") == {
        "opencv-python-headless",
        "matchserve",
    }


def test_the_client_installs_alone_beside_numpy_2(wheel, url, photos, tmp_path):
    environment = new_environment(tmp_path / "environment", wheel, "numpy>=2")
    heavy = "onnx", "onnxruntime", "cv2", "torch", "tensorrt_rtx", "pytriton", "h5py", "pycolmap"
    script = f"""
import importlib.util, sys, numpy, matchserve
assert numpy.__version__ >= "2" and not any(map(importlib.util.find_spec, {heavy}))
assert not [name for name in sys.modules if name.startswith(("matchserve_", "matplotlib"))]
with matchserve.Client(sys.argv[1]) as client:
    print(len(client.match_features(*(client.extract(x, "sift", max_keypoints=2048) for x in sys.argv[2:]), "sift")))
"""
    count = int(run(environment / "bin/python", "-c", script, url, *photos, cwd=tmp_path))
    command = environment / "bin/matchserve"
    served = ["--url", url, "--model", "sift", "--max-keypoints", "2048"]
    summary = run(command, "match", *photos, *served, "--plot", "m.png", cwd=tmp_path)
    assert count > 300
    assert summary.startswith(f"{count} matches")

    (tmp_path / "photos").mkdir()
    for photo in photos:
        shutil.copy(photo, tmp_path / "photos")
    pairs = ["pairs", "photos", "--exhaustive", "--out", "out", *served]
    assert run(command, *pairs, cwd=tmp_path).startswith(f"{count} matches in 1 pair")
    camera = "900 0 370 0 900 250 0 0 1"
    truth = f"{photos[0].name} {photos[1].name} 0 0 {camera} {camera} 1 0 0 -1 0 1 0 0 0 0 1 0 0 0 0 1"
    (tmp_path / "truth.txt").write_text(truth)
    with_extras = [
        ("hloc", [*pairs, "--format", "hloc"]),
        ("colmap", [*pairs, "--format", "colmap"]),
        ("opencv", ["eval", "photos", "--pairs", "truth.txt", *served]),
        ("opencv", ["match", *photos, "--verify", "fundamental", *served]),
    ]
    for extra, arguments in with_extras:
        result = subprocess.run([command, *arguments], capture_output=True, text=True, cwd=tmp_path)
        assert result.returncode == 1
        assert f"pip install '.[{extra}]'" in result.stderr
    install(environment, f"{wheel}[colmap,hloc,opencv]", "numpy>=2")
    for _, arguments in with_extras:
        assert f"{count} matches" in run(command, *arguments, cwd=tmp_path)

    for arguments in ["build"], ["serve"], ["match", *photos], pairs[:5]:
        result = subprocess.run([command, *arguments], capture_output=True, text=True, cwd=tmp_path)
        assert result.returncode == 1
        assert "pip install '.[cpu]'" in result.stderr
    result = subprocess.run(
        [environment / "bin/python", "-c", "import matchserve; matchserve.load('sift')"], capture_output=True
    )
    assert b"pip install '.[local]'" in result.stderr


@pytest.mark.parametrize("with_weights", [False, True])
def test_make_demo(clone, photos, tmp_path, with_weights):
    """In this environment, and with no hub to be had."""
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}",
        "HF_HUB_CACHE": str(tmp_path),
        "MAKEFLAGS": "",
    }
    own = shutil.copy(photos[0], tmp_path / 'it\'s $HOME, `$(shell x)` "é".png')
    variables = [f"WEIGHTS={authors.weights_of('xfeat')}", f"A={own}", f"B={photos[1]}"] if with_weights else []
    (clone / "out/matches.png").unlink(missing_ok=True)
    output = run("make", "demo", "VENV=", *variables, cwd=clone, env=environment)
    assert ("Using sift" in output) != with_weights
    assert f"\n{'lightglue-xfeat' if with_weights else 'sift'} (" in output
    assert (clone / "out/matches.png").stat().st_size > 100_000
    assert run("git", "status", "--porcelain", cwd=clone) == ""
