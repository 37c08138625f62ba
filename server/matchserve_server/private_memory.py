"""Keeps other accounts out of the shared memory through which Triton hands a Python model its tensors."""

import re
from pathlib import Path


def make_shared_memory_private() -> None:
    """Triton sets the file's mode to 0644 whatever the umask. Call this from the model, before its first request."""
    folder = re.escape(str(Path("/dev/shm").resolve()))
    mappings = Path("/proc/self/maps").read_text("utf-8", "surrogateescape")
    for region in map(Path, re.findall(rf"^\S+ rw-s .* ({folder}/[^/\n]+)$", mappings, re.MULTILINE)):
        # A library may have mapped a file and then removed it.
        if region.exists():
            region.chmod(0o600)
