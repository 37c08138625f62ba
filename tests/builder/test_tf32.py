"""NVIDIA_TF32_OVERRIDE is read once in a process, so each case starts its own."""

import os
import subprocess
import sys

import pytest

from matchserve_runtime.engines.tf32 import VARIABLE

PRELUDE = """
import os
from matchserve_builder.plans.engine_choice import choose_engine
from matchserve_runtime.engines import requirements, tf32
from matchserve_runtime.store.conversion import Conversion

def load(override):
    requirements.require_machine = lambda _: None
    requirements.require_engine(
        Conversion("m", [], "tensorrt-rtx", "1", "fp32", None, None, [], 0, None, "", tf32_override=override)
    )
"""


def run(code):
    environment = {name: value for name, value in os.environ.items() if name != VARIABLE}
    script = f"{PRELUDE}\n{code}\nprint(os.environ.get({VARIABLE!r}))"
    return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("code", "printed"),
    [
        ("print(choose_engine('tensorrt-rtx').allows_tf32); load(None)", "True None"),
        ("tf32.claim_process(); print(choose_engine('tensorrt-rtx').allows_tf32); load('0')", "False 0"),
        ("tf32.claim_process(); print(choose_engine('tensorrt-rtx', for_other_tools=True).allows_tf32)", "True None"),
        ("tf32.claim_process(); load('0')", "0"),
        (f"os.environ[{VARIABLE!r}] = '0'; tf32.claim_process(); load(None)", "None"),
    ],
    ids=["a user's program", "our build", "for other tools", "a stored plan", "a served plan that allows TF32"],
)
def test_the_variable_changes_only_in_our_own_processes(code, printed):
    result = run(code)
    assert result.stdout.split() == printed.split(), result.stderr


def test_a_plan_that_this_process_cannot_load_is_refused_with_the_remedy():
    assert f"start this program with {VARIABLE}=0" in run("load('0')").stderr
