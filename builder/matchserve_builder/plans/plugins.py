"""Puts the plugin library to use in a build."""

from pathlib import Path

from matchserve_builder.plans.engine_choice import Engine
from matchserve_plugins import PluginError, takes_plugins
from matchserve_plugins.library import PluginLibrary
from matchserve_plugins.registry import prepare_parser, register_library
from matchserve_runtime.engines import tensorrt_library
from matchserve_runtime.errors import BadInput


def plugins_in(folder: Path, engine: Engine, *, embed: bool = False) -> PluginLibrary:
    """The library that --plugins names, ready for the engine's parser."""
    library = PluginLibrary(folder.absolute(), embed)
    if not (library.self_registering.is_file() and library.embeddable.is_file()):
        raise BadInput(f"--plugins {folder} holds no plugin library; give the folder that `matchserve plugins` wrote")
    if not engine.builds_plans:
        return library
    api = tensorrt_library.load(engine.name).api
    if not takes_plugins(api):
        raise BadInput(f"{engine.name} {engine.version} takes no plugins; leave out --plugins, for native layers")
    try:
        if embed:
            # Each builder loads that form of the library itself.
            prepare_parser(api)
        else:
            register_library(api, library)
    except PluginError as error:
        raise BadInput(str(error)) from error
    return library
