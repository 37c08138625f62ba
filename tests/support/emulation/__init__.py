"""Runs the staging kernels' own source on the CPU, compiled by g++. Addresses are then those of host memory."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
from pathlib import Path

from matchserve_plugins.kernels import as_ctypes

CACHE = Path.home() / ".cache" / "matchserve-tests" / "emulated"
OPTIONS = ["-std=c++20", "-O2", "-shared", "-fPIC", "-fwrapv", "-fno-strict-aliasing", "-fcf-protection=none", "-w"]


@functools.cache
def _library(source, definitions):
    exports = "".join(f"EXPORT({name})\n" for name in re.findall(r"__global__ void (\w+)", source))
    text = Path(__file__).with_name("prelude.h").read_text() + source + exports
    options = [*OPTIONS, *(f"-D{one}" for one in definitions)]
    path = CACHE / f"{hashlib.sha256(repr((text, options)).encode()).hexdigest()[:32]}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        subprocess.run(["g++", *options, "-xc++", "-", "-o", unfinished], input=text, text=True, check=True)
        unfinished.replace(path)
    return ctypes.CDLL(str(path))


def launch(kernel, grid, *arguments):
    values = list(map(as_ctypes, arguments))
    addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    function = getattr(_library(kernel.source, kernel.definitions), f"emulate_{kernel.name}")
    function((ctypes.c_uint * 3)(*(*grid, 1, 1)[:3]), addresses)
