"""Failures whose message gives the cause and the remedy, and so needs no traceback."""

import contextlib
import os
import shlex
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

# It is in the environment so that Triton's processes and the doctor's probes inherit it.
REPOSITORY_VARIABLE = "MATCHSERVE_REMEDY_REPOSITORY"
# In a user's process, whose environment is not ours, the thread that runs a model says so here instead.
THREAD_REPOSITORY: ContextVar[str] = ContextVar("repository", default="")


class Failure(Exception):
    """The machine, the installation or a stored model is at fault. `code` is what the client's errors have too."""

    code = "failed"


class SetupFailure(Failure):
    """Something that is installed or stored cannot run. The doctor reports its `cause` and `remedy` apart."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}"


class BadInput(Failure):
    """What the user gave is at fault."""

    code = "bad_input"


class BadImage(BadInput):
    """`image` names the one at fault, and `problem` is the rest of the message."""

    code = "bad_image"

    def __init__(self, image: str, problem: str) -> None:
        super().__init__(image, problem)
        self.image, self.problem = image, problem

    def __str__(self) -> str:
        return f"{self.image} {self.problem}"


def remedy_command(arguments: str) -> str:
    """A `matchserve` command that works as it is pasted, since it names the repository in use."""
    repository = THREAD_REPOSITORY.get() or os.environ.get(REPOSITORY_VARIABLE)
    return f"matchserve {arguments}" + (f" {shlex.quote(f'--repository={repository}')}" if repository else "")


@contextlib.contextmanager
def remedies_for(repository: Path | None) -> Iterator[None]:
    """Within the block, `remedy_command` names this repository. None stands for the default one."""
    before = os.environ.get(REPOSITORY_VARIABLE, "")
    os.environ[REPOSITORY_VARIABLE] = str(repository or "")
    try:
        yield
    finally:
        os.environ[REPOSITORY_VARIABLE] = before
