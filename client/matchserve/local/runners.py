"""The two kinds of model as a worker runs them."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from matchserve_runtime.arrays import Tensors
from matchserve_runtime.calls import Call, submit_calls
from matchserve_runtime.devices import Pending
from matchserve_runtime.devices.foreign import Foreign
from matchserve_runtime.engines.program import ProgramRunner
from matchserve_runtime.features import Features
from matchserve_runtime.pipeline import BATCH_JOBS, Pipeline
from matchserve_runtime.settings import Settings
from matchserve_runtime.slots import Lease, Slot


@dataclass(frozen=True, eq=False)
class Keyed:
    """A caller's features, which stay on the device under `key`. With `on_device`, theirs have no descriptors."""

    key: bytes
    features: Features
    on_device: Foreign | None


class FeaturePair(NamedTuple):
    sides: Sequence[Keyed]
    settings: Settings


class MatchingRunner:
    """`forgotten` is where other threads put the keys of features that no longer exist."""

    def __init__(self, pipeline: Pipeline, forgotten: deque[bytes]) -> None:
        self._pipeline, self._forgotten, self._model = pipeline, forgotten, pipeline.model
        self.on_gpu = not pipeline.model.on_cpu
        # One pair keeps every core of a CPU busy, and more at once would only delay the first result and Ctrl-C.
        self.largest_batch = BATCH_JOBS if self.on_gpu else 1

    def submit(self, requests: Sequence[Call | FeaturePair]) -> Pending[list[Any]]:
        lease = self._pipeline.lease()
        while self._forgotten:
            lease.slots.forget(self._forgotten.popleft())
        calls = [request if isinstance(request, Call) else self._call(request, lease) for request in requests]
        pending = submit_calls(self._pipeline, [call for call in calls if isinstance(call, Call)])

        def finish() -> list[Any]:
            answers = iter(pending.result())
            if not all(isinstance(call, Call) for call in calls):
                # A pair that was refused may have begun an upload that no match waited for.
                self._model.device.compute.wait()
            lease.close()
            return [next(answers) if isinstance(call, Call) else call for call in calls]

        return Pending(finish)

    def close(self) -> None:
        self._pipeline.close()

    def _call(self, pair: FeaturePair, lease: Lease) -> Call | Exception:
        try:
            return Call([self._slot(keyed, side, lease) for side, keyed in enumerate(pair.sides)], pair.settings)
        except Exception as error:
            return error

    def _slot(self, keyed: Keyed, side: int, lease: Lease) -> Slot:
        if slot := lease.find(keyed.key):
            return slot
        if keyed.on_device:
            slot = self._from_device(keyed.features, keyed.on_device, side, lease)
        else:
            keyed.features.validate(side, self._model.manifest)
            slot = lease.upload(keyed.features, self._model.device.compute)
        lease.slots.cache(keyed.key, slot)
        return slot

    def _from_device(self, features: Features, descriptors: Foreign, side: int, lease: Lease) -> Slot:
        from matchserve_runtime.ops.kernel_staging import KernelStaging

        staging = self._model.staging
        assert isinstance(staging, KernelStaging)
        width, count = descriptors.shape
        slot = lease.take(count, width, "float32", features.image_size)
        # Descriptors are checked by their lengths and signs alone, so these stand in for them.
        alike = np.zeros((width, count), np.float32)
        alike[0] = staging.copy_descriptors(descriptors, slot)
        replace(features, descriptors=alike).validate(side, self._model.manifest)
        header = np.full(slot.tensors["count"].spec.shape, count, np.int32)
        self._model.device.compute.upload(slot.memory, 0, header, features.keypoints, features.scores)
        return slot


class ConvertedRunner:
    largest_batch = 1

    def __init__(self, program: ProgramRunner, *, on_gpu: bool) -> None:
        self._program, self.on_gpu = program, on_gpu
        self._scalars = {spec.name for spec in program.program.inputs if not spec.shape}

    def submit(self, requests: Sequence[Tensors]) -> Pending[list[Any]]:
        # A scalar has been given an axis, as it must be for a server.
        inputs = [{name: x.reshape(()) if name in self._scalars else x for name, x in one.items()} for one in requests]
        outputs = list(map(self._program.run, inputs))
        return Pending(lambda: outputs)

    def close(self) -> None:
        self._program.stages.save_kernels()
