"""Runs the command line without starting Python and importing everything again."""

import contextlib
import io
import signal
import subprocess

import pytest

from matchserve_cli.main import main


def matchserve_here(*arguments, cwd=None):
    """Gives what `support.running.matchserve` gives."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.ExitStack() as stack:
        for number in signal.SIGINT, signal.SIGTERM:
            stack.callback(signal.signal, number, signal.getsignal(number))
        stack.enter_context(pytest.MonkeyPatch.context()).chdir(cwd or ".")
        stack.enter_context(contextlib.redirect_stdout(out))
        stack.enter_context(contextlib.redirect_stderr(err))
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as usage:
            status = usage.code
    return subprocess.CompletedProcess(arguments, status, out.getvalue(), err.getvalue())
