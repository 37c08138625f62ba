"""Refuses Triton's response cache, whose key leaves out the request parameters that carry our settings."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path

from matchserve_runtime.errors import Failure
from matchserve_runtime.store.repository import CONVERTED, ROLE_PARAMETER


def refuse_response_cache(arguments: Mapping[str, str]) -> None:
    """Takes what Triton gives a Python model's `initialize`."""
    config = json.loads(arguments["model_config"])
    if config["parameters"][ROLE_PARAMETER]["string_value"] == CONVERTED:
        # A converted model takes no parameters, so the cache is right for it.
        return
    own = Path(arguments["model_repository"])
    cached = [own.name] if config.get("response_cache", {}).get("enable") else _cached_ensembles_over(own)
    if cached:
        raise Failure(
            f"{cached[0]} has response_cache enabled, which would answer every request with the settings of the first; "
            f"remove it from {cached[0]}/config.pbtxt"
        )


def _cached_ensembles_over(model: Path) -> list[str]:
    """An ensemble runs no code as it loads, so its steps must look for it."""
    repository = model.parent
    suspects = [folder for folder in sorted(repository.iterdir()) if _mentions_the_cache(folder)]
    if not suspects:
        return []
    # The parser imports gRPC, which a model's process has no other use for.
    from matchserve_server.launch.triton_configs import read_config, steps_of

    def runs_the_model(ensemble: Path) -> bool:
        reached = steps_of(ensemble)
        while further := {step for name in reached for step in steps_of(repository / name)} - reached:
            reached |= further
        return model.name in reached

    return [folder.name for folder in suspects if read_config(folder).response_cache.enable and runs_the_model(folder)]


def _mentions_the_cache(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return b"response_cache" in (folder / "config.pbtxt").read_bytes()
    return False
