"""However a build ends, the repository holds the whole of the old model or the whole of the new."""

import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from matchserve_builder.build import build
from matchserve_builder.convert.convert import convert
from matchserve_runtime.errors import BadInput
from matchserve_runtime.store.replacement import recover, replace_folders, whole_models
from support import faults, graphs
from support.in_process import matchserve_here
from support.running import snapshot

NEGATE = "negate (float[2] x) => (float[2] y) { y = Neg(x) }"
OLD = {model: ["old", "old"] for model in faults.OLD}
NEW = {"kept": ["old", "old"]} | {model: ["new", "new"] for model in faults.NEW}


@pytest.fixture
def old(tmp_path):
    faults.write(tmp_path / "old", faults.OLD, "old")
    return tmp_path / "old"


def after_each_fault(repository, kind, tmp_path):
    subprocess.run([sys.executable, faults.__file__, repository, tmp_path / kind, kind], check=True)
    return sorted((tmp_path / kind).iterdir(), key=lambda copy: int(copy.name))


def contents(folders):
    files = "config.pbtxt", "1/network"
    return {name: [(folder / file).read_text() for file in files] for name, folder in folders.items()}


def as_plain_triton_sees(repository):
    return contents({folder.name: folder for folder in repository.iterdir()})


def served(repository):
    """The same before recovery, as from a read-only volume, and after it."""
    with whole_models(repository) as models:
        found = contents(models)
    recover(repository)
    assert as_plain_triton_sees(repository) == found
    return found


def assert_old_then_new(states):
    olds = states.count(OLD)
    assert states == [OLD] * olds + [NEW] * (len(states) - olds)
    assert 20 < olds < len(states)


def test_kill_9_at_any_point_of_a_build_or_of_its_recovery(old, tmp_path):
    killed = after_each_fault(old, "kill", tmp_path)
    all_moved = next(copy for copy in killed if not (copy / "removed").exists())
    killed_again = after_each_fault(all_moved, "recovery", tmp_path)
    assert len(killed_again) > 10
    assert all(served(copy) == OLD for copy in killed_again)
    assert_old_then_new([served(copy) for copy in killed])


def test_a_disk_that_fills_at_any_point(old, tmp_path):
    assert_old_then_new([served(copy) for copy in after_each_fault(old, "full", tmp_path)])


def test_a_real_write_that_fails_leaves_the_repository_as_it_was(sift_repository):
    before, limits = snapshot(sift_repository), resource.getrlimit(resource.RLIMIT_FSIZE)
    # Room for the first folders' configs, and not for an ensemble's.
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            build("sift", sift_repository, engine="onnxruntime", force=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert snapshot(sift_repository) == before
    assert not list(sift_repository.glob(".*"))


def test_the_next_command_undoes_a_killed_build(sift_repository):
    before = snapshot(sift_repository)
    dies_half_way = (
        "import os, sys, pathlib; from matchserve_builder.build import build; folder = pathlib.Path(sys.argv[1]);"
        "sys.addaudithook(lambda event, at: event == 'os.rename' and 'new/sift_pad' in at[0] "
        "and os.kill(os.getpid(), 9));"
        "build('sift', folder, engine='onnxruntime', force=True)"
    )
    assert subprocess.run([sys.executable, "-c", dies_half_way, sift_repository]).returncode == -9
    assert not (sift_repository / "sift_pad").exists()
    assert matchserve_here("serve", "--repository", sift_repository, "--print-command").returncode == 0
    assert snapshot(sift_repository) == before
    assert not list(sift_repository.glob(".*"))


def test_builds_and_a_reader_at_once_never_meet(old):
    def builder(text):
        replace_folders(old, faults.OLD, partial(faults.write, models=faults.OLD, text=text))

    def read():
        with whole_models(old) as models:
            texts = [text for texts in contents(models).values() for text in texts]
        assert texts == texts[:1] * 6
        return texts[0]

    # The lock is not fair. In rounds, the reader meets new builds however long it has had to wait.
    with ThreadPoolExecutor() as pool:
        for turn in range(10):
            texts = [f"{letter}{turn}" for letter in "abc"]
            builds = [pool.submit(builder, text) for text in texts]
            while not all(one.done() for one in builds):
                read()
                time.sleep(0.001)
            assert [one.result() for one in builds] == [None] * 3
            assert read() in texts


def test_a_name_taken_while_a_build_ran_stays_with_its_first_owner(tmp_path):
    repository, file = tmp_path / "models", graphs.saved(tmp_path / "sift.onnx", NEGATE)

    def convert_meanwhile(line):
        if line.startswith("Checking"):
            convert(file, repository, engine="onnxruntime")

    with pytest.raises(BadInput, match=r"has a sift from another source \(matchserve convert"):
        build("sift", repository, engine="onnxruntime", report=convert_meanwhile)
    assert [folder.name for folder in repository.iterdir()] == ["sift"]
