"""Runs Polygraphy as someone would who has never installed matchserve."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

PACKAGES = [f"matchserve{part}" for part in ("", "_builder", "_cli", "_plugins", "_runtime", "_server")]
# PyTorch is kept out too, since Polygraphy spends seconds on importing it wherever it can.
POLYGRAPHY = f"""#!{sys.executable}
import sys
sys.modules.update(dict.fromkeys({[*PACKAGES, "torch"]}))
from polygraphy.tools import main
sys.exit(main())
"""


def clean_environment(environment=os.environ):
    return {name: text for name, text in environment.items() if not name.startswith(("NVIDIA_TF32", "MATCHSERVE_"))}


def shell(line, folder, environment=os.environ):
    """Run a line as it was printed."""
    with tempfile.TemporaryDirectory() as programs:
        Path(programs, "polygraphy").write_text(POLYGRAPHY)
        Path(programs, "polygraphy").chmod(0o755)
        environment = clean_environment(environment) | {"PATH": f"{programs}:{environment['PATH']}"}
        return subprocess.run(
            line, shell=True, cwd=folder, env=environment, capture_output=True, text=True, timeout=300
        )


def succeeds(line, folder, environment=os.environ):
    result = shell(line, folder, environment)
    assert result.returncode == 0, f"{line}\n{result.stdout}\n{result.stderr}"
    return result.stdout


def printed_line(output, tool):
    (line,) = (line.removeprefix(f"  {tool}: ") for line in output.splitlines() if line.startswith(f"  {tool}: "))
    return line
