"""Times a peer's matcher on one pair, with PyTorch's memory and stream, as a CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch

from cases import MAIN
from part import Part, matched_ends
from results import Measure

Tensors = dict[str, torch.Tensor]
DESCRIPTOR_WIDTH = 256


def input_shapes() -> dict[str, tuple[int, ...]]:
    """By the names that the authors use."""
    count = MAIN.keypoints
    shapes = {"keypoints": (1, count, 2), "scores": (1, count), "descriptors": (1, DESCRIPTOR_WIDTH, count)}
    return {f"{name}{side}": shape for side in (0, 1) for name, shape in shapes.items()}


def device_inputs() -> Tensors:
    """This also leaves the default stream, which cannot be captured and on which TensorRT synchronises."""
    torch.cuda.set_stream(torch.cuda.Stream())
    return {name: torch.rand(shape, device="cuda") for name, shape in input_shapes().items()}


def time_matcher(part: Part, inputs: Tensors, launch: Callable[[], Tensors], name: str) -> None:
    """`launch` queues the work that reads `inputs`, and returns the tensors that it will fill."""
    for _ in range(3):
        outputs = launch()
    staged, fetched = (
        {name: torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True) for name, tensor in tensors.items()}
        for tensors in (inputs, outputs)
    )
    torch.cuda.synchronize()
    part.wait_for_turn()
    arrays = MAIN.reference(part.folder)
    stream = torch.cuda.current_stream()

    def ends(matched: Any) -> Any:
        matches0 = torch.as_tensor(matched["matches0"]).cpu().numpy()[0]
        return matched_ends([arrays["keypoints0"], arrays["keypoints1"]], matches0)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        captured = launch()

    def on_device() -> Tensors:
        graph.replay()
        stream.synchronize()
        return captured

    def from_host() -> dict[str, Any]:
        for name in staged:
            staged[name].numpy()[0] = arrays[name]
            inputs[name].copy_(staged[name], non_blocking=True)
        graph.replay()
        for name, tensor in captured.items():
            fetched[name].copy_(tensor, non_blocking=True)
        stream.synchronize()
        return {name: tensor.numpy().copy() for name, tensor in fetched.items()}

    # An empty recording must not pass for a correct one.
    captured["matches0"].fill_(-1)
    # The first leaves the real features on the device for the second.
    part.time(Measure.FROM_HOST, from_host, ends, detail=name)
    part.time(Measure.ON_DEVICE, on_device, ends, detail=name)
