"""Runs a user's own model at whatever shapes its profile allows."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from matchserve_runtime.arrays import Tensors
from matchserve_runtime.errors import BadInput
from matchserve_runtime.store.manifest import ONNX_RUNTIME, StoredModel
from matchserve_runtime.store.program import Program


class Stages(Protocol):
    def run(self, inputs: Tensors, wanted: Sequence[str]) -> Tensors: ...

    def save_kernels(self) -> None:
        """Keep what has been compiled so far for the next start."""


class ProgramRunner:
    def __init__(self, built: StoredModel, program: Program, files: Mapping[str, bytes], device: int = 0) -> None:
        self.program = program
        self.stages: Stages
        if built.engine == ONNX_RUNTIME:
            from matchserve_runtime.engines.cpu_stages import CpuStages

            self.stages = CpuStages(program, files)
        else:
            from matchserve_runtime.engines.gpu_stages import GpuStages

            self.stages = GpuStages(built, program, files, device)

    def run(self, inputs: Tensors) -> Tensors:
        program = self.program
        program.require_in_profile(inputs)
        found = self.stages.run(inputs, [*(spec.name for spec in program.outputs), *program.guards])
        for guard, node in program.guards.items():
            if found[guard].any():
                raise BadInput(
                    f"an index is out of range in {node}; an index into an axis of length n must be from -n to n - 1"
                )
        return {spec.name: found[spec.name].astype(spec.dtype, copy=False) for spec in program.outputs}
