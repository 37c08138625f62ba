"""What is particular to a model in the caller's process: its cache, its threads, and what it leaves alone."""

import gc
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import numpy as np
import psutil
import pytest

import matchserve
from matchserve import DeadlineExceeded, InputError, MatchserveError
from matchserve.local import cache, devices
from matchserve_builder.convert.convert import convert
from matchserve_builder.weights.files import SUBFOLDERS
from support import authors, graphs
from support.running import all_at_once, snapshot

FEW = {"resize": 160, "max_keypoints": 128}


def python(script, *arguments, **variables):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/matchserve"


@pytest.fixture
def sift(builds):
    return partial(matchserve.load, "sift", repository=builds.of("sift").repository)


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("matchserve-")}


GUEST = """
import gc, logging, os, signal, sys, threading, warnings
import cv2, numpy, PIL.Image, PIL.ImageFile

def settings():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    pillow = PIL.Image.MAX_IMAGE_PIXELS, PIL.ImageFile.LOAD_TRUNCATED_IMAGES, "HEIF" in PIL.Image.OPEN
    loggers = [(x.level, list(x.handlers)) for x in map(logging.getLogger, ("", "PIL", "tifffile", "huggingface_hub"))]
    numbers = numpy.geterr(), (numpy.float32([1e-40]) * 2).tobytes(), numpy.random.get_state()[1].tobytes()
    python = list(warnings.filters), list(sys.path), gc.get_threshold(), gc.get_freeze_count(), threading.enumerate()
    return dict(os.environ), handlers, pillow, cv2.getNumThreads(), cv2.useOptimized(), loggers, numbers, python

before = settings()
import matchserve
with matchserve.load("sift", device="cpu") as matcher:
    print(len(matcher.match(*sys.argv[1:], resize=200)))
assert [pair for pair in zip(before, settings()) if pair[0] != pair[1]] == []
assert not {"onnx", "matchserve_builder", "matchserve_server", "grpc", "torch"} & sys.modules.keys()
"""


def test_two_processes_build_once_and_neither_is_changed(home, photos):
    results = all_at_once([partial(python, GUEST, *photos)] * 2)
    assert results[0].stdout == results[1].stdout
    assert int(results[0].stdout) > 50
    assert sorted("Agreement: " in result.stderr for result in results) == [False, True]


def test_a_build_is_reused_until_its_weights_change_or_it_is_damaged(home, small, builds, tmp_path, capfd):
    (weights := tmp_path / "weights").mkdir()
    shutil.copy(authors.weights_of("xfeat") / "xfeat.pt", weights)
    load = partial(matchserve.load, "xfeat", weights=weights, device="cpu")
    first = load().match(*small, **FEW)
    assert "preparing xfeat for the CPU" in capfd.readouterr().err
    with matchserve.load("xfeat", repository=builds.of("xfeat").repository) as built_by_hand:
        assert first.to_dict() == built_by_hand.match(*small, **FEW).to_dict()

    before = snapshot(home)
    assert repr(load()) == "<LocalMatcher: xfeat (onnxruntime fp32) on cpu>"
    assert (capfd.readouterr().err, snapshot(home)) == ("", before)

    next(home.glob("models/*/xfeat~direct/1/extractor.onnx")).write_bytes(b"damaged")
    assert load().match(*small, **FEW).to_dict() == first.to_dict()

    (weights / "xfeat.pt").write_bytes(b"other weights")
    with pytest.raises(InputError, match="cannot read weights from"):
        load()
    assert cache.WEIGHT_SUBFOLDERS == SUBFOLDERS


def test_ctrl_c_ends_a_build_and_frees_its_lock(home, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    before = psutil.Process().children()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache, "_say", interrupt)
        matchserve.load("sift", device="cpu")
    assert set(psutil.Process().children()) <= set(before)
    assert matchserve.load("sift", device="cpu").models() == ["sift"]


def test_bad_arguments(home, builds, tmp_path):
    repository = builds.of("sift").repository
    for model, options, message in [
        (None, {}, "give the name of a preset"),
        ("sift", {"device": "gpu"}, "give 'auto', 'cpu', 'cuda' or 'cuda:N'"),
        ("xfeat", {"weights": tmp_path / "missing"}, "does not exist; weights= takes a folder"),
        ("sift", {"weights": tmp_path, "repository": repository}, "leave out weights= or repository="),
        ("xfeat", {"repository": repository}, r"has no model 'xfeat' \(it has sift\)"),
        ("sift", {"repository": repository / "sift"}, "is one model; give the folder above it"),
        ("sift", {"repository": repository, "timeout": 0}, "give a positive number of seconds"),
        ("lightglue", {"device": "cpu"}, "there is no preset 'lightglue'; choose from sift, "),
    ]:
        with pytest.raises(InputError, match=message):
            matchserve.load(model, **options)
    with pytest.raises(MatchserveError, match="no NVIDIA GPU is visible as cuda:99"):
        matchserve.load("sift", device="cuda:99")


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.raises(MatchserveError, match="set XDG_CACHE_HOME to a folder"):
        matchserve.load("sift", device="cpu")


@pytest.mark.parametrize(("gpu", "warning"), [("H100", "TensorRT is not installed"), (None, "no GPU is visible")])
def test_auto_says_when_it_takes_the_cpu_for_want_of_one_thing(monkeypatch, gpu, warning):
    monkeypatch.setattr(devices, "gpu_name", lambda index=0: gpu)
    monkeypatch.setattr(devices.tensorrt_library, "is_installed", lambda _: gpu is None)
    with pytest.warns(UserWarning, match=f"runs on the CPU, because {warning}"):
        assert devices.choose_device("auto").gpu is None
    with pytest.raises(MatchserveError, match=r"TensorRT, which is not installed|no NVIDIA GPU"):
        devices.choose_device("cuda")


def test_a_converted_model(tmp_path):
    file = graphs.saved(
        tmp_path / "scale.onnx", "scale (float[2, 3] x, float by) => (float[2, 3] y) { y = Mul(x, by) }"
    )
    convert(file, tmp_path / "models", engine="onnxruntime")
    with matchserve.load("scale", repository=tmp_path / "models") as model:
        assert model.infer("scale", {"x": np.ones((2, 3)), "by": 4})["y"].tolist() == [[4] * 3] * 2
        with pytest.raises(InputError, match=r"x has shape \[3, 3\]"):
            model.infer("scale", {"x": np.ones((3, 3)), "by": 4})
        with pytest.raises(InputError, match="call `infer`"):
            model.extract(np.ones((9, 9)))


def test_threads_get_their_own_results(sift, small):
    with sift() as matcher:
        calls = [partial(matcher.match, *small, resize=160, max_keypoints=20 + count) for count in range(12)]
        assert [x.to_dict() for x in all_at_once(calls)] == [call().to_dict() for call in calls]


def test_closing_and_collecting_end_its_threads(sift, small):
    before = our_threads()
    matcher, dropped = sift(), sift()
    for one in matcher, dropped:
        one.match(*small, **FEW)
    with pytest.raises(InputError) as kept:
        matcher.match(small[0], b"junk")
    assert len(our_threads() - before) >= 4
    matcher.close()
    del dropped, one
    gc.collect()
    assert our_threads() <= before
    assert "image1" in str(kept.value)
    with pytest.raises(MatchserveError, match="is closed"):
        matcher.match(*small)
    matcher.close()


@pytest.fixture
def stalling(monkeypatch):
    """Until the event is set, every extraction waits. The list gets an entry as each begins."""
    from matchserve_runtime.extraction import Extraction

    released, begun, enqueue = threading.Event(), [], Extraction.enqueue
    monkeypatch.setattr(Extraction, "enqueue", lambda *x: (begun.append(1), released.wait(60), enqueue(*x)))
    yield released, begun
    released.set()


def test_ctrl_c_and_timeouts_leave_it_usable_and_drop_their_work(sift, small, stalling):
    def interrupt():
        while not begun:
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    (released, begun), handler = stalling, signal.signal(signal.SIGINT, signal.default_int_handler)
    with sift() as matcher:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            matcher.match(*small, **FEW)
        signal.signal(signal.SIGINT, handler)
        with pytest.raises(DeadlineExceeded):
            matcher.match(*small, timeout=0.05)
        released.set()
        assert len(matcher.match(*small, **FEW)) > 20
    assert len(begun) == 2


def test_a_forked_child_and_a_pickled_copy_open_it_again(sift, small):
    with sift() as matcher:
        expected, context = len(matcher.match(*small, **FEW)), multiprocessing.get_context("fork")
        counts = context.SimpleQueue()
        child = context.Process(target=lambda: (counts.put(len(matcher.match(*small, **FEW))), matcher.close()))
        child.start()
        child.join(120)
        assert child.exitcode == 0
        with pickle.loads(pickle.dumps(matcher)) as copy:
            assert counts.get() == len(copy.match(*small, **FEW)) == expected
        assert len(matcher.match(*small, **FEW)) == expected


ELSEWHERE = """
import os, platform, sys
from pathlib import Path
import filelock, onnxruntime, psutil, tritonclient.grpc, huggingface_hub, subprocess
sys.platform, platform.libc_ver = "win32", lambda: ("", "")
sys.modules.update(fcntl=None, resource=None)
del os.sched_getaffinity, os.memfd_create, os.fchown, os.register_at_fork
def refused(*_, **__):
    raise OSError("not on this system")
os.link, opened = refused, os.open
os.open = lambda path, *x, **y: refused() if os.path.isdir(path) and "replacement" in sys._getframe(1).f_code.co_filename else opened(path, *x, **y)

import matchserve
from matchserve_builder.build import build
build("sift", Path(sys.argv[1]), engine="onnxruntime")
print(len(matchserve.load("sift", repository=sys.argv[1]).match(*sys.argv[2:], resize=200)))
from matchserve_cli.main import main
assert main(["match", *sys.argv[2:], "--repository", sys.argv[1], "--resize=200"]) == 0
"""  # noqa: E501


def test_building_and_matching_need_nothing_that_only_linux_has(home, photos, tmp_path):
    """It is no run on another system. The libraries are imported first, since their builds here are for Linux."""
    assert int(python(ELSEWHERE, tmp_path / "models", *photos).stdout.split()[0]) > 50
