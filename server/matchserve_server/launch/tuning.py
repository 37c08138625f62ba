"""tuning.toml: changes to our models' configs, which the launcher makes as it serves them and no build touches."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec

from matchserve_runtime.errors import BadInput
from matchserve_runtime.store.repository import (
    CACHE_PARAMETER,
    CONVERTED,
    ROLE_PARAMETER,
    Role,
    build_name,
    without_version,
)
from matchserve_server.launch.triton_configs import read_config

FILE_NAME = "tuning.toml"
# These run no network, so only a table of their own changes their instances.
LIGHT_ROLES = (Role.PAD.value, Role.UNPAD.value)


class Table(msgspec.Struct, forbid_unknown_fields=True):
    instances: Annotated[int, msgspec.Meta(ge=1, le=64)] | None = None
    max_batch_size: Annotated[int, msgspec.Meta(ge=1, le=1024)] | None = None
    # A longer delay would outlast the quiet that tells a stopping server that its queues are empty.
    max_queue_delay_ms: Annotated[float, msgspec.Meta(ge=0, le=500)] | None = None
    max_queue_size: Annotated[int, msgspec.Meta(ge=1, le=1_000_000)] | None = None
    cache_mb: Annotated[int, msgspec.Meta(ge=0)] | None = None


@dataclass(frozen=True)
class Tuning:
    path: Path | None = None
    # The settings for every model are under "", and the others under the name of a build or of a Triton model.
    tables: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    @classmethod
    def read(cls, repository: Path, path: Path | None = None) -> "Tuning":
        """The file at `path`, or else the repository's own, if it has one."""
        if path is None and not (repository / FILE_NAME).exists():
            return cls()
        path = path or repository / FILE_NAME
        try:
            found = msgspec.toml.decode(path.read_text("utf-8-sig"))
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise BadInput(
                f'cannot read {path} ({error}); give a TOML file in UTF-8, and quote a name such as ["sift~direct"]'
            ) from error
        tables = {name: table for name, table in found.items() if isinstance(table, dict)}
        tables[""] = {key: value for key, value in found.items() if key not in tables}
        for name, table in tables.items():
            try:
                msgspec.convert(table, Table)
            except msgspec.ValidationError as error:
                raise BadInput(
                    f"{path}{f', in [{name}]' if name else ''}: {error}; the settings are "
                    f"{', '.join(Table.__struct_fields__)}, and a name with a dot needs quotes"
                ) from error
        return cls(path, tables)

    def require_known(self, models: Mapping[str, Path]) -> None:
        """Refuse a table that would change nothing."""
        configs = {name: read_config(folder) for name, folder in models.items()}
        tunable = [name for name, config in configs.items() if _role(config) and config.platform != "ensemble"]
        known = {table for name in tunable for table in _tables_for(name)}
        if unknown := sorted(self.tables.keys() - known - {""}):
            raise BadInput(
                f"{self.path} has a table [{unknown[0]}], which names no model of ours or is an ensemble; "
                f"choose from {', '.join(sorted(known - {''})) or 'none'}"
            )

    def configs(self, models: Mapping[str, Path]) -> dict[str, Any]:
        """The configs that differ from the stored ones, by the Triton model's name."""
        if not self.tables:
            return {}
        stored = {name: read_config(folder) for name, folder in models.items()}
        tuned = {name: read_config(models[name]) for name, config in stored.items() if _role(config)}
        for name, config in tuned.items():
            if config.platform != "ensemble":
                self._apply(name, config)
        for config in tuned.values():
            steps = [step.model_name for step in config.ensemble_scheduling.step if step.model_name in tuned]
            if any(tuned[step].max_batch_size != stored[step].max_batch_size for step in steps):
                # Triton refuses an ensemble that takes a larger batch than any of its steps.
                config.max_batch_size = min(tuned[step].max_batch_size for step in steps)
        return {name: config for name, config in tuned.items() if config != stored[name]}

    def _apply(self, name: str, config: Any) -> None:
        settings: dict[str, Any] = {}
        for table in _tables_for(name):
            is_shared = table == "" or table in (build_name(name), without_version(build_name(name)))
            skipped = ("instances",) if is_shared and _role(config) in LIGHT_ROLES else ()
            settings |= {key: value for key, value in self.tables.get(table, {}).items() if key not in skipped}
        batching = config.dynamic_batching
        for group in config.instance_group if "instances" in settings else ():
            group.count = settings["instances"]
        if "max_batch_size" in settings and config.max_batch_size:
            # These run a batch as one, so the shapes that they were built for are the limit.
            is_bound = config.backend != "python" or _role(config) == CONVERTED
            size = settings["max_batch_size"]
            config.max_batch_size = min(size, config.max_batch_size) if is_bound else size
        if "max_queue_delay_ms" in settings:
            batching.max_queue_delay_microseconds = round(1000 * settings["max_queue_delay_ms"])
        if settings.keys() & {"max_batch_size", "max_queue_delay_ms"}:
            # Triton sends a batch of a preferred size at once, which would undo either setting.
            del batching.preferred_batch_size[:]
        if "max_queue_size" in settings:
            batching.default_queue_policy.max_queue_size = settings["max_queue_size"]
        if "cache_mb" in settings:
            config.parameters[CACHE_PARAMETER].string_value = str(settings["cache_mb"])


def _tables_for(model: str) -> list[str]:
    """The names of the tables that apply to a Triton model. A later one overrides an earlier one."""
    build = build_name(model)
    return list(dict.fromkeys(["", without_version(build), build, without_version(model), model]))


def _role(config: Any) -> str | None:
    return str(config.parameters[ROLE_PARAMETER].string_value) if ROLE_PARAMETER in config.parameters else None
