"""The step of a model that `matchserve convert` made."""

import logging
from collections.abc import Sequence
from pathlib import Path

from matchserve_runtime.arrays import Tensors
from matchserve_runtime.checks.samples import check_program
from matchserve_runtime.engines.joining import run_joined
from matchserve_runtime.errors import BadInput
from matchserve_runtime.model import open_program
from matchserve_runtime.store.conversion import Conversion
from matchserve_runtime.store.manifest import TENSORRT_RTX
from matchserve_server.steps.base import Request, Step

log = logging.getLogger(__name__)


class ConvertedStep(Step[Tensors]):
    def __init__(self, folder: Path, device: int) -> None:
        conversion = Conversion.read(folder)
        self.build = conversion.name
        self.identity = {"fingerprint": conversion.fingerprint, "computed_by": conversion.computed_by}
        self._runner = open_program(conversion, conversion.program, folder, device)
        self._is_batched, self._few_shapes = conversion.batched, conversion.engine == TENSORRT_RTX
        self._scalars = {spec.name for spec in conversion.program.inputs if not spec.shape}
        # This is the warm-up too, and the only check of a plan that was built without a GPU.
        check_program(conversion, folder, self._runner.run)
        self._runner.stages.save_kernels()
        log.info("check passed")

    def prepare(self, request: Request) -> Tensors:
        if request.parameters:
            raise BadInput(f"unknown request parameter {next(iter(request.parameters))!r}; this model takes none")
        # Triton refuses both an input of rank 0 and, in a model that does not batch, a `reshape` to one.
        inputs = {name: x.reshape(()) if name in self._scalars else x for name, x in request.tensors.items()}
        # Joined with others, a request with too few rows would pass.
        self._runner.program.require_in_profile(inputs)
        return inputs

    def run(self, jobs: Sequence[Tensors]) -> list[Tensors]:
        if self._is_batched:
            return run_joined(self._runner, jobs, few_shapes=self._few_shapes)
        return list(map(self._runner.run, jobs))
