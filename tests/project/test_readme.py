"""The README's shell commands run, each block in order in a folder of its own.

They differ from what is typed in three ways. `build` gets `--weights` for want of the hub, and finds its model up to
date. `serve` gets free ports. `make` only prints its recipes, since test_installation.py runs the demo.
"""

import re
import shlex
import shutil
import subprocess
from functools import partial
from itertools import pairwise

import numpy as np
from PIL import Image

from matchserve import Client
from support import graphs
from support.manual import code_blocks
from support.running import ROOT, all_at_once, linked_copy, matchserve
from support.serving import serving

TEXTS = code_blocks("README.md", "sh")
BLOCKS = [[shlex.split(line, comments=True) for line in text.splitlines() if line] for text in TEXTS]
COMMANDS = [words for block in BLOCKS for words in block]

# Stand-ins for a user's files, which build in a moment. The descriptor of a pixel is the 9x9 patch around it.
EXTRACTOR = """patches (float[1, 1, h, w] image) => (float[1, 1, h, w] scores, float[1, 81, h, w] descriptors) {
    patches = Conv <pads = [4, 4, 4, 4]> (image, kernels)
    descriptors = LpNormalization <axis = 1> (patches)
    scores = ReduceMax <axes = [1]> (patches)
}"""
MATCHER = """cosine (float[1, n, 81] desc0, float[1, m, 81] desc1) => (float[1, n, m] scores) {
    columns = Transpose <perm = [0, 2, 1]> (desc1)
    cosines = MatMul(desc0, columns)
    logits = Mul(cosines, sharpness)
    scores = LogSoftmax <axis = 2> (logits)
}"""
SCATTER = """scatter (float[8, 4] data, int64[2, 1] at, float[2, 4] updates) => (float[8, 4] summed) {
    summed = ScatterND <reduction = "add"> (data, at, updates)
}"""


def test_each_command_is_of_a_kind_that_is_run_here():
    # test_installation.py runs the first.
    others = [["pip", "install", ".[local]"], [".", ".venv/bin/activate"]]
    assert [words for words in COMMANDS if words[0] not in ("make", "matchserve")] == others


def test_make_knows_each_target_and_variable():
    for words in filter(lambda words: words[0] == "make", COMMANDS):
        subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
        for name in re.findall(r"(\w+)=", " ".join(words)):
            assert re.search(rf"^{name} \??=", (ROOT / "Makefile").read_text(), re.MULTILINE)


def save_users_files(folder, small):
    (folder / "photos").mkdir(parents=True)
    for name, pixels in zip(("a.jpg", "b.jpg"), small, strict=True):
        Image.fromarray(pixels[40:160, 80:240]).save(folder / name)
        shutil.copy(folder / name, folder / "photos")
    kernels = (np.eye(81, dtype="f") - 1 / 81).reshape(81, 1, 9, 9)
    graphs.saved(folder / "super_point.onnx", EXTRACTOR, opset=17, kernels=kernels)
    graphs.saved(folder / "super_glue.onnx", MATCHER, sharpness=np.float32(100))
    graphs.saved(folder / "model.onnx", SCATTER)


def run_block(block, folder, weights):
    for arguments in (words[1:] for words in block if words[0] == "matchserve"):
        if arguments[0] == "serve":
            with serving(folder / "model_repository", *arguments[1:]) as server, Client(server.url) as client:
                assert client.models() == ["superglue-outdoor"]
            continue
        result = matchserve(*arguments, *["--weights", weights] * (arguments[0] == "build"), cwd=folder)
        assert result.returncode == 0, (arguments, result.stderr)
        if arguments[0] in ("match", "pairs"):
            assert int(re.match(r"(\d+) matches", result.stdout)[1]) > 20, arguments
        for flag, value in pairwise(arguments):
            assert flag not in ("--out", "--plot") or (folder / value).exists()


def test_the_matchserve_commands(repository, weights, small, tmp_path, monkeypatch):
    # The models that the tests share are for the CPU.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    runs = []
    for index, block in enumerate(BLOCKS):
        save_users_files(folder := tmp_path / str(index), small)
        for preset in (words[2] for words in block if words[:2] == ["matchserve", "build"]):
            for model in repository.glob(f"{preset}*"):
                linked_copy(model, folder / "model_repository" / model.name)
        runs.append(partial(run_block, block, folder, weights))
    assert all_at_once(runs) == [None] * len(BLOCKS)
