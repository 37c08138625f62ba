"""Reads a Triton model's config.pbtxt."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as triton

from matchserve_runtime.store.repository import CONFIG


def read_config(folder: Path) -> Any:
    """The config in `folder`. It is empty where there is none that parses, which is Triton's to judge."""
    try:
        return text_format.Parse((folder / CONFIG).read_bytes(), triton.ModelConfig(), allow_unknown_field=True)
    except (OSError, ValueError, text_format.ParseError):
        return triton.ModelConfig()


def steps_of(folder: Path) -> set[str]:
    return {step.model_name for step in read_config(folder).ensemble_scheduling.step}


def with_steps(names: Iterable[str], models: Mapping[str, Path]) -> dict[str, Path]:
    """Those of `models` that are named, and all that their ensembles run."""
    chosen = set(names) & models.keys()
    while further := {step for name in chosen for step in steps_of(models[name])} & (models.keys() - chosen):
        chosen |= further
    return {name: folder for name, folder in models.items() if name in chosen}
