"""NVIDIA_TF32_OVERRIDE, which is the only way to keep TensorRT for RTX from rounding fp32 products to TF32.

A plan records the variable's value, and loads only in a process that has the same. TensorRT reads it once, and cuBLAS
and cuDNN obey it too. So it is changed only in a process that is matchserve's own, before the first plan.
"""

import os

from matchserve_runtime.errors import SetupFailure
from matchserve_runtime.store.manifest import StoredModel

VARIABLE = "NVIDIA_TF32_OVERRIDE"

_may_change = _is_claimed = False


def claim_process() -> None:
    """Say that no code of a user's runs in this process. The command line and Triton's steps call this."""
    global _may_change, _is_claimed
    _may_change, _is_claimed = _may_change or not _is_claimed, True


def override() -> str | None:
    """The variable's value in this process."""
    return os.environ.get(VARIABLE)


def prefer(value: str | None) -> None:
    """Give the variable this value for good, if the process is ours and no earlier plan has decided it."""
    global _may_change
    if _may_change:
        os.environ.pop(VARIABLE, None)
        os.environ.update({} if value is None else {VARIABLE: value})
    _may_change = False


def require_as_built(built: StoredModel) -> None:
    """Fail, with the remedy, if TensorRT would refuse the model's plans in this process."""
    if built.tf32_override != override():
        needed = f"with {VARIABLE}={built.tf32_override}" if built.tf32_override is not None else f"without {VARIABLE}"
        raise SetupFailure(
            f"the plans of {built.name} were built {needed}, and TensorRT loads them only in a process that runs so",
            f"start this program {needed}, or serve the model with `matchserve serve` and use a Client; "
            "for a preset, `matchserve.load` without `repository` builds plans that suit this process",
        )
