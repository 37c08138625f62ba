"""Settings for the whole of a model's process, which is ours alone."""

import ctypes
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matchserve_runtime.slots import SIZE_VARIABLE
from matchserve_runtime.store.repository import CACHE_PARAMETER
from matchserve_server.launch.draining import SCRATCH_VARIABLE
from matchserve_server.steps.shared_cache import FOLDER_VARIABLE

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def make_shared_memory_private() -> None:
    """Triton hands a model its tensors through a file that any account may read, whatever the umask."""
    folder = re.escape(str(Path("/dev/shm").resolve()))
    mappings = Path("/proc/self/maps").read_text("utf-8", "surrogateescape")
    for region in map(Path, re.findall(rf"^\S+ rw-s .* ({folder}/[^/\n]+)$", mappings, re.MULTILINE)):
        # A library may have mapped a file and then removed it.
        if region.exists():
            region.chmod(0o600)


def keep_freed_memory() -> None:
    """By default glibc hands each freed array back to the kernel, and faulting it in again costs 3 ms a pair."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(M_TRIM_THRESHOLD, 64 << 20)


def set_up_cache(config: Mapping[str, Any]) -> None:
    """A size in the model's config overrides that in the server's environment. Several instances share a folder."""
    if size := config["parameters"].get(CACHE_PARAMETER):
        os.environ[SIZE_VARIABLE] = size["string_value"]
    instances = sum(group["count"] * max(len(group["gpus"]), 1) for group in config["instance_group"])
    if instances > 1 and (scratch := os.environ.get(SCRATCH_VARIABLE)):
        os.environ[FOLDER_VARIABLE] = str(Path(scratch, f"cache-{config['name']}"))
