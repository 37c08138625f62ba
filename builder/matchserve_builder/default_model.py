"""Which model a command uses, and the one that is built where there is none. It imports ONNX only when it must."""

from collections.abc import Callable
from pathlib import Path

from matchserve_runtime.errors import BadInput, remedy_command
from matchserve_runtime.store.repository import model_names

DEFAULT_PRESET = "sift"


def choose_model(repository: Path, asked: str | None, report: Callable[[str], object]) -> str:
    """The model that was `asked` for, or else the only one in `repository`. `report` hears of any build."""
    names = model_names(repository)
    if asked in names:
        return asked
    if asked is None and len(names) > 1:
        raise BadInput(f"{repository} has {', '.join(names)}; choose one with --model")
    if asked is None and names:
        return names[0]
    if asked in (None, DEFAULT_PRESET):
        build_default_model(repository, report)
        return DEFAULT_PRESET

    from matchserve_builder.families import PRESETS

    remedy = f"`matchserve build` makes {', '.join(PRESETS)}"
    if asked in PRESETS:
        remedy = f"run `{remedy_command(f'build {asked}')}`"
    raise BadInput(f"{repository} has no model {asked!r} (it has {', '.join(names) or 'none'}); {remedy}")


def build_default_model(repository: Path, report: Callable[[str], object]) -> None:
    """Build the preset that needs no download into `repository`, and `report` the progress."""
    from matchserve_builder.build import build
    from matchserve_builder.families import PRESETS
    from matchserve_builder.triton.installer import is_taken

    # Another command may just have built it.
    if DEFAULT_PRESET in model_names(repository):
        return
    if is_taken(repository, DEFAULT_PRESET):
        raise BadInput(
            f"{repository} has a {DEFAULT_PRESET} that is incomplete or matches no images, and only a build replaces "
            f"a model; run `{remedy_command(f'build {DEFAULT_PRESET}')}`"
        )
    report(f"{repository} has no {DEFAULT_PRESET} yet, so building it: it needs no download")
    build(DEFAULT_PRESET, repository, report=report)
    report(f"`matchserve build PRESET` makes any of {', '.join(PRESETS)}; choose between them with --model")
