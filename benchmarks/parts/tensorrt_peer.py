"""B: a plain ONNX export of the authors' SuperGlue in the TensorRT that we use, as other ports run it.

The plan is built for exactly one pair of 1024 keypoints, which is the best case for it. fp32 runs with TF32, as it
does by default, which is faster and still correct.
"""

import importlib
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnxruntime.transformers.onnx_model import OnnxModel

from cases import MAIN
from matchserve_runtime.engines.tensorrt_library import MODULES
from matchserve_runtime.files import write_atomically
from matchserve_runtime.store.manifest import Manifest
from matchserve_runtime.store.repository import version_folder
from part import Part
from parts.peer_matcher import Tensors, device_inputs, input_shapes, time_matcher
from support import exports


def exported(variant: str) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as folder:
        model = onnx.load(exports.superglue(Path(folder, "superglue.onnx")))
    if variant != "fp16":
        return model
    # Strongly typed TensorRT has no fp16 flag, so ports convert the graph.
    converted = OnnxModel(model)
    converted.convert_float_to_float16(False, keep_io_types=True)
    # Some releases of the converter cast a tensor once for each node that reads it, under one name.
    nodes = list({tuple(node.output): node for node in converted.model.graph.node}.values())
    converted.model.graph.ClearField("node")
    converted.model.graph.node.extend(nodes)
    converted.topological_sort()
    return converted.model


def build_plan(trt: Any, logger: Any, variant: str) -> bytes:
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(exported(variant).SerializeToString()):
        raise RuntimeError(f"TensorRT cannot read the export: {parser.get_error(0)}")
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for name, shape in input_shapes().items():
        profile.set_shape(name, shape, shape, shape)
    config.add_optimization_profile(profile)
    if (plan := builder.build_serialized_network(network, config)) is None:
        raise RuntimeError("TensorRT cannot build the export")
    return bytes(plan)


def context_options(trt: Any, engine: Any) -> Any:
    if not hasattr(trt, "DynamicShapesKernelSpecializationStrategy"):
        return trt.ExecutionContextAllocationStrategy.STATIC
    # TensorRT for RTX would otherwise start with slower kernels, and compile the best in the background.
    config = engine.create_runtime_config()
    config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
    return config


def run(part: Part) -> None:
    trt = importlib.import_module(MODULES[Manifest.read(version_folder(part.repository, part.model)).engine])
    logger = trt.Logger(trt.Logger.WARNING)
    path = part.folder / f"{trt.__name__} {trt.__version__} {part.variant}.plan"
    if not path.exists():
        write_atomically(path, build_plan(trt, logger, part.variant))

    inputs = device_inputs()
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(path.read_bytes())
    options = context_options(trt, engine)
    context = engine.create_execution_context(options)
    for name, tensor in inputs.items():
        context.set_input_shape(name, tuple(tensor.shape))
    shape = torch.tensor([1.0, 1.0, MAIN.height, MAIN.width], device="cuda")
    types = {name: trt.nptype(engine.get_tensor_dtype(name)) for name in exports.MATCHER_OUTPUTS}
    outputs = {name: torch.from_numpy(np.zeros((1, MAIN.keypoints), dtype)).cuda() for name, dtype in types.items()}
    for name, tensor in (inputs | outputs | {"image0_shape": shape, "image1_shape": shape}).items():
        context.set_tensor_address(name, tensor.data_ptr())
    stream = torch.cuda.current_stream().cuda_stream

    def enqueue() -> Tensors:
        if not context.execute_async_v3(stream):
            raise RuntimeError("TensorRT cannot run the plan")
        return outputs

    time_matcher(part, inputs, enqueue, part.variant)
