"""Puts the plugins where TensorRT's parser and runtime look for them."""

import ctypes
import functools
import re
from typing import Any

from matchserve_plugins.errors import PluginError
from matchserve_plugins.library import RTX_LIBRARY, PluginLibrary
from matchserve_plugins.library_alias import alias
from matchserve_plugins.operators import OPERATORS

RTX_MODULE = "tensorrt_rtx"
FIRST_RTX_WITH_PLUGINS = [1, 7]


def takes_plugins(trt: Any) -> bool:
    """Older versions of TensorRT for RTX have a registry too, but their parser never looks in it."""
    version = [int(number) for number in re.findall(r"\d+", trt.__version__)]
    return version >= (FIRST_RTX_WITH_PLUGINS if trt.__name__ == RTX_MODULE else [10])


@functools.cache
def prepare_parser(trt: Any) -> None:
    """Without this, the parser of TensorRT for RTX aborts when it looks for a plugin."""
    if trt.__name__ == RTX_MODULE:
        alias(RTX_LIBRARY, f"{RTX_LIBRARY}.1")


def register_library(trt: Any, library: PluginLibrary) -> None:
    """As `register`, but the plugins are those of the compiled `library`."""
    prepare_parser(trt)
    remedy = f"run `matchserve plugins` again, for {trt.__name__} {trt.__version__}"
    try:
        ctypes.CDLL(str(library.self_registering))
    except OSError as error:
        raise PluginError(f"the plugin library does not load ({error}); {remedy}") from error
    if not all(trt.get_plugin_registry().get_creator(name, "1", "") for name in OPERATORS.values()):
        raise PluginError(f"{library.self_registering} was linked to another TensorRT; {remedy}")


@functools.cache
def register(trt: Any) -> list[str]:
    """Call this with the `tensorrt` or `tensorrt_rtx` module, before parsing a model or loading a plan.

    It returns the plugins' names. Calling it again changes nothing.
    """
    if not takes_plugins(trt):
        raise PluginError(
            f"{trt.__name__} {trt.__version__} takes no Python plugins; use tensorrt 10 or tensorrt-rtx 1.7, "
            "or `matchserve convert`, which then runs the same kernels between plans"
        )
    from matchserve_plugins.plugin import NAMESPACE, make_creator

    prepare_parser(trt)
    for operator, name in OPERATORS.items():
        if not trt.get_plugin_registry().register_creator(make_creator(trt, operator), NAMESPACE):
            raise PluginError(f"TensorRT already has another plugin named {name}; register only one of them")
    return list(OPERATORS.values())
