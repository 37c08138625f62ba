"""A program's stages on one CUDA stream. Tensors stay on the GPU from the first stage to the last."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from matchserve_plugins import PluginError, ScatterError, register
from matchserve_plugins.scatter import DeviceTensor, Scatter
from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.engines import cuda, tensorrt_library
from matchserve_runtime.engines.plan import Plan
from matchserve_runtime.errors import BadInput, Failure
from matchserve_runtime.store.manifest import StoredModel
from matchserve_runtime.store.program import Program, Stage

OnDevice = dict[str, DeviceTensor]


class _Buffers:
    """Memory by name, which grows to the largest request so far."""

    def __init__(self) -> None:
        self._held: dict[object, cuda.DeviceMemory] = {}

    def address(self, key: object, size: int) -> int:
        if key not in self._held or self._held[key].size < size:
            self._held.pop(key, None)
            self._held[key] = cuda.DeviceMemory(size)
        return self._held[key].address

    def tensor(self, name: str, shape: Sequence[int], dtype: np.dtype[Any]) -> DeviceTensor:
        return DeviceTensor(self.address(name, math.prod(shape) * dtype.itemsize), tuple(shape), dtype)


class GpuStages:
    def __init__(self, built: StoredModel, program: Program, files: Mapping[str, bytes], device: int) -> None:
        cuda.use_device(device)
        self._api = tensorrt_library.load(built.engine).api
        if program.holds_plugins:
            register(self._api)
        self._stages = program.stages
        self._plans = {file: Plan(built, file, files[file], device) for file in program.files}
        self._contexts = {file: plan.new_context() for file, plan in self._plans.items()}
        self._scatters = {stage.outputs[0]: Scatter(**stage.scatter) for stage in program.stages if not stage.file}
        self._stream, self._buffers = cuda.Stream(), _Buffers()

    def run(self, inputs: Tensors, wanted: Sequence[str]) -> Tensors:
        try:
            try:
                tensors = {name: self._upload(name, array) for name, array in inputs.items()}
                for stage in self._stages:
                    tensors |= self._run_plan(stage, tensors) if stage.file else self._run_scatter(stage, tensors)
                return {name: self._download(tensors[name]) for name in wanted}
            finally:
                self._stream.wait()
                for scatter in self._scatters.values():
                    scatter.raise_for_bad_index()
        except ScatterError as error:
            raise BadInput(str(error)) from error
        except PluginError as error:
            raise Failure(str(error)) from error

    def save_kernels(self) -> None:
        for plan in self._plans.values():
            plan.save_kernels()

    def _upload(self, name: str, array: Array) -> DeviceTensor:
        # TensorRT reads a float64 graph as float32.
        array = np.asarray(array, np.float32 if array.dtype == np.float64 else array.dtype, order="C")
        tensor = self._buffers.tensor(name, array.shape, array.dtype)
        # A copy from pageable memory has read it by the time the call returns.
        self._stream.upload(tensor.address, array.ctypes.data, array.nbytes)
        return tensor

    def _download(self, tensor: DeviceTensor) -> Array:
        array = np.empty(tensor.shape, tensor.dtype)
        self._stream.download(array.ctypes.data, tensor.address, array.nbytes)
        self._stream.wait()
        return array

    def _run_scatter(self, stage: Stage, tensors: OnDevice) -> OnDevice:
        (name,), (data, indices, updates) = stage.outputs, (tensors[name] for name in stage.inputs)
        scatter, output = self._scatters[name], self._buffers.tensor(name, data.shape, data.dtype)
        workspace = self._buffers.address(scatter, scatter.workspace_bytes(indices.shape, updates.shape))
        scatter.launch(data, indices, updates, output.address, workspace, self._stream.handle)
        return {name: output}

    def _run_plan(self, stage: Stage, tensors: OnDevice) -> OnDevice:
        assert stage.file
        plan, context = self._plans[stage.file], self._contexts[stage.file]
        # TensorRT keeps tensors that decide shapes on the host.
        on_host = {name: self._download(tensors[name]) for name in stage.inputs if self._is_on_host(plan, name)}
        self._bind_inputs(plan, context, {name: tensors[name] for name in stage.inputs}, on_host)

        outputs, late = {}, {}
        for name in stage.outputs:
            shape, dtype = tuple(context.get_tensor_shape(name)), self._dtype(plan, name)
            if -1 in shape:
                late[name] = _allocator(self._api, self._buffers)
                context.set_output_allocator(name, late[name])
            elif self._is_on_host(plan, name):
                on_host[name] = np.empty(shape, dtype)
                context.set_tensor_address(name, on_host[name].ctypes.data)
            else:
                outputs[name] = self._buffers.tensor(name, shape, dtype)
                context.set_tensor_address(name, outputs[name].address)
        scratch = context.update_device_memory_size_for_shapes()
        context.set_device_memory(self._buffers.address(plan, scratch), scratch)
        if not context.execute_async_v3(self._stream.handle):
            raise plan.failure("run")

        if on_host or late:
            self._stream.wait()
        outputs |= {name: self._upload(name, on_host[name]) for name in stage.outputs if name in on_host}
        return outputs | {name: self._buffers.tensor(name, late[name].shape, self._dtype(plan, name)) for name in late}

    def _bind_inputs(self, plan: Plan, context: Any, inputs: OnDevice, on_host: Tensors) -> None:
        try:
            fits = all(context.set_input_shape(name, tensor.shape) for name, tensor in inputs.items())
            for name, tensor in inputs.items():
                context.set_tensor_address(name, on_host[name].ctypes.data if name in on_host else tensor.address)
            fits = fits and not context.infer_shapes()
        except RuntimeError:
            fits = False
        if not fits:
            raise BadInput(f"these inputs do not fit the model ({plan.library.take_errors()}); check their shapes")

    def _is_on_host(self, plan: Plan, name: str) -> bool:
        return bool(plan.engine.get_tensor_location(name) == self._api.TensorLocation.HOST)

    def _dtype(self, plan: Plan, name: str) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(self._api.nptype(plan.engine.get_tensor_dtype(name)))
        return dtype


def _allocator(api: Any, buffers: _Buffers) -> Any:
    """For an output whose shape depends on the data, as that of NonZero does."""

    class Allocator(api.IOutputAllocator):  # type: ignore[misc]
        def __init__(self) -> None:
            api.IOutputAllocator.__init__(self)
            self.shape: tuple[int, ...] = ()

        def reallocate_output_async(self, name: str, _memory: int, size: int, _alignment: int, _stream: int) -> int:
            return buffers.address(name, size)

        def notify_shape(self, _name: str, shape: Sequence[int]) -> None:
            self.shape = tuple(shape)

    return Allocator()
