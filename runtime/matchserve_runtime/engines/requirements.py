"""Whether this machine can run a stored model."""

from matchserve_runtime.engines import tensorrt_library, tf32
from matchserve_runtime.engines.gpu import LOWEST_FUSED_CAPABILITY, compute_capability, gpu_name, too_old
from matchserve_runtime.errors import SetupFailure
from matchserve_runtime.store.manifest import ONNX_RUNTIME, Manifest, StoredModel


def require_engine(built: StoredModel) -> None:
    """Fail, with the remedy, unless this process can run the model."""
    if built.engine != ONNX_RUNTIME:
        tf32.prefer(built.tf32_override)
        require_machine(built)
        tf32.require_as_built(built)


def require_machine(built: StoredModel) -> None:
    """Fail, with the remedy, unless this machine has what the model was built for."""
    if built.engine == ONNX_RUNTIME:
        return
    if gpu_name() is None:
        raise SetupFailure(
            f"{built.name} holds {built.engine} plans, and no NVIDIA GPU is visible",
            f"serve it on a GPU, or rebuild it with `{built.rebuild_with(engine=ONNX_RUNTIME, precision='fp32')}`",
        )
    if obstacle := too_old():
        raise SetupFailure(
            f"{built.name} holds {built.engine} plans, which cannot run on the {gpu_name()} because {obstacle}",
            f"rebuild it for the CPU with `{built.rebuild_with(engine=ONNX_RUNTIME, precision='fp32')}`",
        )
    if isinstance(built, Manifest) and built.is_fused and (compute_capability() or (0, 0)) < LOWEST_FUSED_CAPABILITY:
        raise SetupFailure(
            f"{built.name} has fused kernels, which need compute capability 8.0, and the {gpu_name()} is older",
            f"rebuild it on this machine with `{built.rebuild_command}`",
        )
    installed = tensorrt_library.load(built.engine).version
    if installed != built.engine_version:
        raise SetupFailure(
            f"{built.name} was built by {built.engine} {built.engine_version}, and {installed} is installed",
            f"rebuild it with `{built.rebuild_command}`",
        )
