"""The fused and staging kernels' tests under `compute-sanitizer`. It is slow, so it has a module to itself."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu


def test_compute_sanitizer_finds_nothing():
    sanitizer = shutil.which("compute-sanitizer")
    assert sanitizer, "compute-sanitizer comes with the CUDA toolkit"
    chosen = "(staging and not camera and not sky) or stem or tied or (assignment and 256 and not 100)"
    chosen += " or (layers and lightglue) or (update and lightglue) or (attention and peaked)"
    modules = [
        Path(__file__).with_name(name) for name in ("test_fused_kernels.py", "test_perceptron.py", "test_staging.py")
    ]
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-k", chosen, *modules]
    result = subprocess.run([sanitizer, "--error-exitcode=9", *tests], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-3000:]
    assert "ERROR SUMMARY: 0 errors" in result.stdout
