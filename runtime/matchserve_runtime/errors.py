"""Failures whose message gives the cause and the remedy, and so needs no traceback."""

import re
import shlex
from pathlib import Path


class Failure(Exception):
    """The machine, the installation or a stored model is at fault."""


class BadInput(Failure):
    """What the user gave is at fault."""


def for_repository(message: str, repository: Path) -> str:
    """A command offered as the remedy must work as it is pasted."""
    where = shlex.quote(f"--repository={repository}")
    return re.sub(r"(`matchserve (?:build|convert) [^`]+)`", lambda found: f"{found[1]} {where}`", message)
