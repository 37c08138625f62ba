"""A TensorRT plan as an op. Each shape has a context of its own, since a recording goes on using it."""

from typing import Any

from matchserve_runtime.devices import SCRATCH, Lengths, OnDevice, Spec
from matchserve_runtime.devices.gpu import GpuDevice
from matchserve_runtime.engines.plan import Plan
from matchserve_runtime.ops.functions import specs_at
from matchserve_runtime.store.manifest import Manifest


class PlanOp:
    def __init__(self, device: GpuDevice, manifest: Manifest, role: str, content: bytes) -> None:
        network = manifest.networks[role]
        self.plan, self._planned = Plan(manifest, network.file, content, device.index), network.planned
        self._stream = device.compute.stream.handle
        self._contexts: dict[frozenset[tuple[str, int]], Any] = {}

    def tensors(self, lengths: Lengths) -> dict[str, Spec]:
        scratch = Spec((max(self._context(lengths).update_device_memory_size_for_shapes(), 1),), "uint8")
        return specs_at(self._planned.inputs + self._planned.outputs, _with_strides(lengths)) | {SCRATCH: scratch}

    def enqueue(self, lengths: Lengths, at: OnDevice) -> None:
        context = self._context(lengths)
        context.set_device_memory(at[SCRATCH].address, at[SCRATCH].spec.nbytes)
        for spec in self._planned.inputs + self._planned.outputs:
            context.set_tensor_address(spec.name, at[spec.name].address)
        if not context.execute_async_v3(self._stream):
            raise self.plan.failure("run")

    def _context(self, lengths: Lengths) -> Any:
        key = frozenset(lengths.items())
        if key not in self._contexts:
            context, inputs = self.plan.new_context(), specs_at(self._planned.inputs, _with_strides(lengths))
            if not all(context.set_input_shape(name, spec.shape) for name, spec in inputs.items()):
                raise self.plan.failure(f"give the lengths {lengths} to")
            self._contexts[key] = context
        return self._contexts[key]


def _with_strides(lengths: Lengths) -> Lengths:
    """Between SuperPoint's kernels, the plan's tensors are a quarter and an eighth of the canvas."""
    sides = [side for side in ("height", "width") if side in lengths]
    return {**lengths, **{f"{side}_{by}": lengths[side] // by for side in sides for by in (4, 8)}}
