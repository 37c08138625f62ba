"""Holds a real step's batches, so that a test knows what waits in a server however fast either of them runs."""

import contextlib
import time

MODEL = """import os, time
from matchserve_server.steps.base import Step
from matchserve_server.triton_model import TritonPythonModel


def behind_the_gate(*given, answer=Step.answer):
    while os.path.exists({closed!r}):
        open({holding!r}, "w").close()
        time.sleep(0.01)
    time.sleep({seconds})
    return answer(*given)


Step.answer = behind_the_gate
"""


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Gate:
    """Make it before the server starts. Each batch of `model` also takes `seconds` longer."""

    def __init__(self, repository, model, seconds=0):
        self._closed, self._holding = repository.parent / "gate-closed", repository.parent / "gate-holding"
        script = repository / model / "1/model.py"
        # It may be a link to a build that other tests share.
        script.unlink()
        script.write_text(MODEL.format(closed=str(self._closed), holding=str(self._holding), seconds=seconds))

    @contextlib.contextmanager
    def closed(self):
        self._holding.unlink(missing_ok=True)
        self._closed.touch()
        try:
            yield
        finally:
            self._closed.unlink()

    def wait_for_a_batch(self):
        wait_until(self._holding.exists)
